"""`objective=model`: the model's own loss, or that of `loss._target_`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pipetrain.utils.errors import RefusedError, suggest

# Beside the scalars, an evaluation's results may have the tensors that the model returned, and the batch's target.
RETURNED, TARGET = "tensor.returned.", "tensor.target"


@dataclass(frozen=True)
class ModelLoss:
    loss: Callable[..., Any] | None
    target_key: str
    weight_key: str
    outputs: Sequence[str]
    gives_tensors: bool = False

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
        output, loss = self.run(model, batch)
        if not is_scalar(loss):
            raise RefusedError(
                f"The {'model' if self.loss is None else 'loss function'} returned {described(loss)}, given a batch of "
                f"{', '.join(batch)}. Return a scalar loss, or set loss._target_ for a model that returns predictions."
            )
        results = {name: field(output, name) for name in self.outputs}
        for name in (name for name, scalar in results.items() if not is_scalar(scalar)):
            known = output if isinstance(output, Mapping) else getattr(output, "__dict__", ())
            raise RefusedError(f"log.outputs: the model returns no scalar tensor '{name}'.{suggest(name, known)}")
        tensors = self.tensors(output, loss, batch) if self.gives_tensors and not torch.is_grad_enabled() else {}
        return results | tensors | {"loss": loss}

    def tensors(self, output: Any, loss: Any, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if isinstance(output, torch.Tensor):
            output = {"output": output}
        elif isinstance(output, tuple | list):
            output = dict(zip(getattr(output, "_fields", (f"output_{at}" for at in range(len(output)))), output))
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        found = {f"{RETURNED}{name}": item for name, item in fields.items() if name != "loss" and item is not loss}
        found[TARGET] = batch.get(self.target_key)
        return {name: item for name, item in found.items() if isinstance(item, torch.Tensor)}

    def run(self, model: nn.Module, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        """The model's output, and what should be its loss."""
        inputs = dict(batch)
        if self.weight_key not in ("auto", "samples") and not accepts(model, self.weight_key):
            inputs.pop(self.weight_key, None)
        if self.loss is None:
            output = model(**inputs)
            loss = output if isinstance(output, torch.Tensor) else field(output, "loss")
        else:
            if (key := self.target_key) not in inputs:
                raise RefusedError(f"loss.target_key: the batch has no '{key}'.{suggest(key, batch)}")
            target = inputs.pop(key)
            output = model(*inputs.values()) if len(inputs) == 1 else model(**inputs)
            loss = self.loss(output, target)
        return output, loss


def field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def is_scalar(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.numel() == 1


def described(item: Any) -> str:
    return f"a tensor of shape {list(item.shape)}" if isinstance(item, torch.Tensor) else "no loss"


def accepts(module: nn.Module, name: str) -> bool:
    declared = inspect.signature(module.forward).parameters
    return name in declared or any(item.kind is item.VAR_KEYWORD for item in declared.values())
