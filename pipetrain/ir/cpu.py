"""Which kernels suit the CPU at hand: chosen by its features and by shapes, never by timing."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch

_HALF_FEATURES = {torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"}, torch.float16: {"avx512_fp16", "amx_fp16"}}
_AMD_AVX512 = {"AuthenticAMD", "avx512f"}
_FULL_WIDTH = "avx512_vp2intersect"  # marks Zen 5 and later; Zen 4 runs AVX-512 in two halves, and gains less
_ONEDNN_SMALLEST = 1 << 22  # flops; a call to it has a high fixed cost


@functools.cache
def features() -> frozenset[str]:
    """The words of /proc/cpuinfo about the first core: its maker and its instruction sets."""
    path = Path("/proc/cpuinfo")
    return frozenset(path.read_text().partition("\n\n")[0].split() if path.exists() else ())


def slow_dtypes() -> set[torch.dtype]:
    return {dtype for dtype, needed in _HALF_FEATURES.items() if not needed & features()}


def prefers_onednn() -> bool:
    """torch's default fp32 kernels, from MKL, leave AVX-512 unused on AMD's cores."""
    return features() >= _AMD_AVX512 and torch.backends.mkldnn.is_available()


def onednn_pays(sizes: Sequence[int], *, transposed_rows: bool) -> bool:
    """For a weight's gradient it must copy the transposed rows, and cannot add to the buffer."""
    if _FULL_WIDTH in features():
        return 2 * math.prod(sizes) >= _ONEDNN_SMALLEST
    return 2 * math.prod(sizes) >= 4 * _ONEDNN_SMALLEST and not transposed_rows


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if type(rows) is not torch.Tensor or not (rows.numel() and weight.numel()):  # being traced, or empty
        return torch.nn.functional.linear(rows, weight, bias)
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias if bias is None else bias.contiguous(), "none", [], "")


onednn_linear.opaque = True  # type: ignore[attr-defined]
