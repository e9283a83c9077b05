"""Recomputation op by op: backward runs a region's ops again, in place of what they saved.

The model's Python never runs a second time. Later microbatches have changed its state, it would draw and count twice,
and a cut may fall inside the region. An op that cannot safely run twice does not, and its results stay in memory.
"""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipetrain.eager import op_effects
from pipetrain.eager.op_settings import OpSettings, settings_kept
from pipetrain.eager.ops import Function, form_of, is_shared_with_numpy, storage_of, tensors_in
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError

_NO_RECOMPUTATION = "or set pipeline.recompute=none and switch the model's own checkpointing off"


class _Input:
    """A tensor that a region reads and does not make. It is copied before anything writes to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), torch_private.version_if_any(tensor)

    def is_intact(self) -> bool:
        return torch_private.version_if_any(self.tensor) == self.version

    def copy(self) -> None:
        """The strides stay, as they decide which kernels run and what those save."""
        if self.is_intact() and (tensor := self.tensor).numel():
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            self.tensor = tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
            self.version = torch_private.version_if_any(self.tensor)


@dataclass(eq=False)
class _Argument:
    source: _Input | int  # or the number of an earlier op's result
    requires_grad: bool
    is_written: bool


@dataclass
class _Op:
    name: str
    function: Function
    settings: OpSettings
    arguments: list[_Argument]
    call: Any  # its args and kwargs, with those in place of the tensors
    input_storages: Container[int]
    results: list[int] = field(default_factory=list)  # 0 for a view of an input
    saved: "list[weakref.ref[Recomputed] | None]" = field(default_factory=list)  # None for one that is kept
    changes_saved: bool = False


class Recomputed:
    """What autograd holds in place of a tensor."""

    tensor: Tensor

    def __init__(self, region: "_Region", like: Tensor) -> None:
        self.region: _Region | None = region  # until it has the tensor
        self.form = like.shape, like.dtype

    def __call__(self) -> Tensor:
        if self.region:
            self.region.run_again()
        return self.tensor


class _Region:
    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators, self.ops = generators, list[_Op]()

    def run_again(self) -> None:
        """Gives a value to each saved tensor that backward still needs."""
        last_uses = {at.source: op for op in self.ops for at in op.arguments if isinstance(at.source, int)}
        values, filled, version = dict[int, Tensor](), list[Recomputed](), torch_private.version
        with torch_private.DisableTorchFunction(), settings_kept(self._generators):
            for op in self.ops:
                # Backward needs a tensor as it was when it was saved, but sees a write through `.data`.
                written = {storage_of(_value(at, values)) for at in op.arguments if at.is_written and op.changes_saved}
                at_risk = [at for at in filled if storage_of(at.tensor) in written] if written else []
                before = [(at.tensor.clone(), version(at.tensor)) for at in at_risk]
                results, saved = self._run(op, values)
                for recomputed, (copy, number) in zip(at_risk, before):
                    recomputed.tensor = recomputed.tensor if version(recomputed.tensor) == number else copy
                filled += _filled(op, saved)
                values |= {number: at.detach() for number, at in zip(op.results, results) if number in last_uses}
                values = {number: at for number, at in values.items() if last_uses[number] is not op}

    def _run(self, op: _Op, values: Mapping[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Its results, and what it saves. Each op has a graph of its own, which nothing runs."""
        tensors, saved = dict[_Argument, Tensor](), list[Tensor]()
        for argument in op.arguments:
            tensor = _value(argument, values).detach()
            tensor = tensor.clone() if argument.is_written and isinstance(argument.source, _Input) else tensor
            if argument.requires_grad and argument.is_written:
                with torch.enable_grad():
                    tensor = _NoLeaf.apply(torch.empty(0, requires_grad=True), [tensor])
            elif argument.requires_grad:
                tensor.requires_grad_()
            tensors[argument] = tensor
        args, kwargs = _mapped(op.call, _Argument, tensors.__getitem__)
        op.settings.apply(self._generators)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _no_tensor):
            return tensors_in((op.function(*args, **kwargs),)), saved


