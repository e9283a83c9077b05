"""Guesses a microbatch's loss weight from its batch, as backward starts before eager stages know the step's total.

The update divides the guess out again. A good one lets fp16 and gradient hooks see the values that a plain loop would.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipetrain.ir.batch import FlatBatch, describe

_LEAST = 1e-6  # for each sample. A microbatch that is guessed to weigh nothing must run all the same
_COUNTS: dict[str, Callable[[Tensor], int]] = {
    "labels": lambda tensor: int((tensor.long() != -100).sum()),
    "shifted labels": lambda tensor: int((tensor[..., 1:].long() != -100).sum()),
    "mask": lambda tensor: int(tensor.count_nonzero()),
    "shifted mask": lambda tensor: int(tensor[..., 1:].count_nonzero()),
}


class WeightGuess(NamedTuple):
    """A multiple of something that is counted in the batch's tensor `key`, or else of the samples."""

    factor: float = 1.0
    key: str = ""
    kind: str = ""

    def of(self, batch: FlatBatch) -> float:
        tensor = _countable(batch).get(self.key)
        count = batch.samples if tensor is None else _COUNTS[self.kind](tensor)
        return self.factor * max(count, _LEAST * batch.samples)


def fit_guess(weighed: Sequence[tuple[FlatBatch, float]]) -> WeightGuess:
    """The one that comes nearest to these batches' weights."""
    if not 0 < (total := sum(weight for _, weight in weighed)) < math.inf:
        return WeightGuess()
    keys = sorted(_countable(weighed[0][0]), key=lambda key: "label" not in key)
    guesses = [WeightGuess(), *(WeightGuess(1.0, key, kind) for key in keys for kind in _COUNTS)]
    fitted = (at._replace(factor=total / sum(at.of(batch) for batch, _ in weighed)) for at in guesses)

    def misfit(guess: WeightGuess) -> tuple[float, bool]:
        """Of those that fit alike, one that is the weight itself is likelier to go on fitting."""
        error = sum(abs(guess.of(batch) - weight) for batch, weight in weighed) / total
        return round(error, 4), not math.isclose(guess.factor, 1, rel_tol=1e-4)

    return min(fitted, key=misfit)


def _countable(batch: FlatBatch) -> dict[str, Tensor]:
    tensors = ((describe(path), tensor) for path, tensor in batch.tensors.items() if len(path) == 1)
    return {key: at for key, at in tensors if 0 < at.dim() <= 3 and at.layout is torch.strided and not at.is_complex()}
