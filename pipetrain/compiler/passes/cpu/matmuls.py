"""Chooses how the CPU at hand multiplies matrices: by its features and by shapes, never by timing."""

import functools
import math
import operator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.cost.work import flops
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir import packed_attention
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import is_accumulation, op_name, symbols, tensors, value

aten = torch.ops.aten

_HALF_FEATURES = {torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"}, torch.float16: {"avx512_fp16", "amx_fp16"}}
_ARITHMETIC = (
    *(op.default for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward)),
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    packed_attention.FORWARD,
    packed_attention.BACKWARD,
)
_AMD_AVX512 = {"AuthenticAMD", "avx512f"}
_FULL_WIDTH = "avx512_vp2intersect"  # marks Zen 5 and later; Zen 4 runs AVX-512 in two halves, and gains less
_ONEDNN_SMALLEST = 1 << 22  # flops; a call to it has a high fixed cost
_USUAL_ROWS = 256  # stands for a size that changes, as its first value would differ in a resumed run


@functools.cache
def cpu_features() -> frozenset[str]:
    """The words of /proc/cpuinfo about the first core: its maker and its instruction sets."""
    path = Path("/proc/cpuinfo")
    return frozenset(path.read_text().partition("\n\n")[0].split() if path.exists() else ())


def slow_dtypes() -> set[torch.dtype]:
    return {dtype for dtype, features in _HALF_FEATURES.items() if not features & cpu_features()}


@register_pass("widen_matmuls", order=800, devices=["cpu"])
def widen_matmuls(step: StepGraph, context: PlanContext) -> None:
    """A CPU without half-precision instructions is many times faster in fp32.

    Operands and results are still rounded to half precision, and half-precision kernels also sum in fp32.
    """
    slow = slow_dtypes()

    def widen(item: Any) -> Node:
        if not any(tensor.dtype in slow for tensor in tensors(item)):
            return item
        if item.target is aten.t.default:  # so that a matrix and its transpose share one copy
            return step.add(aten.t.default, widen(item.args[0]))
        return step.add(aten._to_copy.default, item, dtype=torch.float32)

    def narrow(old: Node, wide: Node) -> None:
        # bf16 cannot overflow sooner than fp32, so a weight's gradient need not be rounded on its way to the buffer.
        is_summed = all(map(is_accumulation, old.users))
        keep = value(old).dtype == torch.float32 or (is_summed and value(old).dtype == torch.bfloat16)
        step.replace(old, wide if keep else step.add(aten._to_copy.default, wide, dtype=value(old).dtype))

    for node in step.find(aten._grouped_mm.default):
        if value(node).dtype in slow:
            node.meta["flops"], node.target = flops(node), widened_grouped_mm
    for node in [node for node in step.ops() if node.target in _ARITHMETIC or "grouped_mm_fallback" in op_name(node)]:
        if any(tensor.dtype in slow for tensor in tensors(node)):
            with step.before(node):
                wide = step.add(node.target, *map_arg(node.args, widen), **map_arg(node.kwargs, widen))
                if isinstance(value(node), torch.Tensor):
                    narrow(node, wide)
                else:
                    for result in list(node.users):
                        narrow(result, step.add(operator.getitem, wide, result.args[1]))


def widened_grouped_mm(left: torch.Tensor, right: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """One op, since torch can trace a grouped matmul only in bf16."""
    if type(left) is not torch.Tensor:
        return aten._grouped_mm.default(left, right, *args, **kwargs)
    return aten._grouped_mm.default(left.float(), right.float(), *args, **kwargs).to(left.dtype)


widened_grouped_mm.opaque = True  # type: ignore[attr-defined]


@register_pass("onednn", order=900, devices=["cpu"])
def onednn_matmuls(step: StepGraph, context: PlanContext) -> None:
    """torch's default fp32 kernels, from MKL, leave AVX-512 unused on AMD's cores."""
    if not cpu_features() >= _AMD_AVX512:
        return
    is_full_width = _FULL_WIDTH in cpu_features()
    smallest = _ONEDNN_SMALLEST * (1 if is_full_width else 4)
    node: Any
    for node in list(step.find(aten.mm.default, aten.addmm.default)) if torch.backends.mkldnn.is_available() else ():
        *bias, rows, columns = node.args
        has_plain_bias = not bias or tuple(value(bias[0]).shape) == (value(columns).shape[1],)
        sizes = [_USUAL_ROWS if symbols(size) else size for size in (*value(rows).shape, value(columns).shape[1])]
        is_large = 2 * math.prod(sizes) >= smallest
        # For a weight's gradient it must copy the transposed rows, and cannot add to the buffer.
        pays = is_large and (is_full_width or rows.target is not aten.t.default)
        if value(node).dtype == torch.float32 and has_plain_bias and pays and not node.kwargs:
            with step.before(node):
                weight = step.add(aten.t.default, columns)
                new = step.add(onednn_linear, rows, weight, *bias)
            new.meta["flops"] = flops(node)
            step.replace(node, new)


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if type(rows) is not torch.Tensor or not (rows.numel() and weight.numel()):  # being traced, or empty
        return torch.nn.functional.linear(rows, weight, bias)
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias if bias is None else bias.contiguous(), "none", [], "")


onednn_linear.opaque = True  # type: ignore[attr-defined]
