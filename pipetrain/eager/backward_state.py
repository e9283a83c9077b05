"""Backward runs after later microbatches' calls. Its Python must still see the state that its own call left."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from pipetrain.eager.effects import ONE_STAGE
from pipetrain.models.python_state import generators
from pipetrain.models.python_state.bytecode import How
from pipetrain.models.python_state.encoding import are_alike
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, by_place, place_of, redo, undo
from pipetrain.models.python_state.snapshots import ABSENT
from pipetrain.utils.errors import RefusedError


class BackwardState:
    def __init__(self, built: Moment, labels: Labels) -> None:
        self._built, self._labels = built, labels
        self._logs: set[Hashable] = set()  # the places that backward writes and nothing reads

    @contextmanager
    def seeing(self, left: Moment) -> Iterator[None]:
        later = [change for change in left.changes() if place_of(change) not in self._logs]
        states = [(generator, generators.state_of(generator)) for generator, _, _ in left.generators]
        memory = [(tensor, tensor.data) for tensor, _ in left.tensors]
        streams = list(map(generators.position, generators.GLOBAL))
        undo(later)
        left.restore_generators()
        for tensor, values in left.tensors:
            tensor.data = values.clone()
        yield
        if streams != list(map(generators.position, generators.GLOBAL)):
            raise _refusal("A hook or an autograd function draws from `random` or NumPy")
        for item in (*left.drawn_from(), *left.written()):
            name = self._labels.name_of(left.python, item)
            raise _refusal(f"{self._labels.place(name)} changes {name}")
        self._check_writes(left)
        redo(later)
        for generator, state in states:
            generators.set_state(generator, state)
        for tensor, data in memory:
            tensor.data = data

    def _check_writes(self, left: Moment) -> None:
        for place, changes in by_place(left.changes()).items():
            first = changes[0]
            if place in self._logs or not (first.group.access.write and left.is_models(first)):
                continue
            if all(ABSENT is not at.old and ABSENT is not at.new and self._is_redone(at.old, at.new) for at in changes):
                undo(changes)
                continue
            name = self._labels.name(left.python, first)
            if self._labels.uses(self._labels.label(name), How.READS):
                raise _refusal(f"{self._labels.place(name)} changes {name}, which the model also reads,")
            self._logs.add(place)

    def _is_redone(self, old: object, new: object) -> bool:
        """Whether a recomputation has only stashed the same again."""
        return are_alike(old, new, self._built.python)


def _refusal(problem: str) -> RefusedError:
    return RefusedError(
        f"{problem} during backward. The next microbatch's forward does not wait for that. Do it in forward, or "
        f"{ONE_STAGE}."
    )
