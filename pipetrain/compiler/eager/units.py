"""Follows one call of the model, and divides it into units: the runs of ops between possible cuts."""

import weakref
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.compiler.eager.lent_values import LentValues
from pipetrain.compiler.eager.scopes import Loop, Scope, Scopes
from pipetrain.compiler.eager.side_effects import StateWatch
from pipetrain.compiler.eager.stand_ins import Kernels, Storages
from pipetrain.eager.checkpoint_calls import CheckpointCalls
from pipetrain.eager.effects import NORMS, norm_update
from pipetrain.eager.ops import CLAMPS, Function, OpMode, WholeCall, name_of, reads_values, storage_of, tensors_in
from pipetrain.eager.probed_checkpoints import ProbedCheckpoints
from pipetrain.ir.eager import ModuleCall
from pipetrain.utils import torch_private

_KEPT_BYTES = 1 << 26  # of saved tensors, for a model that differentiates in forward
_READS = frozenset(("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__", "equal"))
_MOST_READS = 2000, 20  # of made-up values: in all, and for each of the model's tensors


@dataclass
class Unit:
    """It begins with a module's call, a custom autograd function, or the first use of a parameter."""

    crossing_bytes: int = 0  # that Python holds when it begins
    entered: list[ModuleCall] = field(default_factory=list)  # the modules with parameters
    parameters: dict[str, Scope] = field(default_factory=dict)  # in the order of use
    buffers: list[str] = field(default_factory=list)
    ops: list[tuple[str, str, bool]] = field(default_factory=list)  # name, module, and whether it has a backward
    forward: float = 0.0  # the seconds of its kernels
    backward: float = 0.0
    stored_bytes: int = 0
    changes_state: bool = False
    is_joined: bool = False  # to the unit before: forward differentiates through both, or both update one norm


@dataclass
class Path:
    """What one call did, in plain values that one rank can send to the others."""

    training: bool
    units: list[Unit]
    turned: list[Loop]
    decides: bool  # Python read a tensor's value, so another call may go another way


