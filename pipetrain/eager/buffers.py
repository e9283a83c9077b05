"""A model may assign a new tensor to a buffer, whose memory is the one that checkpoints read and replicas share."""

from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.eager.placeholder import Placeholder
from pipetrain.models.python_state.labels import Labels
from pipetrain.utils.errors import RefusedError


class Buffers:
    """Those that the model was built with."""

    def __init__(self, module: nn.Module) -> None:
        self._slots = [
            (f"{prefix}.{key}".lstrip("."), member, key, tensor)
            for prefix, member in module.named_modules()
            for key, tensor in member._buffers.items()
            if tensor is not None
        ]
        self.tensors = dict(module.named_buffers())
        self.assigned: set[int] = set()  # by id

    @torch.no_grad()
    def store_assigned(self, labels: Labels) -> None:
        """Moves each new value into its buffer. One of another shape is plain state, if no export holds it."""
        moves: list[tuple[nn.Module, Tensor, Tensor]] = []
        for name, member, key, original in self._slots:
            if (now := member._buffers.get(key)) is original:
                continue
            if now is not None and (now.shape, now.dtype) == (original.shape, original.dtype):
                member._buffers[key] = original
                self.assigned.add(id(original))
                moves += [(member, original, now.clone())] if type(now) is not Placeholder else []
            elif key not in member._non_persistent_buffers_set and type(now) is not Placeholder:
                raise RefusedError(
                    f"{labels.place(name)} changes the shape or type of the buffer {name}, which the model's file "
                    "holds. Give it its final form at first, or register it with persistent=False."
                )
        for member, original, new in moves:
            _keep_old_value(member, original)
            if original.untyped_storage().nbytes() >= original.nbytes:  # otherwise another stage holds it
                original.data.copy_(new)
                torch.autograd.graph.increment_version(original)  # or its checksum would stay that of the old values


def _keep_old_value(member: nn.Module, original: Tensor) -> None:
    """For a module that has set it aside, as in `self.previous, self.mean = self.mean, new`."""
    tables: list[Any] = [vars(member), *(item for item in vars(member).values() if type(item) is list)]
    for table in tables:
        for key, item in table.items() if type(table) is dict else enumerate(table):
            if item is original:
                table[key] = original.clone()
