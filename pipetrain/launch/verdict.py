"""Deciding from the agents' reports whether a run has finished, failed or stalled, and what the first cause was."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from pipetrain.distributed.devices import RankAssignment
from pipetrain.launch.messages import Failure

ECHO_SECONDS = 3.0  # how long an echo waits for its cause to be reported
SILENT_SECONDS = 30.0  # after which an agent is lost, even though no rank has missed it yet
SET_UP_TIMEOUTS = 10  # how many times launch.timeout a busy phase before training may take


@dataclass(frozen=True)
class Status:
    """One agent's report."""

    beat: int = 0
    activities: list[str] = field(default_factory=list)
    progress: int = 0  # rises with every job
    effort: int = 0  # rises while ranks that have not begun training use the CPU, the disk or the network
    finished: bool = False
    failures: list[Failure] = field(default_factory=list)

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: bytes) -> "Status":
        values = json.loads(text)
        return Status(**values | {"failures": [Failure(**failure) for failure in values["failures"]]})


@dataclass(frozen=True)
class Verdict:
    failure: Failure | None = None


class Judge:
    """Times are the watcher's own clock, which does not run while the whole run is suspended."""

    def __init__(self, seats: RankAssignment, timeout: float) -> None:
        self._seats, self._timeout = seats, timeout
        self._changes: dict[object, tuple[object, float]] = {}
        self._now = 0.0
        self.notice: str | None = None  # set once a phase has outlasted the timeout but is still working

    def decide(self, statuses: Mapping[int, Status], now: float) -> Verdict | None:
        self._now = now
        failure = self.first_cause(statuses, now)
        if failure or any(status.failures for status in statuses.values()):
            return Verdict(failure) if failure else None
        if all(status.finished for status in statuses.values()):
            return Verdict()
        failure = self._stall(statuses)
        return Verdict(failure) if failure else None

    def first_cause(self, statuses: Mapping[int, Status], now: float) -> Failure | None:
        self._now = now
        failures = sorted((f for status in statuses.values() for f in status.failures), key=lambda f: f.time)
        if cause := next((failure for failure in failures if failure.kind != "echo"), None):
            return cause
        echoed = self._unchanged("echo", bool(failures)) >= ECHO_SECONDS and bool(failures)
        for agent, status in statuses.items():
            if self._unchanged(agent, status.beat) >= (ECHO_SECONDS - 1 if echoed else SILENT_SECONDS):
                return self.lost(agent, status)
        return failures[0] if echoed else None

    def lost(self, agent: int, status: Status) -> Failure:
        first = agent * len(self._seats.ranks)
        message = f"Lost {self._seats.name_of(agent)}: it was killed, or its machine or network failed. Last seen:"
        return Failure("lost", message + listing(status.activities or ["starting"], first), time.time())

    def _stall(self, statuses: Mapping[int, Status]) -> Failure | None:
        still = self._unchanged("progress", [status.progress for status in statuses.values()])
        idle = self._unchanged("effort", [status.effort for status in statuses.values()])
        if still <= self._timeout:
            self.notice = None
            return None
        size = len(self._seats.ranks)
        jobs = "".join(listing(status.activities, agent * size) for agent, status in sorted(statuses.items()))
        if idle <= self._timeout and still <= SET_UP_TIMEOUTS * self._timeout:
            self.notice = f"Set-up is taking longer than launch.timeout={self._timeout:g} s, but is still busy:{jobs}"
            return None
        return Failure(
            "stalled",
            f"The run stalled: no rank moved on for {still:.0f} s (launch.timeout={self._timeout:g}). "
            f"If this work is only slow, raise launch.timeout.{jobs}",
            time.time(),
        )

    def _unchanged(self, key: object, value: object) -> float:
        if key not in self._changes or self._changes[key][0] != value:
            self._changes[key] = value, self._now
        return self._now - self._changes[key][1]


def listing(activities: Sequence[str], first_rank: int) -> str:
    return "".join(f"\n  rank {rank}: {activity}" for rank, activity in enumerate(activities, first_rank))
