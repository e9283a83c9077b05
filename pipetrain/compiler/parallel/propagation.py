"""Derives how every op runs from the placements of the parameters."""

import operator
from collections.abc import Mapping

import torch
from torch.fx import Node

from pipetrain.compiler.parallel.rules import PERMUTATIONS, RESHAPES, ShardingStrategy, follow, operands
from pipetrain.ir.graph import StepGraph, origin, same_sizes
from pipetrain.ir.mesh import PARTIAL, REPLICATE, Placement
from pipetrain.ir.nodes import Source, leaves, result_bytes, source, stored_bytes, value

aten = torch.ops.aten


def propagate(step: StepGraph, inputs: Mapping[Node, Placement], tp: int) -> dict[Node, ShardingStrategy]:
    """The layout of each op that does not simply run whole on every rank."""
    placed = dict(inputs)
    layouts: dict[Node, ShardingStrategy] = {}
    for node in step.ops():
        given = [placed.get(item, REPLICATE) for item in operands(node)]
        if node.target is operator.getitem:
            parent = layouts.get(node.all_input_nodes[0])
            layout = parent and ShardingStrategy((), (parent.results[node.args[1]],))  # type: ignore[index]
        elif node.target is aten.add_.Tensor and source(node.all_input_nodes[0]) is Source.GRADIENT:
            layout = ShardingStrategy((given[0], given[0]), (given[0],)) if given[0] != REPLICATE else None
        else:
            found = (follow(node, index, at, tp) for index, at in enumerate(given) if at.kind == "shard")
            layout = min(filter(None, found), key=lambda layout: _traffic(node, given, layout), default=None)
        if layout:
            layouts[node] = layout
            if isinstance(value(node), torch.Tensor):
                placed[node] = layout.results[0]
    _sum_before_reducing(step, layouts, {node for node, at in placed.items() if at == PARTIAL})
    _compute_only_own_parts(step, layouts, tp)
    return layouts


def _traffic(node: Node, given: list[Placement], layout: ShardingStrategy) -> int:
    moved = (item for item, has, wants in zip(operands(node), given, layout.inputs) if has not in (wants, REPLICATE))
    summed = (result for result, at in zip(leaves(value(node)), layout.results) if at == PARTIAL and result is not None)
    return sum(map(result_bytes, moved)) + sum(map(stored_bytes, summed))


def _sum_before_reducing(step: StepGraph, layouts: dict[Node, ShardingStrategy], partial: set[Node]) -> None:
    """Partial values that are only added together, as the input gradients of q, k and v are, share one all-reduce."""
    terms: dict[Node, list[Node]] = {}  # the inputs that could still be partial when this op runs
    for node in step.ops():
        if node not in layouts and _is_linear(node):
            found = [at for at in node.all_input_nodes if (at in partial or at in terms) and len(at.users) == 1]
            if found:
                terms[node] = found
    needed: set[Node] = set()
    for node, found in reversed(terms.items()):
        if len(found) > 1 or node in needed:
            layouts[node] = ShardingStrategy((PARTIAL,) * len(operands(node)), (PARTIAL,))
            needed.update(found)


def _compute_only_own_parts(step: StepGraph, layouts: dict[Node, ShardingStrategy], tp: int) -> None:
    """A gradient that is read only in parts, as that of a divided weight is, need not be computed whole."""
    for node in reversed(step.ops()):
        if node in layouts or not origin(node).backward or not isinstance(value(node), torch.Tensor):
            continue
        wanted = {
            layouts[user].inputs[index] if user in layouts else REPLICATE
            for user in node.users
            for index, item in enumerate(operands(user))
            if item is node
        }
        is_shard = len(wanted) == 1 and next(iter(wanted)).kind == "shard"
        if is_shard and (layout := follow(node, len(operands(node)), wanted.pop(), tp)):
            layouts[node] = layout


def _is_linear(node: Node) -> bool:
    if node.target is aten.add.Tensor:
        both = [value(item) for item in operands(node)]
        return len(both) == 2 and same_sizes(both[0].shape, both[1].shape)
    if node.target is aten._to_copy.default:
        before, after = value(node.args[0]), value(node)
        return before.device == after.device and torch.promote_types(before.dtype, after.dtype) == after.dtype
    return node.target in RESHAPES or node.target in PERMUTATIONS or node.target is aten.clone.default
