"""Follows where a value differs from the padded step's, from the model's last layer to the loss.

A packed tensor has no values for the padding. That is harmless if a mask or an ignored label removes them before
anything adds tokens up, or if only other tokens are picked. Both depend on the batch, so the host checks them.
A *grid* is the host's tensor of booleans, with a dimension for each axis of a layout, that marks the missing values.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.packing.layout import Layout, as_argument, broadcasts, expanded, factored
from pipetrain.compiler.parallel.packing.tokens import Tokens, refusal
from pipetrain.ir.graph import StepGraph, evaluate, is_literal, origin
from pipetrain.ir.nodes import argument, op_name, value

aten = torch.ops.aten

_PRODUCTS = (aten.mul.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
PICKING = aten.index.Tensor, aten.select.int, aten.gather.default, aten.index_select.default, aten.masked_select.default
MOVING = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.cat.default)
_COUNTS_PADDING = (
    "lets padded positions count in the result. Pad on the right with the label -100, mask them with the attention_mask"
)


class Reach:
    def __init__(self, step: StepGraph, tokens: Tokens) -> None:
        self._step, self._tokens, self._host = step, tokens, tokens.host

    def masked(self, node: Any, forms: Sequence[Layout | None], grid: Node, *, with_zero: bool) -> Node | None:
        """The grid after an op that replaces some tokens' values as the batch says. None for any other op."""
        if origin(node).custom:  # its backward code may pass the gradient on all the same
            return None
        passing: list[tuple[Any, Any, Any]] = []  # an operand, and how it compares where the values pass
        if node.target in _PRODUCTS:
            passing = [(item, torch.ne, 0) for item in node.args]
        elif node.target in rules.ENTROPIES:
            passing = [(node.args[1], torch.ne, argument(node, "ignore_index"))]
        elif node.target is aten.scatter_add.default and not forms[0]:
            passing = [(node.args[3], torch.ne, 0)]
        elif op_name(node) == "masked_fill" and self._is_filler(node.args[2], with_zero):
            passing = [(node.args[1], torch.eq, False)]
        elif node.target is aten.where.self:
            sides = zip((False, True), node.args[1:])
            passing = [(node.args[0], torch.eq, side) for side, other in sides if self._is_filler(other, with_zero)]
        layouts = dict(zip(rules.operands(node), forms))
        for item, compare, number in passing:
            if item in self._host.known and (layout := layouts[item]):
                shape = value(item).shape
                shape = expanded(shape, layout, value(node).shape) if broadcasts(node) else list(shape)
                passes = self._host.call(compare, self._host.copy(item), number)
                return self._host.call(_passing, grid, passes, shape, *self._factored(shape, layout))
        return None

    def either(self, grids: Sequence[Node]) -> Node:
        return grids[0] if len(set(grids)) == 1 else self._host.call(_either, list(grids))

    def moved(self, node: Node, given: Sequence[tuple[Layout, Node]], dims: Sequence[int]) -> Node:
        """For an op of `MOVING`, whose result has its tokens along `dims`: the marks, in a tensor of its rank."""
        marks = [self._spread(item, *each, dims) for item, each in zip(rules.operands(node), given)]
        first = marks if node.target is aten.cat.default else marks[0]
        return self._host.call(_apply, node.target, first, *node.args[1:])

    def grid_of(self, marks: Node, layout: Layout, part: int | None) -> Node:
        return self._host.call(_grid_of, marks, part, as_argument(self._step, [axis.size for axis in layout]))

    def check_picks(self, node: Any, layout: Layout, grid: Node) -> bool:
        """Whether it is an op of `PICKING` whose indices the host can check."""
        picked, *others = rules.operands(node)
        if node.target not in PICKING or not self._host.known.issuperset(others):
            return False
        indexed: Sequence[int] = range(value(picked).dim())
        if node.target is aten.index.Tensor:
            indexed = range(sum(value(at).dim() if at and value(at).dtype == torch.bool else 1 for at in node.args[1]))
        elif node.target in (aten.index_select.default, aten.select.int):
            indexed = [indexed[node.args[1]]]
        marks = self._spread(picked, layout, grid, [*indexed, *(axis.dim for axis in layout)])
        indices = torch.fx.map_arg(node.args[1:], self._host.copy)
        marks = self._host.call(_apply, node.target, marks, *indices)
        if counted := node.meta.get("counts_if"):  # where no label counts, `counted_rows` picks any token
            self.check_clear(node, self._host.call(_if_any, marks, self._host.copy(self._step.inputs[counted])))
        else:
            problem = "reads a padded position. Pick tokens by the attention_mask, pad on the other side"
            self._tokens.require(_is_clear, refusal(node, problem), marks)
        return True

    def check_clear(self, node: Node, grid: Node) -> None:
        self._tokens.require(_is_clear, refusal(node, _COUNTS_PADDING), grid)

    def _is_filler(self, item: Any, is_zero: bool) -> bool:
        if not isinstance(item, Node):
            return item == 0 or not is_zero
        if op_name(item) in ("zeros", "zeros_like", "new_zeros"):
            return True
        return (
            not value(item).dim() and is_literal(item) and self._is_filler(evaluate(self._step, item).item(), is_zero)
        )

    def _factored(self, shape: Sequence[Any], layout: Layout) -> tuple[list[Any], list[int]]:
        factors, places = factored(shape, layout)
        return as_argument(self._step, factors), places

    def _spread(self, item: Node, layout: Layout, grid: Node, dims: Sequence[int]) -> Node:
        """The marks in a tensor of the item's rank, which has its size along `dims`."""
        with_axes = {axis.dim for axis in layout}
        small, shape = (
            [size if dim in kept else 1 for dim, size in enumerate(value(item).shape)] for kept in (with_axes, dims)
        )
        return self._host.call(_spread, grid, small, *self._factored(small, layout), shape)


def _passing(grid: Tensor, passes: Tensor, shape: list[int], factors: list[int], places: list[int]) -> Tensor:
    by_token = passes.expand(shape).reshape(factors).movedim(places, list(range(len(places))))
    return grid & by_token.reshape(*grid.shape, math.prod(factors) // grid.numel()).any(-1)


def _spread(grid: Tensor, small: list[int], factors: list[int], places: list[int], shape: list[int]) -> Tensor:
    placed = grid.reshape(*grid.shape, *[1] * (len(factors) - len(places))).movedim(list(range(len(places))), places)
    return placed.expand(factors).reshape(small).expand(shape)


def _grid_of(marks: Any, part: int | None, sizes: list[int]) -> Tensor:
    return (marks if part is None else marks[part]).reshape(sizes)


def _apply(op: Any, *args: Any) -> Any:
    return op(*args)


def _either(grids: list[Tensor]) -> Tensor:
    return torch.stack(grids).any(0)


def _if_any(marks: Tensor, counted: Tensor) -> Tensor:
    return marks & counted.any()


def _is_clear(_: Tensor, marks: Tensor) -> bool:
    return not marks.any()
