"""One region as a CUDA graph, with the fixed buffers that it reads and writes. Only `_capture` calls CUDA."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from pipetrain.codegen.codegen import Function
from pipetrain.ir.nodes import (
    Source,
    depends_on_values,
    is_gradient,
    is_view,
    key,
    leaves,
    source,
    storage_owner,
    value,
)
from pipetrain.ir.program import Program
from pipetrain.utils.errors import RunError

_WRITTEN = (Source.GRADIENT, Source.BUFFER, Source.TOTAL)


@dataclass
class GraphBuffers:
    """The memory of one microbatch in flight on one stage.

    Graphs that share a pool overwrite each other's results, unless they replay in the order of their capture. A slot's
    graphs do: it holds one microbatch at a time, whose jobs always come in one order. Different slots' graphs do not,
    since a short batch or a microbatch without labels changes the order between them.
    """

    pool: Any = None
    fixed: set[int] = field(default_factory=set)  # the addresses of its storages, all kept alive by its graphs

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        self.fixed.add(tensor.untyped_storage().data_ptr())
        return tensor

    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self.fixed


class CapturedRegion:
    """Made from a call's inputs without computing anything. Each `replay` then stands for one call of the function."""

    def __init__(
        self, program: Program, function: Function, slot: GraphBuffers, values: dict[str, Any], resident: dict[str, Any]
    ) -> None:
        inputs = [node for node in program.inputs if isinstance(value(node), torch.Tensor)]
        self._places = [(key(node), node in program.resident) for node in inputs]
        self._written = [source(storage_owner(node)) in _WRITTEN for node in inputs]
        found = self._find(values, resident)
        # The batch, the scalars and the results of ops outside graphs are new each time, and are always copied in.
        # Not a view of a gradient: copying it out again would undo what the graph added to the whole.
        self._passing = [
            not (node in program.resident or is_gradient(node)) and (not slot.owns(tensor) or _wanders(node))
            for node, tensor in zip(inputs, found)
        ]
        self._buffers = [slot.adopt(_like(at)) if new else at.detach() for at, new in zip(found, self._passing)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._buffers))
        own_values, own_resident = dict(values), dict(resident)
        for (name, is_resident), buffer in zip(self._places, self._buffers):
            (own_resident if is_resident else own_values)[name] = buffer
        self._graph, self._sends = _capture(lambda: function(own_values, own_resident), slot)
        self._kept = {key(node): own_values[key(node)] for node in program.keeps - program.resident}
        self._spent = [name for name in values if name not in own_values]
        for result in leaves([self._kept, self._sends]):
            if isinstance(result, torch.Tensor):
                slot.adopt(result)

    def _find(self, values: dict[str, Any], resident: dict[str, Any]) -> list[torch.Tensor]:
        return [resident[name] if is_resident else values[name] for name, is_resident in self._places]

    def replay(self, values: dict[str, Any], resident: dict[str, Any], warn: Callable[[str], None]) -> tuple[Any, ...]:
        found = self._find(values, resident)
        addresses = map(torch.Tensor.data_ptr, found)
        moved = [index for index, (now, then) in enumerate(zip(addresses, self._addresses)) if now != then]
        for index in moved:
            if not self._passing[index]:
                warn(self._places[index][0])
            copy_into(self._buffers[index], found[index])
        self._graph.replay()
        for index in moved:
            if self._written[index]:
                copy_into(found[index], self._buffers[index])
        for name in self._spent:
            del values[name]
        values.update(self._kept)
        return self._sends


def _wanders(node: Node) -> bool:
    """Whether it is a view whose place in its tensor depends on values."""
    return is_view(node) and (depends_on_values(node) or _wanders(node.all_input_nodes[0]))


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _capture(work: Callable[[], tuple[Any, ...]], slot: GraphBuffers) -> tuple[torch.cuda.CUDAGraph, tuple[Any, ...]]:
    graph = torch.cuda.CUDAGraph()
    slot.pool = slot.pool or torch.cuda.graph_pool_handle()
    try:
        # By default, a CUDA call in another thread, such as NCCL's watchdog, would spoil the capture.
        with torch.cuda.graph(graph, pool=slot.pool, capture_error_mode="thread_local"):
            return graph, work()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = error.__context__ or error  # ending a spoilt capture fails too
        raise RunError(
            f"A CUDA graph could not be captured: {cause}\nAdd the op to cuda_graph.blacklist, or turn graphs off."
        ) from error


def copy_into(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
    """Also where elements of `buffer` share memory, as they do along an expanded dimension."""
    if 0 in buffer.stride():
        once = tuple(slice(None if stride else 1) for stride in buffer.stride())
        buffer, tensor = buffer[once], tensor[once]
    buffer.copy_(tensor)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, so that a graph uses the kernels, and gives the bits, of a plain run."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = _like(tensor)
    copy_into(copy, tensor)
    return copy
