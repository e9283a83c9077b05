"""A schedule's step and memory, roughly but in milliseconds, so that a search can compare hundreds of them.

It chooses as the planner does: balanced cuts if they fit, and else other cuts and recomputation.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipetrain.ir.plan import Cost
from pipetrain.schedule.layout import Chain, Cuts, per_rank
from pipetrain.schedule.orders import SCHEDULES, number
from pipetrain.schedule.timing import Replay, busy_seconds

_BISECTIONS = 14


class Estimate(NamedTuple):
    cuts: Cuts
    costs: list[Cost]  # of the stages
    peak_bytes: float
    fits: bool
    recompute_seconds: float  # of one microbatch, on all stages


class Pipeline:
    """A named schedule. A long step is replayed at two short lengths, as it only repeats its steady state."""

    def __init__(self, name: str, ranks: int, chunks: int, microbatches: int) -> None:
        self.ranks, self.microbatches, self.placement = ranks, microbatches, SCHEDULES[name].placement(ranks, chunks)
        short = 2 * ranks + microbatches % ranks
        self._lengths = [microbatches] if microbatches <= short + 2 * ranks else [short, short + 2 * ranks]
        self._replays = [_replay(name, ranks, chunks, length) for length in self._lengths]

    def step_seconds(self, costs: Sequence[Cost]) -> float:
        return self._extended([replay.step_seconds(costs) for replay in self._replays])

    def held(self, whole: Cost) -> list[float]:
        """Each rank's peak of stored activations, as a multiple of one microbatch's on it, with equal stages."""
        deferred = whole.deferred_bytes / whole.activation_bytes if whole.activation_bytes else 0.0
        costs = [Cost(0, 0, 0, 1, deferred)] * len(self.placement)
        peaks = zip(*(replay.peak_bytes(costs) for replay in self._replays))
        return [self._extended([peak * self.ranks / len(costs) for peak in own]) for own in peaks]

    def _extended(self, values: Sequence[float]) -> float:
        slope = (values[-1] - values[0]) / (self._lengths[-1] - self._lengths[0] or 1)
        return values[-1] + slope * (self.microbatches - self._lengths[-1])


@lru_cache(maxsize=32)
def _replay(name: str, ranks: int, chunks: int, microbatches: int) -> Replay:
    named = SCHEDULES[name]
    order = [number(named.actions(rank, ranks, microbatches, chunks), microbatches) for rank in range(ranks)]
    return Replay(order, named.placement(ranks, chunks))


class Totals:
    """Running totals of the units' seconds in a step, and of the bytes that they store for one microbatch."""

    def __init__(self, units: Sequence[Cost], microbatches: int, working: float) -> None:
        """`working` is what the running job holds besides."""
        self.chain, self.working = Chain(units), working
        self.seconds = list(accumulate((busy_seconds(unit, microbatches) for unit in units), initial=0.0))
        self.stored = list(accumulate((unit.activation_bytes for unit in units), initial=0.0))
        (self.whole,) = self.chain.costs(())


