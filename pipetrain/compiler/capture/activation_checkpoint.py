"""Turns the model's own `torch.utils.checkpoint` calls into marks on their ops, which `recompute` then runs again.

Each function is captured once, with autograd on. Where checkpointing changes plain PyTorch's result, so does this.
"""

import bisect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.capture.tracer import Tracer, Uncapturable
from pipetrain.ir.graph import ancestors
from pipetrain.ir.nodes import argument, op_name
from pipetrain.models.reentrant import with_own_outputs
from pipetrain.utils import torch_private
from pipetrain.utils.torch_private import DisableTorchFunction, FunctionalTensor, next_autograd_sequence

_TWICE = "inside torch.utils.checkpoint, which runs that code a second time during backward"


class CheckpointCalls:
    def __init__(self, tracer: Tracer, buffers: Callable[[], dict[str, Node | None]]) -> None:
        self._tracer, self._buffers = tracer, buffers
        self._count = 0
        self._reentrant: list[int] = []  # the autograd sequence numbers at which such calls begin and end
        self._updated: dict[str, Node | None] = {}

    def marked(self) -> AbstractContextManager[None]:
        return torch_private.checkpoint_replaced(self._call_reentrant, self._region)

    def outside(self, item: Any) -> Any:
        """A reentrant call runs without autograd at first, so what it leaves behind, outputs aside, has no gradient."""
        if not (self._reentrant and isinstance(item, FunctionalTensor) and item.grad_fn):
            return item
        is_inner = bisect.bisect_right(self._reentrant, torch_private.autograd_sequence(item.grad_fn)) % 2
        return item.detach() if is_inner else item

    def end_forward(self) -> None:
        updated, self._updated = self._updated, {}
        now = self._buffers() if updated else {}
        for name in (name for name in updated if now[name] is not updated[name]):
            raise Uncapturable(f"changes the buffer {name} both after and {_TWICE}. Use pipeline.recompute instead")

    @contextmanager
    def _region(self, call: Callable[[], Any]) -> Iterator[None]:
        tracer = self._tracer
        if not torch.is_grad_enabled():
            yield
            return

        before, outer, saved = self._buffers(), tracer.checkpoint, tracer.saved
        self._count += 1
        tracer.checkpoint = outer or self._count
        try:
            with tracer.packing():
                yield
            changed = {name: node for name, node in self._buffers().items() if node is not before[name]}
            if changed and tracer.saved > saved:
                self._update_again(call, changed)
        finally:
            tracer.checkpoint, tracer.saved = outer, saved

    def _update_again(self, call: Callable[[], Any], changed: dict[str, Node | None]) -> None:
        """Running statistics move twice in plain PyTorch. That can be done at once if nothing else depends on when."""
        with torch.no_grad():
            results = [item for item in torch_private.tree_leaves(call()) if isinstance(item, FunctionalTensor)]
        with DisableTorchFunction():
            read = ancestors([self._tracer.node(result.from_functional()) for result in results], _is_read)
        now = self._buffers()
        for name, node in changed.items():
            if name in self._updated or node in read:
                problem = "more than once" if name in self._updated else "and reads it"
                raise Uncapturable(f"changes the buffer {name} {problem} {_TWICE}. Use pipeline.recompute instead")
            self._updated[name] = now[name]

    def _call_reentrant(self, function: Callable[..., Any], *args: Any) -> Any:
        self._tracer.irregular += 1  # `outside` needs the autograd node of each op
        if not (torch.is_grad_enabled() and any(isinstance(at, torch.Tensor) and at.requires_grad for at in args)):
            with torch.no_grad():  # not even its parameters get a gradient
                return function(*args)
        start, earlier = next_autograd_sequence(), len(self._reentrant)
        with self._region(partial(function, *args)):
            result = function(*args)
        end, outputs = next_autograd_sequence(), with_own_outputs(result)
        self._reentrant[earlier:] = start, end  # in place of the calls inside it
        return outputs


def _is_read(node: Node, item: Node) -> bool:
    """A batch norm in training does not compute its output from its statistics."""
    is_norm = "batch_norm" in op_name(node) and len(node.args) > 5 and node.args[5] is not False
    return not is_norm or item not in (argument(node, "running_mean"), argument(node, "running_var"))
