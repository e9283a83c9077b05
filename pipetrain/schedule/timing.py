"""When each compute job of an order runs, and the activations it leaves held.

A step is timed from one agreement on overflow and norm to the next. A rank first does its once-a-step work
(the update and weight casts), then starts each job as soon as its input has arrived.
"""

import math
import operator
from collections.abc import Sequence
from itertools import chain

from pipetrain.ir.plan import Cost, Job, Kind
from pipetrain.schedule.layout import per_rank

COMPUTE = (Kind.FORWARD, Kind.BACKWARD, Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT)
_COLUMN = {kind: column for column, kind in enumerate(COMPUTE)}
# Which way along the chain of stages a job's result travels.
DIRECTION = {Kind.FORWARD: 1, Kind.BACKWARD: -1, Kind.BACKWARD_INPUT: -1, Kind.BACKWARD_WEIGHT: 0}
_KEPT_PATHS = 64


def address(job: Job) -> tuple[int, int]:
    """The stage and microbatch of a job that has both."""
    assert job.stage is not None and job.microbatch is not None, job
    return job.stage, job.microbatch


def message(job: Job) -> tuple[int, int, int]:
    """The sending stage, the receiving stage and the microbatch of a send or a receive."""
    stage, microbatch = address(job)
    assert job.peer is not None
    return (stage, job.peer, microbatch) if job.kind is Kind.SEND else (job.peer, stage, microbatch)


def durations(cost: Cost) -> tuple[float, float, float, float]:
    """Seconds for each kind in COMPUTE."""
    return cost.forward, cost.backward_input + cost.backward_weight, cost.backward_input, cost.backward_weight


def tail(cost: Cost, kind: Kind) -> float:
    """Seconds for which a job goes on after its result is ready."""
    return cost.backward_weight if kind is Kind.BACKWARD and cost.sends_early else 0.0


def column(job: Job) -> int:
    """Where a compute job is found in the stages' `durations`, laid end to end."""
    return len(COMPUTE) * address(job)[0] + _COLUMN[job.kind]


def busy_seconds(cost: Cost, microbatches: int) -> float:
    return microbatches * (cost.forward + cost.backward_input + cost.backward_weight) + cost.once


def bubble(costs: Sequence[Cost], ranks: int, microbatches: int, step_seconds: float) -> float:
    """The idle share of the whole step, over all ranks."""
    busy = sum(busy_seconds(cost, microbatches) for cost in costs)
    return max(0.0, 1 - busy / (ranks * step_seconds)) if step_seconds else 0.0


