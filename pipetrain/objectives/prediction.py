"""What `pipetrain predict` runs in place of the objective: the model alone, with or without labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from pipetrain.objectives.model_loss import ModelLoss, is_scalar


@dataclass(frozen=True)
class Prediction:
    """The loss is kept where there is one, as it shows what the model's scores mean."""

    own_loss: ModelLoss

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
        own = self.own_loss
        if own.loss is not None and own.target_key not in batch:
            own, batch = replace(own, loss=lambda *_: None), {**batch, own.target_key: None}
        output, loss = own.run(model, batch)
        loss = loss if is_scalar(loss) and loss.dim() == 0 else None  # a bare tensor may be predictions
        tensors = own.tensors(output, loss, batch)
        device = next((tensor.device for tensor in tensors.values()), None)
        return tensors | {"loss": torch.zeros((), device=device) if loss is None else loss}
