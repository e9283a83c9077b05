"""What a metric is, and the registry of those that every evaluation records."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MetricInputs:
    """One microbatch's tensors. `scores` and `labels` are None unless the loss has exactly one cross-entropy."""

    outputs: Mapping[str, torch.Tensor]  # the scalars that `log.outputs` names
    weight: torch.Tensor  # the microbatch's loss weight
    scores: torch.Tensor | None = None  # log-probabilities, with the classes along dimension 1
    labels: torch.Tensor | None = None
    ignore_index: int = -100
    is_classifier: bool = False  # there is one label for each sample
    cross_entropy: torch.Tensor | None = None  # summed over the labels that count; None with class weights


class Metric(ABC):
    """Turns each microbatch into a few sums. They are added up over all microbatches and ranks, and then computed."""

    name: str
    sums: tuple[str, ...]
    higher_is_better: bool | None = None

    @abstractmethod
    def update(self, inputs: MetricInputs) -> Mapping[str, torch.Tensor] | None:
        """A scalar for each of `sums`, or None if the metric does not apply to this model.

        It may be traced, so it must neither change a tensor in place nor read a tensor's value in Python.
        """

    @abstractmethod
    def compute(self, sums: Mapping[str, float]) -> float | None:
        """`sums` also has the microbatches' total loss weight, as "weight". None records nothing."""

    def total(self, name: str) -> str:
        """The name under which one of its sums travels."""
        return f"{self.name}/{name}"


METRICS: dict[str, Metric] = {}


def register(kind: type[Metric]) -> type[Metric]:
    """A class decorator. Evaluations then record the metric as `eval_<name>`, for every model that it applies to."""
    if kind.name in METRICS:
        raise ValueError(f"There is a metric named {kind.name} already.")
    METRICS[kind.name] = kind()
    return kind
