"""From the tensors that a microbatch fetches to the predictions and targets that torchmetrics takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain.ir.fetch import FetchSpec, Problem


def predictions_and_targets(spec: FetchSpec, fetched: Mapping[str, Tensor], batch: Mapping[str, Any]) -> list[Tensor]:
    """A classifier's are probabilities: torchmetrics would guess for each batch whether it has been given logits."""
    scores, labels = fetched["scores"], fetched["labels"]
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) if scores.is_floating_point() else scores
    if spec.problem is Problem.MULTICLASS:
        scores = scores.movedim(1, -1).flatten(0, -2) if scores.dim() > 1 else scores[None]
        counted = labels.flatten() != spec.ignore_index
        return [scores[counted].softmax(1), labels.flatten()[counted].long()]
    if spec.problem is Problem.OTHER:
        return [scores, labels]
    # A model may have squeezed them, which takes the rows' dimension from a microbatch of one sample.
    shape = batch[spec.labels_key].shape if spec.labels_key else labels.shape
    scores, labels = (torch.atleast_1d(at.reshape(shape)) for at in (scores, labels))
    if scores.dim() == 2:
        scores, labels = scores.squeeze(1), labels.squeeze(1)
    if spec.problem is Problem.REGRESSION:
        return [scores, labels.to(scores.dtype)]
    return [scores if spec.are_probabilities else scores.sigmoid(), (labels > 0.5).long()]


def made_up(spec: FetchSpec, generator: torch.Generator) -> dict[str, Tensor]:
    """Tensors like a microbatch's, to try a metric on before any training."""
    tensors = {name: torch.rand(shape, generator=generator) for name, (shape, _) in spec.examples.items()}
    if spec.problem is Problem.MULTICLASS:
        tensors["labels"] *= tensors["scores"].shape[min(1, tensors["scores"].dim() - 1)]
    return {name: tensors[name].to(dtype) for name, (_, dtype) in spec.examples.items()}
