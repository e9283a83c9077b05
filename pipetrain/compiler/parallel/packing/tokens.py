"""Which tokens of a microbatch are kept. The host works that out when it binds one, and checks what packing assumes."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pipetrain.compiler.parallel.packing import host
from pipetrain.compiler.parallel.packing.layout import sizes_of
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import StepGraph, batch_values, origin
from pipetrain.ir.nodes import Source, value
from pipetrain.utils.errors import RefusedError

_IDS, MASK = ("input_ids",), ("attention_mask",)
_STARTS = Source.BATCH.key("starts")
_REFUSAL = "data.packing cannot be used: "


def find_batch(step: StepGraph) -> tuple[Node, Node] | None:
    """The inputs that hold the ids and the mask, if there can be padding to drop."""
    paths = list(step.batch.tensors)
    if MASK not in paths:
        step.notes.append("data.packing changes nothing: the batches have no attention_mask to mark any padding.")
        return None
    if _IDS not in paths:
        raise RefusedError(f"data.packing needs input_ids in the batch, which has {step.batch.describe()}.")
    _check_shapes(step.batch.tensors[_IDS], step.batch.tensors[MASK])
    ids, mask = (step.inputs[Source.BATCH.key(str(paths.index(path)))] for path in (_IDS, MASK))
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
    return f"{_REFUSAL}{where} {problem}, or set data.packing=false."


def cause_of(error: Exception) -> str:
    """A refusal without its advice."""
    return str(error).removeprefix(_REFUSAL).partition(". ")[0].replace("data.packing", "packing").rstrip(".")


class Tokens:
    """The graph's new size and inputs, and the checks that guard them. `is_asked` is whether `data.packing` is set."""

    def __init__(self, step: StepGraph, ids: Node, mask: Node, *, is_asked: bool) -> None:
        self._step, self.ids, self.is_asked = step, ids, is_asked
        self.rows, self.length = _align_sizes(step, ids), sizes_of(value(ids).shape)[-1]
        self.host, self._checks = host.HostGraph(step), list[Node]()
        self._kept = self.host.call(_kept, self.host.copy(ids), self.host.copy(mask))
        # By rows, unless there is only one, and positions.
        self.padding = self.host.call(_padding, self._kept)
        example = _kept(step.batch.tensors[_IDS], step.batch.tensors[MASK])
        size = host.new_count(step, "tokens", _count, value(ids).numel())
        self.selection = host.select(step, "", size, [self.rows, value(ids).shape[-1]])
        step.input(Source.BATCH, "offsets", step.empty([self.rows + 1], torch.int32))
        step.input(Source.BATCH, "starts", _inputs(example)[_STARTS])

    def require(self, holds: Callable[..., Any], message: str, *args: Any) -> None:
        """Refuses a microbatch unless `holds(kept, *args)`."""
        self._checks.append(self.host.call(_require, holds, message, self._kept, *args))

    def example(self) -> dict[str, Any]:
        """The tensors and sizes of the microbatch that was captured."""
        return batch_values(self._step.batch, self._step.sizes)

    def finish(self) -> None:
        run, name = self.host.function(self._kept, *self._checks), str(self.selection.count)
        host.add_packer(self._step, partial(_pack, run, name))


def _pack(run: Any, symbol: str, values: Mapping[str, Any]) -> dict[str, Any]:
    inputs = _inputs(run(values)[0])
    return {symbol: inputs[_STARTS][-1]} | inputs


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
    return int(batch.tensors[MASK].count_nonzero())


def _kept(ids: Tensor, mask: Tensor) -> Tensor:
    _check_shapes(ids, mask)
    return mask.flatten(0, -2) != 0


def _padding(kept: Tensor) -> Tensor:
    return ~kept.squeeze(0)


def _require(holds: Callable[..., Any], message: str, *args: Any) -> None:
    if not holds(*args):
        raise RefusedError(message)


def _inputs(kept: Tensor) -> dict[str, Any]:
    running = host.at_least_one(kept)
    starts = (0, *itertools.accumulate(running.sum(1).tolist()))
    rows = {Source.BATCH.key("offsets"): torch.tensor(starts, dtype=torch.int32), _STARTS: starts}
    return host.indices("", kept, running) | rows
