"""Calls the model on a few microbatches, to see in which order it uses its weights and what each part costs.

A weight has its values only while an op reads it, so the whole model is never in memory.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from pipetrain.compiler.eager.side_effects import StateFindings, StateWatch
from pipetrain.data.seeding import globals_kept
from pipetrain.eager.checkpoint_calls import CheckpointCalls
from pipetrain.eager.draws import Draws
from pipetrain.eager.ops import Function, OpMode, name_of, reads_values, storage_of, tensors_in
from pipetrain.eager.probed_checkpoints import ProbedCheckpoints
from pipetrain.eager.results import Results, Wanted, WatchedCall
from pipetrain.ir.batch import FlatBatch, rebuild
from pipetrain.ir.eager import ModuleCall
from pipetrain.ir.plan import Op, Role
from pipetrain.models.model import Model
from pipetrain.models.module_tensors import named_tensors
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private, user_code
from pipetrain.utils.errors import RefusedError


@dataclass
class Unit:
    """The ops between two possible cuts. It begins with a module's call, or else at the first use of a parameter."""

    start: ModuleCall | None
    crossing_bytes: int = 0  # that Python holds when it begins
    entered: list[ModuleCall] = field(default_factory=list)
    parameters: dict[str, None] = field(default_factory=dict)  # in the order of use
    buffers: set[str] = field(default_factory=set)
    ops: list[Op] = field(default_factory=list)
    work: list[tuple[float, int, bool]] = field(default_factory=list)  # each kernel's FLOPs, bytes, and half precision
    stored_bytes: int = 0
    has_backward: bool = False
    changes_state: bool = False


class ProbedCall(NamedTuple):
    batch: FlatBatch
    training: bool
    units: list[Unit]
    results: Results


class Probed(NamedTuple):
    calls: list[ProbedCall]
    changed_buffers: frozenset[str]
    state: StateFindings


def probe(
    objective: Objective,
    model: Model,
    batches: Sequence[tuple[FlatBatch, bool]],
    wanted: Wanted,
    device: torch.device,
    seed: int,
    *,
    for_replicas: bool,
) -> Probed:
    """Each batch comes with whether it is trained on, and those that are come first. The model stays as it was."""
    watch, draws = StateWatch(objective), Draws(seed, device, model.streams)

    def run(number: int) -> ProbedCall:
        given, training = batches[number]
        moved = rebuild(dict(given.batch), lambda _, at: at.to(device, copy=True) if torch.is_tensor(at) else at)
        watched = WatchedCall(objective, FlatBatch.of(moved, given.samples), wanted, training=training)
        call = _Call(objective.module, values, watch)
        with draws.for_call(0, number), torch.set_grad_enabled(training), _explained(given):
            watch.begin_call(training=training)
            call.run(watched)
            watch.end_call((results := watched.results(given.samples)).loss)
        return ProbedCall(given, training, call.units, results)

    with globals_kept(), watch.undoing(), _Values(objective, model, device).lent() as values:
        calls = list(map(run, range(len(batches))))
        changed = values.changed_buffers()
        state = watch.findings((lambda number: run(number).results.loss) if for_replicas else None)
    if not any(call.results.loss.requires_grad for call in calls) and calls[0].training:
        raise RefusedError("The loss depends on no trainable parameter, so there is nothing to train.")
    return Probed(calls, changed, state)


@contextmanager
def _explained(batch: FlatBatch) -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip()
        raise RefusedError(
            f"{user_code.failing_line(error)} failed: {cause}\nThe batch has {batch.describe()}."
        ) from error


class _Values:
    """Lends the model's tensors their starting values."""

    def __init__(self, objective: Objective, model: Model, device: torch.device) -> None:
        self._module, self._values, self._device = objective.module, model.values, device
        self.names = {id(tensor): name for name, tensor in named_tensors(self._module).items()}
        self._dtypes = {id(at): objective.precision.dtype_of(at) for at in self._module.parameters()}
        self._buffers = dict(self._module.named_buffers())

    @contextmanager
    def lent(self) -> Iterator["_Values"]:
        before = [(tensor, tensor.data) for tensor in named_tensors(self._module).values()]
        tables = [(member._buffers, dict(member._buffers)) for member in self._module.modules()]
        try:
            for parameter in self._module.parameters():
                if torch_private.has_post_accumulate_hooks(parameter):
                    name = self.names[id(parameter)]
                    raise RefusedError(f"The model has a post-accumulate hook on {name}. Use Tensor.register_hook.")
                self.take_back(parameter)
            for name, buffer in self._buffers.items():
                buffer.data = self._values[name].read().to(self._device, buffer.dtype)
            yield self
        finally:
            for table, contents in tables:
                table.clear()
                table.update(contents)
            for tensor, data in before:
                tensor.data = data

    def is_parameter(self, tensor: Tensor) -> bool:
        return id(tensor) in self._dtypes

    def lend(self, parameter: Tensor) -> None:
        parameter.data = self._values[self.names[id(parameter)]].read().to(self._device, self._dtypes[id(parameter)])

    def take_back(self, parameter: Tensor) -> None:
        dtype = self._dtypes[id(parameter)]
        filler = math.nan if dtype.is_floating_point else 0
        parameter.data = torch.full((), filler, dtype=dtype, device=self._device).expand(parameter.shape)

    def changed_buffers(self) -> frozenset[str]:
        now = dict(self._module.named_buffers(remove_duplicate=False))
        return frozenset(
            name
            for name, buffer in self._buffers.items()
            if now.get(name) is not buffer or not torch.equal(buffer.cpu(), self._values[name].read().to(buffer.dtype))
        )


