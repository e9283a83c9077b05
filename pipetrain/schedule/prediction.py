"""What a plan should cost: step time, bubble, and memory on each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipetrain.ir.plan import Job, Kind, Plan
from pipetrain.schedule import timing
from pipetrain.schedule.layout import per_rank
from pipetrain.schedule.timing import DIRECTION, Replay, address, column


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
    posted: dict[tuple[int, int, int | None], int] = {}
    sent: dict[int, int] = {}  # the latest message to each rank; earlier ones have usually been taken
    held = peak = 0.0
    for job in plan.jobs[rank]:
        if job.kind is Kind.RECV and job.peer is not None:
            stage, microbatch = address(job)
            sender = plan.stages[job.peer]
            posted[stage, microbatch, job.peer] = sender.forward_bytes if job.peer < stage else sender.backward_bytes
        elif job.kind is Kind.SEND and job.peer is not None:
            stage = address(job)[0]
            sender = plan.stages[stage]
            sent[plan.stages[job.peer].pp_rank] = sender.forward_bytes if stage < job.peer else sender.backward_bytes
        elif job.kind in DIRECTION:
            stage, microbatch = address(job)
            posted.pop((stage, microbatch, stage - DIRECTION[job.kind]), None)
            before, held = held, next(after).held_bytes
            messages = sum(posted.values()) + sum(sent.values())
            memory = plan.stages[stage].memory
            working = dict(memory.working_by_kind).get(job.kind, memory.working)
            peak = max(peak, max(before, held) + working + messages)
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
