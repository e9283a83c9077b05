"""What autograd saves for backward, kept safe from the later microbatches that run before it."""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pipetrain.eager.ops import Function, form_of, storage_of
from pipetrain.eager.quantized import QuantizedWeights
from pipetrain.eager.recompute import Recomputation
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError


class SavedTensors:
    """Of one call. `may_change` tells the storages of the model's state, which its next call may write to.

    Autograd gets an alias of each tensor, so a tensor's own life shows whether Python still holds it.
    """

    def __init__(
        self, may_change: Callable[[int], bool], recomputation: Recomputation, quantized: QuantizedWeights
    ) -> None:
        self._may_change, self._recomputation, self._quantized = may_change, recomputation, quantized
        self._of_state: list[list[Any]] = []  # or of what may have become state by the end of the call

    def hooks(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def run(self, name: str, tensors: list[Tensor], function: Function, args: Any, kwargs: Any) -> Any:
        """Runs an op of the stage."""
        call = self._quantized.around(name, tensors, function)
        if self._recomputation.is_active:
            return self._recomputation.run(name, tensors, function, args, kwargs, call)
        return call(*args, **kwargs)

    def _pack(self, tensor: Tensor) -> list[Any] | Callable[[], Tensor]:
        with torch_private.DisableTorchFunction():
            if remake := self._recomputation.pack(tensor) or self._quantized.pack(tensor):
                return remake
            saved = [tensor.detach(), torch_private.version(tensor)]
            if not tensor.requires_grad or self._may_change(storage_of(tensor)):
                self._of_state.append(saved)
        return saved

    def finish(self, kept: Container[int] = ()) -> None:
        """At the end of the call, where a plain loop would run backward.

        `kept` has the storages that the call made and Python may still hold, which are state from now on.
        """

        def is_state(storage: int) -> bool:
            return storage in kept or self._may_change(storage)

        self._recomputation.finish(is_state)
        copies: dict[Any, Tensor] = {}  # every layer may save the same mask
        for saved in self._of_state:
            tensor, version = saved
            if is_state(storage := storage_of(tensor)) and torch_private.version(tensor) == version:
                if (form := (storage, *form_of(tensor))) not in copies:
                    copies[form] = tensor.clone()
                saved[:] = copies[form], torch_private.version(copies[form])
        self._of_state, self._may_change = [], bool  # autograd holds this object until backward


def _unpack(saved: list[Any] | Callable[[], Tensor]) -> Tensor:
    with torch_private.DisableTorchFunction():
        if callable(saved):
            return saved()
        tensor, version = saved
        if torch_private.version(tensor) != version:  # autograd's own check, which hooks switch off
            raise RefusedError(
                f"The model changes a {tensor.dtype}{list(tensor.shape)} in place that backward still needs. Change a "
                "clone of it. If a later call changes it, keep it in a buffer (register_buffer)."
            )
    return tensor
