"""Where a tensor has its rows and positions, and how an op passes them on. It builds on tensor parallelism's rules."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.rules import SUM, Row, operands
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import argument, expression, has_side_effect, op_name, value

aten = torch.ops.aten

_ALONG_ONE_DIMENSION = rules.ops("gather scatter_add scatter.src scatter.value topk sort")
_REDUCTIONS = rules.ops("logsumexp argmax argmin max.dim min.dim var.correction std.correction any.dim all.dim")
_BROADCASTING = rules.ops("copy masked_fill.Tensor floor_divide _prelu_kernel")


class Axis(NamedTuple):
    """One factor of a dimension's size: the rows are the first of two in a dimension of rows x heads."""

    dim: int
    before: Any  # the product of the factors that precede it
    size: Any
    sort: Node | None = None  # the op that has put the tokens in another order


Layout = tuple[Axis, ...]  # the rows, unless there is only one, and then the positions


class Strategy(NamedTuple):
    """An operand that is broadcast over some of the axes has the layout that it has once it is `expanded`."""

    inputs: list[Layout | None]
    results: list[Layout | str | None]  # or `SUM`, for a sum over all tokens


def sizes_of(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sympy.sympify(expression(size)) for size in shape)


def as_argument(step: StepGraph, sizes: Sequence[Any]) -> list[Any]:
    """The inverse of `sizes_of`."""
    environment: Any = step.mode.shape_env
    return [environment.create_symintnode(at, hint=None) if at.free_symbols else int(at) for at in sizes_of(sizes)]


@functools.lru_cache(4096)
def _quotient(whole: Any, part: Any) -> Any:
    """None unless it is a whole number for every microbatch."""
    quotient = sympy.cancel(sympy.sympify(whole) / part)
    return quotient if sympy.denom(sympy.together(quotient)) == 1 else None


def whole_dimensions(shape: Sequence[Any], dims: Sequence[int]) -> Layout:
    sizes = sizes_of(shape)
    return tuple(Axis(dim, 1, sizes[dim]) for dim in dims if sizes[dim] != 1)


def reshaped(layout: Layout, before: Sequence[Any], after: Sequence[Any]) -> Layout | None:
    """None if the new shape cuts through an axis."""
    before, after, axes = sizes_of(before), sizes_of(after), []
    for axis in layout:
        start = math.prod(before[: axis.dim]) * axis.before
        for dim, size in enumerate(after):
            if (ahead := _quotient(start, math.prod(after[:dim]))) and _quotient(size, ahead * axis.size):
                axes.append(axis._replace(dim=dim, before=ahead))
                break
        else:
            return None
    return tuple(axes)


def factored(shape: Sequence[Any], layout: Layout) -> tuple[list[Any], list[int]]:
    """A shape with as many elements in which each axis is a dimension, and those dimensions."""
    factors, places = list[Any](), {}
    for dim, size in enumerate(sizes_of(shape)):
        axes, done = [axis for axis in layout if axis.dim == dim], 1
        if axes[1:] and not _quotient(axes[1].before, axes[0].before * axes[0].size):
            axes.reverse()
        for axis in axes:
            factors += [gap] if (gap := _quotient(axis.before, done)) != 1 else []
            places[axis], done = len(factors), axis.before * axis.size
            factors.append(axis.size)
        factors += [rest] if (rest := _quotient(size, done)) != 1 else []
    return factors, [places[axis] for axis in layout]


def packed_shape(shape: Sequence[Any], layout: Layout, tokens: Any) -> list[Any]:
    """One row is left, and its positions are all the tokens."""
    sizes = list(sizes_of(shape))
    for axis in layout:
        sizes[axis.dim] = _quotient(sizes[axis.dim], axis.size)
    sizes[layout[-1].dim] *= tokens
    return sizes


