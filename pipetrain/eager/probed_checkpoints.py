"""The model's own checkpoints as the probe sees them: plain calls that store only their inputs."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from torch import Tensor, nn

from pipetrain.eager.op_effects import may_write_to_all, written_by
from pipetrain.eager.ops import Function, name_of, storage_of, tensors_in
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.user_code import current_place

_OVERWRITES = ("copy_", "fill_", "zero_", "__setitem__")


class ProbedCheckpoints:
    """The `Regions` of one call. While `is_recomputing`, what an op saves is not stored."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._depth = module, 0
        self._made = weakref.WeakValueDictionary[int, Tensor]()  # by id
        self._is_read_first: dict[str, bool] = {}  # for each buffer that the region has used
        self._read: list[tuple[nn.Module, str, Tensor, str]] = []
        self.is_recomputing = False

    @cached_property
    def _buffers(self) -> dict[int, tuple[nn.Module, str, Tensor, str]]:
        """By storage. A norm's second update is made up for."""
        return {
            storage_of(buffer): (member, key, buffer, f"{name}.{key}".lstrip("."))
            for name, member in self._module.named_modules()
            for key, buffer in member.named_buffers(recurse=False)
            if not isinstance(member, torch_private.NormBase) and storage_of(buffer)
        }

    def enter(self) -> None:
        self._depth += 1

    def leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            read, self._read, self._is_read_first, self.is_recomputing = self._read, [], {}, False
            self._made.clear()
            for member, key, buffer, name in read:
                if getattr(member, key, None) is not buffer:
                    _refuse(name)

    def before(self, function: Function) -> None:
        self.is_recomputing = bool(self._depth) and not may_write_to_all(name_of(function), function)

    def after(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> list[Tensor]:
        """The op's tensors that stay in memory until backward."""
        was_recomputing, self.is_recomputing = self.is_recomputing, False
        if not self._depth:
            return []
        tensors, results = tensors_in((args, kwargs)), tensors_in((result,))
        self._check_buffers(name_of(function), tensors, written_by(name_of(function), args, kwargs), results)
        inputs = [tensor for tensor in tensors if was_recomputing and id(tensor) not in self._made]
        self._made.update({id(tensor): tensor for tensor in results if was_recomputing})
        return inputs if results else []

    def _check_buffers(self, op: str, tensors: list[Tensor], written: list[Tensor], results: list[Tensor]) -> None:
        """A second run would begin with another value only where the first reads a buffer and then changes it."""
        changed = set(map(storage_of, tensors[:1] if op == "data.__set__" else written))
        viewed = set(map(storage_of, results))
        for tensor in tensors:
            found = self._buffers.get(storage := storage_of(tensor))
            found = found or next((at for at in self._read if at[2] is tensor), None)  # it may have other memory now
            if found is None or (storage in viewed and storage not in changed):
                continue
            name = found[3]
            if name not in self._is_read_first:
                self._is_read_first[name] = not (storage in changed and op in _OVERWRITES)
                self._read += [found] * self._is_read_first[name]
            if storage in changed and self._is_read_first[name]:
                _refuse(name)


def _refuse(name: str) -> NoReturn:
    raise RefusedError(
        f"{current_place()} reads and changes the buffer {name} inside torch.utils.checkpoint. Plain PyTorch would run "
        "that code a second time during backward, on the changed buffer. Set pipeline.recompute=full instead of "
        "checkpointing in the model."
    )
