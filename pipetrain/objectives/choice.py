"""From the config to the objective function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pipetrain.config import instantiate
from pipetrain.config.schema import Config, ObjectiveConfig, Target
from pipetrain.objectives.distill import Distill
from pipetrain.objectives.dpo import Dpo
from pipetrain.objectives.model_loss import ModelLoss
from pipetrain.objectives.prediction import Prediction
from pipetrain.utils.errors import RefusedError


def choose_function(
    config: Config, device: torch.device, *, predicts: bool = False
) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
    """The function, and the part of it that is the user's code."""
    objective = ObjectiveConfig() if predicts else config.objective
    if objective.target is not None:
        own = _build("objective", objective.target, "objective(model, batch)", device)
        return own, own
    if objective.kind == "dpo":
        return Dpo(objective.beta, objective.reference), None
    loss = _build("loss", config.loss.target, "loss(output, target)", device) if config.loss.target else None
    keys = config.loss.target_key, config.train.loss_weight
    model_loss = ModelLoss(loss, *keys, config.log.outputs, gives_tensors=bool(config.log.metrics))
    if predicts:
        return Prediction(model_loss), loss
    if objective.teacher is not None:
        return Distill(model_loss, objective.teacher, objective.temperature, objective.alpha), loss
    return model_loss, loss


def _build(key: str, target: Target, form: str, device: torch.device) -> Callable[..., Any]:
    try:
        built = instantiate.build(key, target)
    except RefusedError as error:
        if not (isinstance(error.__cause__, TypeError) and "required positional" in str(error)):
            raise
        raise RefusedError(f"{error}. If it is itself the {form}, add +{key}._partial_=true.") from error.__cause__
    if not callable(built):
        raise RefusedError(f"{key}._target_ built a {type(built).__name__}, not a callable {form}.")
    if isinstance(built, nn.Module):
        if any(parameter.requires_grad for parameter in built.parameters()):
            raise RefusedError(f"{key}._target_ has parameters, which would not be trained. Make it part of the model.")
        built.to(device)
    return built
