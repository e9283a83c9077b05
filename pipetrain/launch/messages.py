"""What passes between a launcher and its agent, and between an agent and its ranks."""

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipetrain.config.schema import Config
from pipetrain.utils.errors import Interrupted, RefusedError, RunError
from pipetrain.utils.tracebacks import message_of

STARTED = "started"  # the agent's first message; an Outcome is its last
ABORT = signal.SIGKILL  # the launcher sends signal numbers, and this one means: end the ranks now


@dataclass(frozen=True)
class LaunchRequest:
    task: str | bytes  # a dotted name, or a pickled callable
    precheck: str | None  # a dotted name
    config: Config
    run_dir: Path
    preload: list[str]
    environment: dict[str, str]
    directory: str
    path: list[str]
    hidden: dict[str, str]  # for `concealing`


@dataclass(frozen=True)
class Failure:
    """Why a run ended early. An echo is a rank's complaint that another has gone, and never the first cause."""

    kind: Literal["refused", "error", "crashed", "stalled", "lost", "interrupted", "echo"]
    message: str
    time: float
    signal: int = 0

    @classmethod
    def of(cls, error: RefusedError | RunError | Interrupted, time: float) -> "Failure":
        if isinstance(error, Interrupted):
            return cls("interrupted", "", time, error.signal)
        return cls("refused" if isinstance(error, RefusedError) else "error", message_of(error), time)

    @property
    def restartable(self) -> bool:
        return self.kind in ("crashed", "stalled", "echo")

    def exception(self) -> Exception:
        if self.kind == "interrupted":
            return Interrupted(self.signal)
        return RefusedError(self.message) if self.kind == "refused" else RunError(self.message)


@dataclass(frozen=True)
class LaunchResult:
    failure: Failure | None = None
    result: bytes = b""  # pickled
    imported: list[str] = field(default_factory=list)  # library modules worth preloading for the next launch