class UnitRecorder(OpMode):
    def __init__(
        self, module: nn.Module, values: LentValues, kernels: Kernels, watch: StateWatch, quantized: Container[str]
    ) -> None:
        super().__init__()
        self._quantized, self._dequantized = quantized, set[int]()  # the sizes of those that the running op reads
        self._values, self._kernels, self._watch = values, kernels, watch
        self._names = {member: name for name, member in module.named_modules()}
        self._units, self._entered, self._checkpoints = [Unit()], Counter[str](), ProbedCheckpoints(module)
        self._first_use: dict[str, int] = {}  # the unit, for each parameter
        self._first_update: dict[int, int] = {}  # the unit, for each running statistic's id
        self._made: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by id, with the unit
        self._stored, self._kept_bytes, self._reads = Storages(), 0, 0

    def run(self, call: Callable[[], object], *, training: bool) -> Path:
        self._scopes, hooks = Scopes(), nn.modules.module
        with ExitStack() as stack:
            # Its frames hold the loss, whose graph holds this object, and nothing collects a cycle through autograd.
            stack.callback(delattr, self, "_scopes")
            stack.enter_context(hooks.register_module_forward_pre_hook(self._enter))
            stack.enter_context(hooks.register_module_forward_hook(lambda *_: self._scopes.leave(), always_call=True))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, self._load))
            stack.enter_context(self._kernels)
            stack.enter_context(CheckpointCalls(self._checkpoints).replaced())
            stack.enter_context(self.watching())
            call()
            turned = sorted(self._scopes.turned)
        self._units[-1].changes_state |= self._watch.has_changed()
        return Path(training, self._units, turned, bool(self._reads))

    def _enter(self, member: nn.Module, _: Any) -> None:
        self._scopes.enter(name := self._names.get(member))
        if name and not OpMode.is_inside and next(member.parameters(), None) is not None:
            self._entered[name] += 1
            with self.unwatched():
                self._begin_unit()
            self._units[-1].entered.append((name, self._entered[name]))

    def _begin_unit(self) -> None:
        if not self._units[-1].parameters:
            return
        with torch_private.disable_current_modes():
            self._units[-1].changes_state |= self._watch.has_changed()
        self._made = {key: made for key, made in self._made.items() if made[0]() is not None}
        alive: dict[int, int] = {}
        for tensor in (reference() for reference, _ in self._made.values()):
            if tensor is not None and (storage := storage_of(tensor)):
                alive[storage] = min(alive.get(storage, 0) + tensor.nbytes, tensor.untyped_storage().nbytes())
        self._units.append(Unit(sum(alive.values())))

    def _save(self, tensor: Tensor) -> Any:
        with torch_private.DisableTorchFunction(), torch_private.disable_current_modes():
            if not storage_of(tensor):
                return tensor.detach()
            size = tensor.untyped_storage().nbytes()
            is_dequantized = tensor.numel() in self._dequantized and not tensor.requires_grad  # again in backward
            if not (self._checkpoints.is_recomputing or is_dequantized):
                self._count_stored(tensor)
            if self._kept_bytes + size > _KEPT_BYTES:
                return tensor.shape, tensor.dtype, tensor.device
            self._kept_bytes += size
            return tensor.detach()

    def _count_stored(self, tensor: Tensor) -> None:
        if storage_of(tensor) and tensor not in self._stored and tensor not in self._values.storages:
            self._stored.add(tensor)
            self._units[-1].stored_bytes += tensor.untyped_storage().nbytes()

    def _load(self, saved: Any) -> Tensor:
        with torch_private.DisableTorchFunction(), torch_private.disable_current_modes():
            return saved if isinstance(saved, Tensor) else self._values.stand_ins.blank(*saved)

    def op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = name_of(function)
        if not reads_values(name):
            return function(*args, **kwargs)
        tensors, kernels = tensors_in((args, kwargs)), self._kernels
        used = [self._values.names[id(tensor)] for tensor in tensors if self._values.is_parameter(tensor)]
        if isinstance(function, WholeCall) or (used and self._first_use.keys().isdisjoint(used)):
            self._begin_unit()
        if name == "grad":
            self._join_since(min(map(self._unit_of, tensors_in((args[1:2], kwargs.get("inputs")))), default=0))
        self._count_read(name)
        kernels.seconds = kernels.matmul_seconds = 0.0
        self._dequantized = {at.numel() for at in tensors if self._values.names.get(id(at), "") in self._quantized}
        self._checkpoints.before(function)
        runs_again = self._checkpoints.is_recomputing
        try:
            result = self.inner_op(function, args, kwargs)
            for tensor in self._checkpoints.after(function, args, kwargs, result):
                self._count_stored(tensor)
        finally:
            self._values.take_back()
        unit, made = self._units[-1], tensors_in((result,))
        for tensor in made:
            if id(tensor) not in self._values.names and not any(tensor is given for given in tensors):
                self._made[id(tensor)] = weakref.ref(tensor), len(self._units) - 1
        has_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in made or tensors[:1])
        has_backward &= bool(made) or name == "__setitem__"
        unit.ops.append((name.removesuffix(".__get__").strip("_"), self._scopes.modules[-1], has_backward))
        unit.forward, unit.backward = unit.forward + kernels.seconds, unit.backward + runs_again * kernels.seconds
        if has_backward:  # a matmul runs once for each operand's gradient, and other ops read one tensor more
            operands = 2 if isinstance(function, WholeCall) else min(2, sum(at.requires_grad for at in tensors))
            unit.backward += operands * kernels.matmul_seconds + 1.5 * (kernels.seconds - kernels.matmul_seconds)
        return self._watch.sources.follow(name, args, kwargs, result)

    def inner_op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        unit, op = self._units[-1], name_of(function)
        self._watch.note(function, args, kwargs)
        for statistic in norm_update(args, kwargs)[0] if op in NORMS else ():  # the next call builds on both updates
            self._join_since(self._first_update.setdefault(id(statistic), len(self._units) - 1))
        for tensor in tensors_in((args, kwargs)) if reads_values(op) else ():
            if (name := self._values.names.get(id(tensor))) is None:
                continue
            if not self._values.is_parameter(tensor):
                unit.buffers += [name] * (name not in unit.buffers)
                continue
            self._values.lend(tensor)
            if op == "data.__set__" and tensor is args[0] is not args[1]:
                self._values.refuse_write()
            if name not in unit.parameters:
                unit.parameters[name] = self._scopes.here("" if unit.parameters else "parameter")
                self._first_use.setdefault(name, len(self._units) - 1)
        if op in CLAMPS and storage_of(args[0]) and args[0] in self._values.storages:
            return args[0]  # the run finds out whether the real values change
        return function(*args, **kwargs)

    def _unit_of(self, tensor: Tensor) -> int:
        reference, unit = self._made.get(id(tensor), (None, 0))
        if reference and reference() is tensor:
            return unit
        return self._first_use.get(self._values.names.get(id(tensor), ""), 0)

    def _join_since(self, first: int) -> None:
        for unit in self._units[first + 1 :]:
            unit.is_joined = True

    def _count_read(self, name: str) -> None:
        self._reads += name in _READS
        if self._values.stand_ins.were_used and self._reads > _MOST_READS[0] + _MOST_READS[1] * len(self._values.names):
            raise TimeoutError("a loop does not end on made-up values")
