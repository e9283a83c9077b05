"""What a call does beside its ops: norm updates, Python for backward, and side effects that no stage replays."""

import sys
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from pipetrain.eager.ops import Function, WholeCall, name_of, tensors_in
from pipetrain.models.python_state import generators
from pipetrain.models.python_state.bytecode import How
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, are_equal, by_place
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.user_code import current_place

ONE_STAGE = "set mesh.pp=1 and pipeline.schedule=1f1b"
NORMS = ("batch_norm", "instance_norm")
_HOOKS = ("register_hook", "grad_fn.__get__")
_STATELESS = ("vmap", "_Outputs")  # the second is ours, and ends a reentrant checkpoint
_NOTED = frozenset(NORMS + _HOOKS)


def norm_update(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Tensor], float]:
    """The running statistics that a norm updates, and its momentum. Those of `functional` always pass keywords."""
    if len(args) > 6:
        return tensors_in(args[3:5]) if args[5] else [], args[6]
    statistics = tensors_in((args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")))
    return statistics if kwargs.get("training") or kwargs.get("use_input_stats") else [], kwargs.get("momentum", 0.0)


class Effects:
    """Of the call that is under way on this rank."""

    def __init__(self) -> None:
        self.decays: dict[int, float] = {}  # the share of its old value that each running statistic keeps, by id
        self.has_python_backward = False
        self._inner: InnerEffects | None = None

    def begin(self, inner: "InnerEffects | None") -> None:
        self.decays, self.has_python_backward, self._inner = {}, False, inner

    def note(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Must be told of each op, whether the stage runs it or not, and of those inside a custom function."""
        if self._inner and self._inner.is_inside:
            self._inner.note(tensors_in((args, kwargs)))
        if name not in _NOTED:
            return
        if name in _HOOKS:
            self.has_python_backward = True
            return
        statistics, momentum = norm_update(args, kwargs)
        for key in map(id, statistics):
            self.decays[key] = self.decays.get(key, 1.0) * (1 - momentum)

    def watched(self, function: Function) -> Function:
        """What to call in place of an op that the stage runs itself."""
        if type(function) is not WholeCall or name_of(function) in _STATELESS:
            return function
        self.has_python_backward = True
        return self._inner.watched(function) if self._inner else function


class InnerEffects:
    """Later stages replay a custom autograd function as one op, so they miss whatever else its Python does.

    `shared` has the ids of the tensors of which each stage has a copy. It adds to the `places` that such a
    function sets harmlessly.
    """

    def __init__(self, built: Moment, labels: Labels, shared: Container[int], places: set[Hashable]) -> None:
        self._built, self._labels, self._shared = built, labels, shared
        self._places = places
        self.is_inside = False
        self._before: Moment | None = None  # the first such function
        self._code: set[CodeType] = set()  # that has run inside one
        self._touched: dict[int, tuple[Tensor, Tensor] | None] = {}
        self._problem: str | None = None

    def watched(self, function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._before = before = self._before or Moment(self._built.python.renewed(), ())
            given = set(map(id, (*args, *kwargs.values())))  # the stage itself looks after those
            own = [at for at in (*generators.GLOBAL, *(at for at, _, _ in before.generators)) if id(at) not in given]
            positions, tracer = list(map(generators.position, own)), sys.gettrace()
            self.is_inside, self._touched = True, dict.fromkeys(given)
            sys.settrace(self._trace)
            try:
                result = function(*args, **kwargs)
            finally:
                sys.settrace(tracer)
                self.is_inside = False
            if positions != list(map(generators.position, own)):
                self._problem = f"{current_place()} draws from `random`, NumPy or a generator of its own"
            for tensor, values in filter(None, self._touched.values()):
                if not are_equal(tensor, values):
                    self._problem = f"{current_place()} changes {self._labels.name_of(before.python, tensor)}"
            return result

        return call

    def _trace(self, frame: FrameType, *_: Any) -> None:
        self._code.add(frame.f_code)

    def note(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) in self._shared and id(tensor) not in self._touched:
                self._touched[id(tensor)] = tensor, tensor.detach().clone()

    def check(self) -> None:
        """After the call."""
        if self._before and (problem := self._problem or next(self._changes(self._before), None)):
            raise RefusedError(
                f"{problem} inside a custom autograd function, where the other stages cannot see it. Do that "
                f"outside the function, or {ONE_STAGE}."
            )

    def _changes(self, before: Moment) -> Iterator[str]:
        """A value that is only set there, for backward or as a cache, concerns no other stage."""
        for place, changes in by_place(filter(before.is_models, before.changes())).items():
            name = self._labels.name(before.python, changes[0])
            uses = self._labels.uses(self._labels.label(name))
            inside = [use for use in uses if use.code in self._code]
            readers = [use for use in uses if use.how in (How.READS, How.UPDATES) and use not in inside]
            is_read = any("backward" not in use.code.co_name for use in readers)
            is_set_outside = any(use.how is not How.READS and use not in inside for use in uses)
            # A method may change what is only read here, as `pop` does.
            writers = [use for use in inside if use.how is not How.READS] or ([] if is_set_outside else inside)
            is_carried = any(use.how in (How.READS, How.UPDATES) for use in writers)
            if writers and (is_read or is_carried or (is_set_outside and readers)):
                yield f"{writers[0].place} changes {name}"
            elif writers:
                self._places.add(place)