class Estimator:
    """`lasting` are running totals of the units' weights, gradients and optimizer state. `recomputed` gives the units
    with all the recomputation that is allowed, if any is. `cuts` are the user's.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        plain: Totals,
        recomputed: Callable[[], Totals] | None,
        lasting: Sequence[float],
        cuts: Cuts | None,
    ) -> None:
        self._pipeline, self._plain, self._lasting, self._cuts = pipeline, plain, lasting, cuts
        self._recomputed, self._held = recomputed, pipeline.held(plain.whole)
        self._chunks = len(pipeline.placement) // pipeline.ranks

    @cached_property
    def _full(self) -> Totals:
        return self._recomputed() if self._recomputed else self._plain

    @cached_property
    def _held_in_full(self) -> list[float]:
        return self._pipeline.held(self._full.whole)

    def estimate(self, limit: float, *, recomputes_last: bool) -> Estimate:
        """If it `recomputes_last`, it does so only where no cuts fit without."""
        balanced = self._cut(math.inf, may_recompute=False)
        assert balanced is not None
        cuts, shares = balanced, [0.0] * len(self._pipeline.placement)
        if max(self._peaks(cuts, shares)) > limit:
            moved = self._cut(limit, may_recompute=False) if recomputes_last or not self._recomputed else None
            if moved is None and self._recomputed:
                moved = self._cut(limit, may_recompute=True)
                shares = self._shares(moved, limit) if moved is not None else [1.0] * len(shares)
            cuts = balanced if moved is None else moved
        costs, extra = self._plain.chain.costs(cuts), [0.0] * len(shares)
        if any(shares):
            slowest = self._full.chain.costs(cuts)
            extra = [at * (slow.backward_input - fast.backward_input) for at, slow, fast in zip(shares, slowest, costs)]
            costs = [
                replace(cost, backward_input=cost.backward_input + more, sends_early=cost.sends_early and not more)
                for cost, more in zip(costs, extra)
            ]
        peaks = self._peaks(cuts, shares)
        fits = max(peaks) <= limit * (1 + 1e-9)
        # Moved cuts would even out the ranks of one that does not fit.
        peak = max(peaks) if fits or self._cuts else max(sum(peaks) / len(peaks), limit * 1.001)
        return Estimate(cuts, costs, peak, fits, sum(extra))

    def _bytes(self, rank: int, start: int, stop: int, share: float) -> float:
        """Of a stage that recomputes this share of its units, with its part of the rank's working memory."""

        def activations(totals: Totals, held: list[float]) -> float:
            return held[rank] * (totals.stored[stop] - totals.stored[start]) + totals.working / self._chunks

        size = activations(self._plain, self._held)
        size += share and share * (activations(self._full, self._held_in_full) - size)
        return size + self._lasting[stop] - self._lasting[start]

    def _edges(self, cuts: Cuts) -> list[tuple[int, int, int]]:
        edges = pairwise((0, *cuts, len(self._lasting) - 1))
        return [(rank, *edge) for rank, edge in zip(self._pipeline.placement, edges)]

    def _peaks(self, cuts: Cuts, shares: Sequence[float]) -> list[float]:
        sizes = [self._bytes(*stage, share) for stage, share in zip(self._edges(cuts), shares)]
        return per_rank(self._pipeline.placement, sizes)

    def _shares(self, cuts: Cuts, limit: float) -> list[float]:
        most, least = (self._peaks(cuts, [share] * (len(cuts) + 1)) for share in (0.0, 1.0))
        return [_share(most[rank], least[rank], limit) for rank in self._pipeline.placement]

    def _cut(self, limit: float, *, may_recompute: bool) -> Cuts | None:
        """The cuts that fit with the quickest slowest stage, if there are any."""
        placement, count, room = self._pipeline.placement, len(self._lasting) - 1, limit / self._chunks
        if self._cuts is not None:
            return self._cuts if max(self._peaks(self._cuts, [may_recompute] * len(placement))) <= limit else None

        def seconds(rank: int, start: int, stop: int) -> float:
            fastest = self._plain.seconds[stop] - self._plain.seconds[start]
            if limit == math.inf or (most := self._bytes(rank, start, stop, 0)) <= room:
                return fastest
            if not may_recompute or (least := self._bytes(rank, start, stop, 1)) > room:
                return math.inf
            return fastest + _share(most, least, room) * (
                self._full.seconds[stop] - self._full.seconds[start] - fastest
            )

        def fill(bound: float) -> Cuts | None:
            edges = [0]
            for later, rank in zip(reversed(range(len(placement))), placement):
                stops = range(edges[-1] + 1, count - later + 1)
                if not (taken := bisect_right(stops, bound, key=lambda stop: seconds(rank, edges[-1], stop))):
                    return None
                edges.append(stops[taken - 1])
            return tuple(edges[1:-1]) if edges[-1] == count else None

        low, high = self._plain.seconds[-1] / len(placement), (self._full if may_recompute else self._plain).seconds[-1]
        best = fill(high := high * (1 + 1e-9))
        for _ in range(_BISECTIONS if best and low else 0):
            found = fill(middle := math.sqrt(low * high))
            low, high, best = (low, middle, found) if found else (middle, high, best)
        return best


def _share(most: float, least: float, limit: float) -> float:
    """How far from `most` towards `least` one must go to be within `limit`."""
    return 0.0 if most <= limit else 1.0 if least >= limit else (most - limit) / (most - least)
