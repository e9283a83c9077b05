"""Turns the graph of whole tensors into the one that every tp rank runs on its parts."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler import tp_ops
from pipetrain.compiler.parallel import rules, vocabulary
from pipetrain.compiler.parallel.experts import Routing
from pipetrain.compiler.parallel.rules import PERMUTATIONS, RESHAPES, ShardingStrategy, operands
from pipetrain.compiler.tp_ops import AXIS
from pipetrain.distributed import collectives
from pipetrain.ir.graph import StepGraph, origin, same_sizes
from pipetrain.ir.mesh import PARTIAL, REPLICATE, Placement
from pipetrain.ir.nodes import is_accumulation, leaves, op_name, reads_only_shape, source, value
from pipetrain.utils.errors import RunError

aten = torch.ops.aten

# Where the padding of their inputs is zero, so is that of their result.
_KEEPING_ZEROS = {*RESHAPES, *PERMUTATIONS, aten._to_copy.default, aten.clone.default, aten.mm.default}
_KEEPING_ZEROS |= {aten.sum.dim_IntList, aten.add.Tensor}


def localize(
    step: StepGraph, inputs: Mapping[Node, Placement], layouts: Mapping[Node, ShardingStrategy], tp: int
) -> None:
    local = _Localizer(step, tp)
    for node, placement in inputs.items():
        shape = local.shape(value(node).shape, placement)
        node.meta.update(val=step.empty(shape, value(node).dtype), placements={AXIS: placement})
        local.zero_padded.add(local.label(node, placement))
    for node in step.ops():
        local.rewrite(node, layouts.get(node))


class _Localizer:
    """Padding may hold anything, so it is cleared before it could enter a sum or a gradient."""

    def __init__(self, step: StepGraph, tp: int) -> None:
        self._step, self._tp = step, tp
        self._wholes = {node: value(node) for node in step.graph.nodes}
        self._placed: dict[Node, Placement] = {}
        self._converted: dict[tuple[Node, Placement], Node] = {}
        self._routings: dict[object, Routing] = {}
        self.zero_padded: set[Node] = set()

    def shape(self, whole: Sequence[Any], placement: Placement) -> list[Any]:
        divided = placement.dim if placement.kind == "shard" else None
        return [-(-int(size) // self._tp) if dim == divided else size for dim, size in enumerate(whole)]

    def label(self, node: Node, placement: Placement) -> Node:
        self._placed[node] = placement
        return tp_ops.labelled(node, placement)

    def rewrite(self, node: Node, layout: ShardingStrategy | None) -> None:
        crosses_words = layout is not None and rules.crosses_words(node, layout)
        tensors = [*(self._wholes[item] for item in operands(node)), *leaves(value(node))]
        if node.target is not operator.getitem:
            wanted = iter(layout.inputs if layout else [REPLICATE] * len(operands(node)))
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda at: self._convert(at, next(wanted), node))
        if layout is None:
            self.label(node, REPLICATE)
        elif crosses_words:
            pairs = zip(tensors, (*layout.inputs, *layout.results))
            self._divide_words(node, layout, next(at.shape[each.dim] for at, each in pairs if each.dim is not None))
        else:
            self._clear_padding(node, layout, tensors)
            self._retrace(node, layout)
            self.label(node, layout.results[0]).meta["own_randomness"] = rules.redraws_dropout(node)
            tp_ops.draw_own_numbers(node)

    def _divide_words(self, node: Node, layout: ShardingStrategy, words: int) -> None:
        if node.target in rules.LOG_SOFTMAXES or node.target in rules.ENTROPIES:
            node.meta[tp_ops.DIVIDED_CLASSES] = words
            if isinstance(whole := value(node), torch.Tensor):
                node.meta["val"] = self._step.empty(self.shape(whole.shape, layout.results[0]), whole.dtype)
        else:
            with self._step.before(node):
                own = vocabulary.look_up(self._step, node, words, self._tp)
            self._wholes[own] = value(node)
            node.replace_all_uses_with(own)
            node = own
        self.label(node, layout.results[0])
        self.zero_padded |= {node} if op_name(node) != "_log_softmax" else set()

    def _clear_padding(self, node: Node, layout: ShardingStrategy, wholes: Sequence[torch.Tensor]) -> None:
        padded = [(item, at, whole) for item, at, whole in zip(operands(node), layout.inputs, wholes) if at.padded]
        unknown = {item: (at.dim, whole) for item, at, whole in padded if item not in self.zero_padded}
        if PARTIAL in layout.results or is_accumulation(node):
            for item, (dim, whole) in unknown.items():
                assert dim is not None
                with self._step.before(node):
                    node.replace_input_with(item, tp_ops.fill_padding(self._step, item, dim, whole.shape[dim]))
        elif node.target in _KEEPING_ZEROS and not unknown and len(padded) > (node.target is aten.add.Tensor):
            self.zero_padded.add(node)

    def _retrace(self, node: Any, layout: ShardingStrategy) -> None:
        shapes = [
            self.shape(result.shape, placement) if isinstance(result, torch.Tensor) else None
            for result, placement in zip(leaves(value(node)), layout.results)
        ]
        rules.resize(node, shapes[0])
        for result, shape, placement in zip(leaves(value(self._step.retrace(node))), shapes, layout.results):
            divided = placement.dim
            if divided is not None and shape and not same_sizes([result.shape[divided]], [shape[divided]]):
                raise RunError(
                    f"Tensor parallelism has a wrong rule for {op_name(node)} ({origin(node).line}): it gives "
                    f"{list(result.shape)}, not {shape}. Replicate the parameters before it with mesh.placements."
                )

    def _convert(self, item: Node, wanted: Placement, user: Node) -> Node:
        has = self._placed.get(item, REPLICATE)
        if has == wanted or (wanted == REPLICATE and has.kind != "shard" and reads_only_shape(user)):
            return item
        if has.kind == "routed":
            return self._convert(self._unrouted(item, has), wanted, user)
        whole = self._make_whole(item, user)
        if wanted == REPLICATE:
            return whole
        with self._step.before(user):
            if wanted == PARTIAL:
                return self._add(PARTIAL, collectives.count_once, whole, AXIS)
            if wanted.kind == "routed":
                return self._routed(whole, wanted, user)
            if wanted.padded:
                self.zero_padded.add(
                    part := self._add(wanted, collectives.own_padded_part, whole, wanted.dim, AXIS, self._tp)
                )
                return part
            grouped, dim = self._split_groups(whole, wanted)
            part = self._add(Placement("shard", dim), collectives.own_part, grouped, dim, AXIS, self._tp)
            return self._join_groups(part, wanted, wanted)

    def _routed(self, whole: Node, wanted: Placement, user: Any) -> Node:
        if wanted.routing not in self._routings:  # the first to need it is a grouped matmul
            offsets = self._convert(user.args[2], REPLICATE, user)
            self._routings[wanted.routing] = Routing(self._step, offsets, value(whole).shape[wanted.dim], self._tp)
        return self._routings[wanted.routing].own(whole, wanted.dim)

    def _unrouted(self, item: Node, has: Placement) -> Node:
        if (item, PARTIAL) not in self._converted:
            assert has.dim is not None
            with self._step.before(item.next, like=item):
                self._converted[item, PARTIAL] = self.label(self._routings[has.routing].term(item, has.dim), PARTIAL)
        return self._converted[item, PARTIAL]

    def _make_whole(self, item: Node, user: Node) -> Node:
        """Once for all its users, and where it is made, so that no stage repeats the collective."""
        has, step = self._placed.get(item, REPLICATE), self._step
        if has != REPLICATE and (item, REPLICATE) not in self._converted:
            with step.before(user) if source(item) else step.before(item.next, like=item):
                if has == PARTIAL:
                    self._converted[item, REPLICATE] = tp_ops.all_reduce(step, item)
                else:
                    grouped, dim = self._split_groups(item, has)
                    size = self._wholes[item].shape[has.dim] // has.groups
                    gathered = tp_ops.all_gather(step, grouped, dim, size, self._tp)
                    self._converted[item, REPLICATE] = self._join_groups(gathered, has, REPLICATE)
        return self._converted.get((item, REPLICATE), item)

    def _split_groups(self, item: Node, shard: Placement) -> tuple[Node, int]:
        """Gives the groups of a strided shard a dimension of their own. Also returns the one left to divide."""
        assert shard.dim is not None
        if shard.groups == 1:
            return item, shard.dim
        shape = list(value(item).shape)
        shape[shard.dim : shard.dim + 1] = shard.groups, shape[shard.dim] // shard.groups
        placement = Placement("shard", shard.dim + 1) if self._placed.get(item) == shard else REPLICATE
        return self._add(placement, aten.reshape.default, item, shape), shard.dim + 1

    def _join_groups(self, item: Node, shard: Placement, result: Placement) -> Node:
        assert shard.dim is not None
        if shard.groups == 1:
            return item
        shape = list(value(item).shape)
        shape[shard.dim : shard.dim + 2] = [shard.groups * shape[shard.dim + 1]]
        return self._add(result, aten.reshape.default, item, shape)

    def _add(self, placement: Placement, target: Any, *args: Any) -> Node:
        return self.label(self._step.add(target, *args), placement)
