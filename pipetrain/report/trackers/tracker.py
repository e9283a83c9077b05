"""What every tracker does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

Rows = Sequence[tuple[int, Mapping[str, float]]]  # each a step and its values
Ending = Literal["finished", "interrupted", "failed"]


class Tracker(ABC):
    """One run's record. A tracker imports its package only in its methods, which run in its own process."""

    key: ClassVar[str]  # under `log`, and the name of its package and its extra
    settings: ClassVar[tuple[str, ...]]

    def __init__(self, settings: Mapping[str, Any], run_dir: Path, name: str, earlier: Mapping[str, Any]) -> None:
        """`earlier` is what `state` gave when the run last had this record, if it had one."""
        self._settings, self._run_dir, self._name, self._earlier = dict(settings), run_dir, name, earlier

    @classmethod
    def packages(cls, settings: Mapping[str, Any]) -> list[str]:
        """Those that must be installed."""
        return [cls.key]

    @abstractmethod
    def start(self, config: dict[str, Any]) -> None:
        """Open the record, and give it the config."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """JSON values by which a resumed run finds the record."""

    @abstractmethod
    def last_step(self, metric: str) -> int:
        """The last step for which the record had this metric when it was opened, or 0."""

    @abstractmethod
    def log(self, rows: Rows) -> None: ...

    @abstractmethod
    def finish(self, ending: Ending, summary: Mapping[str, Any]) -> None: ...
