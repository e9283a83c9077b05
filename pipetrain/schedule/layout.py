"""Where the model is cut, where its stages live, and the order of their compute jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import attrgetter, sub

from pipetrain.ir.plan import Cost, Job

Cuts = tuple[int, ...]  # the index of the first unit of each stage after the first
Order = tuple[tuple[Job, ...], ...]  # per pipeline rank
_SUMMED = attrgetter("forward", "backward_input", "backward_weight", "activation_bytes", "deferred_bytes", "once")


@dataclass(frozen=True)
class Layout:
    schedule: str
    cuts: Cuts
    placement: tuple[int, ...]  # the pipeline rank of each stage
    order: Order  # compute jobs only
    costs: Sequence[Cost]  # of each stage, as the sum of its units
    step_seconds: float
    peak_bytes: float  # of activations, on the heaviest rank


def looped(ranks: int, chunks: int) -> tuple[int, ...]:
    """0 1 2 0 1 2"""
    return tuple(range(ranks)) * chunks


def zigzag(ranks: int, chunks: int) -> tuple[int, ...]:
    """0 1 2 2 1 0: a rank whose early stage holds activations longest has the late stage that holds them least."""
    return tuple(ranks - 1 - rank if chunk % 2 else rank for chunk in range(chunks) for rank in range(ranks))


def per_rank(placement: Sequence[int], values: Sequence[float]) -> list[float]:
    """Sums a value per stage into a value per rank."""
    totals = [0.0] * (max(placement) + 1)
    for rank, value in zip(placement, values, strict=True):
        totals[rank] += value
    return totals


class Chain:
    """The model's units in order, with running totals so that pricing a stage takes constant time."""

    def __init__(self, units: Sequence[Cost]) -> None:
        self.units = units
        columns = zip(*map(_SUMMED, units), strict=True)
        self._totals = list(zip(*(accumulate(column, initial=0.0) for column in columns), strict=True))

    def costs(self, cuts: Sequence[int]) -> list[Cost]:
        costs = []
        for start, stop in pairwise((0, *cuts, len(self.units))):
            forward, inputs, weights, stored, deferred, once = map(sub, self._totals[stop], self._totals[start])
            latency, sends_early = self.units[stop - 1].latency, self.units[start].sends_early
            costs.append(Cost(forward, inputs, weights, stored, deferred, latency, once, sends_early))
        return costs
