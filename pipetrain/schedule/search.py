"""Named layouts at their best cuts, and the search behind `auto`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pipetrain.ir.plan import Job, Kind
from pipetrain.schedule.cuts import Cutter
from pipetrain.schedule.greedy import Greedy, Policy
from pipetrain.schedule.layout import Chain, Cuts, Layout, Order, looped, zigzag
from pipetrain.schedule.orders import SCHEDULES, number
from pipetrain.schedule.timing import Replay
from pipetrain.utils.errors import RefusedError

MAX_CHUNKS = 4
NEAR_MISS = 1.15
FINALISTS = 3  # placements whose policy is refined
JOB_BUDGET = 800_000  # jobs ordered while refining; bounding work and not time keeps every rank's answer the same
# Each further job has overheads that the costs leave out, so a searched order must gain this much per chunk.
MARGIN = 0.0005
POLICY_VALUES = {
    "cushion": (0.0, 0.1, 0.25, 0.5),
    "late_spread": (2.0, 3.0, 4.0, 8.0),
    "early_spread": (0.01, 0.6, 1.0, 2.0, 3.0),
    "weight_patience": (0.0, 0.3, 0.6),
    "patience": (0.0, 0.15, 0.3),
    "first_patience": (0.3, 0.7, 1.0),
    "turn": (0.5, 0.7, 1.0),
}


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
        return self._tuned(
            name, schedule.placement(self.ranks, chunks), schedule.order(self.ranks, self.microbatches, chunks)
        )

    def best(self, chunk_options: Sequence[int], activation_ratio: float) -> Layout:
        """The shortest step found that holds at most `activation_ratio` times 1F1B's heaviest rank."""
        yardstick = self.named("1f1b", 1).peak_bytes
        memory = activation_ratio * yardstick * (1 + 1e-9) if yardstick else math.inf
        placements = list(
            dict.fromkeys(place(self.ranks, chunks) for chunks in chunk_options for place in (zigzag, looped))
        )
        named = [
            self.named(name, chunks)
            for name, schedule in SCHEDULES.items()
            for chunks in chunk_options
            if schedule.any_chunks or chunks == schedule.chunks
        ]
        # A schedule that needs a little too much at its best cuts may fit at others.
        named += [
            self._tuned("auto", over.layout.placement, over.layout.order, over.layout.cuts, memory)
            for over in named
            if memory < over.peak_bytes < NEAR_MISS * memory
        ]
        # Scores that differ only by rounding tie, and the first, which is the simplest, wins.
        scale = named[0].seconds or 1.0
        scored = [(candidate.seconds, candidate) for candidate in named if candidate.peak_bytes <= memory]
        scored += [
            (_handicapped(found.seconds, found.layout.placement), found) for found in self._searched(placements, memory)
        ]
        if not scored:
            serial = [
                self._tuned("auto", placement, self._serial(placement), memory=memory) for placement in placements
            ]
            scored = [(candidate.seconds, candidate) for candidate in serial if candidate.peak_bytes <= memory]
            if not scored:
                least = math.ceil(1000 * min(candidate.peak_bytes for candidate in serial) / yardstick - 1e-6) / 1000
                raise RefusedError(
                    f"pipeline.activation_ratio={activation_ratio:g} leaves no room for even one microbatch. "
                    f"Raise it to {least:g} or more, and lower train.microbatch_size if memory is short."
                )
        _, winner = min(scored, key=lambda entry: round(entry[0] / scale, 10))
        return replace(winner.layout, schedule="auto")

    def _searched(self, placements: Sequence[tuple[int, ...]], memory: float) -> Iterator[Candidate]:
        """Tries each placement once, then refines the policy and the cuts of the most promising."""
        screened = []
        for placement in placements:
            fixed = self._fixed_cuts(len(placement))
            starts = self._cutter.balanced(placement) if fixed is None else [fixed]
            trials = []
            for cuts in dict.fromkeys([starts[0], starts[len(starts) // 2], starts[-1]]):
                greedy = Greedy(self.chain.costs(cuts), placement, self.microbatches, memory)
                if greedy.fits():
                    trials.append((_handicapped(greedy.run(Policy())[0], placement), placement, cuts))
            screened += sorted(trials)[:1]
        budget = JOB_BUDGET
        for _, placement, cuts in sorted(screened)[:FINALISTS]:
            jobs = 3 * len(placement) * self.microbatches
            if budget < jobs and budget < JOB_BUDGET:
                return
            order, runs = self._refine(
                Greedy(self.chain.costs(cuts), placement, self.microbatches, memory), budget // jobs
            )
            budget -= runs * jobs
            yield self._tuned("auto", placement, order, start=cuts, memory=memory)

    def _refine(self, greedy: Greedy, allowed: int) -> tuple[Order, int]:
        """Changes one policy value at a time while the step shortens. Returns the order and the runs it took."""
        policy, before = Policy(), None
        seconds, actions = greedy.run(policy)
        tried = {policy}
        while policy != before:
            before = policy
            for field, values in POLICY_VALUES.items():
                for value in values:
                    trial = replace(policy, **{field: value})
                    if trial not in tried and len(tried) < allowed:
                        tried.add(trial)
                        result = greedy.run(trial)
                        if result[0] < seconds:
                            policy, (seconds, actions) = trial, result
        return tuple(number(rank_actions, self.microbatches) for rank_actions in actions), len(tried)

    def _serial(self, placement: Sequence[int]) -> Order:
        """One microbatch at a time: the least memory that a placement can need."""
        owned = [[stage for stage, owner in enumerate(placement) if owner == rank] for rank in range(self.ranks)]
        return tuple(
            tuple(
                Job(kind, stage, microbatch)
                for microbatch in range(self.microbatches)
                for kind, visited in ((Kind.FORWARD, stages), (Kind.BACKWARD, stages[::-1]))
                for stage in visited
            )
            for stages in owned
        )

    def _tuned(
        self, name: str, placement: tuple[int, ...], order: Order, start: Cuts | None = None, memory: float = math.inf
    ) -> Candidate:
        replay = Replay(order, placement)
        cuts = self._fixed_cuts(len(placement))
        if cuts is None:
            cuts = self._cutter.tune(replay, start=start, memory=memory)
        costs = self.chain.costs(cuts)
        return Candidate(Layout(name, cuts, placement, order), replay.step_seconds(costs), replay.peak_bytes(costs))

    def _fixed_cuts(self, stages: int) -> Cuts | None:
        if self._cuts is not None:
            # 1F1B, as the yardstick for memory, joins each run of chunks into one stage.
            chunks = (len(self._cuts) + 1) // stages
            return self._cuts[chunks - 1 :: chunks]
        if self._equal_shares:
            return tuple(len(self.chain.units) * stage // stages for stage in range(1, stages))
        return None


def _handicapped(seconds: float, placement: Sequence[int]) -> float:
    return seconds * (1 + MARGIN * placement.count(0))
