"""One stage's call of the model on one microbatch.

1. It replays the ops of the earlier stages from their log. Their Python runs again, on placeholders, so every side
   effect happens here too, and every branch goes the same way.
2. At the end of the log, the placeholders that Python still holds get their values, and the stage runs its own ops.
3. The stage ends at the module where the next begins, or at the first op that needs a later stage's weight.
4. If the rest of the call changes state that this stage may read, the stage runs ahead through it on placeholders.

The last stage thus goes through all of every call, and has the state that a plain loop would. As it replays, it
compares each op's arguments with its own, which shows whether an earlier stage worked from stale state.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from pipetrain.eager.checkpoint_calls import CheckpointCalls
from pipetrain.eager.crossing import Incoming, Outgoing, note_hook
from pipetrain.eager.effects import NORMS, Effects
from pipetrain.eager.op_effects import may_write_to_all, written_by
from pipetrain.eager.op_log import RUN, OpLog
from pipetrain.eager.ops import (
    CLAMPS,
    FLAG_SETTERS,
    Function,
    OpMode,
    code_of,
    name_of,
    reads_values,
    storage_of,
    tensors_in,
)
from pipetrain.eager.placeholder import MissingValues, Placeholder
from pipetrain.eager.quantized import Packed, QuantizedWeights
from pipetrain.eager.recompute import Recomputation
from pipetrain.eager.saved import SavedTensors
from pipetrain.eager.tensor_table import Checksums, TensorTable
from pipetrain.eager.weights import Weight
from pipetrain.ir.eager import EagerSpec
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.user_code import current_place

T = TypeVar("T")

_ONE_STAGE = "Set mesh.pp=1 and pipeline.schedule=1f1b"
_STALE = (
    "depends on something that differs between the stages: state that a later stage computed from the last "
    "microbatch's values, a kept view of another stage's weight, the clock, an unseeded generator, the order of a "
    f"set or uninitialised memory. {_ONE_STAGE}, or pass the value in the batch."
)
# What a tensor held before them does not matter, and `torch.Tensor(size)` holds something else on each stage.
_FILLS = {"fill_", "zero_", "copy_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_", "resize_"}


class Message(NamedTuple):
    header: Any  # JSON
    tensors: Sequence[Tensor]


@dataclass
class StageContext:
    """What all calls of one stage have in common."""

    index: int
    spec: EagerSpec
    device: torch.device
    weights: Mapping[int, Weight]  # by the tensor's id
    parameter_storages: Container[int]
    changing_storages: Container[int]  # of the buffers among the weights
    former_storages: Mapping[int, str]  # that the model's tensors had when it was built, each with its tensor's name
    packed: Mapping[int, Packed]  # the weights in NF4, by the storage of the parameter that stands for each
    effects: Effects

    @cached_property
    def checksums(self) -> Checksums:
        return Checksums(self.parameter_storages)

    @property
    def is_last(self) -> bool:
        return self.index == len(self.spec.runs_ahead) - 1


class _Stop(BaseException):
    """Ends the call, with a refusal if it has one. It is no Exception, so that the model cannot swallow it."""


class _Absent(BaseException):
    def __init__(self, weight: Weight) -> None:
        self.weight = weight


class _Opaque:
    """Stands for an object that an op gave an earlier stage. That stage has also done whatever is replayed on it."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def __getattr__(self, _: str) -> "_Opaque":
        return self()

    def __call__(self, *_: Any, **__: Any) -> "_Opaque":
        self._check()
        return self


