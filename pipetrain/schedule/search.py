"""Named layouts with their best cuts, and the search for `auto`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.schedule.cuts import Cutter
from pipetrain.schedule.layout import Chain, Cuts, Layout
from pipetrain.schedule.orders import SCHEDULES
from pipetrain.schedule.timing import Replay

MAX_CHUNKS = 4


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    seconds: float
    peak_bytes: float


class Search:
    def __init__(self, chain: Chain, ranks: int, microbatches: int, cuts: Cuts | None, equal_shares: bool) -> None:
        self.chain, self.ranks, self.microbatches = chain, ranks, microbatches
        self._cuts, self._equal_shares = cuts, equal_shares
        self._cutter = Cutter(chain, microbatches)

    def named(self, name: str, chunks: int) -> Candidate:
        schedule = SCHEDULES[name]
        placement = schedule.placement(self.ranks, chunks)
        order = schedule.order(self.ranks, self.microbatches, chunks)
        replay = Replay(order, placement)
        cuts = self._fixed_cuts(len(placement))
        if cuts is None:
            cuts = self._cutter.tune(replay)
        costs = self.chain.costs(cuts)
        return Candidate(Layout(name, cuts, placement, order), replay.step_seconds(costs), replay.peak_bytes(costs))

    def best(self, chunk_options: Sequence[int], activation_ratio: float) -> Layout:
        return self.named("zb_h1" if chunk_options[0] == 1 else "interleaved", chunk_options[0]).layout

    def _fixed_cuts(self, stages: int) -> Cuts | None:
        if self._cuts is not None:
            # 1F1B, as the yardstick for memory, joins each run of chunks into one stage.
            chunks = (len(self._cuts) + 1) // stages
            return self._cuts[chunks - 1 :: chunks]
        if self._equal_shares:
            return tuple(len(self.chain.units) * stage // stages for stage in range(1, stages))
        return None
