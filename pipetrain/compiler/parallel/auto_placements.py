"""`mesh.placements=auto`: finds the column and row pairs of a model in its forward graph.

It divides a weight's product by columns, and follows what that demands of the ops before and after. If every path
ends at a matmul that sums over the divided dimension, the weights that it met are a block with no collective inside.
"""

import operator
from collections import ChainMap, deque
from collections.abc import Iterator

import torch
from torch.fx import Node

from pipetrain.compiler.parallel.rules import MATMULS, follow, operands
from pipetrain.ir.graph import StepGraph, ancestors, invariant_nodes, origin
from pipetrain.ir.mesh import PARTIAL, REPLICATE, Placement
from pipetrain.ir.nodes import Source, input_name, op_name, source, value

aten = torch.ops.aten


class _Stuck(Exception):
    """Says why a weight cannot be the column half of a pair."""


def find_pairs(step: StepGraph, tp: int) -> tuple[dict[str, int], dict[str, str]]:
    """The dimension along which to divide each parameter, and why the weights of other matmuls stay whole."""
    invariant = invariant_nodes(step)
    weighted = {node for node in step.inputs.values() if source(node) is Source.PARAMETER}
    for node in step.ops():
        if weighted.intersection(node.all_input_nodes):
            weighted.add(node)
    placed: dict[Node, Placement] = {}
    reasons: dict[str, str] = {}
    for node in step.find(aten.mm.default, aten.addmm.default):
        *_, activation, weight = operands(node)
        if origin(node).backward or node in placed or activation in invariant or weight not in invariant:
            continue
        try:
            placed |= _block(node, placed, weighted, tp)
        except _Stuck as stuck:
            parameters = (item for item in ancestors([weight]) if source(item) is Source.PARAMETER)
            reasons |= dict.fromkeys(sorted(map(input_name, parameters)), str(stuck))
    dims = {input_name(node): at.dim for node, at in placed.items() if source(node) and at.dim is not None}
    return dims, {name: reason for name, reason in reasons.items() if name not in dims}


def _block(product: Node, earlier: dict[Node, Placement], weighted: set[Node], tp: int) -> dict[Node, Placement]:
    found = {product: Placement("shard", 1)}
    placed, waiting, has_row = ChainMap(found, earlier), deque([product]), False
    while waiting:
        tensor = waiting.popleft()
        if source(tensor) and placed[tensor].groups > 1:
            raise _Stuck(f"each rank would need scattered parts of {input_name(tensor)}")
        for node, index in _sides(tensor):
            layout = follow(node, index, placed[tensor], tp)
            is_sum = layout is not None and PARTIAL in layout.results
            if layout is None or (is_sum and node.target not in MATMULS):
                raise _Stuck(f"{op_name(node)} cannot work on {tp} equal parts of their output")
            has_row |= is_sum
            results = [(item, layout.results[at]) for item, at in _results(node)]
            for item, wanted in (*zip(operands(node), layout.inputs), *results):
                wanted = REPLICATE if wanted == PARTIAL else wanted
                # Each rank takes its part of what needs no weight, such as a mask, at no cost.
                if item in weighted and item not in placed and wanted != REPLICATE:
                    waiting.append(item)
                if item in weighted and placed.setdefault(item, wanted) != wanted:
                    raise _Stuck(f"{op_name(node)} also works on values that are placed otherwise")
    if not has_row:
        raise _Stuck("no second matmul reads their output")
    return found


def _results(node: Node) -> list[tuple[Node, int]]:
    if isinstance(value(node), torch.Tensor):
        return [(node, 0)]
    return [(user, user.args[1]) for user in node.users]  # type: ignore[misc]


def _sides(tensor: Node) -> Iterator[tuple[Node, int]]:
    """The forward ops that make and read a tensor, each with the tensor's place among its inputs and results."""
    if not source(tensor):
        maker = tensor.all_input_nodes[0] if tensor.target is operator.getitem else tensor
        yield maker, len(operands(maker)) + dict(_results(maker))[tensor]
    for user in tensor.users:
        if not origin(user).backward:
            yield from ((user, index) for index, item in enumerate(operands(user)) if item is tensor)
