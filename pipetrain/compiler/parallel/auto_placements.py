"""`mesh.placements=auto`: finds what to divide in a model's forward graph.

It divides a weight's product by columns, and follows what that demands of the ops before and after. If every path
ends at a matmul that sums over the divided dimension, the weights that it met are a block with no collective inside.
A vocabulary's paths end at a lookup or at the loss instead, and those of experts where their results are mixed.
"""

import operator
from collections import ChainMap, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.key_heads import is_repeat
from pipetrain.compiler.parallel.rules import MATMULS, ShardingStrategy, follow, operands
from pipetrain.ir.graph import StepGraph, ancestors, invariant_nodes, origin, same_sizes
from pipetrain.ir.mesh import PARTIAL, REPLICATE, Placement
from pipetrain.ir.nodes import Source, input_name, op_name, source, value

aten = torch.ops.aten

_BATCHED = (aten.bmm.default, aten.baddbmm.default)


class _Stuck(Exception):
    """Says why a weight cannot be divided."""


def find_placements(step: StepGraph, tp: int) -> tuple[dict[str, Placement], dict[str, str]]:
    """How to divide each parameter, and why the weights of other matmuls and lookups stay whole."""
    search, reasons = _Search(step, tp), dict[str, str]()
    for weight, start, dim in _starts(step):
        if start not in search.placed:
            try:
                search.divide(start, dim)
            except _Stuck as stuck:
                parameters = (item for item in ancestors([weight]) if source(item) is Source.PARAMETER)
                reasons = dict.fromkeys(sorted(map(input_name, parameters)), str(stuck)) | reasons
    found = {input_name(node): at for node, at in search.placed.items() if source(node) and at.dim is not None}
    return found, {name: reason for name, reason in reasons.items() if name not in found}


def _starts(step: StepGraph) -> Iterator[tuple[Node, Node, int]]:
    """Each weight, with the tensor and the dimension to divide first. Pairs of matmuls have the first choice."""
    invariant = invariant_nodes(step)
    forward = [node for node in step.ops() if not origin(node).backward]
    for node in (node for node in forward if node not in invariant):
        # An einsum is a batch of one matmul.
        if node.target in MATMULS and (weight := operands(node)[-1]) in invariant and not _is_stack(weight):
            yield weight, node, value(node).dim() - 1
    for node in forward:
        if node.target is aten.embedding.default and node.all_input_nodes[0] in invariant:
            yield node.all_input_nodes[0], node.all_input_nodes[0], 0
        elif node not in invariant and (rules.is_grouped(node) or node.target in _BATCHED):
            stacks = (item for item in operands(node) if item in invariant and _is_stack(item))
            yield from ((item, item, 0) for item in stacks)


def _is_stack(weight: Node) -> bool:
    return value(weight).dim() == 3 and len(value(weight)) > 1


class _Search:
    def __init__(self, step: StepGraph, tp: int) -> None:
        self._tp, self._samples = tp, step.batch.samples
        self._invariant = invariant_nodes(step)
        self.placed: dict[Node, Placement] = {}
        self._weighted = {node for node in step.inputs.values() if source(node) is Source.PARAMETER}
        for node in step.ops():
            if self._weighted.intersection(node.all_input_nodes):
                self._weighted.add(node)

    def divide(self, start: Node, dim: int) -> None:
        size, tp = value(start).shape[dim], self._tp
        if start not in self._weighted:
            return
        if size < tp:
            raise _Stuck(f"they have fewer than {tp} rows or experts")
        are_experts = dim == 0 and _is_stack(start)
        found = {start: Placement("shard", dim, padded=size % tp != 0)}
        placed, waiting, ends = ChainMap(found, self.placed), deque([start]), set[Any]()
        while waiting:
            tensor = waiting.popleft()
            if source(tensor) and placed[tensor].groups > 1:
                raise _Stuck(f"each rank would need scattered parts of {input_name(tensor)}")
            if source(tensor) and placed[tensor].padded and placed[tensor].dim:
                raise _Stuck(f"{size} columns do not make {tp} equal parts")
            for node, index in _sides(tensor):
                layout = follow(node, index, placed[tensor], tp)
                if layout is None and tensor is node and is_repeat(node):
                    continue  # there are too few key heads, so each rank takes its own from all the repeated ones
                if layout is None:
                    raise _Stuck(f"{op_name(node)} cannot work on {tp} equal parts of their output")
                if self._is_end(node, layout) or (are_experts and node in self.placed):
                    ends.add(node.target)
                waiting += self._place(node, layout, placed, are_experts)
        is_vocabulary = aten.embedding.default in ends or not ends.isdisjoint(rules.ENTROPIES)
        if found[start].padded and not is_vocabulary:
            raise _Stuck(f"their {size} rows or experts do not make {tp} equal parts")
        if not (ends if dim == 0 or is_vocabulary else ends and ends <= MATMULS):
            raise _Stuck("no second matmul reads their output")
        self.placed |= found

    def _is_end(self, node: Node, layout: ShardingStrategy) -> bool:
        if node.target in rules.ENTROPIES and same_sizes(value(node.args[1]).shape, [self._samples]):
            raise _Stuck("they only score each sample's classes")
        return node.target in rules.ENTROPIES or rules.is_grouped(node) or PARTIAL in layout.results

    def _place(
        self, node: Node, layout: ShardingStrategy, placed: ChainMap[Node, Placement], are_experts: bool
    ) -> Iterator[Node]:
        """Notes how the op needs its tensors, and gives those that are newly divided."""
        results = [(item, layout.results[at]) for item, at in _results(node)]
        for item, wanted in (*zip(operands(node), layout.inputs), *results):
            # Each rank takes its part of what needs no weight, such as a mask, at no cost.
            if item not in self._weighted or wanted.kind == "routed":
                continue
            if are_experts and item in node.all_input_nodes and item not in self._invariant:
                continue  # as it does of experts' inputs and of the weights for their results
            wanted = REPLICATE if wanted == PARTIAL else wanted
            if item not in placed and wanted != REPLICATE:
                yield item
            if placed.setdefault(item, wanted) != wanted:
                raise _Stuck(f"{op_name(node)} also works on values that are placed otherwise")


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