class Replay:
    """An order with its dependencies resolved once, so that it can be timed under many sets of costs."""

    def __init__(self, order: Sequence[Sequence[Job]], placement: Sequence[int]) -> None:
        self.placement = placement
        self.jobs: list[tuple[int, Job]] = []  # with their ranks; each comes after all that it waits for
        self._steps: list[tuple[int, int, int, int]] = []  # rank, the job it waits for (from 1), column, link
        self._paths: list[list[int]] = []  # critical ones: how often each of `_seconds` lies on it
        stages = len(placement)
        done: dict[tuple[int, int, int], int] = {}
        waiting: dict[tuple[int, int, int], int] = {}
        positions = [0] * len(order)
        runnable = list(range(len(order)))
        while runnable:
            rank = runnable.pop()
            while positions[rank] < len(order[rank]):
                job = order[rank][positions[rank]]
                stage, microbatch = address(job)
                direction = DIRECTION[job.kind]
                source, link = 0, stages
                if 0 <= stage - direction < stages and placement[stage - direction] != rank:
                    needed = (direction, stage - direction, microbatch)
                    if needed not in done:
                        waiting[needed] = rank
                        break
                    source, link = done[needed], min(stage, stage - direction)
                self.jobs.append((rank, job))
                self._steps.append((rank, source, column(job), link))
                done[direction, stage, microbatch] = len(self.jobs)
                if (direction, stage, microbatch) in waiting:
                    runnable.append(waiting.pop((direction, stage, microbatch)))
                positions[rank] += 1
        if waiting:
            stuck = ", ".join(f"rank {rank} at {order[rank][positions[rank]]}" for rank in sorted(waiting.values()))
            raise ValueError(f"The order cannot finish: {stuck}.")

    def results(self, costs: Sequence[Cost]) -> list[float]:
        """When the result of each of `jobs` is ready."""
        return self._run(*self._seconds(costs))[0][1:]

    def step_seconds(self, costs: Sequence[Cost], limit: float = math.inf) -> float:
        """It may give the `limit` in place of a longer time.

        No step is shorter than a path that was critical under other costs, which settles most of a search's trials.
        """
        seconds = self._seconds(costs)
        if limit == math.inf:
            return max(self._run(*seconds)[1])
        lengths = list(chain(*seconds))
        for place, path in enumerate(self._paths):
            if sum(map(operator.mul, path, lengths)) >= limit * (1 - 1e-12):
                self._paths.insert(0, self._paths.pop(place))
                return limit
        results, ends = self._run(*seconds)
        self._paths[:] = self._critical_path(seconds, results, ends.index(max(ends))), *self._paths[:_KEPT_PATHS]
        return max(ends)

    def _seconds(self, costs: Sequence[Cost]) -> tuple[list[float], ...]:
        """Of each `column` until its result and after it, of each link, and of each rank's work before its jobs."""
        tails = [tail(cost, kind) for cost in costs for kind in COMPUTE]
        heads = list(map(operator.sub, (value for cost in costs for value in durations(cost)), tails))
        latencies = [*(cost.latency for cost in costs), 0.0]
        return heads, tails, latencies, per_rank(self.placement, [cost.once for cost in costs])

    def _run(self, *seconds: list[float]) -> tuple[list[float], list[float]]:
        """When each result is ready, from 1, and when each rank ends."""
        heads, tails, latencies, free = *seconds[:3], list(seconds[3])
        results = [0.0]
        for rank, source, index, link in self._steps:
            arrival = results[source] + latencies[link]
            ready = (arrival if arrival > free[rank] else free[rank]) + heads[index]
            free[rank] = ready + tails[index]
            results.append(ready)
        return results, free

    def _critical_path(self, seconds: tuple[list[float], ...], results: list[float], last: int) -> list[int]:
        """Back from the end of the rank `last`."""
        heads, tails, links, once = counts = [[0] * len(each) for each in seconds]
        sender = 0  # the job whose result the path takes. Without one it goes on to the rank's job before
        for job in range(len(self._steps), 0, -1):
            rank, source, index, link = self._steps[job - 1]
            if job == sender if sender else rank == last:
                heads[index] += 1
                tails[index] += not sender
                has_waited = source and results[source] + seconds[2][link] + seconds[0][index] == results[job]
                sender, last = source if has_waited else 0, rank
                links[link] += bool(sender)
        once[last] += 1
        return list(chain(*counts))

    def held_bytes(self, costs: Sequence[Cost]) -> list[float]:
        """The activation memory that the rank of each of `jobs` holds once that job has run."""
        sizes = ((cost.activation_bytes, cost.deferred_bytes) for cost in costs)
        changes = [change for stored, deferred in sizes for change in (stored, -stored, deferred - stored, -deferred)]
        held, after = [0.0] * (max(self.placement) + 1), []
        for rank, _, index, _ in self._steps:
            held[rank] += changes[index]
            after.append(held[rank])
        return after

    def peak_bytes(self, costs: Sequence[Cost]) -> list[float]:
        """The most activation memory that each rank holds."""
        peaks = [0.0] * (max(self.placement) + 1)
        for (rank, _), held in zip(self.jobs, self.held_bytes(costs)):
            peaks[rank] = max(peaks[rank], held)
        return peaks
