"""Gives a graph the matmul kernels that suit the CPU at hand."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.cost.work import flops
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir import cpu, packed_attention
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import is_accumulation, op_name, symbols, tensors, value

aten = torch.ops.aten

_ARITHMETIC = (
    *(op.default for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward)),
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    packed_attention.FORWARD,
    packed_attention.BACKWARD,
)
_USUAL_ROWS = 256  # stands for a size that changes, as its first value would differ in a resumed run


@register_pass("widen_matmuls", order=800, devices=["cpu"])
def widen_matmuls(step: StepGraph, context: PlanContext) -> None:
    """A CPU without half-precision instructions is many times faster in fp32.

    Operands and results are still rounded to half precision, and half-precision kernels also sum in fp32.
    """
    slow = cpu.slow_dtypes()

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
    node: Any
    for node in list(step.find(aten.mm.default, aten.addmm.default)) if cpu.prefers_onednn() else ():
        *bias, rows, columns = node.args
        has_plain_bias = not bias or tuple(value(bias[0]).shape) == (value(columns).shape[1],)
        sizes = [_USUAL_ROWS if symbols(size) else size for size in (*value(rows).shape, value(columns).shape[1])]
        pays = cpu.onednn_pays(sizes, transposed_rows=rows.target is aten.t.default)
        if value(node).dtype == torch.float32 and has_plain_bias and pays and not node.kwargs:
            with step.before(node):
                weight = step.add(aten.t.default, columns)
                new = step.add(cpu.onednn_linear, rows, weight, *bias)
            new.meta["flops"] = flops(node)
            step.replace(node, new)
