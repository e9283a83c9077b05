"""Runs the chosen ops on packed tensors, and packs or unpacks what passes between them and the others."""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.packing.attention import Attention
from pipetrain.compiler.parallel.packing.host import Selection
from pipetrain.compiler.parallel.packing.layout import (
    Layout,
    Strategy,
    as_argument,
    broadcasts,
    expanded,
    factored,
    packed_shape,
    sizes_of,
)
from pipetrain.ir import packed_attention
from pipetrain.ir.graph import StepGraph, origin, same_sizes
from pipetrain.ir.nodes import Source, argument, op_name, value

aten = torch.ops.aten


class Rewriter:
    """`zeroed` are the tensors that are zero in the tokens that are left out."""

    def __init__(
        self,
        step: StepGraph,
        strategies: Mapping[Node, Strategy],
        zeroed: Container[Node],
        selection: Callable[[Layout], Selection],
        attention: Mapping[Node, Attention] | None = None,
    ) -> None:
        self._step, self._strategies, self._zeroed = step, strategies, zeroed
        self._selection, self._attention = selection, attention or {}
        self._padded = {node: value(node) for node in step.graph.nodes}
        self._layouts: dict[Node, Layout] = {}  # of what is packed by now
        self._converted: dict[Any, Node] = {}
        self._shapes: dict[Any, list[Any]] = {}  # the packed ones. A model's layers share their fake tensors

    def rewrite(self) -> None:
        for node in self._step.ops():
            strategy = self._strategies.get(node)
            if node.target is operator.getitem:
                self._take_result(node, strategy)
            elif (attention := self._attention.get(node)) and attention.window:
                self._attend(node, attention)
            elif strategy or not self._layouts.keys().isdisjoint(node.all_input_nodes):
                self._run(node, strategy)

    def _run(self, node: Node, strategy: Strategy | None) -> None:
        given = rules.operands(node)
        forms = strategy.inputs if strategy else [None] * len(given)
        if any((item in self._layouts) != bool(form) for item, form in zip(given, forms)):
            with self._step.before(node):
                converted = iter([self._convert(item, form, node) for item, form in zip(given, forms)])
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda _: next(converted))
        if strategy is None:
            return
        if isinstance(form := strategy.results[0], tuple) and isinstance(value(node), torch.Tensor):
            self._layouts[node] = form
            if (key := (id(self._padded[node]), form)) not in self._shapes:
                self._shapes[key] = self._sizes(packed_shape(value(node).shape, form, self._selection(form).count))
            rules.resize(node, self._shapes[key])
        self._step.retrace(node)

    def _take_result(self, node: Any, strategy: Strategy | None) -> None:
        parent, place = node.args
        if place >= len(value(parent)):  # a packed kernel has no state for dropout
            return
        node.meta["val"] = value(parent)[place]
        if parent.target in (packed_attention.FORWARD, packed_attention.BACKWARD):
            form: Any = self._attention[parent].layout
        else:
            form = strategy.results[0] if strategy else None
        if isinstance(form, tuple):
            self._layouts[node] = form

    def _attend(self, node: Node, attention: Attention) -> None:
        assert attention.window
        tensors = [argument(node, name) for name in ("query", "key", "value")]
        if origin(node).backward:
            tensors = [node.all_input_nodes[0], *tensors, argument(node, "out"), argument(node, "logsumexp")]
        with self._step.before(node):
            tensors = [self._convert(item, attention.layout, node) for item in tensors]
        rows = (self._step.inputs[Source.BATCH.key(name)] for name in ("offsets", "starts"))
        node.args, node.kwargs = (*tensors, *rows, *attention.window, argument(node, "scale")), {}
        node.target = packed_attention.BACKWARD if origin(node).backward else packed_attention.FORWARD
        self._step.retrace(node)

    def _sizes(self, sizes: Sequence[Any]) -> list[Any]:
        return as_argument(self._step, sizes)

    def _convert(self, item: Node, wanted: Layout | None, user: Node) -> Node:
        """Where it is first needed. Backward unpacks again, so that only packed tensors are stored."""
        if (item in self._layouts) == bool(wanted):
            return item
        shape = self._padded[item].shape
        if wanted and broadcasts(user):
            shape = expanded(shape, wanted, self._padded[user].shape)
        key = item, wanted, sizes_of(shape), not wanted and origin(user).backward
        if key not in self._converted:
            self._converted[key] = self._pack(item, shape, wanted) if wanted else self._unpack(item)
        return self._converted[key]

    def _pack(self, item: Node, shape: Sequence[Any], layout: Layout) -> Node:
        add, selection, (factors, places) = self._step.add, self._selection(layout), factored(shape, layout)
        if op_name(item) in ("new_zeros", "zeros", "new_empty", "empty"):
            sizes = self._sizes(packed_shape(shape, layout, selection.count))
            return add(aten.zeros.default, sizes, dtype=value(item).dtype, device=value(item).device)
        if not same_sizes(value(item).shape, shape):
            item = add(aten.expand.default, item, list(shape))
        order, first = _side_by_side(len(factors), places)
        merged = [factors[dim] for dim in order]
        merged[first : first + len(places)] = [selection.total]
        rows = self._reshape(_permuted(self._step, self._reshape(item, factors), order), merged)
        packed = add(aten.index_select.default, rows, first, selection.tokens)
        return self._reshape(packed, packed_shape(shape, layout, selection.count))

    def _unpack(self, item: Node) -> Node:
        """The padding of a gradient is zero. Elsewhere it repeats a token, since an op such as log may fail on 0."""
        add, shape, selection = self._step.add, self._padded[item].shape, self._selection(self._layouts[item])
        factors, places = factored(shape, self._layouts[item])
        order, first = _side_by_side(len(factors), places)
        ordered = [factors[dim] for dim in order]
        after = ordered[first + len(places) :]
        packed = self._reshape(item, [*ordered[:first], selection.count, *after])
        rows = add(aten.index_select.default, packed, first, selection.places)
        if item in self._zeroed:
            is_padding = add(aten.logical_not.default, self._reshape(selection.kept, [-1, *[1] * len(after)]))
            rows = add(aten.masked_fill.Scalar, rows, is_padding, 0)
        back = [order.index(dim) for dim in range(len(order))]
        return add(aten.reshape.default, _permuted(self._step, self._reshape(rows, ordered), back), list(shape))

    def _reshape(self, item: Node, sizes: Sequence[Any]) -> Node:
        return self._step.add(aten.reshape.default, item, self._sizes(sizes))


def _side_by_side(rank: int, places: Sequence[int]) -> tuple[list[int], int]:
    """An order of the dimensions in which the rows have moved to just before the positions, and where they begin."""
    order = [dim for dim in range(rank) if dim not in places[:-1]]
    first = order.index(places[-1])
    return [*order[:first], *places, *order[first + 1 :]], first


def _permuted(step: StepGraph, item: Node, order: list[int]) -> Node:
    return item if order == sorted(order) else step.add(aten.permute.default, item, order)
