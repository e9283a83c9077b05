"""The reference for `pipetrain check`: the whole model in one process, with eager autograd and no planner."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from pipetrain.config.schema import Config
from pipetrain.data import Data, loader
from pipetrain.models import build_whole
from pipetrain.models.objective import Objective
from pipetrain.planner.batch import rebuild
from pipetrain.runtime.optimizer import build_optimizer, parameter_groups
from pipetrain.torch_private import TorchDispatchMode

aten = torch.ops.aten

Tensors = Mapping[str, torch.Tensor]


class _Denominators(TorchDispatchMode):
    """Notes what each mean cross-entropy divides by."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[float] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
            scores, target, weight, reduction, ignore_index = args
            if reduction == 1 and scores.requires_grad:
                counted = target[target != ignore_index]
                self.found.append(len(counted) if weight is None else float(weight[counted].sum()))
        return result


class PlainLoop:
    def __init__(self, config: Config, data: Data, device: torch.device, replicas: int) -> None:
        self._config, self._device, self._replicas = config, device, replicas
        self._model = build_whole(config, data.facts).to(device)
        self._trained = {name: tensor for name, tensor in self._model.named_parameters() if tensor.requires_grad}
        groups = parameter_groups(config, [(tensor, tensor.dim()) for tensor in self._trained.values()])
        self._optimizer = build_optimizer(config, groups)
        self._batches = loader.train_batches(data, config, 0, 1, loader.Position())
        self._microbatches: Any = ()

    def tensors(self) -> dict[str, torch.Tensor]:
        named = (*self._model.named_parameters(), *self._model.named_buffers())
        return {name: tensor.detach() for name, tensor in named}

    def load(self, tensors: Tensors) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors.get(name, tensor))

    def next_gradients(self, scale: float) -> tuple[float, Tensors]:
        self._microbatches = next(self._batches).microbatches
        return self._gradients(self._config, scale)

    def repeat_rounded_otherwise(self, start: Tensors, scale: float) -> Tensors:
        """The same step's gradients in fp32, under a scale that changes the last digits."""
        now = self._buffers()
        self.load(start)
        config = dataclasses.replace(self._config, amp=dataclasses.replace(self._config.amp, kind="fp32"))
        gradients = self._gradients(config, scale * 0.7)[1]
        self.load(now)
        return gradients

    def _gradients(self, config: Config, scale: float) -> tuple[float, Tensors]:
        objective = Objective(self._model, config, self._device, dropout=False)
        self._model.zero_grad()
        loss_sum = total = 0.0
        weights = [self._weigh(objective, microbatch) for microbatch in self._microbatches]
        for microbatch, weight in zip(self._microbatches, weights):
            if weight:
                kept = self._buffers() if microbatch.index % self._replicas else {}  # statistics are replica 0's
                loss = objective(self._on_device(microbatch.batch))["loss"]
                (loss.float() * (scale * weight / sum(weights))).backward()
                loss_sum, total = loss_sum + loss.item() * weight, total + weight
                self.load(kept)
        gradients = {name: at.grad / scale for name, at in self._trained.items() if at.grad is not None}
        return loss_sum / total if total else math.nan, gradients

    def _buffers(self) -> Tensors:
        return {name: buffer.clone() for name, buffer in self._model.named_buffers()}

    def _on_device(self, batch: Mapping[str, Any]) -> Any:
        return rebuild(batch, lambda _, leaf: leaf.to(self._device, copy=True) if torch.is_tensor(leaf) else leaf)

    def _weigh(self, objective: Objective, microbatch: loader.Microbatch) -> float:
        choice = self._config.train.loss_weight
        if choice == "samples":
            return microbatch.samples
        if choice != "auto":
            return float(torch.as_tensor(microbatch.batch[choice], dtype=torch.float64).sum())
        kept = self._buffers()
        with _Denominators() as denominators:
            objective(self._on_device(microbatch.batch))
        self.load(kept)
        return denominators.found[0] if len(denominators.found) == 1 else microbatch.samples

    def update(self, gradients: Tensors, lr: float) -> None:
        for name, parameter in self._trained.items():
            parameter.grad = gradients[name].clone() if name in gradients else None
        if self._config.train.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._trained.values(), self._config.train.clip_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
