"""By which name the model's code knows a value that has changed, and what that code does with it."""

from functools import cached_property
from types import CodeType
from typing import Any

from pipetrain.models.python_state.bytecode import How, Use, uses_of
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.models.python_state.snapshots import ABSENT, Change
from pipetrain.utils.user_code import NOWHERE


class Labels:
    """A label is the last part of a value's path that the code mentions, such as `calls` in `block.calls`."""

    def __init__(self, start: PythonState) -> None:
        self._start = start
        self._uses: dict[str, list[Use]] = {}
        self._holders: dict[int, str] = {}  # the names of those that `start` keeps alive

    @cached_property
    def live(self) -> list[CodeType]:
        return self._start.code.live()

    def uses(self, label: str, *kinds: How) -> list[Use]:
        if label not in self._uses:
            self._uses[label] = uses_of(self.live, label)
        return [use for use in self._uses[label] if not kinds or use.how in kinds]

    def name(self, state: PythonState, change: Change) -> str:
        if (holder := self._holders.get(id(change.holder))) is None:
            holder = state.name(change._replace(key=None))
            self._holders |= {id(change.holder): holder} if change.holder in self._start else {}
        is_named = change.is_named and change.key != "cell_contents"
        return _as_written(f"{holder}.{change.key}" if is_named else holder)

    def name_of(self, state: PythonState, item: Any) -> str:
        return _as_written(state.name(Change(next(iter(state.groups)), item, None, ABSENT, ABSENT)))

    def label(self, name: str) -> str:
        parts = [part for part in reversed(name.split(".")) if part.isidentifier()]
        return next((part for part in parts if part in self._start.code.names or self.uses(part)), name)

    def place(self, name: str) -> str:
        """The line that most likely changes it."""
        label = self.label(name)
        found = self.uses(label, How.UPDATES) or self.uses(label, How.WRITES, How.ADDS) or self.uses(label)
        return found[0].place if found else NOWHERE


def _as_written(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("", "_buffers", "_parameters", "_modules"))
