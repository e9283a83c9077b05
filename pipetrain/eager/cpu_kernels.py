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


def _attention_backward(usual: Kernel, *args: Any, **kwargs: Any) -> Any:
    _, queries, keys, *_ = args
    if queries.dtype.itemsize > 2 or max(queries.shape[2], keys.shape[2]) >= _SHORT:
        return usual(*args, **kwargs)
    args, kwargs = torch_private.tree_map_only(Tensor, _widened, (args, kwargs))
    return tuple(gradient.to(queries.dtype) for gradient in usual(*args, **kwargs))


def _widened(tensor: Tensor) -> Tensor:
    """The kernel assumes that the last stride is 1, which `float()` may not keep for overlapping views."""
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)


_OF_PASS: dict[str, dict[str, Kernel]] = {
    "onednn": {"mm": _matmul, "addmm": _matmul},
    "attention": {"_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward},
}
# For each thread, or the bits of what a loader computes beside the stages would depend on timing.
_active: ContextVar[Collection[str]] = ContextVar("passes", default=())


@contextmanager
def replaced(passes: Collection[str]) -> Iterator[None]:
    """Within it, this thread has the kernels of these passes."""
    for name in passes:
        _register(name)
    token = _active.set(passes)
    try:
        yield
    finally:
        _active.reset(token)


@cache
def _register(name: str) -> torch.library.Library:
    """For the rest of the process, as another thread may be inside a kernel at any time."""

    def run(kernel: Kernel, usual: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if name not in _active.get():
            return usual.call_boxed(keys, *args, **kwargs)
        with torch_private.DisableTorchFunction():
            return kernel(partial(usual.call_boxed, keys), *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    for op, kernel in _OF_PASS[name].items():
        usual = torch.library.get_kernel(f"aten::{op}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(op, partial(run, kernel, usual), "CPU", with_keyset=True)
    return library
