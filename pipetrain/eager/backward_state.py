"""Backward runs after later microbatches' calls. Its Python must still see the state that its own call left.

Only the last stage knows what the end of the call has left, so it sends what backward may read with the gradients.
"""

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from pipetrain.eager.effects import ONE_STAGE
from pipetrain.eager.ops import tensors_in
from pipetrain.models.python_state import generators
from pipetrain.models.python_state.bytecode import How
from pipetrain.models.python_state.encoding import are_alike
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, by_place, place_of, redo, undo
from pipetrain.models.python_state.saving import SavedState, as_tensors
from pipetrain.models.python_state.snapshots import ABSENT, Change
from pipetrain.utils.errors import RefusedError

COPIED_BYTES = 1 << 20  # the largest tensor that is sent back, or copied for backward before it has ever changed


class BackwardState:
    """`reads` has the labels of the changing values that backward mentions. Each stage has a copy of the `shared`."""

    def __init__(
        self, built: Moment, labels: Labels, saved: SavedState, reads: Container[str], shared: Iterable[Tensor]
    ) -> None:
        self._built, self._labels, self._saved, self._reads = built, labels, saved, reads
        named = (
            (labels.name_of(built.python, at), at) for at in (shared if reads else ()) if at.nbytes <= COPIED_BYTES
        )
        self._tensors = [(name, tensor) for name, tensor in named if labels.label(name) in reads]
        self._logs: set[Hashable] = set()  # the places that backward writes and nothing reads
        self.inner_places: set[Hashable] = set()  # those that an autograd function sets, which the last stage lacks

    def _read_places(self) -> Iterator[tuple[str, list[Change]]]:
        built, labels = self._built, self._labels
        for place, changes in by_place(filter(built.is_models, built.changes())).items():
            name = labels.name(built.python, changes[0])
            if labels.label(name) in self._reads and place not in self.inner_places:
                yield name, changes

    def last_values(self) -> list[Tensor]:
        """On the last stage, after a call."""
        places = [
            (name, changes)
            for name, changes in self._read_places()
            if all(at.nbytes <= COPIED_BYTES for at in _new_tensors(changes)) and self._saved.is_saveable(changes)
        ]
        return as_tensors(self._saved.encode(places, self._tensors, None))

    def _take_over(self, last_values: Sequence[Tensor], device: torch.device) -> None:
        """A tensor with a history is this stage's own, and backward may need that history."""
        places = list(self._read_places())
        for _, changes in places:
            if not _new_tensors(changes) and self._saved.is_saveable(changes):
                undo(changes)  # on the last stage it may be as it was built
        own = {name for name, changes in places if any(tensor.requires_grad for tensor in _new_tensors(changes))}
        text, data = (tensor.cpu().numpy().tobytes() for tensor in last_values)
        for name in self._saved.load(text, data, device, own)[1]:
            raise _refusal(f"{self._labels.place(name)} sets {name} on a later stage, and an earlier one reads it")

    @contextmanager
    def seeing(self, left: Moment, last_values: Sequence[Tensor], device: torch.device) -> Iterator[None]:
        later = self._changes_since(left)
        states = [(generator, generators.state_of(generator)) for generator, _, _ in left.generators]
        memory = [(tensor, tensor.data) for tensor, _ in left.tensors]
        streams = list(map(generators.position, generators.GLOBAL))
        undo(later)
        left.restore_generators()
        for tensor, values in left.tensors:
            tensor.data = values.clone()
        start, taken = left, list[Change]()
        if last_values:
            self._take_over(last_values, device)
            start, taken = Moment(self._built.python.renewed(), (at for at, _ in memory)), self._changes_since(left)
        yield
        if streams != list(map(generators.position, generators.GLOBAL)):
            raise _refusal("A hook or an autograd function draws from `random` or NumPy")
        for item in (*start.drawn_from(), *start.written()):
            name = self._labels.name_of(start.python, item)
            raise _refusal(f"{self._labels.place(name)} changes {name}")
        self._check_writes(start)
        undo(taken)
        redo(later)
        for generator, state in states:
            generators.set_state(generator, state)
        for tensor, data in memory:
            tensor.data = data

    def _changes_since(self, left: Moment) -> list[Change]:
        return [change for change in left.changes() if place_of(change) not in self._logs]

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


def _new_tensors(changes: Iterable[Change]) -> list[Tensor]:
    return tensors_in(change.new for change in changes)


def _refusal(problem: str) -> RefusedError:
    return RefusedError(
        f"{problem} during backward. Other stages and later microbatches do not wait for that. Do it in forward, or "
        f"{ONE_STAGE}."
    )
