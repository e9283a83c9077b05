"""Runs any torch optimizer on this rank's parts of the flat buffers."""

from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch

from pipetrain import targets
from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError
from pipetrain.runtime.optimizer_state import OptimizerState, Piece
from pipetrain.runtime.store import Store
from pipetrain.shard import Shard


def build_optimizer(config: Config, parameters: Any, **extra: Any) -> torch.optim.Optimizer:
    optimizer = targets.build("optim", config.optim.target, parameters, **extra)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise RefusedError(f"optim._target_ built a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    return optimizer


def inspect_optimizer(config: Config) -> tuple[float, bool]:
    """Its learning rate, and whether it may be built with `fused=True`."""
    sample = build_optimizer(config, [torch.zeros(2, 2, requires_grad=True)])
    is_adam = type(sample) in (torch.optim.Adam, torch.optim.AdamW)
    is_chosen = {"fused", "foreach", "differentiable"} & set(config.optim.target)
    return float(sample.param_groups[0].get("lr") or 0.0), is_adam and not is_chosen


def parameter_groups(config: Config, tensors: list[tuple[torch.Tensor, int]]) -> list[dict[str, Any]]:
    """`tensors` pairs each with the number of dimensions of the parameter that it is part of."""
    exempt = [tensor for tensor, dimensions in tensors if config.train.decay == "matrices" and dimensions < 2]
    decayed = [tensor for tensor, dimensions in tensors if config.train.decay == "all" or dimensions >= 2]
    return [group for group in ({"params": decayed}, {"params": exempt, "weight_decay": 0.0}) if group["params"]]


class NativeOptimizer:
    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store = config, store
        self._pieces: dict[str, Piece] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._gradients: dict[str, torch.Tensor] = {}
        for bucket in store.buckets.values():
            for name, start, weights, gradient in bucket.pieces():
                parameter = weights.detach().requires_grad_()
                self._pieces[name] = Piece(start, parameter, store.speaks_for(name, split=bucket.split))
                self._weights[name], self._gradients[name] = weights, gradient
        self.peak_lr, can_fuse = inspect_optimizer(config)
        # The fused kernel also unscales and clips, in the same pass over memory.
        self._fused = can_fuse and not any(piece.weights.is_complex() for piece in self._pieces.values())

    @cached_property
    def _built(self) -> tuple[Any, OptimizerState]:
        """Made at first use, when the weights are set, because a constructor may copy them."""
        config, store = self._config, self._store
        tensors = [(piece.weights, len(store.holdings[name].shape)) for name, piece in self._pieces.items()]
        extra = {"fused": True} if self._fused else {}
        optimizer = build_optimizer(config, parameter_groups(config, tensors), **extra) if tensors else None
        return optimizer, OptimizerState(store, optimizer, self._pieces, fused=self._fused)

    def step(self, lr: float, divisor: float, trained: Container[str]) -> None:
        """Updates with the gradients divided by `divisor`. What is not in `trained` had none, and is left alone."""
        optimizer, is_custom = self._built[0], self._config.optim.kind == "custom"
        if optimizer is None:
            return
        for name, piece in self._pieces.items():
            gradient = self._gradients[name].detach() if is_custom else self._gradients[name]
            piece.weights.grad = gradient if name in trained else None
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = lr
        if self._fused:
            device = piece.weights.device
            optimizer.grad_scale = None if divisor == 1 else torch.full((), divisor, device=device)
        elif divisor != 1:
            for bucket in self._store.buckets.values():
                bucket.owned_gradients.div_(divisor)
        optimizer.step()
        if is_custom:
            self._reclaim(optimizer)

    def _reclaim(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer may assign to `.data`, or keep a gradient uncopied, as if that memory were never used again."""
        for name, piece in self._pieces.items():
            weights, state = self._weights[name], optimizer.state.get(piece.weights, {})
            has_moved = piece.weights.data_ptr() != weights.data_ptr()
            reused = {self._gradients[name].data_ptr(), weights.data_ptr() if has_moved else None}
            for entry, item in state.items():
                if isinstance(item, torch.Tensor) and item.data_ptr() in reused:
                    state[entry] = item.clone()
            if has_moved:
                piece.weights.data = weights.copy_(piece.weights.detach())

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def state_shards(self) -> dict[str, Shard]:
        return self._built[1].shards()

    def load(self, checkpoint: Checkpoint) -> None:
        self._built[1].load(checkpoint)
