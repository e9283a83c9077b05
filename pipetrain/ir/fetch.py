"""The op by which an evaluation hands tensors to the host, for metrics and predictions, and what those tensors are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

_library = torch.library.Library("pipetrain", "FRAGMENT")
_library.define("fetch(Tensor[] tensors) -> ()")
FETCH = torch.ops.pipetrain.fetch.default

MOST_CLASSES = 4096  # above which scores are taken to be a language model's, and too many to fetch

_fetched: list[Tensor] = []


class Problem(StrEnum):
    """What the loss takes the model's scores for."""

    MULTICLASS = "multiclass"  # logits or log-probabilities, with the classes along dimension 1
    MULTILABEL = "multilabel"  # a logit or probability for each label
    REGRESSION = "regression"
    OTHER = "other"


@dataclass(frozen=True)
class FetchSpec:
    problem: Problem
    examples: Mapping[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and type, as first captured
    ignore_index: int = -100
    are_probabilities: bool = False
    labels_key: str | None = None  # of the batch's tensor that the labels are a view of


def take() -> list[Tensor]:
    """What the op has been given since the last call."""
    taken = _fetched.copy()
    _fetched.clear()
    return taken


def _fetch(tensors: Sequence[Tensor]) -> None:
    _fetched.extend(tensor.to("cpu", copy=True) for tensor in tensors)  # later ops may work in place


_library.impl("fetch", _fetch, "CompositeExplicitAutograd")
torch.library.register_fake("pipetrain::fetch", lambda tensors: None, lib=_library)
