"""Separates a matrix that holds several projections, such as q, k and v, so that each can be divided by itself.

Each projection becomes a parameter of its own, and the ops between the matrix and the slices of its product run once
for each, forward and backward.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.parallel import rules
from pipetrain.ir.graph import StepGraph, invariant_nodes, must_run_once, origin, same_sizes
from pipetrain.ir.mesh import Placement
from pipetrain.ir.nodes import Source, argument, input_name, source, symbols, value
from pipetrain.ir.program import Rows

aten = torch.ops.aten

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
_SLICES = (aten.slice.Tensor, aten.select.int)
_FARTHEST = 32  # ops between a weight and the slices of its product


class _Range(NamedTuple):
    dim: int
    start: int
    stop: int

    @classmethod
    def of(cls, rows: Rows) -> "_Range":
        return cls(rows.dim, rows.start, rows.stop)


def find_projections(step: StepGraph) -> list[Rows]:
    found: dict[str, list[Rows]] = {}
    invariant = invariant_nodes(step)
    matrices = {
        node: input_name(node)
        for node in step.inputs.values()
        if source(node) is Source.PARAMETER and value(node).dim() <= 2
    }
    for node in step.ops():
        if node in invariant or not (ranges := sorted(set(_taken(node).values()))):
            continue
        edges = [0, *(at.stop for at in ranges)]
        is_tiled = [at.start for at in ranges] == edges[:-1] and edges[-1] == value(node).shape[ranges[0].dim]
        if len(ranges) > 1 and is_tiled and len({at.dim for at in ranges}) == 1:
            traced = [_weights_behind(node, at, invariant, matrices) for at in ranges]
            for parts in zip(*traced):
                found.setdefault(parts[0].parameter, list(parts))
    return [rows for parts in found.values() for rows in parts]


def separate(step: StepGraph, projections: Sequence[Rows]) -> None:
    """Any op that still needs a whole matrix gets its projections joined."""
    if not projections:
        return
    slicer, joined = _Slicer(step), dict[Node, str]()
    for name, group in itertools.groupby(projections, lambda rows: rows.parameter):
        step.rows[name] = parts = list(group)
        whole = step.inputs.pop(Source.PARAMETER.key(name))
        with step.before(step.ops()[0], like=min(whole.users, default=None)):
            together = step.add(aten.cat.default, _inputs(step, whole, parts), parts[0].dim)
        step.replace(whole, together)
        joined[together] = name
    for name, parts in step.rows.items():
        if total := step.inputs.pop(Source.GRADIENT.key(name), None):
            for addition, (rows, own) in itertools.product(list(total.users), zip(parts, _inputs(step, total, parts))):
                if term := slicer.part(addition.args[1], _Range.of(rows)):
                    with step.before(addition):
                        step.add(aten.add_.Tensor, own, term)
            for node in (*total.users, total):
                step.graph.erase_node(node)
    invariant, known = invariant_nodes(step), set(projections)
    for node in step.ops():
        if node in joined:
            slicer.spread(node, list(map(_Range.of, step.rows[joined[node]])))
        for reader, wanted in ({} if node in invariant else _taken(node)).items():
            if (behind := _weights_behind(node, wanted, invariant, joined)) and known.issuperset(behind):
                with step.before(reader):
                    step.replace(reader, step.add(aten.reshape.default, slicer.part(node, wanted), value(reader).shape))
    step.remove_dead()


def _inputs(step: StepGraph, whole: Any, parts: Sequence[Rows]) -> list[Node]:
    shapes = [_sized(value(whole).shape, _Range.of(rows)) for rows in parts]
    kind, dtype = whole.meta["source"], value(whole).dtype
    return [step.input(kind, rows.name, step.empty(shape, dtype)) for rows, shape in zip(parts, shapes)]


def _sized(shape: Sequence[Any], wanted: _Range) -> list[Any]:
    return [wanted.stop - wanted.start if dim == wanted.dim else size for dim, size in enumerate(shape)]


def _taken(node: Node) -> dict[Node, _Range]:
    """The range of a forward value that each of its readers takes, if nothing reads it whole."""
    taken = {}
    user: Any
    for user in (user for user in node.users if not origin(user).backward):
        if user.target not in (*_SLICES, *_SPLITS) or symbols(user.args):
            return {}
        dim = argument(user, "dim") % value(node).dim()
        if symbols(size := value(node).shape[dim]):
            return {}
        if user.target in _SLICES:
            places = _places(user, size)
            taken[user] = _Range(dim, places.start, places.stop if places.step == 1 else places.start)
            continue
        sizes = [1 if user.target is aten.unbind.int else part.shape[dim] for part in value(user)]
        edges = [0, *itertools.accumulate(sizes)]
        taken |= {at: _Range(dim, *edges[at.args[1] :][:2]) for at in user.users}
    return taken if all(at.start < at.stop for at in taken.values()) else {}


def _places(node: Node, size: int) -> range:
    """Those that a slice or select takes, or that its backward op fills."""
    if node.target in (aten.select.int, aten.select_backward.default):
        return range(index := argument(node, "index") % size, index + 1)
    return range(size)[argument(node, "start") : argument(node, "end") : argument(node, "step")]


def _sources(node: Node, wanted: _Range) -> list[_Range | None] | None:
    """What the op needs of each operand to make a range of its result: a range, or None for all of it."""
    if source(node) or must_run_once(node) or not isinstance(value(node), torch.Tensor):
        return None
    tensors = rules.tensors_of(node)
    if node.target in rules.RESHAPES:
        before, after = (tensor.shape for tensor in tensors)
        for dim, size in enumerate(before):
            if not symbols(size) and size > 1 and rules.same_count(before[:dim], after[: wanted.dim]):
                start, stop = (Fraction(edge * int(size), int(after[wanted.dim])) for edge in wanted[1:])
                return [_Range(dim, int(start), int(stop))] if start.denominator == stop.denominator == 1 else None
        return None
    for row in rules.rows(node):
        sizes = [tensor.shape[dim] for tensor, dim in zip(tensors, row) if isinstance(dim, int)]
        if row[-1] == wanted.dim and not symbols(sizes) and len(set(sizes)) == 1:
            return [wanted._replace(dim=dim) if isinstance(dim, int) else None for dim in row[:-1]]
    return None


def _weights_behind(
    node: Node, wanted: _Range, invariant: set[Node], matrices: Mapping[Node, str], reach: int = _FARTHEST
) -> list[Rows]:
    """The parts of `matrices` that a range of a value is made from; none if it needs part of anything else."""
    if node in matrices:
        return [Rows(matrices[node], wanted.start, wanted.stop, wanted.dim, is_projection=True)]
    pairs = [(item, at) for item, at in zip(rules.operands(node), _sources(node, wanted) or ()) if at]
    if not reach or (node.target in rules.MATMULS and not invariant.issuperset(item for item, _ in pairs)):
        return []
    found: list[Rows] = []
    for item, at in pairs:
        if not (behind := _weights_behind(item, at, invariant, matrices, reach - 1)):
            return []
        found += behind
    return found


class _Slicer:
    """Makes a range of a value from the same range of what it is made from."""

    def __init__(self, step: StepGraph) -> None:
        self._step = step
        self._made: dict[tuple[Node, _Range], Node | None] = {}

    def part(self, node: Any, wanted: _Range) -> Node | None:
        """None stands for zeros."""
        if (node, wanted) not in self._made:
            self._made[node, wanted] = self._make(node, wanted)
        return self._made[node, wanted]

    def spread(self, weight: Node, ranges: Sequence[_Range]) -> None:
        """A matmul that sums over all the projections, as their input's gradient does, becomes a sum of matmuls."""
        step, dim = self._step, ranges[0].dim
        for user in list(weight.users):
            given = rules.operands(user)
            row = next((row for row in rules.rows(user) if row[given.index(weight)] == dim), None)
            if user.target in rules.RESHAPES:
                moved = rules.unmoved(value(weight).shape, Placement("shard", dim), value(user).shape)
                row = (dim, moved.dim) if moved else None
            if row and (user.target in rules.RESHAPES | rules.PERMUTATIONS or user.target is aten._to_copy.default):
                self.spread(user, [at._replace(dim=cast(int, row[-1])) for at in ranges])
            elif row and row[-1] == rules.SUM and user.target in (aten.mm.default, aten.bmm.default):
                dims = cast(list[int], row)
                pairs = [[self.part(item, at._replace(dim=each)) for item, each in zip(given, dims)] for at in ranges]
                with step.before(user):
                    terms = [step.add(user.target, *pair) for pair in pairs if all(pair)]
                    while len(terms) > 1:
                        terms[:2] = [step.add(aten.add.Tensor, *terms[:2])]
                user.replace_all_uses_with(terms[0] if terms else user)

    def _make(self, node: Any, wanted: _Range) -> Node | None:
        step, shape = self._step, _sized(value(node).shape, wanted)
        if (pieces := _pieces(node, wanted.dim)) is not None:
            touched = [(item, at) for item, at in pieces if at.start < wanted.stop and wanted.start < at.stop]
            if not touched:
                return None
            if [at for _, at in touched] == [range(*wanted[1:])]:
                with step.before(node):
                    return step.cast(step.add(aten.reshape.default, touched[0][0], shape), value(node).dtype)
        elif needs := _sources(node, wanted):
            given = [self.part(item, at) if at else item for item, at in zip(rules.operands(node), needs)]
            if None not in given:
                return self._again(node, iter(given), shape)
            if node.target is aten.add.Tensor and len(given) == 2 and argument(node, "alpha") == 1:
                other = given[0] or given[1]
                if other is None or (same_sizes(value(other).shape, shape) and value(other).dtype == value(node).dtype):
                    return other
        place = node.next if not source(node) else step.ops()[0]
        with step.before(place, like=None if source(node) else node):
            return step.add(aten.slice.Tensor, node, *wanted)

    def _again(self, node: Any, given: Iterator[Any], shape: list[Any]) -> Node:
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(given))
        with self._step.before(node):
            if node.target in rules.RESHAPES:
                return self._step.add(aten.reshape.default, args[0], shape)
            args = (args[0], shape, *args[2:]) if node.target in rules.SIZED else args
            return self._step.add(node.target, *args, **kwargs)


def _pieces(node: Any, dim: int) -> list[tuple[Node, range]] | None:
    """For an op that lays values side by side along `dim`, with zeros between: each value and its places."""
    laying = (aten.cat.default, aten.stack.default, aten.slice_backward.default, aten.select_backward.default)
    if node.target not in laying or argument(node, "dim") % value(node).dim() != dim:
        return None
    if node.target in laying[2:]:
        return None if symbols(node.args[2:]) else [(node.args[0], _places(node, value(node).shape[dim]))]
    items = [item for item in node.args[0] if value(item).dim() > dim or node.target is aten.stack.default]
    sizes = [1 if node.target is aten.stack.default else value(item).shape[dim] for item in items]
    return list(zip(items, itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)]))))
