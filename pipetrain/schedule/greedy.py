"""Builds an order for any placement and costs by simulating the step: a free rank takes its most urgent ready job.

Each stage has a quota of microbatches in flight, and a rank's quotas fit its memory together. The oldest
microbatch can therefore always advance, so the result never deadlocks. Weight gradients fill idle time, and run
sooner only to make room.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pipetrain.ir.plan import Cost, Kind
from pipetrain.schedule.layout import per_rank
from pipetrain.schedule.orders import Action

_FIRST = -1e9  # below this, an urgency is the first microbatch's


@dataclass(frozen=True)
class Policy:
    """The choices for which no value suits all costs.

    Urgency is a job's microbatch plus `spread` times its distance along the microbatch's path; the least goes
    first. A patience is how long a rank stays idle for a more urgent job, as a share of the ready job's time.
    """

    early_spread: float = 1.0
    late_spread: float = 3.0  # higher, so that the last microbatches set out soon enough
    turn: float = 0.7  # the share of microbatches that have set out when `late_spread` takes over
    cushion: float = 0.25  # evens out a rank's quotas; at 0 they follow how long each stage holds a microbatch
    patience: float = 0.15
    weight_patience: float = 0.3  # when only a weight gradient is ready
    first_patience: float = 0.7  # for the first microbatch, which no backward can overtake


class Greedy:
    """A microbatch's path has a hop for each stage's forward, then for each input gradient in reverse."""

    def __init__(self, costs: Sequence[Cost], placement: Sequence[int], microbatches: int, memory: float) -> None:
        self.costs, self.placement, self.microbatches, self.memory = costs, placement, microbatches, memory
        self._path = [*range(len(costs)), *reversed(range(len(costs)))]
        self._seconds = [cost.forward for cost in costs] + [cost.backward_input for cost in reversed(costs)]
        self._growth = [cost.activation_bytes for cost in costs]
        self._growth += [cost.deferred_bytes - cost.activation_bytes for cost in reversed(costs)]
        hops = pairwise(self._path)
        self._delay = [costs[min(a, b)].latency if placement[a] != placement[b] else 0.0 for a, b in hops]
        self._hops: list[list[int]] = [[] for _ in range(max(placement) + 1)]
        for hop, stage in enumerate(self._path):
            self._hops[placement[stage]].append(hop)
        # How far along the path each hop starts, in units of the time between two microbatches.
        period = max(per_rank(placement, [c.forward + c.backward_input + c.backward_weight for c in costs])) or 1.0
        self._distance = [time / period for time in accumulate(map(sum, zip(self._seconds, self._delay)), initial=0.0)]

    def fits(self) -> bool:
        return all(self._spare(hops) >= 0 for hops in self._hops)

    def run(self, policy: Policy) -> tuple[float, list[list[Action]]]:
        """The step's seconds and each rank's order."""
        costs, path, stages, microbatches = self.costs, self._path, len(self.costs), self.microbatches
        quotas = self._quotas(policy.cushion)
        arrivals: list[list[float]] = [[0.0] * microbatches, *([] for _ in self._delay)]  # per hop and microbatch
        done = [0] * len(path)
        free = per_rank(self.placement, [cost.once for cost in costs])
        held = [0.0] * len(free)
        deferred: list[deque[int]] = [deque() for _ in free]
        actions: list[list[Action]] = [[] for _ in free]
        alarms = list(free)  # when each rank next decides
        heap = sorted((time, rank) for rank, time in enumerate(alarms))
        while heap:
            now, rank = heapq.heappop(heap)
            if now != alarms[rank]:
                continue
            spread = policy.early_spread if done[0] < policy.turn * microbatches else policy.late_spread
            chosen, least, coming = -1, math.inf, []
            for hop in self._hops[rank]:
                microbatch = done[hop]
                if microbatch == len(arrivals[hop]) or (hop < stages and microbatch - done[~hop] == quotas[hop]):
                    continue
                urgency = microbatch + spread * self._distance[hop] if microbatch else _FIRST - 1 - hop
                if arrivals[hop][microbatch] > now:
                    coming.append((arrivals[hop][microbatch], urgency))
                elif urgency < least:
                    chosen, least = hop, urgency

            full = chosen >= 0 and held[rank] + self._growth[chosen] > self.memory
            weight = bool(deferred[rank]) and (full or chosen < 0)
            if weight:
                seconds, patience = costs[deferred[rank][0]].backward_weight, policy.weight_patience
            else:
                seconds, patience = self._seconds[chosen], policy.patience
            idle = chosen < 0 and not weight
            alarm = math.inf
            for arrival, urgency in () if full else coming:
                wait = seconds * (policy.first_patience if urgency < _FIRST else patience)
                if arrival < alarm and (idle or (urgency < least and arrival < now + wait)):
                    alarm = arrival

            if not idle and alarm == math.inf:
                alarm = free[rank] = now + seconds
                if weight:
                    stage = deferred[rank].popleft()
                    held[rank] -= costs[stage].deferred_bytes
                    actions[rank].append((Kind.BACKWARD_WEIGHT, stage))
                else:
                    done[chosen] += 1
                    held[rank] += self._growth[chosen]
                    actions[rank].append((Kind.FORWARD if chosen < stages else Kind.BACKWARD_INPUT, path[chosen]))
                    if chosen >= stages:
                        deferred[rank].append(path[chosen])
                    if chosen + 1 < len(path):
                        arrivals[chosen + 1].append(alarm + self._delay[chosen])
                        reader = self.placement[path[chosen + 1]]
                        time = max(alarm + self._delay[chosen], free[reader])
                        if time < alarms[reader]:
                            alarms[reader] = time
                            heapq.heappush(heap, (time, reader))
            alarms[rank] = alarm
            if alarm < math.inf:
                heapq.heappush(heap, (alarm, rank))
        return max(free), actions

    def _spare(self, hops: Sequence[int]) -> float:
        """A rank's memory beyond one microbatch on each stage, less what an input gradient may add to it."""
        forwards, backwards = hops[: len(hops) // 2], hops[len(hops) // 2 :]
        headroom = max(0.0, *(self._growth[hop] for hop in backwards))
        return self.memory - headroom - sum(self._growth[hop] for hop in forwards)

    def _quotas(self, cushion: float) -> list[int]:
        """Shares each rank's memory among its stages by how long a microbatch takes to return to each."""
        stages = len(self.costs)
        trips = [self._distance[~at] - self._distance[at] + self._distance[-1] / stages / 2 for at in range(stages)]
        claims = [trip + cushion * trips[0] or 1.0 for trip in trips]
        quotas = [1] * stages
        for hops in self._hops:
            spare, own = self._spare(hops), hops[: len(hops) // 2]
            while own := [stage for stage in own if quotas[stage] < self.microbatches and self._growth[stage] <= spare]:
                stage = min(own, key=lambda stage: (quotas[stage] + 0.5) / claims[stage])
                quotas[stage] += 1
                spare -= self._growth[stage]
        return quotas
