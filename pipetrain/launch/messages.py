"""What passes between a launcher and its agent, and between an agent and its ranks."""

import contextlib
import signal
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

from pipetrain.config.schema import Config
from pipetrain.utils.errors import Interrupted, RefusedError, RunError
from pipetrain.utils.tracebacks import message_of

STARTED = None  # the agent now takes signals. It also sends notices as text, and lastly a LaunchResult
ABORT = signal.SIGKILL  # the launcher sends signal numbers, and this one means: end the ranks now


@dataclass(frozen=True)
class LaunchRequest:
    task: str | bytes  # a dotted name, or a pickled callable
    precheck: str  # a dotted name, or empty
    config: Config
    run_dir: Path
    preload: list[str]
    environment: dict[str, str]
    directory: str
    path: list[str]
    hidden: dict[str, str]  # for `concealing`
    keeps_log: bool = False  # the ranks add what they print to the run folder's log


@dataclass(frozen=True)
class Failure:
    """Why a run ended early. A lost-peer error is a symptom of another rank's failure, not the root cause."""

    kind: Literal["refused", "error", "crashed", "stalled", "lost", "interrupted", "lost_peer"]
    message: str
    signal: int = 0

    @classmethod
    def of(cls, error: RefusedError | RunError | Interrupted) -> "Failure":
        if isinstance(error, Interrupted):
            return cls("interrupted", "", error.signal)
        return cls("refused" if isinstance(error, RefusedError) else "error", message_of(error))

    @property
    def restartable(self) -> bool:
        return self.kind in ("crashed", "stalled", "lost_peer")

    def exception(self) -> Exception:
        if self.kind == "interrupted":
            return Interrupted(self.signal)
        return RefusedError(self.message) if self.kind == "refused" else RunError(self.message)


@dataclass(frozen=True)
class LaunchResult:
    failure: Failure | None = None
    result: bytes = b""  # pickled
    imported: list[str] = field(default_factory=list)  # library modules worth preloading for the next launch


def notify(launcher: Connection, text: str) -> None:
    """Has the launcher print `text`, if it is alive."""
    with contextlib.suppress(ConnectionError):
        launcher.send(text)
