"""The share of a classifier's labels that it predicts."""

from collections.abc import Mapping

import torch

from pipetrain.metrics.metric import Metric, MetricInputs, register


@register
class Accuracy(Metric):
    name = "accuracy"
    sums = ("correct", "counted")
    higher_is_better = True

    def __init__(self, name: str = "accuracy", *, of_tokens: bool = False) -> None:
        """A language model's needs all its logits, so it is taken only on request."""
        self.name, self._of_tokens = name, of_tokens

    def update(self, inputs: MetricInputs) -> Mapping[str, torch.Tensor] | None:
        if inputs.scores is None or inputs.labels is None or not (inputs.is_classifier or self._of_tokens):
            return None
        counted = inputs.labels != inputs.ignore_index
        correct = torch.logical_and(inputs.scores.argmax(1) == inputs.labels, counted)
        return {"correct": correct.sum(), "counted": counted.sum()}

    def compute(self, sums: Mapping[str, float]) -> float | None:
        return sums["correct"] / sums["counted"] if sums["counted"] else None
