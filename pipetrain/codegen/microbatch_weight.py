"""Gives each microbatch its loss weight, from the counts that its loss is a mean over."""

import math
import statistics
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pipetrain.codegen.codegen import Function, generate
from pipetrain.ir.program import BoundMicrobatch, Variant
from pipetrain.utils.errors import RefusedError, suggest

_TOLERANCE = 1e-3  # of a microbatch's share of the step
AUXILIARY = 0.1001  # a term whose coefficient is at most a tenth of another's has no say
CHOOSE = "train.loss_weight=samples, or the name of a batch key that holds the weight, such as a mask."


class Count(NamedTuple):
    value: float
    by_shape: bool = False  # it follows from the batch's shapes alone
    line: str = ""  # where the model takes the mean
    guard: float = 0.0  # what the model adds before it divides, as `clamp(min=1)` does to a count of 0


class Counts(NamedTuple):
    """A microbatch's count for each mean that decides its weight."""

    samples: int
    row_shapes: tuple[tuple[int, ...], ...]
    counts: tuple[Count, ...]

    def weight(self, first: "Counts | None" = None) -> float:
        """`first` is a full microbatch that it is weighed against."""
        values = [count.value for count in self.counts]
        if first and first.row_shapes == self.row_shapes and len(first.counts) == len(values):
            # A constant divisor, or a mean over pairs of samples, is no count: a short microbatch goes by its samples.
            share = self.samples / first.samples
            for index, (own, full) in enumerate(zip(self.counts, first.counts)):
                pairs = share * (self.samples - 1) / max(1, first.samples - 1)
                if own.by_shape and any(math.isclose(own.value, full.value * at) for at in (1, share**2, pairs)):
                    values[index] = full.value * share
        return statistics.fmean(values)

    def factor(self, weight: float) -> float:
        """What multiplies the loss to give its sum back. With no count there may still be one, as in a detector."""
        guards = [count.guard for count in self.counts]
        return weight + statistics.fmean(guards) if weight or all(guards) else 0.0

    def stands_alone(self, microbatch_size: int) -> bool:
        """Whether its weight is sure without a look at the step's other microbatches."""
        return len(self.counts) == 1 and not (self.counts[0].by_shape and self.samples < microbatch_size)


class WeightCounter:
    def __init__(self) -> None:
        self._functions: weakref.WeakKeyDictionary[Variant, Function] = weakref.WeakKeyDictionary()

    def __call__(self, microbatch: BoundMicrobatch) -> Counts:
        """A weight that comes late is an estimate for now."""
        variant = microbatch.variant
        if variant.weight is None:
            weight = microbatch.samples if microbatch.weight is None else microbatch.weight
            return Counts(microbatch.samples, (), (Count(weight),))
        if variant not in self._functions:
            self._functions[variant] = generate(variant.weight, "loss weight")
        counts = self._functions[variant](dict(microbatch.values), dict(variant.weight_constants))
        shapes = tuple(item.shape[1:] for item in microbatch.values.values() if isinstance(item, torch.Tensor))
        return Counts(microbatch.samples, shapes, counts)


def given_weight(batch: Mapping[str, Any], name: str) -> float | None:
    """The weight that the batch holds, if `name`, the value of `train.loss_weight`, is one of its keys."""
    if name in ("auto", "samples"):
        return None
    if name not in batch:
        raise RefusedError(f"train.loss_weight: the batch has no '{name}'.{suggest(name, batch)}")
    try:
        weight = float(torch.as_tensor(batch[name], dtype=torch.float64).sum())
    except (TypeError, ValueError) as error:
        raise RefusedError(f"train.loss_weight: the batch's '{name}' is not a number: {error}") from None
    if not 0 <= weight < float("inf"):
        raise RefusedError(f"train.loss_weight: a batch's '{name}' is {weight}; it must be finite and at least 0.")
    return weight


def check_agreement(microbatches: Iterable[Counts]) -> None:
    """Refuses a step whose means would each want other weights. Only microbatches of one size and form are compared."""
    alike: dict[Hashable, list[list[float]]] = {}
    for samples, _, counts in microbatches:
        alike.setdefault((samples, *(count.line for count in counts)), []).append([count.value for count in counts])
    for (_, *lines), rows in alike.items():  # type: ignore[misc]
        columns = [(line, column) for line, column in zip(lines, zip(*rows)) if any(column)]  # type: ignore[has-type]
        shares = [(line, [value / sum(column) for value in column]) for line, column in columns]
        for line, own in shares[1:]:
            if not all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(own, shares[0][1])):
                raise ambiguous([shares[0][0], line])


def ambiguous(lines: Iterable[str]) -> RefusedError:
    places = " and ".join(dict.fromkeys(filter(None, lines))) or "the model"
    return RefusedError(
        f"train.loss_weight: the loss adds up means over different counts (in {places}), so no one weight for each "
        f"microbatch gives the update of the whole batch. Choose one: {CHOOSE}"
    )


# What the planner's counting programs call.


def count(
    factors: Sequence[Any], multipliers: Sequence[Any], by_shape: bool, line: str, guarded: float | None = None
) -> Count:
    value = math.prod(map(float, factors)) / (math.prod(multipliers) or 1)
    if not 0 <= value < math.inf:
        raise RefusedError(
            f"train.loss_weight: the loss is divided by {value} at {line}, which cannot weigh a microbatch. "
            "Set train.loss_weight=samples, or to a batch key that holds the weight."
        )
    return Count(value, by_shape, line, 0.0 if guarded is None else guarded - value)


def guarded(guards: Sequence[tuple[Any, Sequence[Any]]], divisors: Sequence[Any], multipliers: Sequence[Any]) -> float:
    """The count as the model divides by it."""
    counts = [float(guard) / (math.prod(inside) or 1) for guard, inside in guards]
    return math.prod((*counts, *divisors)) / (math.prod(multipliers) or 1)


def labels_counted(target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int) -> float:
    counted = target != ignore_index
    return float(counted.sum() if weight is None else weight[target[counted]].sum())


def picked(mask: torch.Tensor, shape: Sequence[int]) -> int:
    return int(mask.expand(*shape).count_nonzero())
