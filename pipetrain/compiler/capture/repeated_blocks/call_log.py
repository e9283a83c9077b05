"""The calls of torch functions that a block makes, in a form that is equal only for blocks that compute the same."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.compiler.capture.tracer import Tracer
from pipetrain.ir.graph import ancestors, fingerprints, is_literal
from pipetrain.ir.nodes import SYMBOLIC, expression, layout, leaves, value
from pipetrain.utils import torch_private
from pipetrain.utils.torch_private import FunctionalTensor

_IMMUTABLE = {type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_DEVICES = ("cpu", "cuda")
_OWN_MODES = 2  # the tracer and functionalization
_TORCH_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor", "torch._ops.aten")
# The only calls that may return no tensor, and the only attributes that may be read. Others, such as `register_hook`,
# `grad` or `item`, set or tell something that the tensors' layouts do not determine.
_QUERIES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "requires_grad", "is_nested", "is_sparse"),
    *("device", "is_cpu", "is_cuda", "is_meta", "__setitem__", "T", "mT"),
}


class Unrepeatable(Exception):
    """Copies of the block's ops might not do all that the block does."""


class Slot(int):
    """A tensor, numbered from 1 by its first appearance in the block's calls."""


class Modes(NamedTuple):
    """What a block may switch for some of its calls."""

    grad: bool
    autocasts: tuple[tuple[str, torch.dtype], ...]
    is_checkpointed: bool

    @classmethod
    def current(cls, tracer: Tracer) -> "Modes":
        devices = filter(torch.is_autocast_enabled, _DEVICES)
        autocasts, pack = tuple((at, torch.get_autocast_dtype(at)) for at in devices), torch_private.pack_hook()
        # With autocast's cache, a call's ops depend on earlier calls. No log shows what other hooks and modes do.
        is_cached = autocasts and torch.is_autocast_cache_enabled()
        if is_cached or pack not in (None, tracer.pack) or torch_private.dispatch_mode_count() != _OWN_MODES:
            raise Unrepeatable
        return cls(torch.is_grad_enabled(), autocasts, pack is not None)

    @contextmanager
    def applied(self, tracer: Tracer) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device in _DEVICES:
                dtype = dict(self.autocasts).get(device)
                if dtype or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=bool(dtype), cache_enabled=False))
            if self.is_checkpointed:
                stack.enter_context(tracer.packing())
            yield


def fixed_settings() -> Hashable:
    """What else decides which ops a call traces. A block that changes any of it is not repeated."""
    return torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch_private.backend_flags()


class Call(NamedTuple):
    signature: Hashable
    modes: Modes
    function: Any
    arguments: Any  # (args, kwargs), with slots for the tensors
    result: Any  # likewise


@dataclass
class CallLog:
    calls: list[Call] = field(default_factory=list)
    inputs: dict[Slot, "Input"] = field(default_factory=dict)
    returned: list[Slot] = field(default_factory=list)  # the tensors that the block made and returned


class Input(NamedTuple):
    """A tensor that the block did not make: an argument, a parameter, a buffer or any other."""

    node: Node
    kind: Hashable  # all that decides which ops a call traces for it
    requires_grad: bool


def substitute(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to each member of that kind."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, dict):
        return {name: substitute(part, kind, function) for name, part in item.items()}
    if isinstance(item, list | tuple) and not isinstance(item, torch.Size):
        return type(item)([substitute(part, kind, function) for part in item])
    return item


def describe_input(tracer: Tracer, tensor: Any) -> Input:
    if type(tensor) is not FunctionalTensor:
        raise Unrepeatable
    node = tracer.node(tensor.from_functional())
    if (form := layout(tensor)) != layout(value(node)):  # as after a change in place
        raise Unrepeatable
    # Capture looks into a mask that is made of constants, and may fold it.
    if node not in tracer.literals:
        tracer.literals[node] = fingerprints(sorted(ancestors([node])))[node] if is_literal(node) else None
    return Input(node, (form, tensor.requires_grad, tracer.literals[node]), tensor.requires_grad)


class Slots:
    """The tensors of one block's call."""

    def __init__(self, tracer: Tracer) -> None:
        self.tensors: dict[Slot, torch.Tensor] = {}
        self.inputs: dict[Slot, Input] = {}
        self._tracer, self._slots = tracer, dict[int, Slot]()

    def of(self, tensor: torch.Tensor) -> Slot:
        if (slot := self._slots.get(id(tensor))) is None:
            self._slots[id(tensor)] = slot = Slot(len(self._slots) + 1)
            self.tensors[slot] = tensor
        return slot

    def made_among(self, result: Any) -> list[Slot]:
        found = (self._slots.get(id(leaf)) for leaf in leaves(result))
        return list(dict.fromkeys(slot for slot in found if slot and slot not in self.inputs))

    def signature(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Hashable:
        if torch_private.function_mode_count():  # a further mode would see the call after ours
            raise Unrepeatable
        arguments = self._encode(args), self._encode([*kwargs.items()]) if kwargs else None
        return function, *arguments, Modes.current(self._tracer), fixed_settings()

    def _encode(self, item: Any) -> Any:
        kind = type(item)
        if kind in _IMMUTABLE:
            return kind, item
        if isinstance(item, torch.Tensor):
            if slot := self._slots.get(id(item)):
                return slot
            self.inputs[self.of(item)] = given = describe_input(self._tracer, item)
            return given.kind
        if kind in (tuple, list, torch.Size):
            return kind, *map(self._encode, item)
        if kind is slice:
            return kind, self._encode((item.start, item.stop, item.step))
        if kind in SYMBOLIC:
            return kind, expression(item)
        if kind is float:
            return kind, repr(item)  # 0.0 and -0.0 are equal
        raise Unrepeatable


def check_repeatable(function: Any, result: Any) -> None:
    """Any Python inside the call must be torch's own, because the log does not show it."""
    name = getattr(function, "__name__", "")
    is_attribute = name == "__get__"
    name = function.__self__.__name__ if is_attribute else name
    home = getattr(function, "__module__", None) or "torch"  # none for a method that is written in C++
    if not (home in _TORCH_MODULES or (home.startswith("torch") and torch_private.is_builtin(function))):
        raise Unrepeatable
    if name not in _QUERIES and (is_attribute or not all(type(at) is FunctionalTensor for at in leaves(result))):
        raise Unrepeatable
