"""What autograd saves for backward, kept safe from the later microbatches that run before it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pipetrain.eager.ops import storage_of
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError


class SavedTensors:
    """Of one call. `may_change` tells the storages of the model's state, which its next call may write to.

    Autograd gets an alias of each tensor, so a tensor's own life shows whether Python still holds it.
    """

    def __init__(self, may_change: Callable[[int], bool]) -> None:
        self._may_change = may_change
        self._of_state: list[list[Any]] = []

    def hooks(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def _pack(self, tensor: Tensor) -> list[Any]:
        with torch_private.DisableTorchFunction():
            saved = [tensor.detach(), torch_private.version(tensor)]
            if self._may_change(storage_of(tensor)):
                self._of_state.append(saved)
        return saved

    def finish(self) -> None:
        """At the end of the call, where a plain loop would run backward."""
        for saved in self._of_state:
            if torch_private.version(saved[0]) == saved[1]:
                saved[:] = (copy := saved[0].clone()), torch_private.version(copy)
        self._of_state, self._may_change = [], bool  # autograd holds this object until backward


def _unpack(saved: list[Any]) -> Tensor:
    tensor, version = saved
    with torch_private.DisableTorchFunction():
        if torch_private.version(tensor) != version:  # autograd's own check, which hooks switch off
            raise RefusedError(
                f"The model changes a {tensor.dtype}{list(tensor.shape)} in place that backward still needs. Change a "
                "clone of it. If a later call changes it, keep it in a buffer (register_buffer)."
            )
    return tensor
