"""What the probe's calls do to the model's state: where they change it, what that rules out, and how it is put back.

Whole calls are compared. From one unit to the next, only what has changed before is looked at.
"""

import itertools
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.compiler.eager.weight_sources import EarlyRead, WeightSources
from pipetrain.eager.buffers import Buffers
from pipetrain.eager.carried_state import carries, looks_carried, replicas_refusal
from pipetrain.eager.draws import Streams, current_streams, set_streams
from pipetrain.eager.effects import NORMS, ONE_STAGE, norm_update
from pipetrain.eager.modes import Modes
from pipetrain.eager.ops import Function, name_of, reads_values, tensors_in
from pipetrain.eager.state import as_built, cannot_be_kept, refuse_new_parameters
from pipetrain.ir.eager import StateSpec
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.program import ParamSpec
from pipetrain.models.python_state import generators
from pipetrain.models.python_state.bytecode import How, code_of_callable, names_in_backward, stored_names
from pipetrain.models.python_state.encoding import are_alike
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, by_place, dense, has_grown, place_of
from pipetrain.models.python_state.reachable import Owner
from pipetrain.models.python_state.saving import SavedState
from pipetrain.models.python_state.snapshots import ABSENT, Change, Snapshot, number
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError

_SEEDED = (
    "The model draws from `random` or NumPy. With mesh.dp above 1 these are seeded for each microbatch, so the draws "
    "are not those of mesh.dp=1."
)
_WRITES = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__", "data.__get__", "data.__set__")


class StateFindings(NamedTuple):
    spec: StateSpec
    needs_one_replica: str | None  # the line that carries state from one call to the next
    draws: bool  # from `random` or NumPy's global generator
    changes_at_end: bool  # or at least in no unit that is known
    early_reads: tuple[EarlyRead, ...]

    def check_cuts(self, parameters: Mapping[str, ParamSpec]) -> None:
        for place, source, before in self.early_reads:
            if (first := min(parameters[source].stages)) > max(parameters[before].stages):
                raise RefusedError(
                    f"{place} reads state that the last call has computed with {source}, on stage {first}. An earlier "
                    "stage cannot wait for that. Read it later in the model, pass the value in the batch, or "
                    f"{ONE_STAGE}."
                )

    def check(self, mesh: Mesh) -> None:
        if self.needs_one_replica and mesh.size("dp") > 1:
            raise replicas_refusal(self.needs_one_replica, mesh.size())

    def notes(self, mesh: Mesh) -> tuple[str, ...]:
        return (_SEEDED,) if self.draws and mesh.size("dp") > 1 else ()


@dataclass
class _Call:
    """What one began with, so that it can be repeated."""

    number: int
    training: bool
    state: Moment
    streams: Streams
    buffers: list[Tensor]
    loss: Tensor | None = None


