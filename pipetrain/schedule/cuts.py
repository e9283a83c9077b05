"""Choosing where to cut: balance the ranks, then move cuts for as long as the simulated step shortens."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, combinations, pairwise

from pipetrain.schedule.layout import Chain, Cuts, per_rank
from pipetrain.schedule.timing import Replay, busy_seconds

# With few microbatches the step barely depends on the cuts, and its minimum may put most of the model on one
# rank. Load beyond this multiple of the balanced load therefore adds a little to the score.
TOLERATED_IMBALANCE, IMBALANCE_PENALTY = 1.1, 0.1
# How far over the best balance a stage may go to reach a cut that less data crosses.
SLACKS = (0.0, 0.005, 0.02, 0.05, 0.1, 0.25)
UNFIT = 1e30  # scores cuts that need too much memory: worse than any that fit, and the less they need the better
FEW_STAGES = 8  # up to here, load may move between any two stages
TRIALS_PER_CUT = 150
JOB_BUDGET = 4_000_000  # jobs simulated in one tuning; bounding work and not time keeps every rank's answer the same


class Cutter:
    def __init__(self, chain: Chain, microbatches: int) -> None:
        self.chain = chain
        self._count = len(chain.units)
        loads = [busy_seconds(unit, microbatches) for unit in chain.units]
        if not any(loads):
            loads = [1.0] * self._count
        self._before = list(accumulate(loads, initial=0.0))  # the load before each possible cut
        self._latency = [0.0, *(unit.latency for unit in chain.units)]  # across each possible cut
        self._starts: dict[Sequence[int], list[Cuts]] = {}

    def balanced(self, placement: tuple[int, ...]) -> list[Cuts]:
        """Cuts to start from: the ranks' loads as even as can be found, then ones that trade evenness for latency."""
        if placement not in self._starts:
            stages = len(placement)
            bound = self._least_bound(stages)
            starts = [self._cheapest_within(stages, bound * (1 + slack)) for slack in SLACKS]
            trials = TRIALS_PER_CUT * (stages - 1)
            even = self._descend(starts[0], lambda cuts: self._unevenness(cuts, placement), trials)
            self._starts[placement] = list(dict.fromkeys([even, *starts]))
        return self._starts[placement]

    def tune(self, replay: Replay, *, start: Cuts | None = None, memory: float = math.inf) -> Cuts:
        """The cuts with the shortest step for one order, among those that hold at most `memory` on any rank."""
        placement = tuple(replay.placement)
        starts = self.balanced(placement)
        tolerated = TOLERATED_IMBALANCE * max(per_rank(placement, self._loads(starts[0])))
        least = UNFIT

        def score(cuts: Cuts) -> float:
            """Exact only where it is the lowest so far."""
            nonlocal least
            costs = self.chain.costs(cuts)
            if memory < math.inf and (peak := max(replay.held_bytes(costs))) > memory:
                return UNFIT * peak / memory
            penalty = IMBALANCE_PENALTY * max(0.0, max(per_rank(placement, self._loads(cuts))) - tolerated)
            if (seconds := replay.step_seconds(costs, limit := least - penalty)) == limit:
                return least
            least = min(least, seconds + penalty)
            return seconds + penalty

        return self.improve(min(starts if start is None else [start, *starts], key=score), score, replay)

    def improve(self, cuts: Cuts, score: Callable[[Cuts], float], replay: Replay) -> Cuts:
        """The cuts of the lowest score found from these. Each score is taken to cost one run of `replay`."""
        trials = min(TRIALS_PER_CUT * len(cuts), JOB_BUDGET // len(replay.jobs))
        if math.comb(self._count - 1, len(cuts)) <= trials:
            return min([cuts, *combinations(range(1, self._count), len(cuts))], key=score)
        return self._descend(cuts, score, trials)

    def _loads(self, cuts: Cuts) -> list[float]:
        return [self._before[stop] - self._before[start] for start, stop in pairwise((0, *cuts, self._count))]

    def _unevenness(self, cuts: Cuts, placement: Sequence[int]) -> float:
        """Smooth, unlike the heaviest load, so that relieving one of several heavy ranks counts as progress."""
        loads = [load / self._before[-1] * len(placement) for load in self._loads(cuts)]
        chunks = len(placement) / (max(placement) + 1)
        ranks = sum((load / chunks) ** 8 for load in per_rank(placement, loads))
        return ranks + 0.01 * sum(load**2 for load in loads)

    def _reach(self, start: int, bound: float) -> int:
        """The furthest end of a stage that begins at `start`."""
        return bisect_right(self._before, self._before[start] + bound) - 1

    def _least_bound(self, stages: int) -> float:
        """The least load that the heaviest stage can have."""
        low, high = 0.0, self._before[-1]
        for _ in range(30):
            middle, end = (low + high) / 2, 0
            for _ in range(stages):
                end = self._reach(end, middle)
            low, high = (low, middle) if end == self._count else (middle, high)
        return high * (1 + 1e-9)

    def _cheapest_within(self, stages: int, bound: float) -> Cuts:
        """The cuts of least total latency that keep each stage within `bound`; of those, the most evenly spaced."""
        total = self._before[-1]
        spacing_weight = 1e-6 * (max(self._latency) or 1.0)
        earliest = [self._count]
        for stage in range(stages - 1, 0, -1):
            earliest.append(max(stage, bisect_left(self._before, self._before[earliest[-1]] - bound)))
        best: list[tuple[int, float, Cuts]] = [(0, 0.0, ())]  # for each place the last cut may be: its price and cuts
        for stage in range(1, stages + 1):
            last = min(self._reach(best[-1][0], bound), self._count - (stages - stage))
            pending, best = deque(best), []
            window: deque[tuple[int, float, Cuts]] = deque()  # places within reach, the cheapest first
            for cut in range(earliest[stages - stage], last + 1):
                while pending and pending[0][0] < cut:
                    while window and window[-1][1] >= pending[0][1]:
                        window.pop()
                    window.append(pending.popleft())
                while window and self._before[window[0][0]] + bound < self._before[cut]:
                    window.popleft()
                if window:
                    price = self._latency[cut] + spacing_weight * abs(self._before[cut] / total - stage / stages)
                    best.append((cut, window[0][1] + price, (*window[0][2], cut)))
        return best[0][2][:-1]

    def _descend(self, cuts: Cuts, score: Callable[[Cuts], float], trials: int) -> Cuts:
        """Takes every move that lowers the score, from coarse moves to fine, until none does or trials run out."""
        best = score(cuts)
        tried = {cuts}
        improved = True
        while improved:
            improved = False
            for halvings in range(1, 9):
                amount = self._before[-1] / (len(cuts) + 1) / 2**halvings
                for source, target in self._pairs(cuts):
                    while (moved := self._move(cuts, source, target, amount)) not in tried:
                        if len(tried) > trials:
                            return cuts
                        tried.add(moved)
                        value = score(moved)
                        if value >= best * (1 - 1e-9):
                            break
                        cuts, best, improved = moved, value, True
        return cuts

    def _pairs(self, cuts: Cuts) -> Iterator[tuple[int, int]]:
        """Stages to move load from and to: the heaviest to the lightest and to either end, then between neighbours."""
        loads = self._loads(cuts)
        by_load = sorted(range(len(loads)), key=loads.__getitem__)
        for source in (*by_load[:-3:-1], len(cuts)):
            yield from ((source, target) for target in (*by_load[:2], 0) if target != source)
        for distance in range(1, len(loads) if len(loads) <= FEW_STAGES else 2):
            for stage in range(len(loads) - distance):
                yield stage, stage + distance
                yield stage + distance, stage

    def _move(self, cuts: Cuts, source: int, target: int, amount: float) -> Cuts:
        """Shifts every cut between two stages by about `amount` of load, each to the cheapest place nearby."""
        edges = [0, *cuts, self._count]
        step = 1 if target < source else -1
        for index in range(source, target, -1) if target < source else range(source + 1, target + 1):
            here = edges[index]
            room = edges[index + step] - step  # the furthest it can go and leave a unit to the stage it enters
            if room == here:
                continue
            goal = self._before[here] + step * amount
            low, high = sorted((here + step, room))
            first = min(high, max(low, bisect_left(self._before, goal - amount / 3) - (step < 0)))
            last = min(high, max(first, bisect_right(self._before, goal + amount / 3) - 1))
            edges[index] = min(range(first, last + 1), key=lambda at: (self._latency[at], abs(self._before[at] - goal)))
        return tuple(edges[1:-1])
