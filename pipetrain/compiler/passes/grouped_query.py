"""Gives attention its key and value heads once each, where a model repeats them for every query head of a group."""

from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir import packed_attention
from pipetrain.ir.graph import StepGraph, same_sizes
from pipetrain.ir.nodes import argument, value
from pipetrain.ir.patterns import sole_user

aten = torch.ops.aten
_CAST = aten._to_copy.default

# Each with its backward op. The memory-efficient kernel needs a key head for each query head.
_KERNELS = {
    getattr(aten, f"_scaled_dot_product_{name}").default: getattr(aten, f"_scaled_dot_product_{name}_backward").default
    for name in ("flash_attention", "cudnn_attention", "flash_attention_for_cpu")
} | {packed_attention.FORWARD: packed_attention.BACKWARD}


@register_pass("grouped_query", order=710)
def grouped_query(step: StepGraph, context: PlanContext) -> None:
    forward: Any
    for forward in list(step.find(*_KERNELS)):
        repeated = forward.args[1:3]
        keys, values = map(_once_each, repeated)
        if not (keys and values and same_sizes(value(keys).shape, value(values).shape)):
            continue
        backwards = [node for node in repeated[0].users if node.target is _KERNELS[forward.target]]
        backwards = [node for node in backwards if argument(node, "out").args[0] is forward]
        sums = {at: _summed(at, keys) for node in backwards for at in node.users if at.args[1] in (1, 2)}
        if not all(sums.values()):
            continue
        with step.before(forward):
            heads = [_like(step, step.add(aten.squeeze.dim, at, 2), old) for at, old in zip((keys, values), repeated)]
        forward.args = forward.args[0], *heads, *forward.args[3:]
        for node in backwards:
            node.args = *node.args[:2], *heads, *node.args[4:]
            step.retrace(node)
        for gradient, total in sums.items():
            gradient.meta["val"] = value(gradient.args[0])[gradient.args[1]]
            with step.before(total):
                total.replace_all_uses_with(_like(step, step.add(aten.unsqueeze.default, gradient, 2), total))


def _once_each(repeated: Any) -> Node | None:
    """The tensor of [samples, heads, 1, length, width] whose heads this one repeats, each several times in a row."""
    joined = repeated.args[0] if repeated.target is _CAST else repeated  # autocast casts after the repeat
    if joined.target is not aten.reshape.default:
        return None
    copied = joined.args[0].args[0] if joined.args[0].target is aten.clone.default else joined.args[0]
    if copied.target is not aten.expand.default or value(copied).dim() != 5:
        return None
    samples, heads, groups, length, width = value(copied).shape
    is_repeat = same_sizes(value(copied.args[0]).shape, (samples, heads, 1, length, width))
    is_joined = same_sizes(value(repeated).shape, (samples, heads * groups, length, width))
    return copied.args[0] if is_repeat and is_joined and value(copied).device == value(repeated).device else None


def _summed(gradient: Node, heads: Node) -> Any:
    """The sum of a repeated tensor's gradient over each group, if nothing else reads the gradient."""
    if [user.target for user in gradient.users] == [_CAST]:
        (gradient,) = gradient.users
    grouped = sole_user(gradient, (aten.reshape.default, gradient, ...))
    total = sole_user(grouped, (aten.sum.dim_IntList, grouped, [2], True))
    return total if total and same_sizes(value(total).shape, value(heads).shape) else None


def _like(step: StepGraph, node: Node, other: Node) -> Node:
    return step.cast(node, value(other).dtype)
