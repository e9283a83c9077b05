"""Where the model is cut, where its stages live, and the order of their compute jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pipetrain.ir.plan import Cost, Job

Cuts = tuple[int, ...]  # the index of the first unit of each stage after the first
Order = tuple[tuple[Job, ...], ...]  # per pipeline rank


@dataclass(frozen=True)
class Layout:
    schedule: str
    cuts: Cuts
    placement: tuple[int, ...]  # the pipeline rank of each stage
    order: Order  # compute jobs only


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
        rows = [
            (
                unit.forward,
                unit.backward_input,
                unit.backward_weight,
                unit.activation_bytes,
                unit.deferred_bytes,
                unit.once,
            )
            for unit in units
        ]
        self._totals = list(zip(*(accumulate(column, initial=0.0) for column in zip(*rows, strict=True)), strict=True))

    def costs(self, cuts: Sequence[int]) -> list[Cost]:
        costs = []
        for start, stop in pairwise((0, *cuts, len(self.units))):
            low, high = self._totals[start], self._totals[stop]
            costs.append(
                Cost(
                    forward=high[0] - low[0],
                    backward_input=high[1] - low[1],
                    backward_weight=high[2] - low[2],
                    activation_bytes=high[3] - low[3],
                    deferred_bytes=high[4] - low[4],
                    latency=self.units[stop - 1].latency,
                    once=high[5] - low[5],
                    sends_early=self.units[start].sends_early,
                )
            )
        return costs


def stage_costs(units: Sequence[Cost], cuts: Sequence[int]) -> list[Cost]:
    return Chain(units).costs(cuts)
