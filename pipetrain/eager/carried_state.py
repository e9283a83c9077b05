"""State that one call carries to the next. A replica makes only some of the calls, so such state would depend on dp."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from pipetrain.models.python_state.bytecode import How
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, by_place, has_grown
from pipetrain.models.python_state.snapshots import ABSENT, Change, number
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import notice


def carries(labels: Labels, name: str) -> str:
    return f"{labels.place(name)} carries state from one call to the next in {name}"


def replicas_refusal(cause: str, ranks: int) -> RefusedError:
    return RefusedError(
        f"{cause}. Each replica makes only its own calls, so the result would depend on their number. Set mesh.dp=1 "
        f"with mesh.pp={ranks}, or pass the value in the batch."
    )


def looks_carried(labels: Labels, changes: Sequence[Change], label: str) -> bool:
    """By the model's code: whether it computes the value from itself, or reads a list that has grown."""
    first, old, new = changes[0], changes[0].old, changes[0].new
    if not first.group.access.write:
        return True
    if has_grown(changes):
        is_cache = isinstance(new if first.is_named else first.holder, dict | set)
        return not is_cache and bool(labels.uses(label, How.READS))
    if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) != (new.shape, new.dtype):
        return False  # a table that has grown or been cast
    return new is not ABSENT and bool(labels.uses(label, How.UPDATES))


class CarriedState:
    """Finds such state that first changes during training, where no call can be repeated to try it.

    The probe has judged the values with `harmless` labels.
    """

    def __init__(self, built: Moment, labels: Labels, harmless: Iterable[str]) -> None:
        self._built, self._labels, self._harmless, self._doubted = built, labels, set(harmless), set[str]()
        self._latest = self._now()

    def _now(self) -> Moment:
        return Moment(self._built.python.renewed(), (tensor for tensor, _ in self._built.tensors))

    def check(self, ranks: int) -> None:
        """What has changed since this was last called."""
        latest, labels, changes = self._latest, self._labels, self._latest.changes()
        for item in (*latest.drawn_from(), *latest.written()):
            name = labels.name_of(latest.python, item)
            if not (isinstance(item, Tensor) and labels.label(name) in self._harmless):
                raise replicas_refusal(carries(labels, name), ranks)
        for some in by_place(filter(latest.is_models, changes)).values():
            label = labels.label(name := labels.name(latest.python, some[0]))
            if label in self._harmless or label == "training":
                continue
            if looks_carried(labels, some, label):
                raise replicas_refusal(carries(labels, name), ranks)
            if label not in self._doubted and number(some[0].new) is not None and labels.uses(label, How.READS):
                self._doubted.add(label)
                notice(
                    f"Warning: {labels.place(name)} has set {name}, and each replica has a value of its own there. If "
                    f"the loss of later calls depends on it, set mesh.dp=1 with mesh.pp={ranks}."
                )
        if changes:
            self._latest = self._now()
