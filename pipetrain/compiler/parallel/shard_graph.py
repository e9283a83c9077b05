"""Turns the graph of whole tensors into the one that every tp rank runs on its parts."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.parallel.rules import RESHAPES, SIZED, ShardingStrategy, operands, redraws_dropout
from pipetrain.distributed import collectives
from pipetrain.ir.graph import StepGraph, origin, same_sizes
from pipetrain.ir.mesh import PARTIAL, REPLICATE, Placement
from pipetrain.ir.nodes import is_random, leaves, op_name, source, value
from pipetrain.utils.errors import RunError
from pipetrain.utils.torch_private import enable_python_dispatcher

aten = torch.ops.aten
AXIS = "tp"


def localize(
    step: StepGraph, inputs: Mapping[Node, Placement], layouts: Mapping[Node, ShardingStrategy], tp: int
) -> None:
    local = _Localizer(step, tp)
    for node, placement in inputs.items():
        shape = local.shape(value(node).shape, placement)
        node.meta.update(val=step.empty(shape, value(node).dtype), placements={AXIS: placement})
        local.label(node, placement)
    for node in step.ops():
        local.rewrite(node, layouts.get(node))


class _Localizer:
    def __init__(self, step: StepGraph, tp: int) -> None:
        self._step, self._tp = step, tp
        self._placed: dict[Node, Placement] = {}
        self._whole: dict[Node, Node] = {}

    def shape(self, whole: Sequence[Any], placement: Placement) -> list[Any]:
        return [int(size) // self._tp if dim == placement.dim else size for dim, size in enumerate(whole)]

    def label(self, node: Node, placement: Placement) -> Node:
        self._placed[node], node.meta["placement"] = placement, str(placement)
        return node

    def rewrite(self, node: Node, layout: ShardingStrategy | None) -> None:
        if node.target is not operator.getitem:
            wanted = iter(layout.inputs if layout else [REPLICATE] * len(operands(node)))
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda at: self._convert(at, next(wanted), node))
        if layout is None:
            self.label(node, REPLICATE)
            return
        self._retrace(node, layout)
        self.label(node, layout.results[0])
        draws = is_random(node) and not origin(node).backward
        node.meta["own_randomness"] = draws or redraws_dropout(node)
        if draws:
            node.target = collectives.OwnRandomness(node.target, AXIS)

    def _retrace(self, node: Any, layout: ShardingStrategy) -> None:
        shapes = [
            self.shape(result.shape, placement) if isinstance(result, torch.Tensor) else None
            for result, placement in zip(leaves(value(node)), layout.results)
        ]
        if node.target in RESHAPES:  # a squeeze would also drop a dimension that dividing has left with size 1
            node.target, node.args, node.kwargs = aten.reshape.default, (node.args[0], shapes[0]), {}
        elif node.target in SIZED:
            node.update_arg(1, shapes[0])
        with self._step.mode, enable_python_dispatcher():
            node.meta["val"] = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))
        for result, shape, placement in zip(leaves(value(node)), shapes, layout.results):
            divided = placement.dim
            if divided is not None and shape and not same_sizes([result.shape[divided]], [shape[divided]]):
                raise RunError(
                    f"Tensor parallelism has a wrong rule for {op_name(node)} ({origin(node).line}): it gives "
                    f"{list(result.shape)}, not {shape}. Replicate the parameters before it with mesh.placements."
                )

    def _convert(self, item: Node, wanted: Placement, user: Node) -> Node:
        if self._placed.get(item, REPLICATE) == wanted:
            return item
        whole = self._make_whole(item, user)
        if wanted == REPLICATE:
            return whole
        with self._step.before(user):
            if wanted == PARTIAL:
                return self._add(PARTIAL, collectives.count_once, whole, AXIS)
            grouped, dim = self._split_groups(whole, wanted)
            part = self._add(Placement("shard", dim), collectives.own_part, grouped, dim, AXIS, self._tp)
            return self._join_groups(part, wanted, wanted)

    def _make_whole(self, item: Node, user: Node) -> Node:
        """Once for all its users, and where it is made, so that no stage repeats the collective."""
        has = self._placed.get(item, REPLICATE)
        if has != REPLICATE and item not in self._whole:
            with self._step.before(user) if source(item) else self._step.before(item.next, like=item):
                if has == PARTIAL:
                    self._whole[item] = reduced = self._add(REPLICATE, collectives.all_reduce, item, AXIS)
                    reduced.meta["collective"] = "all-reduce"
                else:
                    grouped, dim = self._split_groups(item, has)
                    gathered = self._add(REPLICATE, collectives.all_gather, grouped, dim, AXIS, self._tp)
                    gathered.meta["collective"] = "all-gather"
                    self._whole[item] = self._join_groups(gathered, has, REPLICATE)
        return self._whole.get(item, item)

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