class _Call(OpMode):
    def __init__(self, module: nn.Module, values: _Values, watch: StateWatch) -> None:
        super().__init__()
        self._module, self._values, self._watch = module, values, watch
        self.units, self._checkpoints = [Unit(None)], ProbedCheckpoints(module)
        self._modules, self._entered, self._used = [""], Counter[str](), set[str]()
        self._made: list[weakref.ref[Tensor]] = []
        self._lent: dict[int, Tensor] = {}
        self._counted: set[int] = set()  # the storages of weights and of saved tensors

    def run(self, call: WatchedCall) -> None:
        names = {member: name for name, member in self._module.named_modules()}
        with ExitStack() as stack:
            hooks = nn.modules.module
            stack.enter_context(hooks.register_module_forward_pre_hook(lambda at, _: self._enter(at, names.get(at))))
            stack.enter_context(hooks.register_module_forward_hook(self._leave, always_call=True))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor))
            stack.enter_context(_Kernels(self.units))
            stack.enter_context(CheckpointCalls(self._checkpoints).replaced())
            stack.enter_context(self.watching())
            call()
        self.units[-1].changes_state |= self._watch.has_changed()

    def _enter(self, member: nn.Module, name: str | None) -> None:
        self._modules.append(self._modules[-1] if name is None else name)
        if name and not OpMode.is_inside and next(member.parameters(), None) is not None:
            self._entered[name] += 1
            if self.units[-1].parameters:
                with torch_private.DisableTorchFunction():
                    self._begin_unit((name, self._entered[name]))
            self.units[-1].entered.append((name, self._entered[name]))

    def _leave(self, *_: Any) -> None:
        self._modules.pop()

    def _begin_unit(self, start: ModuleCall | None) -> None:
        self.units[-1].changes_state |= self._watch.has_changed()
        self._made = [reference for reference in self._made if reference() is not None]
        alive = {storage_of(at): at.nbytes for reference in self._made if (at := reference()) is not None}
        self.units.append(Unit(start, sum(alive.values())))

    def _save(self, tensor: Tensor) -> Tensor:
        with torch_private.DisableTorchFunction(), torch_private.disable_current_modes():
            self.units[-1].has_backward = True
            if (
                (storage := storage_of(tensor))
                and storage not in self._counted
                and not self._checkpoints.is_recomputing
            ):
                self._counted.add(storage)
                self.units[-1].stored_bytes += tensor.untyped_storage().nbytes()
            return tensor.detach()

    def op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = name_of(function)
        if not reads_values(name):
            return function(*args, **kwargs)
        used = {self._values.names[id(at)] for at in tensors_in((args, kwargs)) if self._values.is_parameter(at)}
        if used and self.units[-1].parameters and self._used.isdisjoint(used):
            self._begin_unit(None)
        self._checkpoints.before(function)
        try:
            result = self.inner_op(function, args, kwargs)
            for tensor in self._checkpoints.after(function, args, kwargs, result):
                self._save(tensor)
        finally:
            with torch_private.disable_current_modes():
                while self._lent:
                    self._values.take_back(self._lent.popitem()[1])
        if made := tensors_in((result,)):
            self._made += [weakref.ref(tensor) for tensor in made if id(tensor) not in self._values.names]
            self.units[-1].ops.append(Op(name.removesuffix(".__get__").strip("_"), Role.FORWARD, self._modules[-1]))
        return result

    def inner_op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._watch.note(function, args, kwargs)
        for tensor in tensors_in((args, kwargs)) if reads_values(name_of(function)) else ():
            if (name := self._values.names.get(id(tensor))) is None:
                continue
            if not self._values.is_parameter(tensor):
                self.units[-1].buffers.add(name)
            elif id(tensor) not in self._lent:
                with torch_private.disable_current_modes():
                    self._values.lend(tensor)
                self._lent[id(tensor)], self.units[-1].parameters[name] = tensor, None
                self._used.add(name)
            self._counted.add(storage_of(tensor))
        return function(*args, **kwargs)


class _Kernels(torch_private.TorchDispatchMode):
    def __init__(self, units: Sequence[Unit]) -> None:
        super().__init__()
        self._units = units

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view and (tensors := [at for at in tensors_in((args, result)) if at.layout is torch.strided]):
            count = flop_registry.get(op.overloadpacket)
            flops = count(*args, **(kwargs or {}), out_val=result) if count else 0
            moved = 2 * tensors[-1].nbytes if "embedding" in op.name() else sum(at.nbytes for at in tensors)
            self._units[-1].work.append((flops, moved, tensors[0].element_size() == 2))
        return result
