"""Which tokens of a microbatch are kept. The host works that out when it binds one, and checks what packing assumes."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from pipetrain.codegen.codegen import generate
from pipetrain.compiler.parallel.packing.layout import sizes_of
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import StepGraph, ancestors, must_run_once, origin
from pipetrain.ir.nodes import Source, depends_on_values, input_name, key, source, value
from pipetrain.ir.program import Program
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.torch_private import new_size

_IDS, _MASK = ("input_ids",), ("attention_mask",)


def find_batch(step: StepGraph) -> tuple[Node, Node] | None:
    """The inputs that hold the ids and the mask, if there can be padding to drop."""
    paths = list(step.batch.tensors)
    if _MASK not in paths:
        step.notes.append("data.packing changes nothing: the batches have no attention_mask to mark any padding.")
        return None
    if _IDS not in paths:
        raise RefusedError(f"data.packing needs input_ids in the batch, which has {step.batch.describe()}.")
    _check_shapes(step.batch.tensors[_IDS], step.batch.tensors[_MASK])
    ids, mask = (step.inputs[Source.BATCH.key(str(paths.index(path)))] for path in (_IDS, _MASK))
    return (ids, mask) if sizes_of(value(ids).shape)[-1] != 1 else None


def _check_shapes(ids: Tensor, mask: Tensor) -> None:
    if ids.shape != mask.shape or ids.dim() < 2:
        raise RefusedError(
            "data.packing needs input_ids and attention_mask of one shape, with a row for each sequence. They are "
            f"{list(ids.shape)} and {list(mask.shape)}."
        )


def refusal(node: Node, problem: str) -> str:
    place = origin(node)
    where = f"{place.module or 'the model'}{f' ({place.line})' if place.line else ''}"
    return f"data.packing cannot be used: {where} {problem}, or set data.packing=false."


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
        run = generate(Program(ops, constants, sends=results), "packing")
        resident = {key(node): self._step.constants[key(node)].cpu() for node in constants}
        return lambda values: run(dict(values), resident)


class Tokens:
    """The graph's new size and inputs, and the checks that guard them."""

    def __init__(self, step: StepGraph, ids: Node, mask: Node) -> None:
        self._step, self.ids = step, ids
        self.rows, self.length = _align_sizes(step, ids), sizes_of(value(ids).shape)[-1]
        self.host, self._checks = HostGraph(step), list[Node]()
        self._kept = self.host.call(_kept, self.host.copy(ids), self.host.copy(mask))
        # By rows, unless there is only one, and positions.
        self.padding = self.host.call(_padding, self._kept)
        size = new_size(step.mode.shape_env, _count(step.batch), "tokens")
        self.count = sizes_of([size])[0]
        step.counted_sizes[str(self.count)] = _count
        rows_and_length = self.rows, value(ids).shape[-1]
        examples: dict[str, Any] = {
            "kept": step.empty(rows_and_length, torch.bool),
            "tokens": step.empty([size], torch.int64),
            "places": step.empty([self.rows * rows_and_length[1]], torch.int64),
            "offsets": step.empty([self.rows + 1], torch.int32),
            "starts": _inputs(_kept(step.batch.tensors[_IDS], step.batch.tensors[_MASK]))["starts"],
        }
        self.inputs = {name: step.input(Source.BATCH, name, example) for name, example in examples.items()}

    def require(self, holds: Callable[..., Any], message: str, *args: Any) -> None:
        """Refuses a microbatch unless `holds(kept, *args)`."""
        self._checks.append(self.host.call(_require, holds, message, self._kept, *args))

    def example(self) -> dict[str, Any]:
        """The tensors and sizes of the microbatch that was captured."""
        step, tensors = self._step, list(self._step.batch.tensors.values())
        sizes = {name: tensors[index].shape[dim] for (index, dim), name in step.sizes.items()}
        return sizes | {Source.BATCH.key(str(index)): tensor for index, tensor in enumerate(tensors)}

    def finish(self) -> None:
        run, name = self.host.function(self._kept, *self._checks), str(self.count)
        wanted = [input_name(node) for node in self.inputs.values()]

        def pack(values: Mapping[str, Any]) -> dict[str, Any]:
            inputs = _inputs(run(values)[0])
            return {name: inputs["starts"][-1]} | {Source.BATCH.key(each): inputs[each] for each in wanted}

        pack(self.example())  # so that planning alone shows a refusal
        self._step.pack = pack


def _align_sizes(step: StepGraph, ids: Node) -> int:
    """Gives the tensors of the ids' shape one symbol for their length, and returns the number of rows.

    To compare a symbolic size, or to take its value, makes that a condition of the graph.
    """
    for index, tensor in enumerate(step.batch.tensors.values()):
        if tensor.shape == step.batch.tensors[_IDS].shape:
            is_alike = value(step.inputs[Source.BATCH.key(str(index))]).shape == value(ids).shape
            assert is_alike
    return math.prod(map(int, value(ids).shape[:-1]))


def _count(batch: FlatBatch) -> int:
    """To trace with. A size of 1 would be traced as a fixed one, and the graph for 2 serves it."""
    return max(2, int(batch.tensors[_MASK].count_nonzero()))


def _kept(ids: Tensor, mask: Tensor) -> Tensor:
    _check_shapes(ids, mask)
    return mask.flatten(0, -2) != 0


def _padding(kept: Tensor) -> Tensor:
    return ~kept.squeeze(0)


def _require(holds: Callable[..., Any], message: str, *args: Any) -> None:
    if not holds(*args):
        raise RefusedError(message)


def _inputs(kept: Tensor) -> dict[str, Any]:
    """`tokens` picks the kept ones from all. `places` undoes that, and puts a neighbour in the place of padding."""
    packed = kept.clone()
    packed[0, 0] |= ~kept.any()  # empty rows still need a token to run on, and padding has been shown not to count
    starts = (0, *itertools.accumulate(packed.sum(1).tolist()))
    tokens, places = packed.flatten().nonzero()[:, 0], (packed.flatten().cumsum(0) - 1).clamp(min=0)
    offsets = torch.tensor(starts, dtype=torch.int32)
    return {"kept": kept, "tokens": tokens, "places": places, "offsets": offsets, "starts": starts}
