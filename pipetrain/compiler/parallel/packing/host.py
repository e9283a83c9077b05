"""What the host works out from a microbatch before it runs: which tokens are kept, and whether that is allowed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from pipetrain.codegen.codegen import Function, generate
from pipetrain.compiler.parallel.packing.layout import sizes_of
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import CountedSize, StepGraph, ancestors, must_run_once
from pipetrain.ir.nodes import Source, depends_on_values, key, source
from pipetrain.ir.program import Packer, Program
from pipetrain.utils.torch_private import new_size


class HostGraph:
    """Ops that run on the CPU before a microbatch does: plain functions, and copies of ops that read only the batch."""

    def __init__(self, step: StepGraph) -> None:
        self._step, self._graph, self._copies = step, Graph(), dict[Node, Node]()
        self.known = {node for node in step.inputs.values() if source(node) in (Source.BATCH, Source.CONSTANT)}
        for node in step.ops():
            if self.known.issuperset(node.all_input_nodes) and not (must_run_once(node) or depends_on_values(node)):
                self.known.add(node)

    def copy(self, node: Node) -> Node:
        for member in sorted(ancestors([node], lambda _, item: item not in self._copies) - self._copies.keys()):
            self._copies[member] = copy = self._graph.node_copy(member, self._copies.__getitem__)
            if "device" in copy.kwargs:
                copy.update_kwarg("device", torch.device("cpu"))
        return self._copies[node]

    def call(self, function: Callable[..., Any], *args: Any) -> Node:
        return self._graph.call_function(function, args)

    def function(self, *results: Node) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        """From a microbatch's tensors and sizes to the results."""
        needed = ancestors(results)
        constants = frozenset(node for node in needed if source(node) is Source.CONSTANT)
        ops = tuple(node for node in self._graph.nodes if node in needed and not source(node))
        resident = {key(node): self._step.constants[key(node)].cpu() for node in constants}
        return _HostFunction(Program(ops, constants, sends=results), resident)


@dataclass(frozen=True, eq=False)
class _HostFunction:
    """No part of a packer is a closure, so that the cache can store it."""

    program: Program
    resident: dict[str, Tensor]

    @cached_property
    def _run(self) -> Function:
        return generate(self.program, "packing")

    def __call__(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        return self._run(dict(values), self.resident)


class Selection(NamedTuple):
    """Some of a layout's tokens. The nodes are inputs of the graph, which `indices` gives values."""

    count: Any  # a symbol
    total: Any
    kept: Node
    tokens: Node
    places: Node


def select(step: StepGraph, name: str, count: torch.SymInt, shape: list[Any]) -> Selection:
    """`shape` is that of `kept`."""
    total = step.empty(shape, torch.bool).numel()
    examples: Any = (shape, torch.bool), ([count], torch.int64), ([total], torch.int64)
    inputs = (step.input(Source.BATCH, f"{name}{part}", step.empty(*at)) for part, at in zip(_PARTS, examples))
    return Selection(*sizes_of([count, total]), *inputs)


_PARTS = Selection._fields[2:]


def indices(name: str, kept: Tensor, running: Tensor) -> dict[str, Tensor]:
    """`tokens` picks the `running` ones from all. `places` undoes that, and puts a neighbour in the others' place."""
    flat = running.flatten()
    found = kept, flat.nonzero()[:, 0], (flat.cumsum(0) - 1).clamp(min=0)
    return {Source.BATCH.key(f"{name}{part}"): tensor for part, tensor in zip(_PARTS, found)}


def at_least_one(kept: Tensor) -> Tensor:
    """The ops need a token to run on. One that is not kept has been shown not to count."""
    running = kept.clone(memory_format=torch.contiguous_format)
    running.view(-1)[0] |= ~kept.any()
    return running


def new_count(step: StepGraph, name: str, count: Callable[[FlatBatch], int], most: Any) -> torch.SymInt:
    """A size that the values of a batch decide."""
    traced = partial(_traced, count)
    size = new_size(step.mode.shape_env, traced(step.batch), name)
    step.counted_sizes[str(sizes_of([size])[0])] = CountedSize(traced, most)
    return size


def _traced(count: Callable[[FlatBatch], int], batch: FlatBatch) -> int:
    return max(2, count(batch))  # a size of 1 would be traced as a fixed one, and the graph for 2 serves it


def add_packer(step: StepGraph, pack: Packer) -> None:
    """It may read what the earlier ones give."""
    step.pack = partial(_in_turn, step.pack, pack) if step.pack else pack


def _in_turn(earlier: Packer, later: Packer, values: Mapping[str, Any]) -> dict[str, Any]:
    found = earlier(values)
    return found | later({**values, **found})
