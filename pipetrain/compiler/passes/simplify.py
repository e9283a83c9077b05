"""Removes ops that change nothing, and computes equal ops once."""

from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph, changed_buffers, invariant_nodes, must_run_once, origin, same_sizes
from pipetrain.ir.nodes import SYMBOLIC, argument, expression, value

aten = torch.ops.aten

_VIEWS = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}
# These return their input whenever they keep its shape.
_PASSING = {
    *(aten.detach.default, aten.alias.default, aten.copy.default, aten.cat.default),
    *(aten.reshape.default, aten.expand.default, aten.slice.Tensor, aten.slice_backward.default, aten.repeat.default),
}
_TIMES_ONE = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.pow.Tensor_Scalar}
_MAYBE_IDLE = {*_PASSING, *_TIMES_ONE, aten.t.default, aten.transpose.int, aten.slice_scatter.default}
_MAYBE_IDLE |= {aten.clone.default, aten._to_copy.default}


@register_pass("simplify", order=200, required=True)
@register_pass("simplify", order=1100, required=True)
def simplify(step: StepGraph, context: PlanContext) -> None:
    changing = changed_buffers(step)
    invariant = invariant_nodes(step)
    seen: dict[Any, Node] = {}
    for node in step.ops():
        _normalise(node)
        if (same := _unchanged_input(node)) is not None and same not in changing:
            step.replace(node, same)
            continue
        if must_run_once(node):
            continue
        place = origin(node)
        # Sharing a result with backward would keep it in memory, and sharing across positions would move ops.
        scope = place.position if place.backward and node not in invariant else "forward"
        named = _key([*node.kwargs.items()]) if node.kwargs else ()
        twin = seen.setdefault((scope, node.target, _key(node.args), named), node)
        if twin is not node:
            step.replace(node, twin)


def _key(item: Any) -> Any:
    """Unlike the values, it tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(item, Node):
        return item
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    return (type(item), expression(item)) if isinstance(item, SYMBOLIC) else repr(item)


def _normalise(node: Any) -> None:
    if node.target in _VIEWS:
        # A value that crosses a cut or comes from another kernel may not allow the view that was traced.
        node.target, node.args = aten.reshape.default, node.args[:2]
    if node.target is aten.reshape.default and node.args[0].target is aten.reshape.default:
        node.update_arg(0, node.args[0].args[0])


def _unchanged_input(node: Any) -> Node | None:
    if (target := node.target) not in _MAYBE_IDLE:
        return None
    first: Any = node.args[0] if node.args else None
    if target is aten.cat.default and len(first) == 1:
        first = first[0]
    elif target is aten.copy.default:
        first = node.args[1]
    if not isinstance(first, Node) or not isinstance(value(first), torch.Tensor):
        return None
    undoes = target in (aten.t.default, aten.transpose.int) and first.target is target
    if undoes and set(first.args[1:]) == set(node.args[1:]):
        return first.all_input_nodes[0]
    if target is aten._to_copy.default and first.target is target and _is_widening(first):
        first = first.all_input_nodes[0]
    if target in _TIMES_ONE and not (type(node.args[1]) in (int, float) and node.args[1] == 1):
        return None
    if not _alike(value(first), value(node)):
        return None
    if target in (aten.clone.default, aten._to_copy.default):
        return first if same_sizes(value(first).stride(), value(node).stride()) else None
    if target is aten.slice_scatter.default:
        return node.args[1] if _alike(value(node.args[1]), value(node)) and argument(node, "step") == 1 else None
    return first if target in _PASSING or target in _TIMES_ONE else None


def _is_widening(cast: Node) -> bool:
    before, after = value(cast.args[0]), value(cast)
    return before.dtype in (torch.bfloat16, torch.float16) and after.dtype == torch.float32


def _alike(first: torch.Tensor, second: Any) -> bool:
    if first is second:
        return True
    has_same_type = isinstance(second, torch.Tensor) and (first.dtype, first.device) == (second.dtype, second.device)
    return has_same_type and same_sizes(first.shape, second.shape)
