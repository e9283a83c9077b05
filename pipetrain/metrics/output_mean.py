"""`log.outputs`: a scalar that the model returns, averaged over the microbatches as the loss is."""

import math
from collections.abc import Mapping

import torch

from pipetrain.metrics.metric import Metric, MetricInputs


class OutputMean(Metric):
    sums = ("weighted",)

    def __init__(self, name: str) -> None:
        self.name = name

    def update(self, inputs: MetricInputs) -> Mapping[str, torch.Tensor]:
        # A mean over no labels is NaN, and must add nothing.
        return {"weighted": (inputs.outputs[self.name] * inputs.weight).masked_fill(inputs.weight == 0, 0)}

    def compute(self, sums: Mapping[str, float]) -> float:
        return sums["weighted"] / (sums["weight"] or math.nan)
