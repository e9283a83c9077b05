"""What a plan should cost: step time, bubble, and memory on each rank."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipetrain.ir.plan import Job, Kind, Plan
from pipetrain.schedule import timing
from pipetrain.schedule.layout import per_rank
from pipetrain.schedule.timing import DIRECTION, Replay, address, column, message


class Span(NamedTuple):
    job: Job
    start: float
    end: float
    held_bytes: float  # the rank's stored activations once the job has run


@dataclass(frozen=True)
class RankMemory:
    """Bytes on one device at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: float  # stored for a later job
    working: float  # the running job's temporary values, and the buffers of messages

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.working


@dataclass(frozen=True)
class Prediction:
    step_seconds: float
    bubble: float  # the idle share of the whole step, over all ranks
    stage_seconds: tuple[float, ...]  # busy, per step, with the stage's once-a-step work
    once_seconds: tuple[float, ...]  # per rank: the update and weight casts, which come before its first span
    memory: tuple[RankMemory, ...]
    spans: tuple[tuple[Span, ...], ...]  # per rank

    @property
    def peak_bytes(self) -> tuple[int, ...]:
        return tuple(round(memory.total) for memory in self.memory)


def predict(plan: Plan) -> Prediction:
    placement = [stage.pp_rank for stage in plan.stages]
    costs = [stage.cost for stage in plan.stages]
    replay = Replay([[job for job in jobs if job.kind in DIRECTION] for jobs in plan.jobs], placement)
    seconds = [value for cost in costs for value in timing.durations(cost)]
    spans: list[list[Span]] = [[] for _ in plan.jobs]
    for (rank, job), ready, held in zip(replay.jobs, replay.results(costs), replay.held_bytes(costs), strict=True):
        end = ready + timing.tail(costs[address(job)[0]], job.kind)
        spans[rank].append(Span(job, end - seconds[column(job)], end, held))
    step = max(span.end for rank_spans in spans for span in rank_spans)
    return Prediction(
        step_seconds=step,
        bubble=timing.bubble(costs, len(plan.jobs), plan.microbatches, step),
        stage_seconds=tuple(timing.busy_seconds(cost, plan.microbatches) for cost in costs),
        once_seconds=tuple(per_rank(placement, [cost.once for cost in costs])),
        memory=tuple(_memory(plan, rank, spans[rank]) for rank in range(len(plan.jobs))),
        spans=tuple(map(tuple, spans)),
    )


def _memory(plan: Plan, rank: int, spans: Sequence[Span]) -> RankMemory:
    after = iter(spans)
    buffers: dict[Hashable, int] = {}
    held = peak = 0.0
    for job in plan.jobs[rank]:
        if job.kind in (Kind.SEND, Kind.RECV):
            source, target, _ = message(job)
            size = plan.stages[source].forward_bytes if source < target else plan.stages[source].backward_bytes
            # Of the sends to a rank only the latest counts, as earlier ones have usually been taken.
            buffers[message(job) if job.kind is Kind.RECV else plan.stages[target].pp_rank] = size
        elif job.kind in DIRECTION:
            stage, microbatch = address(job)
            buffers.pop((stage - DIRECTION[job.kind], stage, microbatch), None)
            before, held = held, next(after).held_bytes
            memory = plan.stages[stage].memory
            working = dict(memory.working_by_kind).get(job.kind, memory.working)
            peak = max(peak, max(before, held) + working + sum(buffers.values()))
    fixed = [stage.memory for stage in plan.stages if stage.pp_rank == rank]
    peak = max(peak, sum(memory.updating for memory in fixed))
    activations = max(span.held_bytes for span in spans)
    return RankMemory(
        weights=sum(memory.weights for memory in fixed),
        gradients=sum(memory.gradients for memory in fixed),
        optimizer=sum(memory.optimizer for memory in fixed),
        activations=activations,
        working=peak - activations,
    )