class StateWatch:
    def __init__(self, objective: Objective) -> None:
        self._objective, self._built, self._buffers = objective, as_built(objective), Buffers(objective.module)
        self._labels, self._modes = Labels(self._built.python), Modes(objective, self._built.python)
        self._buffer_ids = set(map(id, self._buffers.tensors.values()))
        self._parameters = set(objective.module.parameters())
        self._calls, self._units, self._is_training = 0, 0, True
        self.sources = WeightSources(objective.module)
        self._before, self._marks, self._start_marks = self._built, list[Any](), list[Any]()
        self._repeatable: list[_Call] = []  # the first call, and the last in its mode
        self._repeating: _Call | None = None
        self._suspects: dict[str, None] = {}  # the names of the values that look as if they were carried
        self._used: set[int] = set()  # the kept tensors that this call's ops have read
        self._passing: dict[Hashable, Change] = {}  # what has been seen to differ in the middle of this call
        self._watched: dict[Hashable, Change] = {}  # the places that a later call may depend on
        self._snapshots: list[Snapshot] = []
        self._located: set[Hashable] = set()
        self._is_unlocated = self._draws = self._has_drawn = False
        self._carried: str | None = None
        self._first: dict[str, Change] = {}  # by name, what the first call has changed
        self._later: dict[str, bool] = {}  # what the others have, and whether a later call builds on it
        self._hooks = [hook for member in objective.module.modules() for hook in member._backward_hooks.values()]
        self._hooks += [hook for member in objective.module.modules() for hook in member._backward_pre_hooks.values()]
        self._hooks += [hook for at in objective.module.parameters() for hook in (at._backward_hooks or {}).values()]
        self._hook_code: set[CodeType] = set()
        self._in_backward: set[str] = set()  # the names that Python may use there
        self._normed: set[int] = set()
        self._written: set[int] = set()  # the buffers that other ops may have changed

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Afterwards the model is as it was built."""
        try:
            yield
        finally:
            self._built.restore()

    def _now(self) -> Moment:
        python = self._built.python.renewed()
        return Moment(python, (tensor for tensor in dense(python.tensors) if id(tensor) not in self._buffer_ids))

    def begin_call(self, *, training: bool) -> None:
        """It also sets the model's mode."""
        if training != self._is_training:
            self._modes.set(training=training)
            self._is_training = training
        self._before, self._used, self._passing, self._units = self._now(), set(), {}, 0
        self.sources.begin_call()
        if self._repeating:
            set_streams(self._repeating.streams)
            for buffer, values in zip(self._buffers.tensors.values(), self._repeating.buffers):
                buffer.data.copy_(values)
        elif not self._repeatable or self._repeatable[0].training == training:
            buffers = [buffer.clone() for buffer in self._buffers.tensors.values()]
            self._repeatable[1:] = [_Call(self._calls, training, self._before, current_streams(), buffers)]
        holders = {(id(at.holder), at.group.access): at for at in self._watched.values()}
        self._snapshots = [Snapshot([at.holder], at.group.access) for at in holders.values()]
        self._marks = self._start_marks = self._read_marks()

    def _read_marks(self) -> list[Any]:
        drawn = (*generators.GLOBAL, *(generator for generator, _, _ in self._before.generators))
        with torch_private.DisableTorchFunction():
            versions = [torch_private.version_if_any(tensor) for tensor, _ in self._before.tensors]
        return [*map(generators.position, drawn), *versions]

    def note(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Must be told of each op."""
        if not reads_values(name := name_of(function)):
            return
        self._used.update(id(tensor) for tensor in tensors_in((args, kwargs)) if tensor in self._before.python)
        if name == "register_hook":
            self._hooks += args[1:]
        elif name in NORMS:
            self._normed.update(map(id, norm_update(args, kwargs)[0]))
        elif args and id(args[0]) in self._buffer_ids and (name in _WRITES or name.removesuffix("__").endswith("_")):
            self._written.add(id(args[0]))

    def has_changed(self) -> bool:
        """Since this was last asked, in a way that a later call could depend on."""
        if self._repeating:
            return False
        self._units += 1
        # What a call sets and resets shows only in its middle. Eight looks for each doubling keep that cheap.
        if self._calls < 2 and self._units % (1 << max(0, self._units.bit_length() - 4)) == 0:
            self._passing |= {place_of(change): change for change in self._before.changes()}
        before, self._marks = self._marks, self._read_marks()
        has_changed = before != self._marks
        for index, snapshot in enumerate(self._snapshots):
            if places := {place_of(change) for _, _, changes in snapshot.changed() for change in changes}:
                self._snapshots[index] = Snapshot(snapshot.holders, snapshot.access)
                self._located |= places & self._watched.keys()
                has_changed |= not places.isdisjoint(self._watched)
        return has_changed

    def end_call(self, loss: Tensor) -> None:
        refuse_new_parameters(self._objective.module, self._parameters, self._labels)
        self._buffers.store_assigned(self._labels)
        if self._repeating:
            return
        if self._repeatable[-1].number == self._calls:
            self._repeatable[-1].loss = loss.detach().clone()
        before, labels, marks = self._before, self._labels, self._read_marks()
        self._hook_code.update(filter(None, map(code_of_callable, self._hooks)))
        self._hooks, self._in_backward = [], names_in_backward(labels.live, self._hook_code)
        places = by_place(filter(before.is_models, before.changes()))
        for place, changes in places.items():
            name = labels.name(before.python, first := changes[0])
            if not first.group.access.write:
                raise cannot_be_kept(labels, name)
            if matters := self._matters(changes, labels.label(name)):
                self._watched[place] = first
            if looks_carried(labels, changes, labels.label(name)):
                self._suspects[name] = None
            if self._calls:
                is_built_on = has_grown(changes) or bool(labels.uses(labels.label(name), How.UPDATES))
                self._later[name] = self._later.get(name, False) or (matters and is_built_on)
            else:
                self._first[name] = first
        for place, change in self._passing.items():
            is_reset = place not in places and before.is_models(change) and change.group.access.write
            if is_reset and labels.uses(labels.label(labels.name(before.python, change))):
                self._watched[place] = change
        for generator in before.drawn_from():
            self._carried = self._carried or carries(labels, labels.name_of(before.python, generator))
        tensors = [tensor for tensor, _ in before.tensors]
        moved = [now != then for now, then in zip(marks, self._start_marks)]
        counted = set(map(id, itertools.compress(reversed(tensors), reversed(moved))))
        for tensor in before.written():
            self._later.setdefault(name := labels.name_of(before.python, tensor), False)
            self._suspects[name] = None
            self._is_unlocated |= id(tensor) not in counted  # a write through `.data`
        self._draws |= any(moved[: len(generators.GLOBAL)])
        self._has_drawn |= any(moved[: len(moved) - len(tensors)])
        self._calls += 1

    def _matters(self, changes: Sequence[Change], label: str) -> bool:
        """Whether a later call may depend on it. It does not on a tensor that is stashed and never read again."""
        uses = self._labels.uses
        if has_grown(changes):
            return bool(uses(label, How.READS) or not uses(label))
        olds, news = (tensors_in(getattr(change, side) for change in changes) for side in ("old", "new"))
        if olds or news:
            return label in self._in_backward or not self._used.isdisjoint(map(id, olds))
        if uses(label):
            return bool(uses(label, How.READS, How.UPDATES))
        return self._calls > 0 and any(number(change.new) is not None for change in changes)  # a library's counter

    def findings(self, repeat: Callable[[int], Tensor] | None) -> StateFindings:
        """`repeat` runs the call with a number again, and returns its loss. It is needed to judge replicas."""
        labels, remade = self._labels, SavedState(self._built, self._labels).unsaveable()
        for name in remade:
            if any(is_built_on and f"{at}.".startswith(f"{name}.") for at, is_built_on in self._later.items()):
                raise cannot_be_kept(labels, name)
        changed, early_reads = [*self._first, *self._later], tuple(self.sources.reads)
        if repeat and changed and not self._carried:
            self._carried = next((carries(labels, name) for name in self._repeated(repeat, changed)), None)
        set_up = (name for name, at in self._first.items() if type(at.new) is bool and name not in self._later)
        harmless = frozenset(map(labels.label, changed))
        buffers = (name.rpartition(".")[2] for name in self._buffers.tensors)
        changing = {*harmless, *buffers, *(at for at in self._in_backward if labels.uses(at, How.WRITES, How.UPDATES))}
        reads = frozenset(label for label in self._in_backward & changing if labels.uses(label, How.READS))
        spec = StateSpec(harmless, frozenset(remade), frozenset(set_up), reads, self._statistics())
        is_unlocated = self._is_unlocated or not self._located.issuperset(self._watched)
        is_unlocated = is_unlocated or self._may_change_later(harmless)
        return StateFindings(spec, self._carried, self._draws, is_unlocated, early_reads)

    def _may_change_later(self, seen: Container[str]) -> bool:
        """Whether the model's code has draws or assignments that no call has made yet, as after a warm-up."""
        built, labels = self._built, self._labels
        named = built.python.code.live_names()
        # A plain function that only the constructors name is no part of a call.
        codes = [code for code in labels.live if code.co_name in named or code.co_qualname != code.co_name]
        has_generator = built.generators or any(generator in built.python for generator in generators.GLOBAL)
        if not self._has_drawn and (has_generator or any("random" in code.co_names for code in codes)):
            return True
        stored = stored_names(codes)
        unseen = {
            key
            for group, owner in built.python.groups.items()
            for key, item in zip(group.keys if owner is Owner.USER else (), group.items)
            if type(key) is str
            and key not in seen
            and (key in stored or (key in named and type(item) in (list, deque)))
        }
        return any(
            labels.uses(key, How.READS) and labels.uses(key, How.WRITES, How.UPDATES, How.ADDS) for key in unseen
        )

    def _repeated(self, repeat: Callable[[int], Tensor], changed: Sequence[str]) -> Iterator[str]:
        """The names of the carried state.

        Without any, a call's loss does not depend on the calls before it, and a second run leaves what the first did.
        """
        built, labels, first, last = self._built, self._labels, self._repeatable[0], self._repeatable[-1]

        def differs(call: _Call, state: Moment) -> bool:
            assert call.loss is not None
            state.restore()
            self._repeating, self._is_training = call, state is built or call.training
            # A table that was filled for a longer batch may round otherwise.
            return not torch.allclose(repeat(call.number).double(), call.loss.double(), rtol=1e-5, equal_nan=True)

        has_differed = differs(first, last.state) | differs(last, built)
        tried = {labels.name(built.python, change) for change in built.changes()}
        tried |= {labels.name_of(built.python, tensor) for tensor in built.written()}
        repeat(last.number)
        once = self._before
        yield from (labels.name_of(once.python, tensor) for tensor in once.written())
        for changes in by_place(filter(once.is_models, once.changes())).values():
            label = labels.label(name := labels.name(once.python, changes[0]))
            tried.add(name)
            if has_grown(changes) or all(change.old is ABSENT for change in changes):
                if labels.uses(label, How.READS):
                    yield name
                continue
            is_read = labels.uses(label, How.READS, How.UPDATES) or not labels.uses(label)
            if is_read and not all(are_alike(change.old, change.new, built.python) for change in changes):
                yield name
        # One that only other batches change has not been put to that test.
        untried = set(map(labels.label, self._suspects)).difference(map(labels.label, tried))
        yield from (name for name in self._suspects if labels.label(name) in untried)
        if has_differed:
            yield next((name for name in changed if labels.uses(labels.label(name), How.READS)), changed[0])

    def _statistics(self) -> dict[str, str | None]:
        """With those of the norms that no call has reached."""
        names = {id(tensor): name for name, tensor in self._buffers.tensors.items()}
        found: dict[int, str | None] = dict.fromkeys(key for key in names if key in self._normed)
        written = self._written | self._buffers.assigned
        for member in self._objective.module.modules():
            if isinstance(member, torch_private.NormBase):
                counter, averages = id(member.num_batches_tracked), (id(member.running_mean), id(member.running_var))
                is_cumulative = member.momentum is None and isinstance(member, torch_private.BatchNorm)
                if names.keys() >= {counter, *averages} and written.isdisjoint(averages):
                    found |= {counter: None} | dict.fromkeys(averages, names[counter] if is_cumulative else None)
                    written = written - {counter}
        return {names[key]: counter for key, counter in found.items() if key not in written}