class StageCall(OpMode):
    """`batch` has the microbatch's tensors, and `message` is from the stage before."""

    def __init__(self, stage: StageContext, batch: Iterable[Tensor], message: Message | None) -> None:
        super().__init__()
        self._stage, self._message = stage, message
        self._table = table = TensorTable(stage.weights, batch, stage.checksums)
        self._log = OpLog(table, stage.device, lambda: _Opaque(self._use_opaque))
        self._generators = [torch.default_generator]  # a model on a GPU may draw on the CPU too
        self._generators += [torch.cuda.default_generators[stage.device.index]] if stage.device.type == "cuda" else []
        self.recomputation = Recomputation(self._generators, stage.parameter_storages)
        self._quantized = QuantizedWeights(stage.packed)
        self._saved = SavedTensors(
            lambda at: at in table.by_storage or at in stage.changing_storages, self.recomputation, self._quantized
        )
        self._entered: Counter[str] = Counter()
        self._in_numpy: set[int] = set()  # the storages that Python has arrays of
        self._position = self._ahead = self._received = 0  # ops replayed, ops run ahead, tensors from before the cut
        self._logged = len(table.references), 0  # the tensors and generators that the log tells of
        self._early: str | None = None  # the weight at which an earlier stage ended, if not at its planned module
        self._is_stopped = False
        self.incoming: Incoming | None = None
        self.outgoing: Outgoing | None = None
        self.sent: Message | None = None
        if message:
            self._log.load(message.header["log"], message.tensors[: message.header["arrays"]])
            self._early = message.header["early"]
        self._to_replay = len(self._log.entries)

    def run(self, call: Callable[[], T]) -> T | None:
        """On the last stage, what `call` returns. On another, `sent` is then the message for the next."""
        try:
            with self._saved.hooks(), CheckpointCalls(self.recomputation, self._table).replaced(), self.watching():
                result = call()
                if self._position < self._to_replay:
                    self._refuse(_STALE)
                with self.unwatched():
                    self._receive()
                    if not (self._stage.is_last or self.sent):
                        self._hand_over()  # the call has ended early, and the later stages replay it all
        except _Stop as stop:
            if stop.args:
                raise RefusedError(*stop.args) from None
        except Exception:
            if not self.sent:  # running ahead may fail on its made-up values. The last stage notices if that matters
                raise
        kept = self._table.kept_storages() | self._in_numpy
        self._saved.finish({at for at in kept if at and at not in self._stage.parameter_storages})
        del self._log, self._table  # the log refers to this object, and such a cycle would hold the tensors for long
        if self.incoming:
            self.incoming.forget_weights()
        if self.incoming and self.incoming.has_written_to_a_copy():
            raise RefusedError(
                "The model writes to a tensor that shares its memory with another, and a cut has parted the two. "
                f"{_ONE_STAGE}, or move the cut with pipeline.split."
            )
        return result if self._stage.is_last else None

    def enter_module(self, name: str) -> None:
        """Must be told of each call of a module with which a stage begins."""
        if OpMode.is_inside:
            return
        self._entered[name] += 1
        is_later = self._stage.spec.starts.get((name, self._entered[name]), 0) > self._stage.index
        if is_later and self._position == self._to_replay and not self.sent:
            with self.unwatched():
                self._receive()
                self._hand_over()

    def op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_stopped:  # as the model's `with` blocks end
            return function(*args, **kwargs)
        name, tensors = name_of(function), list[Tensor]()
        self._stage.effects.note(name, args, kwargs)
        if self._message and self._position == self._to_replay:
            self._receive()
        if name in FLAG_SETTERS and (weight := self._stage.weights.get(id(args[0]))):
            return self._keep_flag(weight, *args, **kwargs)
        if name == "data.__set__" and args[0] is args[1]:  # `module.to` with nothing to convert
            return None
        for filled in tensors_in((args[:1], kwargs.get("tensor"))) if name in _FILLS else ():  # `nn.init` names it
            if self._table.number(filled) is None:
                self._table.add_given(filled)
        parts, known = [code_of(name)], len(self._table.given)
        self._table.describe(args, parts, tensors)
        if kwargs:
            self._table.describe(kwargs.values(), parts, tensors)
        if len(self._table.given) > known:
            self._check_not_former(tensors)
        if self._position < self._to_replay:
            return self._replay(hash(tuple(parts)), function, args, kwargs)
        if not self.sent:
            try:
                return self._record(hash(tuple(parts)), name, tensors, function, args, kwargs)
            except _Absent as absent:
                self._hand_over(absent.weight)
        return self._run_ahead(name, tensors, function, args, kwargs)

    def inner_op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not (self.sent or self._is_stopped):
            self._demand_weights(name := name_of(function), tensors := tensors_in((args, kwargs)))
            function = self._quantized.around(name, tensors, function)
            self._stage.effects.note(name, args, kwargs)
        return function(*args, **kwargs)

    def _replay(self, signature: int, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        entry = self._log.entries[self._position]
        if entry[0] != signature:
            self._refuse(_STALE)
        self._position += 1
        try:
            return function(*args, **kwargs) if entry[1] == RUN else self._log.replay(entry)
        finally:
            self._logged = len(self._table.references), len(self._table.generators)

    def _record(
        self, signature: int, name: str, tensors: list[Tensor], function: Function, args: Any, kwargs: Any
    ) -> Any:
        self._demand_weights(name, tensors)
        if name in ("grad", "backward"):
            self._check_differentiation(name, args, kwargs)
        elif name == "register_hook":
            note_hook(args[0])
        is_logged = not self._stage.is_last
        try:
            result, written = self._compute(name, tensors, self._stage.effects.watched(function), args, kwargs)
        except MissingValues:
            self._refuse(_STALE)
        except Exception as error:
            self._log.record_error(signature, error)
            self._logged = len(self._table.references), len(self._table.generators)
            raise
        if is_logged:
            if name == "data_ptr":
                self._log.record_address(signature, result)
            else:
                self._log.record(signature, result, written, has_tensors=bool(tensors))
            self._logged = len(self._table.references), len(self._table.generators)
        else:
            for tensor in (result,) if type(result) is Tensor else tensors_in((result,)):
                if self._table.number(tensor) is None:
                    self._table.add(tensor)
        return result

    def _compute(
        self, name: str, tensors: list[Tensor], function: Function, args: Any, kwargs: Any
    ) -> tuple[Any, list[Tensor]]:
        """The op's result, and the tensors that it wrote to."""
        is_clamp = name in CLAMPS and storage_of(args[0]) in self._stage.parameter_storages
        if is_clamp and torch.equal(function(args[0].detach().clone(), *args[1:], **kwargs), args[0]):
            return args[0], []
        if name == "data.__set__" and self._table.number(args[0]) in self._table.given:
            self._check_write(args[0])
            if (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype):
                function = _copy_data  # a buffer's memory is the one that checkpoints read
        versions = list(map(torch_private.version_if_any, tensors))
        result = self._saved.run(name, tensors, function, args, kwargs)
        written = [at for at, before in zip(tensors, versions) if torch_private.version_if_any(at) != before]
        if name == "data.__set__":
            written = [args[0]]
        elif name in NORMS:  # they write their statistics without raising the version
            written = [at for at in tensors[1:] if id(at) not in self._stage.weights and not at.requires_grad]
        elif name in ("numpy", "__array__"):
            self._table.note_write(args[0])  # the array may be written to
            self._in_numpy.add(storage_of(args[0]))
        for tensor in written:
            self._check_write(tensor)
            self._table.note_write(tensor)
        return result, written

    def _run_ahead(self, name: str, tensors: list[Tensor], function: Function, args: Any, kwargs: Any) -> Any:
        """Ops on weights and on what comes of them are not computed. Such a value that Python reads is made up."""
        self._ahead += 1
        if self._ahead > self._stage.spec.most_ops:  # a loop may wait for a value that never comes
            self._stop()

        def without_values(tensor: Tensor) -> Tensor:
            if id(tensor) in self._stage.weights or (tensor.requires_grad and id(tensor) in written):
                return Placeholder.like(tensor)
            return tensor.detach() if tensor.requires_grad else tensor  # the model may keep it for its next call

        def with_zeros(tensor: Tensor) -> Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)

        if reads_values(name):
            written = set(map(id, tensors if may_write_to_all(name, function) else written_by(name, args, kwargs)))
            args, kwargs = torch_private.tree_map_only(Tensor, without_values, (args, kwargs))
        try:
            with Placeholder.propagating():
                result = self._compute(name, tensors, function, args, kwargs)[0]
        except Exception:
            args, kwargs = torch_private.tree_map_only(Placeholder, with_zeros, (args, kwargs))
            result = self._compute(name, tensors, function, args, kwargs)[0]
        for tensor in tensors_in((result,)):
            if self._table.number(tensor) is None:
                self._table.add(tensor)
        return result

    def _demand_weights(self, name: str, tensors: list[Tensor]) -> None:
        weights, index = self._stage.weights, self._stage.index
        for tensor in tensors:
            weight = weights.get(id(tensor))
            if weight and index not in weight.stages and reads_values(name):
                if index < max(weight.stages):
                    raise _Absent(weight)
                cause = f"{self._early} sooner than it did when it was planned, and then " if self._early else ""
                self._refuse(
                    f"needs {weight.name} on stage {index}, which does not hold it. The model uses {cause}that weight "
                    f"later than it did when it was planned. Set pipeline.shared=[{self._early or weight.name}], with "
                    "a glob for all such weights, to let every stage hold them."
                )

    def _keep_flag(self, weight: Weight, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        if requires_grad != tensor.requires_grad:
            self._refuse(f"changes whether {weight.name} is trained. Decide that in the builder, or with train.freeze.")
        return tensor

    def _check_not_former(self, tensors: list[Tensor]) -> None:
        for name in filter(None, (self._stage.former_storages.get(storage_of(tensor)) for tensor in tensors)):
            self._refuse(f"reaches {name} through a stored view. Read it from its module each time.")

    def _check_write(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self._stage.parameter_storages:
            self._refuse("changes a parameter while the model runs. Use a buffer or a parametrization.")

    def _check_differentiation(self, name: str, args: Any, kwargs: Any) -> None:
        if name == "backward":
            self._refuse("calls backward() itself. Add its term to the loss that the model returns.")
        numbers = map(self._table.number, tensors_in((args[1:2], kwargs.get("inputs"))))
        if self.incoming and self.incoming.is_differentiable and any((at or 0) < self._received for at in numbers):
            self._refuse(f"differentiates through ops of an earlier stage. {_ONE_STAGE}.")

    def _use_opaque(self) -> None:
        if self._message is None and not self.sent:
            self._refuse(f"uses an object that an op made on an earlier stage. {_ONE_STAGE}, or move the cut.")

    def _receive(self) -> None:
        message, self._message = self._message, None
        if message is None:
            return
        generators, start = [*self._generators, *self._table.generators], message.header["arrays"]
        for generator, state in zip(generators, message.tensors[start:]):
            generator.set_state(state.to("cpu", copy=True))
        tensors = message.tensors[start + len(generators) :]
        with torch.inference_mode(False), torch.enable_grad():
            self.incoming = Incoming(self._table, message.header["tensors"], tensors, self._stage.device)
        self._received = len(self._table.references)
        self._log.placeholders.clear()

    def _hand_over(self, at: Weight | None = None) -> None:
        if self._stage.effects.has_python_backward and (hooked := torch_private.running_with_backward_hook()):
            self._refuse(
                f"is at a cut inside a {hooked} that has a backward hook, and no stage has the gradients of both its "
                f"inputs and its outputs. {_ONE_STAGE}, move the cut with pipeline.split, or use Tensor.register_hook."
            )
        (known, generators), runs_ahead = self._logged, self._stage.spec.runs_ahead[self._stage.index]
        with torch.inference_mode(False), torch.enable_grad():
            self.outgoing = outgoing = Outgoing(self._table, known, self._stage.parameter_storages)
        states = [generator.get_state() for generator in (*self._generators, *self._table.generators[:generators])]
        tensors, outgoing.tensors = [each.clone() if runs_ahead else each for each in outgoing.tensors], []
        is_early = at and min(stage for stage in at.stages if stage > self._stage.index) > self._stage.index + 1
        header = {"log": self._log.to_json(), "arrays": len(self._log.arrays), "tensors": outgoing.to_json()}
        header["early"] = self._early or (at.name if at and is_early else None)
        self.sent = Message(header, [*self._log.arrays, *states, *tensors])
        if not runs_ahead:
            self._stop()

    def _refuse(self, problem: str) -> NoReturn:
        self._stop(f"{current_place()} {problem}")

    def _stop(self, *refusal: str) -> NoReturn:
        self._is_stopped = True
        raise _Stop(*refusal)


def _copy_data(tensor: Tensor, new: Tensor) -> None:
    tensor.data.copy_(new.detach())
