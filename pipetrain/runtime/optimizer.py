"""Runs any torch optimizer on this rank's parts of the flat buffers, and names its state for checkpoints."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch

from pipetrain import targets
from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError, RunError
from pipetrain.runtime.store import Store
from pipetrain.shard import Shard

# State that is a Python number is stored as a tensor, with its type after the key.
_NUMBERS: dict[str, tuple[type, torch.dtype]] = {
    "int": (int, torch.int64),
    "float": (float, torch.float64),
    "bool": (bool, torch.bool),
}


class Piece(NamedTuple):
    start: int
    weights: torch.Tensor
    gradient: torch.Tensor
    saves: bool


def build_optimizer(config: Config, parameters: Any, **extra: Any) -> torch.optim.Optimizer:
    optimizer = targets.build("optim", config.optim.target, parameters, **extra)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise RefusedError(f"optim._target_ built a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    return optimizer


def parameter_groups(config: Config, tensors: list[tuple[torch.Tensor, int]]) -> list[dict[str, Any]]:
    """`tensors` pairs each with the number of dimensions of the parameter that it is part of."""
    exempt = [tensor for tensor, dimensions in tensors if config.train.decay == "matrices" and dimensions < 2]
    decayed = [tensor for tensor, dimensions in tensors if config.train.decay == "all" or dimensions >= 2]
    return [group for group in ({"params": decayed}, {"params": exempt, "weight_decay": 0.0}) if group["params"]]


class NativeOptimizer:
    def __init__(self, config: Config, store: Store) -> None:
        self._store = store
        self._pieces = {
            name: Piece(start, weights, gradient, store.speaks_for(name, split=bucket.split))
            for bucket in store.buckets.values()
            for name, start, weights, gradient in bucket.pieces()
        }
        sample = build_optimizer(config, [torch.zeros(2, 2, requires_grad=True)])
        self.peak_lr = float(sample.param_groups[0].get("lr") or 0.0)
        # The fused kernel also unscales and clips, in the same pass over memory.
        self._fused = (
            type(sample) in (torch.optim.Adam, torch.optim.AdamW)
            and not {"fused", "foreach", "differentiable"} & set(config.optim.target)
            and not any(piece.weights.is_complex() for piece in self._pieces.values())
        )
        tensors = [(piece.weights, len(store.holdings[name].shape)) for name, piece in self._pieces.items()]
        extra = {"fused": True} if self._fused else {}
        self._optimizer: Any = build_optimizer(config, parameter_groups(config, tensors), **extra) if tensors else None
        groups = self._optimizer.param_groups if tensors else []
        self._first_groups = [dict(group) for group in groups]
        self._group_of = {tensor: index for index, group in enumerate(groups) for tensor in group["params"]}

    def step(self, lr: float, divisor: float, trained: Container[str]) -> None:
        """Updates with the gradients divided by `divisor`. What is not in `trained` had none, and is left alone."""
        if self._optimizer is None:
            return
        for name, piece in self._pieces.items():
            piece.weights.grad = piece.gradient if name in trained else None
        for group in self._optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = lr
        if self._fused:
            device = piece.weights.device
            self._optimizer.grad_scale = None if divisor == 1 else torch.full((), divisor, device=device)
        elif divisor != 1:
            for bucket in self._store.buckets.values():
                bucket.owned_gradients.div_(divisor)
        self._optimizer.step()

    def _state(self, piece: Piece) -> dict[str, Any]:
        """With `@key` for what the optimizer has changed in the parameter's group, as some do with the step count."""
        index = self._group_of[piece.weights]
        group, first = self._optimizer.param_groups[index], self._first_groups[index]
        changed = {f"@{key}": item for key, item in group.items() if key != "lr" and item is not first.get(key)}
        return self._optimizer.state.get(piece.weights, {}) | changed

    def state_shards(self) -> dict[str, Shard]:
        shards = {}
        for name, piece in self._pieces.items():
            for entry, item in self._state(piece).items() if piece.saves else ():
                key = f"optimizer/{name}/{entry}"
                if isinstance(item, torch.Tensor) and item.shape == piece.weights.shape:
                    shards[key] = self._store.shard(name, item.contiguous(), piece.start)
                elif item is None or piece.start or any(self._store.shard(name, piece.weights).offsets):
                    continue  # the parameter's first piece saves what all its pieces share, such as the step count
                elif isinstance(item, torch.Tensor):
                    shards[key] = Shard.whole(item.contiguous())
                elif (kind := type(item).__name__) in _NUMBERS:
                    shards[f"{key}:{kind}"] = Shard.whole(torch.tensor(item, dtype=_NUMBERS[kind][1]))
                else:
                    raise RunError(f"The optimizer's '{entry}' is a {kind}; a checkpoint holds tensors and numbers.")
        return shards

    def load(self, checkpoint: Checkpoint) -> None:
        shards = {}
        for key, stored in checkpoint.tensors.items():
            name, _, entry = key.removeprefix("optimizer/").rpartition("/")
            if not key.startswith("optimizer/") or name not in self._pieces:
                continue
            piece, (entry, _, kind) = self._pieces[name], entry.partition(":")
            if kind:
                item = _NUMBERS[kind][0](checkpoint.read(key))
            elif tuple(stored.shape) == self._store.holdings[name].shape and entry != "step":
                item = torch.empty_like(piece.weights, dtype=stored.dtype)
                shards[key] = self._store.shard(name, item, piece.start)
            else:
                on_device = self._fused or entry != "step" or self._optimizer.defaults.get("fused")
                item = checkpoint.read(key).to(piece.weights.device if on_device else "cpu")
            group = self._optimizer.param_groups[self._group_of[piece.weights]]
            (group if entry.startswith("@") else self._optimizer.state[piece.weights])[entry.lstrip("@")] = item
        checkpoint.load(shards)
