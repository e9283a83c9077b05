"""Derives how every op runs from the placements of the parameters."""

import operator
from collections.abc import Container, Mapping

import torch
from torch.fx import Node

from pipetrain.compiler.parallel.rules import PERMUTATIONS, RESHAPES, ShardingStrategy, follow, operands
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.mesh import PARTIAL, REPLICATE, Placement
from pipetrain.ir.nodes import Source, elements, leaves, reads_only_shape, result_bytes, source, stored_bytes, value

aten = torch.ops.aten

_ADDING = (aten.add.Tensor, aten.index_add.default, aten.index_copy.default, aten.index_put.default)
_LINEAR = (aten.clone.default, aten.index.Tensor, aten.index_select.default, aten.sum.dim_IntList)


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
            found = (follow(node, index, at, tp) for index, at in enumerate(given) if at.dim is not None)
            layout = min(filter(None, found), key=lambda layout: _traffic(node, given, layout), default=None)
        if layout:
            layouts[node] = layout
            if isinstance(value(node), torch.Tensor):
                placed[node] = layout.results[0]
    _compute_only_own_parts(step, layouts, tp)
    _sum_before_reducing(step, layouts, {node for node, at in placed.items() if at.kind in ("partial", "routed")})
    return layouts


def _traffic(node: Node, given: list[Placement], layout: ShardingStrategy) -> int:
    moved = (item for item, has, wants in zip(operands(node), given, layout.inputs) if has not in (wants, REPLICATE))
    summed = (result for result, at in zip(leaves(value(node)), layout.results) if at == PARTIAL and result is not None)
    return sum(map(result_bytes, moved)) + sum(map(stored_bytes, summed))


def _sum_before_reducing(step: StepGraph, layouts: dict[Node, ShardingStrategy], partial: set[Node]) -> None:
    """Puts an all-reduce off over linear ops, where they merge several partial values or make one smaller.

    Thus the input gradients of q, k and v share one, and a token's experts are mixed before theirs.
    """
    linear = {node: found for node in step.ops() if node not in layouts and (found := _linear_in(node))}
    needed_whole: set[Node] = set()
    while True:
        chosen = _worth_delaying(linear, partial, needed_whole)
        wanted = layouts | {node: strategy for node, (strategy, _) in chosen.items()}
        reduced = {item for _, terms in chosen.values() for item in terms if _is_read_whole(item, wanted)}
        if not reduced:
            layouts |= wanted
            return
        needed_whole |= reduced


def _worth_delaying(
    linear: Mapping[Node, list[list[int]]], partial: set[Node], needed_whole: Container[Node]
) -> dict[Node, tuple[ShardingStrategy, list[Node]]]:
    """Each op that is to run on partial values, with its strategy and those of its inputs that are partial."""
    possible: dict[Node, tuple[ShardingStrategy, list[Node]]] = {}
    for node, choices in linear.items():
        given = operands(node)
        for places in choices:
            candidates = (given[place] for place in places if given[place] not in needed_whole)
            if terms := [item for item in candidates if item in partial or item in possible]:
                inputs = tuple(PARTIAL if place in places else REPLICATE for place in range(len(given)))
                possible[node] = ShardingStrategy(inputs, (PARTIAL,)), terms
    needed: set[Node] = set()
    for node, (_, terms) in reversed(possible.items()):
        if len(terms) > 1 or elements(value(node)) < elements(value(terms[0])) or node in needed:
            needed.update([node, *terms])
    return {node: found for node, found in possible.items() if node in needed}


def _is_read_whole(item: Node, layouts: Mapping[Node, ShardingStrategy]) -> bool:
    return any(
        user not in layouts or layouts[user].inputs[index].kind not in ("partial", "routed")
        for user in item.users
        for index, operand in enumerate(operands(user))
        if operand is item and not reads_only_shape(user)
    )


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


def _linear_in(node: Node) -> list[list[int]]:
    """Each set of operands that the op is a linear function of, while the others stay as they are."""
    target, count = node.target, len(operands(node))
    if target is aten._to_copy.default:
        before, after = value(node.args[0]), value(node)
        widens = before.device == after.device and torch.promote_types(before.dtype, after.dtype) == after.dtype
        return [[0]] * widens
    if not (isinstance(value(node), torch.Tensor) and value(node).is_floating_point()):
        return []
    if target is aten.mul.Tensor:
        return [[place] for place in range(count) if value(operands(node)[place]).is_floating_point()]
    if target in _ADDING and count > 1:
        return [[0, count - 1]]
    return [[0]] * (target in RESHAPES or target in PERMUTATIONS or target in _LINEAR)
