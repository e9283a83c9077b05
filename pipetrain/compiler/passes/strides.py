"""Makes ops independent of how their inputs lie in memory, which cuts, flat buffers and passes all change."""

from typing import Any

import torch

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import argument, op_name, storage_owner, value
from pipetrain.utils.errors import NoGraph

aten = torch.ops.aten

# Their callers in torch make the inputs contiguous, which leaves no op in a trace where they already were.
_NEED_CONTIGUOUS = (
    *("native_group_norm", "_cdist_", "_pdist_", "_weight_norm_interface", "view_as_complex"),
    *("mkldnn_rnn_layer", "_embedding_bag", "_fused_rms_norm"),
)


def with_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


dense_rows.is_view = True  # type: ignore[attr-defined]


@register_pass("guard_layouts", order=1200, required=True)
def guard_layouts(step: StepGraph, context: PlanContext) -> None:
    """Some kernels assume a layout without checking, and would read the wrong memory. It follows all rewrites."""
    guard: Any
    for node in step.ops():
        name, guard, inputs = op_name(node), aten.contiguous.default, node.all_input_nodes
        if name.startswith("_scaled_dot_product"):
            guard, inputs = dense_rows, [*dict.fromkeys(argument(node, at) for at in ("query", "key", "value"))]
        elif node.target is aten.view.dtype:
            inputs = inputs if value(node).element_size() != value(inputs[0]).element_size() else []
        elif not name.startswith(_NEED_CONTIGUOUS):
            continue
        for item in inputs:
            with step.before(node):
                node.replace_input_with(item, step.add(guard, item))


@register_pass("restore_strides", order=100, required=True)
def restore_strides(step: StepGraph, context: PlanContext) -> None:
    for node in step.find(aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default):
        viewed = node.all_input_nodes[0]
        base, scatters = storage_owner(viewed), node.target is aten.as_strided_scatter.default
        if value(base).dtype != value(viewed).dtype:
            raise NoGraph(f"{origin(node).line} calls as_strided on a view of another dtype", "Clone it first.")
        base = viewed if scatters else base
        offset = argument(node, "storage_offset")
        offset = value(viewed).storage_offset() if offset is None else offset
        with step.before(node):
            laid_out = step.add(with_strides, base, list(value(base).stride()))
        middle = (argument(node, name) for name in (("src",) if scatters else ()) + ("size", "stride"))
        node.args, node.kwargs = (laid_out, *middle, offset - value(base).storage_offset()), {}
