"""Calls that run in plain PyTorch but that torch cannot trace as they stand."""

import builtins
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import constrain_range

from pipetrain.ir.nodes import SYMBOLIC
from pipetrain.utils.torch_private import FakeTensor, FunctionalTensor, FunctionalTensorMode, is_storing_gradient
from pipetrain.utils.user_code import is_users

aten = torch.ops.aten

_DEVICE = torch.ops.prim.device.default
_PLAIN_NUMBERS: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_MAKING = (torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn)
_SIZING = (Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.reshape, Tensor.expand, Tensor.repeat)


def sizes_as_numbers() -> AbstractContextManager[Any]:
    """Within it, the model's `isinstance(size, int)` holds for a symbolic size too. torch still tells them apart."""
    original = builtins.isinstance

    def is_instance(item: Any, kind: Any, /) -> bool:
        if original(item, kind):
            return True
        if not issubclass(type(item), SYMBOLIC):
            return False
        caller = sys._getframe(1).f_code.co_filename  # code that was typed or unpickled has no file
        return (is_users(caller) or caller.startswith("<")) and original(_PLAIN_NUMBERS[type(item)], kind)

    return patch.object(builtins, "isinstance", is_instance)


def with_numbers(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Where a tensor of no dimensions serves as an index or a size, torch wants its value. A symbol does as well."""
    if function in _INDEXING:
        return *_select(args[0], _numbers(args[1])), *args[2:]
    if function in _SIZING:
        return args[0], *_numbers(args[1:])
    return _numbers(args) if function in _MAKING else args


def _numbers(item: Any) -> Any:
    if type(item) is tuple:
        return tuple(map(_numbers, item))
    if isinstance(item, slice):
        return slice(*_numbers((item.start, item.stop, item.step)))
    is_number = isinstance(item, Tensor) and item.dim() == 0 and item.dtype in (torch.int32, torch.int64)
    return item.item() if is_number else item


def _select(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Applies the symbolic entries of an index, which `[]` would fix at one value, and returns the rest."""
    entries = index if type(index) is tuple else (index,)
    if not any(isinstance(entry, torch.SymInt) for entry in entries):
        return tensor, index
    widths = [_width(entry) for entry in entries]
    dimension, spare, rest = 0, tensor.dim() - sum(widths), []
    for entry, width in zip(entries, widths):
        if isinstance(entry, torch.SymInt):
            tensor = tensor.select(dimension, entry)
        else:
            dimension += spare if entry is ... else width
            rest.append(entry)
    return tensor, tuple(rest)


def _width(entry: Any) -> int:
    """How many dimensions an entry of an index stands for."""
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    return entry.ndim if str(getattr(entry, "dtype", "")) in ("torch.bool", "torch.uint8", "bool") else 1


class Functionalization(FunctionalTensorMode):
    """Leaves the error check of `linalg.solve` and its kin as a plain op. torch would want to order it by a token."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE and type(args[0]) is FakeTensor and not args[0].fake_mode.in_kernel_invocation:
            return args[0].fake_device  # torch asks this of each tensor that it wraps, and its own way is slow
        if op is aten.detach.default and type(args[0]) is FunctionalTensor and is_storing_gradient():
            return FunctionalTensor(args[0].elem, self)  # an op for each parameter would only be dropped again
        if op is aten._linalg_check_errors.default and isinstance(args[0], FunctionalTensor):
            return op(args[0].from_functional(), *args[1:], **(kwargs or {}))
        return super().__torch_dispatch__(op, types, args, kwargs)


def _ctc_loss(scores: Any, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    steps, samples, _classes = scores.shape
    states = scores.fake_mode.shape_env.create_unbacked_symint()
    constrain_range(states, min=1)  # it follows from the longest target
    return scores.new_empty(samples), scores.new_empty((samples, steps, states))


# The results of ops for which torch has no fake kernel.
FAKE_RESULTS: dict[Any, Callable[..., Any]] = {
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._ctc_loss_backward.Tensor: lambda _, scores, *__, **___: scores.new_empty(scores.shape),
}
