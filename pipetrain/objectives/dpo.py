"""`objective=dpo`: direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from pipetrain.data.dataset import IGNORED
from pipetrain.objectives.model_loss import accepts, field
from pipetrain.utils.errors import RefusedError


class Dpo:
    dropout = False

    def __init__(self, beta: float, reference: str | None) -> None:
        self.beta, self.frozen_models = beta, {"reference": reference}

    def __call__(self, model: nn.Module, batch: Mapping[str, Any], reference: nn.Module) -> dict[str, torch.Tensor]:
        # Token by token, as the difference of two long sums would have few digits left.
        log_ratios = token_log_probs(model, batch) - token_log_probs(reference, batch)
        chosen, rejected = (self.beta * log_ratios.sum(1)).view(2, -1)
        margin = chosen - rejected
        return {
            "loss": -functional.logsigmoid(margin).mean(),
            "reward_margin": margin.mean(),
            "reward_accuracy": (margin > 0).float().mean(),
            "reward_chosen": chosen.mean(),
            "reward_rejected": rejected.mean(),
        }


def check_pairs(batch: Mapping[str, Any], samples: int) -> None:
    """A collate function of the user's own may not have laid them out."""
    labels = batch.get("labels")
    if not (isinstance(labels, torch.Tensor) and labels.dim() == 2 and len(labels) == 2 * samples):
        found = f"has labels of shape {list(labels.shape)}" if isinstance(labels, torch.Tensor) else "has no labels"
        raise RefusedError(
            f"objective=dpo needs two rows of labels for each pair: all the chosen rows, then all the rejected ones. "
            f"A microbatch of {samples} {found}. Use data=preference, or lay the rows out so in data.collate."
        )


def token_log_probs(model: nn.Module, batch: Mapping[str, Any]) -> torch.Tensor:
    """For each row and position, the log-probability of the label that is predicted there, or 0 if none counts."""
    labels = batch["labels"]
    output = model(**{key: item for key, item in batch.items() if key != "labels" or accepts(model, key)})
    logits = output if isinstance(output, torch.Tensor) else field(output, "logits")
    if not (isinstance(logits, torch.Tensor) and logits.shape[:-1] == labels.shape):
        raise RefusedError(
            "The objective needs the model's logits for each row and position of `labels`. Return them, alone or as "
            "`logits` beside the loss."
        )
    if not _is_encoder_decoder(model):
        labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)  # the logits stay whole, so the head is fused
    losses = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return -losses.view(labels.shape)


def _is_encoder_decoder(model: nn.Module) -> bool:
    """A causal model may hold only the encoder of one, such as Whisper's, with the config of the whole."""
    wholes = (part for part in model.modules() if part is model or hasattr(part, "decoder"))
    return any(getattr(getattr(part, "config", None), "is_encoder_decoder", False) for part in wholes)
