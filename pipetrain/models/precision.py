"""`amp`: autocast, but for the modules and ops of `amp.keep_fp32`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain.config.schema import AmpConfig
from pipetrain.utils.errors import RefusedError, suggest

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# The functions through which Python reaches an op of another name.
_REACHED_BY = {
    "mm": {"linear", "matmul"},
    "addmm": {"linear"},
    "bmm": {"matmul"},
    "convolution": {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"},
}


class Precision:
    def __init__(self, module: nn.Module, amp: AmpConfig, device: torch.device) -> None:
        self._half, self._device = HALF_TYPES.get(amp.kind), device.type
        self._fp32_modules, self._fp32_ops = _match_keep_fp32(module, amp.keep_fp32)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._half:
                stack.enter_context(torch.autocast(self._device, self._half, cache_enabled=False))
                if self._fp32_ops:
                    stack.enter_context(_Fp32Ops(self._fp32_ops, self._device))
                for member in self._fp32_modules:
                    stack.enter_context(patch.object(member, "forward", _in_fp32(member.forward, self._device)))
            yield


def _match_keep_fp32(module: nn.Module, patterns: list[str]) -> tuple[list[nn.Module], set[str]]:
    """Each pattern is a module's name or glob, the end of one, a module's class, or a torch function."""
    modules: dict[nn.Module, None] = {}
    ops = set()
    for pattern in patterns:
        matches = [
            member
            for name, member in module.named_modules(remove_duplicate=False)
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") or type(member).__name__ == pattern
        ]
        modules.update(dict.fromkeys(matches))
        if not matches:
            op = pattern.removeprefix("aten.").removeprefix("torch.").removeprefix("nn.functional.")
            if not any(inspect.isroutine(getattr(space, op, None)) for space in (torch, functional)):
                hint = suggest(pattern, [name for name, _ in module.named_modules()] + dir(functional))
                raise RefusedError(f"amp.keep_fp32: '{pattern}' is neither a module nor an op.{hint}")
            ops |= {op, *_REACHED_BY.get(op, ())}
    return list(modules), ops


def _in_fp32(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    def widen(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(widen, item))
        return item.float() if isinstance(item, torch.Tensor) and item.dtype in HALF_TYPES.values() else item

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return function(*widen(args), **{name: widen(item) for name, item in kwargs.items()})

    return call


class _Fp32Ops(TorchFunctionMode):
    def __init__(self, names: set[str], device: str) -> None:
        super().__init__()
        self._names, self._device = names, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "").replace("__", "") in self._names:
            function = _in_fp32(function, self._device)
        return function(*args, **(kwargs or {}))
