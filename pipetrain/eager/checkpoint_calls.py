"""Makes each of the model's `torch.utils.checkpoint` calls a plain call inside a region that is recomputed.

Plain PyTorch runs the function a second time, and the reentrant form runs it without autograd at first. What that does
to gradients and to the norms' statistics is done here by further ops, which every stage sees alike.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipetrain.eager.op_effects import written_by
from pipetrain.eager.ops import OpMode, name_of, tensors_in
from pipetrain.eager.placeholder import become
from pipetrain.eager.tensor_table import TensorTable
from pipetrain.models.reentrant import with_own_outputs
from pipetrain.utils import torch_private


class Regions(Protocol):
    def enter(self) -> None: ...

    def leave(self) -> None: ...


class CheckpointCalls:
    """Of one call of the model. Without a `table` of its tensors, what a reentrant call leaves behind has gradients."""

    def __init__(self, regions: Regions, table: TensorTable | None = None) -> None:
        self._regions, self._table = regions, table

    def replaced(self) -> AbstractContextManager[None]:
        return torch_private.checkpoint_replaced(self._call_reentrant, self._region)

    @contextmanager
    def _region(self, _: Any = None) -> Iterator[None]:
        if not torch.is_grad_enabled() or OpMode.is_inside:
            yield
            return
        self._regions.enter()
        try:
            with nn.modules.module.register_module_forward_hook(_update_again):
                yield
        finally:
            self._regions.leave()

    def _call_reentrant(self, function: Callable[..., Any], *args: Any) -> Any:
        if not (torch.is_grad_enabled() and any(isinstance(at, Tensor) and at.requires_grad for at in args)):
            with torch.no_grad():  # not even its parameters get a gradient
                return function(*args)
        start = len(table.references) if (table := self._table) else 0
        with self._region(), _Accumulators() as accumulators:
            result = function(*args)
        inner = accumulators.found
        if table:
            inner += [at for number, at in enumerate(table.references[start:], start) if number not in table.given]
        result = with_own_outputs(result)
        with torch_private.DisableTorchFunction():
            for tensor in (reference() for reference in inner):
                # Only the outputs have a gradient. A stage that replays the call finds placeholders here.
                if tensor is not None and tensor.grad_fn:
                    become(tensor, tensor.detach())
        return result


class _Accumulators(TorchFunctionMode):
    """Finds the tensors that have no gradient until an op writes to them."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = () if OpMode.is_inside else written_by(name_of(function), args, kwargs or {})
        self.found += [weakref.ref(tensor) for tensor in written if not tensor.requires_grad]
        return function(*args, **(kwargs or {}))


def _update_again(module: nn.Module, args: Any, output: Any) -> None:
    """A forward hook. A norm that backward will reach updates its statistics again, on the stage that holds them."""
    is_norm = isinstance(module, torch_private.NormBase) and module.training and module.track_running_stats
    if is_norm and args and not OpMode.is_inside and any(tensor.requires_grad for tensor in tensors_in((output,))):
        with torch.no_grad(), torch.random.fork_rng([args[0].device] * args[0].is_cuda):
            module.forward(*args)
