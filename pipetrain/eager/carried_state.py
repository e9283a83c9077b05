"""State that one call carries to the next. A replica makes only some of the calls, so such state would depend on dp."""

from collections.abc import Container, Iterator, Sequence

from torch import Tensor

from pipetrain.models.python_state.bytecode import How
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, by_place, has_grown
from pipetrain.models.python_state.snapshots import ABSENT, Change
from pipetrain.utils.errors import RefusedError


def carries(labels: Labels, name: str) -> str:
    return f"{labels.place(name)} carries state from one call to the next in {name}"


def replicas_refusal(cause: str, ranks: int) -> RefusedError:
    return RefusedError(
        f"{cause}. Each replica makes only its own calls, so the result would depend on their number. Set mesh.dp=1 "
        f"with mesh.pp={ranks}, or pass the value in the batch."
    )


class CarriedState:
    """Finds such state that first changes during training. The probe has judged the values with `harmless` labels.

    No call can be repeated here, so the model's code decides: whether it computes a value from itself, or reads a list.
    """

    def __init__(self, built: Moment, labels: Labels, harmless: Container[str]) -> None:
        self._built, self._labels, self._harmless = built, labels, harmless
        self._latest = Moment(built.python.renewed(), (tensor for tensor, _ in built.tensors))

    def find(self) -> str | None:
        """Since this was last asked."""
        latest, changes = self._latest, self._latest.changes()
        cause = next((carries(self._labels, name) for name in self._names(latest, changes)), None)
        if changes:
            self._latest = Moment(self._built.python.renewed(), (tensor for tensor, _ in self._built.tensors))
        return cause

    def _names(self, latest: Moment, changes: list[Change]) -> Iterator[str]:
        labels = self._labels
        yield from (labels.name_of(latest.python, generator) for generator in latest.drawn_from())
        written = (labels.name_of(latest.python, tensor) for tensor in latest.written())
        yield from (name for name in written if labels.label(name) not in self._harmless)
        for some in by_place(filter(latest.is_models, changes)).values():
            if type(some[0].new) is not bool:
                label = labels.label(name := labels.name(latest.python, some[0]))
                if label not in self._harmless and self._is_carried(some, label):
                    yield name

    def _is_carried(self, changes: Sequence[Change], label: str) -> bool:
        first, old, new = changes[0], changes[0].old, changes[0].new
        if not first.group.access.write:
            return True
        if has_grown(changes):
            is_cache = isinstance(new if first.is_named else first.holder, dict | set)
            return not is_cache and bool(self._labels.uses(label, How.READS))
        if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) != (new.shape, new.dtype):
            return False  # a table that has grown or been cast
        return new is not ABSENT and bool(self._labels.uses(label, How.UPDATES))