class Recomputation:
    """Of one call of the model. Regions inside a region are part of it."""

    def __init__(self, generators: Sequence[torch.Generator], parameter_storages: Container[int]) -> None:
        self._generators, self._parameter_storages = generators, parameter_storages
        self._depth = self._count = 0
        self._region: _Region | None = None
        self._op: _Op | None = None  # that is running
        self._inputs: dict[int, weakref.WeakValueDictionary[Any, _Input]] = {}  # of all regions, by storage
        self._made: dict[int, dict[int, tuple[weakref.ref[Tensor], int]]] = {}  # the numbers, by storage and id
        self._saved_storages: set[int] = set()
        self.is_active = False  # if so, every op must go through `run`

    def enter(self) -> None:
        self._depth += 1
        if self._depth == 1 and torch.is_grad_enabled():
            self._region, self.is_active = _Region(self._generators), True

    def leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._close()

    def _close(self) -> None:
        ops = self._region.ops if self._region else []
        while ops and not (any(ops[-1].saved) or ops[-1].changes_saved):
            ops.pop()
        self._region, self._made, self._saved_storages = None, {}, set()

    def finish(self, may_change: Callable[[int], bool]) -> None:
        """`may_change` tells the storages that the model's next call may write to."""
        self._close()
        for storage in list(filter(may_change, self._inputs)):
            self._before_write(storage)

    def pack(self, tensor: Tensor) -> Recomputed | None:
        """None if the tensor must be kept, or costs nothing to keep."""
        if not (self._op and self._region):
            return None
        storage = storage_of(tensor)
        if not storage or storage in self._op.input_storages:
            self._op.saved.append(None)
            return None
        self._saved_storages.add(storage)
        self._op.saved.append(weakref.ref(recomputed := Recomputed(self._region, tensor)))
        return recomputed

    def run(self, name: str, tensors: list[Tensor], function: Function, args: Any, kwargs: Any, call: Function) -> Any:
        """`call` does what `function` does."""
        is_foreign = op_effects.may_write_to_all(name, function)
        written = tensors if is_foreign else op_effects.written_by(name, args, kwargs)
        statistics = [at for at in tensors[1:] if not at.requires_grad] if op_effects.is_norm(name) else []
        if self._region and not is_foreign and op_effects.is_repeatable(name, tensors, args, kwargs):
            for tensor in tensors:
                if self._number(tensor) is None:  # results that share an input's memory are inputs from here on
                    self._made.pop(storage_of(tensor), None)
            if all(self._number(tensor) is not None for tensor in written):
                return self._note(self._region, name, tensors, written, statistics, call, args, kwargs)
        for tensor in (*written, *statistics):
            self._before_write(storage_of(tensor))
        return call(*args, **kwargs)

    def _note(
        self,
        region: _Region,
        name: str,
        tensors: list[Tensor],
        written: list[Tensor],
        statistics: list[Tensor],
        call: Function,
        args: Any,
        kwargs: Any,
    ) -> Any:
        statistics = [at for at in statistics if storage_of(at) not in self._parameter_storages]
        for tensor in statistics:
            self._made.pop(storage_of(tensor), None)
        changed = {id(tensor) for tensor in (*written, *statistics)}
        arguments = {id(at): _Argument(self._source(at), at.requires_grad, id(at) in changed) for at in tensors}
        for tensor in statistics:
            self._before_write(storage_of(tensor))
        storages = {storage_of(at) for at in tensors if isinstance(arguments[id(at)].source, _Input)}
        settings = OpSettings.now(self._generators, region.ops[-1].settings if region.ops else None)
        noted = _mapped((args, kwargs), Tensor, lambda tensor: arguments[id(tensor)])
        self._op = op = _Op(name, call, settings, list(arguments.values()), noted, storages)
        op.changes_saved = any(storage_of(tensor) in self._saved_storages for tensor in written)
        try:
            result = call(*args, **kwargs)
        finally:
            self._op = None
        op.results = [self._add(at) if storage_of(at) not in storages else 0 for at in tensors_in((result,))]
        if written or any(op.saved) or any(op.results):
            region.ops.append(op)
        return result

    def _add(self, tensor: Tensor) -> int:
        self._count += 1
        self._made.setdefault(storage_of(tensor), {})[id(tensor)] = weakref.ref(tensor), self._count
        return self._count

    def _number(self, tensor: Tensor) -> int | None:
        """None for an input."""
        reference, number = self._made.get(storage_of(tensor), {}).get(id(tensor), (None, None))
        return number if reference is not None and reference() is tensor else None

    def _source(self, tensor: Tensor) -> _Input | int:
        if (number := self._number(tensor)) is not None:
            return number
        if storage_of(tensor) not in self._parameter_storages and is_shared_with_numpy(tensor):
            (source := _Input(tensor)).copy()
            return source
        inputs = self._inputs.setdefault(storage_of(tensor), weakref.WeakValueDictionary())
        return inputs.setdefault((*form_of(tensor), torch_private.version_if_any(tensor)), _Input(tensor))

    def _before_write(self, storage: int) -> None:
        """Of an op that will not run again."""
        if storage not in self._parameter_storages:
            self._made.pop(storage, None)
            for each in list(self._inputs.pop(storage, {}).values()):
                each.copy()


class _NoLeaf(torch.autograd.Function):
    """Gives a tensor that requires a gradient and may be changed in place."""

    @staticmethod
    def forward(_: Any, _anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed.pop()


def _no_tensor(_: Any) -> Tensor:
    raise AssertionError("nothing runs backward through an op that runs again")


def _value(argument: _Argument, values: Mapping[int, Tensor]) -> Tensor:
    if isinstance(source := argument.source, int):
        return values[source]
    if not source.is_intact():
        raise RefusedError(
            f"The model changes a {source.tensor.dtype}{list(source.tensor.shape)} in place that recomputation still "
            f"needs. Change a clone of it, keep it in a buffer (register_buffer), {_NO_RECOMPUTATION}."
        )
    return source.tensor


def _filled(op: _Op, found: Sequence[Tensor]) -> list[Recomputed]:
    """The model's own saved-tensor hooks may have taken all that the op saved."""
    waiting = {place: at for place, weak in enumerate(op.saved) if weak and (at := weak()) and at.region}
    forms = [(at.shape, at.dtype) for at in found]
    if waiting and (len(found) != len(op.saved) or any(at.form != forms[place] for place, at in waiting.items())):
        raise RefusedError(
            f"{op.name} saved other tensors when it was recomputed than at first. Keep torch's global settings, such "
            f"as the default dtype, the same throughout the model, {_NO_RECOMPUTATION}."
        )
    for place, recomputed in waiting.items():
        recomputed.tensor, recomputed.region = found[place], None
    return list(waiting.values())


def _mapped(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy, as the model may go on to change a list that it passed."""
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, dict):
        return {key: _mapped(part, kind, change) for key, part in item.items()}
    if isinstance(item, list | tuple) and type(item) is not torch.Size:
        return (list if isinstance(item, list) else tuple)(_mapped(part, kind, change) for part in item)
    return item
