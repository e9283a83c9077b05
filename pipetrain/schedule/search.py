"""Named layouts at their best cuts, and the search behind `auto`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pipetrain.ir.plan import Cost, Kind
from pipetrain.schedule.cuts import Cutter
from pipetrain.schedule.greedy import Greedy, Policy
from pipetrain.schedule.layout import Chain, Cuts, Layout, Order, looped, zigzag
from pipetrain.schedule.orders import SCHEDULES, Action, number
from pipetrain.schedule.timing import Replay
from pipetrain.utils.errors import RefusedError

CutRule = Cuts | Literal["tuned", "equal"]  # as given, for the shortest step, or with as many units on every stage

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


class Search:
    def __init__(self, units: Sequence[Cost], ranks: int, microbatches: int, cuts: CutRule) -> None:
        self.chain, self.ranks, self.microbatches, self._cuts = Chain(units), ranks, microbatches, cuts
        self._cutter = Cutter(self.chain, microbatches)

    def named(self, name: str, chunks: int) -> Layout:
        schedule = SCHEDULES[name]
        actions = [schedule.actions(rank, self.ranks, self.microbatches, chunks) for rank in range(self.ranks)]
        return self._tuned(name, schedule.placement(self.ranks, chunks), self._numbered(actions))

    def best(self, chunk_options: Sequence[int], activation_ratio: float) -> Layout:
        """The shortest step found that holds at most `activation_ratio` times 1F1B's heaviest rank."""
        yardstick = self.named("1f1b", 1).peak_bytes
        memory = activation_ratio * yardstick * (1 + 1e-9) if yardstick else math.inf
        placements = [*dict.fromkeys(at(self.ranks, chunks) for chunks in chunk_options for at in (zigzag, looped))]
        named = [
            self.named(name, chunks)
            for name, schedule in SCHEDULES.items()
            for chunks in chunk_options
            if schedule.any_chunks or chunks == schedule.chunks
        ]
        # A schedule that needs a little too much at its best cuts may fit at others.
        named += [
            self._tuned("auto", over.placement, over.order, over.cuts, memory)
            for over in named
            if memory < over.peak_bytes < NEAR_MISS * memory
        ]
        # Scores that differ only by rounding tie, and the first, which is the simplest, wins.
        scale = named[0].step_seconds or 1.0
        scored = [(layout.step_seconds, layout) for layout in named if layout.peak_bytes <= memory]
        scored += [(_handicapped(at.step_seconds, at.placement), at) for at in self._searched(placements, memory)]
        if not scored:
            serial = [self._serial(placement, memory) for placement in placements]
            scored = [(layout.step_seconds, layout) for layout in serial if layout.peak_bytes <= memory]
            if not scored:
                least = math.ceil(1000 * min(layout.peak_bytes for layout in serial) / yardstick - 1e-6) / 1000
                raise RefusedError(
                    f"pipeline.activation_ratio={activation_ratio:g} leaves no room for even one microbatch. "
                    f"Raise it to {least:g} or more, and lower train.microbatch_size if memory is short."
                )
        _, winner = min(scored, key=lambda entry: round(entry[0] / scale, 10))
        return replace(winner, schedule="auto")

    def _searched(self, placements: Sequence[tuple[int, ...]], memory: float) -> Iterator[Layout]:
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
            greedy = Greedy(self.chain.costs(cuts), placement, self.microbatches, memory)
            order, runs = self._refine(greedy, budget // jobs)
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
        return self._numbered(actions), len(tried)

    def _serial(self, placement: tuple[int, ...], memory: float) -> Layout:
        """One microbatch at a time: the least memory that a placement can need."""
        stages = range(len(placement))
        trip = [(Kind.FORWARD, stage) for stage in stages] + [(Kind.BACKWARD, stage) for stage in reversed(stages)]
        actions = [[at for at in trip if placement[at[1]] == rank] * self.microbatches for rank in range(self.ranks)]
        return self._tuned("auto", placement, self._numbered(actions), memory=memory)

    def _numbered(self, actions: Iterable[Iterable[Action]]) -> Order:
        return tuple(number(rank_actions, self.microbatches) for rank_actions in actions)

    def _tuned(
        self, name: str, placement: tuple[int, ...], order: Order, start: Cuts | None = None, memory: float = math.inf
    ) -> Layout:
        replay = Replay(order, placement)
        cuts = self._fixed_cuts(len(placement))
        if cuts is None:
            cuts = self._cutter.tune(replay, start=start, memory=memory)
        costs = self.chain.costs(cuts)
        return Layout(name, cuts, placement, order, costs, replay.step_seconds(costs), max(replay.held_bytes(costs)))

    def _fixed_cuts(self, stages: int) -> Cuts | None:
        if isinstance(self._cuts, tuple):
            # 1F1B, as the yardstick for memory, joins each run of chunks into one stage.
            chunks = (len(self._cuts) + 1) // stages
            return self._cuts[chunks - 1 :: chunks]
        if self._cuts == "equal":
            return tuple(len(self.chain.units) * stage // stages for stage in range(1, stages))
        return None


def _handicapped(seconds: float, placement: Sequence[int]) -> float:
    return seconds * (1 + MARGIN * placement.count(0))
