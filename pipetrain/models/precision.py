"""`amp`: autocast at O1, half-precision parameters at O2, and the modules and ops that stay in fp32."""

import inspect
import re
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
from pipetrain.ir.nodes import leaves
from pipetrain.models.hf.modules import fp32_parameters
from pipetrain.models.parameter_globs import refuse_number_range
from pipetrain.utils.errors import RefusedError, suggest

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# The functions through which Python reaches an op of another name.
_REACHED_BY = {
    "mm": {"linear", "matmul"},
    "addmm": {"linear"},
    "bmm": {"matmul"},
    "convolution": {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"},
}
_LOSS = re.compile(r".*_loss|.*cross_entropy.*|kl_div")
_NORM = re.compile(r"(batch|instance|layer|group|rms)_norm")
_GROUPED_MATMULS = ("_grouped_mm", "grouped_mm_fallback")  # torch's, and the loop that transformers has in its place


class Precision:
    def __init__(self, module: nn.Module, amp: AmpConfig, device: torch.device) -> None:
        self._half, self._level, self._device = HALF_TYPES.get(amp.kind), amp.level, device.type
        self._fp32_modules, self._fp32_ops = _match_keep_fp32(module, amp.keep_fp32)
        if self._level == "O2":  # they refuse an input of another dtype, and are captured in fp32 at either level
            self._fp32_modules += [
                at for at in module.modules() if isinstance(at, nn.RNNBase) and at not in self._fp32_modules
            ]
        self.kept = {parameter for member in self._fp32_modules for parameter in member.parameters()}
        self.kept |= fp32_parameters(module, self._half) if self._half else set()

    def dtype_of(self, parameter: torch.Tensor) -> torch.dtype:
        """That in which the model is given a parameter. It is built in fp32 at either level."""
        is_halved = self._level == "O2" and parameter.dtype == torch.float32 and parameter not in self.kept
        return self._half if self._half and is_halved else parameter.dtype

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._half:
                if self._level == "O1":
                    stack.enter_context(torch.autocast(self._device, self._half, cache_enabled=False))
                stack.enter_context((_GroupedAutocast if self._level == "O1" else _MixedOps)(self._half, self._device))
                if self._fp32_ops:
                    stack.enter_context(_Fp32Ops(self._fp32_ops, self._device))
                for member in self._fp32_modules:
                    stack.enter_context(patch.object(member, "forward", _in_fp32(member.forward, self._device)))
            yield


class _GroupedAutocast(TorchFunctionMode):
    """Autocast for the grouped matmuls of experts, which torch leaves out of it."""

    def __init__(self, half: torch.dtype, device: str) -> None:
        super().__init__()
        self._half, self._device = half, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name(function) in _GROUPED_MATMULS and torch.is_autocast_enabled(self._device):
            args = *(matrix.to(self._half) for matrix in args[:2]), *args[2:]
            # transformers chose the loop because the weights were fp32. The kernel needs rows of whole 16 bytes.
            if self._half == torch.bfloat16 and not any(size % 8 for size in args[1].shape[-2:]):
                function = torch.ops.aten._grouped_mm.default
        return function(*args, **(kwargs or {}))


class _MixedOps(_GroupedAutocast):
    """At O2 an op computes in the dtype that it is given, but a loss in fp32.

    Autocast applies only where half precision meets fp32, as a weight does an image, so that no model needs casts.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(function), kwargs or {}
        if _LOSS.fullmatch(name):
            return _in_fp32(function, self._device)(*args, **kwargs)
        dtypes = {leaf.dtype for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        if not {self._half, torch.float32} <= dtypes:
            return function(*args, **kwargs)
        if name == "bilinear":  # which the CPU's autocast leaves out
            return _in_fp32(function, self._device)(*args, **kwargs)
        if _NORM.fullmatch(name):  # its weights must be like its statistics
            args, kwargs = (*args[:1], *_widened(args[1:])), {key: _widened(item) for key, item in kwargs.items()}
        with torch.autocast(self._device, self._half, cache_enabled=False):
            return super().__torch_function__(function, types, args, kwargs)


def _name(function: Any) -> str:
    return getattr(function, "__name__", "").replace("__", "")


def _match_keep_fp32(module: nn.Module, patterns: list[str]) -> tuple[list[nn.Module], set[str]]:
    """Each pattern is a module's name or glob, the end of one, a module's class, or a torch function."""
    modules: dict[nn.Module, None] = {}
    ops = set()
    for pattern in patterns:
        refuse_number_range("amp.keep_fp32", pattern)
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


def _widened(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_widened, item))
    return item.float() if isinstance(item, torch.Tensor) and item.dtype in HALF_TYPES.values() else item


def _in_fp32(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return function(*_widened(args), **{name: _widened(item) for name, item in kwargs.items()})

    return call


class _Fp32Ops(TorchFunctionMode):
    def __init__(self, names: set[str], device: str) -> None:
        super().__init__()
        self._names, self._device = names, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name(function) in self._names:
            function = _in_fp32(function, self._device)
        return function(*args, **(kwargs or {}))
