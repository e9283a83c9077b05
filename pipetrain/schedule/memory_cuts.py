"""Moving the cuts of a layout until every rank fits its device, at the least cost in time."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from pipetrain.ir.plan import Cost, Kind
from pipetrain.schedule.cuts import UNFIT, Cutter
from pipetrain.schedule.layout import Chain, Cuts, Layout, per_rank
from pipetrain.schedule.lowering import CONTRIBUTING
from pipetrain.schedule.timing import Replay

_MESSAGE_BUFFERS = 2  # at each end of a cut: one in use, and one under way


class MemoryCutter:
    """For each unit: its cost, its cost with all the recomputation that is allowed, the bytes of its weights,
    gradients and optimizer state, and the bytes that cross the cut after it.
    """

    def __init__(
        self,
        layout: Layout,
        microbatches: int,
        units: Sequence[Cost],
        recomputed: Sequence[Cost],
        lasting: Sequence[float],
        crossing: Sequence[float],
    ) -> None:
        self._layout, self._placement, self._replay = layout, layout.placement, Replay(layout.order, layout.placement)
        self._chain, self._recomputed = Chain(units), Chain(recomputed)
        self._cutter = Cutter(self._chain, microbatches)
        self._lasting, self._crossing = list(accumulate(lasting, initial=0.0)), [0.0, *crossing]

    def least_bytes(self, cuts: Cuts) -> list[float]:
        """On each rank, without the working memory of its jobs."""
        return self._bytes(cuts, self._recomputed.costs(cuts))

    def fit(self, room: Sequence[float]) -> Cuts:
        """The fastest cuts found whose `least_bytes` are within `room`, or else those that exceed it least."""

        def score(cuts: Cuts) -> float:
            costs, slowest = self._chain.costs(cuts), self._recomputed.costs(cuts)
            least = self._bytes(cuts, slowest)
            if excess := sum(max(0.0, size - limit) ** 2 for size, limit in zip(least, room)):
                return UNFIT * excess
            most = self._bytes(cuts, costs)
            shares = [
                (high - limit) / (high - low) if high > limit else 0 for low, high, limit in zip(least, most, room)
            ]
            return self._replay.step_seconds(
                list(map(_between, costs, slowest, map(shares.__getitem__, self._placement)))
            )

        starts = self._layout.cuts, self._evenly_filled(room)
        return min((self._cutter.improve(start, score, self._replay) for start in starts), key=score)

    def layout(self, cuts: Cuts) -> Layout:
        costs = self._chain.costs(cuts)
        seconds, peak = self._replay.step_seconds(costs), max(self._replay.held_bytes(costs))
        return replace(self._layout, cuts=cuts, costs=costs, step_seconds=seconds, peak_bytes=peak)

    def _bytes(self, cuts: Cuts, costs: Sequence[Cost]) -> list[float]:
        fixed = [
            self._lasting[stop]
            - self._lasting[start]
            + _MESSAGE_BUFFERS * (self._crossing[start] + self._crossing[stop])
            for start, stop in pairwise((0, *cuts, len(self._chain.units)))
        ]
        return [peak + size for peak, size in zip(self._replay.peak_bytes(costs), per_rank(self._placement, fixed))]

    def _evenly_filled(self, room: Sequence[float]) -> Cuts:
        """Each stage in turn takes the units that fit its share of the room, with as much to spare as can be."""
        count, stages = len(self._chain.units), len(self._placement)
        stored = list(accumulate((unit.activation_bytes for unit in self._recomputed.units), initial=0.0))
        held, in_flight = Counter[int | None](), Counter[int | None]()
        for _, job in self._replay.jobs:
            held[job.stage] += (job.kind is Kind.FORWARD) - (job.kind in CONTRIBUTING)
            in_flight[job.stage] = max(in_flight[job.stage], held[job.stage])

        def fill(spare: float) -> list[int]:
            edges = [0]
            for stage, rank in enumerate(self._placement):

                def before(unit: int, stage: int = stage) -> float:
                    return self._lasting[unit] + in_flight[stage] * stored[unit]

                share = (room[rank] - spare) * len(room) / stages
                stop = bisect_right(range(count + 1), before(edges[-1]) + share, key=before) - 1
                edges.append(min(max(stop, edges[-1] + 1), count - (stages - 1 - stage)))
            return edges

        low, high = min(room) - stages * (self._lasting[-1] + max(in_flight.values()) * stored[-1]), max(room)
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if fill(middle)[-1] == count else (low, middle)
        return tuple(fill(low)[1:-1])


def _between(fastest: Cost, slowest: Cost, share: float) -> Cost:
    extra = share * (slowest.backward_input - fastest.backward_input)
    return replace(fastest, backward_input=fastest.backward_input + extra) if share else fastest
