"""Names an optimizer's state for checkpoints, in the same way whatever the engine and the mesh."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.errors import RunError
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
    saves: bool
    padding: int = 0  # elements at the end of `weights` that belong to no parameter


class OptimizerState:
    def __init__(self, store: Store, optimizer: Any, pieces: Mapping[str, Piece], *, fused: bool) -> None:
        self._store, self._optimizer, self._pieces, self._fused = store, optimizer, pieces, fused
        groups = optimizer.param_groups if pieces else []
        self._first_groups = [dict(group) for group in groups]
        self._group_of = {tensor: index for index, group in enumerate(groups) for tensor in group["params"]}

    def _shard(self, name: str, item: torch.Tensor) -> Shard:
        piece = self._pieces[name]
        return self._store.shard(name, item.view(-1)[: item.numel() - piece.padding], piece.start)

    def _state(self, piece: Piece) -> dict[str, Any]:
        """With `@key` for what the optimizer has changed in the parameter's group, as some do with the step count."""
        index = self._group_of[piece.weights]
        group, first = self._optimizer.param_groups[index], self._first_groups[index]
        changed = {f"@{key}": item for key, item in group.items() if key != "lr" and item is not first.get(key)}
        return self._optimizer.state.get(piece.weights, {}) | changed

    def shards(self) -> dict[str, Shard]:
        shards = {}
        for name, piece in self._pieces.items():
            for entry, item in self._state(piece).items() if piece.saves else ():
                key = f"optimizer/{name}/{entry}"
                if isinstance(item, torch.Tensor) and item.shape == piece.weights.shape:
                    shards[key] = self._shard(name, item.contiguous())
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
                item = torch.zeros_like(piece.weights, dtype=stored.dtype)
                shards[key] = self._shard(name, item)
            else:
                on_device = self._fused or entry != "step" or self._optimizer.defaults.get("fused")
                item = checkpoint.read(key).to(piece.weights.device if on_device else "cpu")
            group = self._optimizer.param_groups[self._group_of[piece.weights]]
            (group if entry.startswith("@") else self._optimizer.state[piece.weights])[entry.lstrip("@")] = item
        checkpoint.load(shards)