def broadcasts(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _BROADCASTING


def expanded(shape: Sequence[Any], layout: Layout, result: Sequence[Any]) -> list[Any]:
    """The shape of a broadcast operand with the result's rank and with all its tokens."""
    sizes, dims = [*[1] * (len(result) - len(shape)), *shape], {axis.dim for axis in layout}
    return [result[dim] if dim in dims else size for dim, size in enumerate(sizes)]


def follow(node: Node, index: int, layout: Layout) -> Strategy | None:
    """How the op treats each token alone, given the layout of one operand or result, or None if it does not."""
    if has_side_effect(node) or "binds" in node.meta:
        return None
    tensors, count = rules.tensors_of(node), len(operands(node))
    if node.target in rules.RESHAPES:
        other = reshaped(layout, tensors[index].shape, tensors[1 - index].shape)
        return (Strategy([other], [layout]) if index else Strategy([layout], [other])) if other else None
    rows = {row[index]: row for row in _rows(node) if len(row) == len(tensors)}
    if not rows.keys() >= {axis.dim for axis in layout}:
        return None
    forms: list[Any] = []
    for place in range(len(tensors)):
        dims: list[Any] = [rows[axis.dim][place if not broadcasts(node) else -1] for axis in layout]
        if broadcasts(node) and all(rows[axis.dim][place] is None for axis in layout):
            forms.append(None)
        elif all(isinstance(dim, int) for dim in dims):
            forms.append(tuple(axis._replace(dim=dim) for axis, dim in zip(layout, dims)))
        elif len(set(dims)) == 1 and (place >= count or dims[0] is None):
            forms.append(dims[0])
        else:
            return None
    return Strategy(forms[:count], forms[count:])


def follow_all(node: Node, layouts: Mapping[Node, Layout]) -> Strategy | None:
    """One that suits all the operands that have a layout."""
    given = [(index, item) for index, item in enumerate(operands(node)) if item in layouts]
    strategy = follow(node, given[0][0], layouts[given[0][1]]) if given else None
    for index, item in given if strategy else ():
        shift = value(node).dim() - value(item).dim() if broadcasts(node) else 0
        if strategy and strategy.inputs[index] != tuple(at._replace(dim=at.dim + shift) for at in layouts[item]):
            return None
    return strategy


def _rows(node: Node) -> Iterator[Row]:
    """Beyond tensor parallelism's rules, those for the ops that lead into and out of a language model."""
    count = len(operands(node))
    if node.target is aten.embedding.default:
        yield from ((None, dim, dim) for dim in range(value(node).dim() - 1))
    elif node.target is aten.embedding_dense_backward.default:
        dims = () if argument(node, "scale_grad_by_freq") else range(value(node.args[1]).dim())
        yield from ((dim, dim, SUM) for dim in dims)
    elif node.target in rules.ENTROPIES:
        yield from _entropy(node)
    elif node.target is aten.scatter_add.default and value(node).dim() == 1:
        yield None, 0, 0, SUM  # as a router counts each expert's tokens
    elif node.target in _ALONG_ONE_DIMENSION:
        shapes = [sizes_of(tensor.shape) for tensor in rules.tensors_of(node)]
        for dim in set(range(len(shapes[0]))) - {argument(node, "dim") % max(1, len(shapes[0]))}:
            yield from [(dim,) * len(shapes)] * (len({shape[dim] for shape in shapes}) == 1)
    elif node.target is aten.repeat.default:
        added = value(node).dim() - value(argument(node, "self")).dim()
        times = sizes_of(argument(node, "repeats"))[added:]
        yield from ((dim, added + dim) for dim, number in enumerate(times) if number == 1)
    elif node.target is aten.glu.default:
        yield from rules.along(node, argument(node, "dim"))
    elif node.target in _BROADCASTING:
        yield from rules.along(node)
    elif node.target in _REDUCTIONS and count == 1:
        yield from rules.reduced(node)
    else:
        yield from rules.rows(node)


def _entropy(node: Node) -> Iterator[Row]:
    is_reduced, class_weights = bool(argument(node, "reduction")), [None] * bool(argument(node, "weight"))
    for label in range(value(argument(node, "target")).dim()):
        score = label + bool(label)  # the classes come second
        if op_name(node).endswith("backward"):
            yield None if is_reduced else label, score, label, *class_weights, None, score
        else:
            yield score, label, *class_weights, *((SUM, SUM) if is_reduced else (label, None))
