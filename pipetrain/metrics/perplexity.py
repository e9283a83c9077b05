"""Perplexity, from the loss's own cross-entropy, so that no logits are kept or gathered for it."""

import math
from collections.abc import Mapping

import torch

from pipetrain.metrics.metric import Metric, MetricInputs


class Perplexity(Metric):
    sums = ("entropy", "counted")
    higher_is_better = False

    def __init__(self, name: str) -> None:
        self.name = name

    def update(self, inputs: MetricInputs) -> Mapping[str, torch.Tensor] | None:
        if inputs.cross_entropy is None or inputs.labels is None:
            return None
        return {"entropy": inputs.cross_entropy, "counted": (inputs.labels != inputs.ignore_index).sum()}

    def compute(self, sums: Mapping[str, float]) -> float:
        return torch.tensor(sums["entropy"] / (sums["counted"] or math.nan), dtype=torch.float64).exp().item()
