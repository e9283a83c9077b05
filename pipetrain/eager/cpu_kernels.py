"""Gives eager stages the CPU kernels that passes choose for a graph.

The kernels are replaced below autograd, so the model's ops and their derivatives stay torch's own.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pipetrain.ir import cpu
from pipetrain.utils import torch_private

Kernel = Callable[..., Any]
_SHORT = 256  # tokens; below this, attention's backward is faster in fp32 than in half precision


def _matmul(usual: Kernel, *tensors: Tensor, **factors: Any) -> Tensor:
    *bias, rows, columns = tensors
    is_plain = type(rows) is Tensor and all(at.dtype == torch.float32 for at in tensors) and not factors
    if is_plain and rows.dim() == columns.dim() == 2 and rows.shape[1] == columns.shape[0]:
        sizes = *rows.shape, columns.shape[1]
        has_plain_bias = not bias or bias[0].shape == sizes[2:]
        if has_plain_bias and all(sizes) and cpu.onednn_pays(sizes, transposed_rows=rows.stride(1) != 1):
            return cpu.onednn_linear(rows, columns.t(), *bias)
    return usual(*tensors, **factors)


def _wide_matmul(usual: Kernel, *tensors: Tensor, **factors: Any) -> Tensor:
    if (dtype := tensors[0].dtype) not in cpu.slow_dtypes() or any(at.dtype != dtype for at in tensors):
        return usual(*tensors, **factors)
    return usual(*(tensor.float() for tensor in tensors), **factors).to(dtype)


def _wide_attention(usual: Kernel, *args: Any, **kwargs: Any) -> Any:
    if (dtype := args[0].dtype) not in cpu.slow_dtypes():
        return usual(*args, **kwargs)
    args, kwargs = torch_private.tree_map_only(Tensor, _widened, (args, kwargs))
    output, log_sums = usual(*args, **kwargs)
    return output.to(dtype), log_sums


def _attention_backward(usual: Kernel, *args: Any, **kwargs: Any) -> Any:
    _, queries, keys, *_ = args
    is_long = max(queries.shape[2], keys.shape[2]) >= _SHORT
    if queries.dtype.itemsize > 2 or (is_long and queries.dtype not in cpu.slow_dtypes()):
        return usual(*args, **kwargs)
    args, kwargs = torch_private.tree_map_only(Tensor, _widened, (args, kwargs))
    return tuple(gradient.to(queries.dtype) for gradient in usual(*args, **kwargs))


def _widened(tensor: Tensor) -> Tensor:
    """The kernel assumes that the last stride is 1, which `float()` may not keep for overlapping views."""
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)


_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OF_PASS: dict[str, dict[str, Kernel]] = {  # a later pass's kernel calls an earlier one's
    "onednn": {"mm": _matmul, "addmm": _matmul},
    "attention": {f"{_ATTENTION}_backward": _attention_backward},
    "widen_matmuls": dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _wide_matmul) | {_ATTENTION: _wide_attention},
}
# For each thread, or the bits of what a loader computes beside the stages would depend on timing.
_active: ContextVar[Collection[str]] = ContextVar("passes", default=())


@contextmanager
def replaced(passes: Collection[str]) -> Iterator[None]:
    """Within it, this thread has the kernels of these passes."""
    for op in (op for name in passes for op in _OF_PASS[name]):
        _register(op)
    token = _active.set(passes)
    try:
        yield
    finally:
        _active.reset(token)


@cache
def _register(op: str) -> torch.library.Library:
    """For the rest of the process, as another thread may be inside a kernel at any time."""

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call, active = partial(usual.call_boxed, keys), _active.get()
        for name, kernel in kernels.items():
            call = partial(kernel, call) if name in active else call
        with torch_private.DisableTorchFunction():
            return call(*args, **kwargs)

    kernels = {name: own[op] for name, own in _OF_PASS.items() if op in own}
    library, usual = torch.library.Library("aten", "IMPL"), torch.library.get_kernel(f"aten::{op}", "CPU")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl(op, run, "CPU", with_keyset=True)
    return library
