"""Which microbatches a captured graph is valid for."""

import functools
import math
from collections.abc import Callable

import sympy
import torch
from torch.fx import Node

from pipetrain.codegen.codegen import generate
from pipetrain.ir.batch import FlatBatch, Path, describe
from pipetrain.ir.graph import StepGraph, ancestors, size_values
from pipetrain.ir.nodes import source
from pipetrain.ir.program import Program
from pipetrain.utils.torch_private import python_source


def changing_sizes(batch: FlatBatch, example: FlatBatch) -> frozenset[tuple[int, int]]:
    """The (tensor, dimension) sizes to trace as symbols.

    They follow from the run's first microbatch alone, never from what came since, so a resumed run uses the same
    graphs. Sizes 0 and 1 broadcast differently, and the number of samples takes few values: those stay fixed.
    """
    return frozenset(
        (index, dimension)
        for index, (path, tensor) in enumerate(batch.tensors.items())
        for dimension, size in enumerate(tensor.shape)
        if size > 1
        and (dimension, size) != (0, batch.samples)
        and (not _has_size(example, path, dimension, size) or (describe(path), dimension) in example.varying)
    )


def varying_sizes(first: FlatBatch, *others: FlatBatch) -> list[tuple[str, int]]:
    """By tensor and dimension. Empty if most microbatches have one shape, as a graph for exactly that then pays."""
    if 2 * sum(other.shapes() != first.shapes() for other in others) <= len(others):
        return []
    sizes = ((list(other.tensors), at) for other in others for at in changing_sizes(other, first))
    return sorted({(describe(paths[index]), dimension) for paths, (index, dimension) in sizes})


def _has_size(batch: FlatBatch, path: Path, dimension: int, size: int) -> bool:
    return path in batch.tensors and batch.tensors[path].shape[dimension : dimension + 1] == (size,)


def serves(step: StepGraph, batch: FlatBatch) -> bool:
    """Whether the graph is valid for that batch too."""
    if batch.structure() != step.batch.structure():
        return False
    fits = (
        size > 1 if (index, dimension) in step.sizes else _has_size(step.batch, path, dimension, size)
        for index, (path, tensor) in enumerate(batch.tensors.items())
        for dimension, size in enumerate(tensor.shape)
    )
    return all(fits) and Guard(step).bind(batch) is not None


def decide_by_sizes(step: StepGraph, node: Node, traced: dict[str, int]) -> bool:
    """The outcome of a branch on a tensor made from sizes and constants. Sizes with the other one get another graph."""
    needed, constants = ancestors([node]), step.constants
    ops = tuple(member for member in step.ops() if member in needed)
    function = generate(Program(ops, frozenset(filter(source, needed)), sends=(node,)), "branch on sizes")

    @functools.lru_cache(4096)
    def outcome(**sizes: int) -> bool:
        return bool(function(sizes, constants)[0])

    taken = outcome(**traced)
    step.size_tests.append(lambda sizes: outcome(**sizes) == taken)
    return taken


class Guard:
    """All that capture assumed of the symbolic sizes, and of the entries that are not tensors."""

    def __init__(self, step: StepGraph) -> None:
        self.step = step  # from which the cache makes it again
        environment, names = step.mode.shape_env, {*step.sizes.values(), *step.counted_sizes}
        assert environment is not None
        conditions = [guard.expr for guard in environment.guards]
        conditions += [sympy.Eq(symbol, other) for symbol, other in environment.replacements.items()]
        conditions += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
        # Counting needs a batch of the right shapes, so the conditions on counts come second.
        unknowns = {item: {str(name) for name in item.free_symbols} for item in conditions}
        on_shapes = [item for item in conditions if unknowns[item] <= {*step.sizes.values()}]
        on_counts = [item for item in conditions if unknowns[item] <= names and item not in on_shapes]
        self._on_shapes, self._on_counts = _all_of(on_shapes), _all_of(on_counts)
        self._symbols, self._tests, self._read = step.sizes, tuple(step.size_tests), step.read
        self._shapes, self._counted = step.batch.shapes(), step.counted_sizes if on_counts else {}

    def bind(self, batch: FlatBatch) -> dict[str, int] | None:
        """The symbols' values for this batch, or None if the graph is not valid for it."""
        if any(batch.content(path) != content for path, content in self._read.items()):
            return None
        shapes = batch.shapes()
        if not self._symbols and shapes != self._shapes:
            return None
        sizes = size_values(shapes, self._symbols)
        if not (self._on_shapes(sizes) and all(test(sizes) for test in self._tests)):
            return None
        return sizes if self._on_counts(sizes | {name: at.of(batch) for name, at in self._counted.items()}) else None


def _all_of(conditions: list[sympy.Basic]) -> Callable[[dict[str, int]], bool]:
    code = compile(f"all([{', '.join(map(python_source, conditions))}])", "<size guard>", "eval")

    def holds(sizes: dict[str, int]) -> bool:
        try:
            return eval(code, {"math": math, "torch": torch, **sizes})
        except ZeroDivisionError:
            return False

    return holds
