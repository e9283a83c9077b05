"""What elastic does not do: find the first cause of a failure, notice stalls and lost nodes, and pass signals on.

Every watchdog puts its status in the store, and launcher 0's decides from them how the attempt has ended.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch.distributed as dist

from pipetrain.launch import processes, rank
from pipetrain.launch.messages import ABORT, Failure, LaunchResult, notify, receive_signal

TICK_SECONDS = 0.1
LOST_PEER_SECONDS = 3.0  # how long a lost-peer error waits for its cause to be reported
SILENT_SECONDS = 30  # after which a node is lost, even though no rank has missed it yet
EXIT_SECONDS = 5.0
ANSWER_SECONDS = 2  # for a rank to write its stack, and for the other launchers to read the outcome
SET_UP_TIMEOUTS = 10  # how many times launch.timeout a busy phase before training may take
BUSY_EFFORT = 0.05  # per second; see `processes.effort`
STACK_LINES = 12

T = TypeVar("T")


@dataclasses.dataclass
class _Status:
    beat: int = 0
    activities: list[str] = dataclasses.field(default_factory=lambda: ["starting"])
    progress: int = 0  # rises with every job
    effort: int = 0  # rises while ranks that have not begun training use the CPU, the disk or the network
    finished: bool = False
    failures: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Watchdog:
    """Watches one attempt, from the ranks' start to their end."""

    def __init__(self, attempt: rank.Attempt, launcher: connection.Connection) -> None:
        self._attempt, self._launcher, self._assignment = attempt, launcher, attempt.membership.assignment
        self._store = dist.PrefixStore(f"attempt{attempt.number}/watchdog", attempt.membership.store)
        self._timeout, self._leads = attempt.request.config.launch.timeout, self._assignment.launcher == 0
        self._statuses = {at: _Status() for at in (range(self._assignment.launchers) if self._leads else [0])}
        self._status = _Status()
        self._ranks: list[BaseProcess] = []
        self._results: dict[int, LaunchResult] = {}
        self._own_failure: Failure | None = None
        self._clock = 0.0  # stands still while the run is suspended, as by Ctrl-Z
        self._changes: dict[object, tuple[object, float]] = {}
        self._effort = 0.0, 0.0  # its total, and when that was measured
        self._told_busy = False
        self._store_thread = ThreadPoolExecutor(1)
        self._stop_signal = 0

    def watch(self) -> LaunchResult | None:
        """Returns once the ranks are dead: the run's result, or None if they are to start again."""
        try:
            failure = self._await_outcome()
        except (dist.DistError, TimeoutError):
            causes = [failure for failure in self._failures() if failure.kind != "lost_peer"]
            failure = causes[0] if causes else self._lost(max(self._statuses))
        if failure and failure.kind == "stalled":
            failure = dataclasses.replace(failure, message=failure.message + self._stacks())
        processes.kill_descendants()
        for process in self._ranks:
            process.join(EXIT_SECONDS)
        restart, allowed = self._attempt.number + 1, self._attempt.request.config.launch.max_restarts
        is_last = not (failure and failure.restartable) or restart > allowed or bool(self._stop_signal)
        reports, seconds = True, ANSWER_SECONDS if failure else SILENT_SECONDS
        with contextlib.suppress(dist.DistError, TimeoutError):
            reports = self._ask_store(self._leave, is_last, seconds, patience=seconds + 1)
        if failure is None:
            imported = dict.fromkeys(name for result in self._results.values() for name in result.imported)
            return LaunchResult(None, self._results[0].result, list(imported))
        if not is_last:
            restarting = f"Restarting from the newest checkpoint ({restart} of {allowed})."
            notify(self._launcher, f"{failure.message}\n\n{restarting}")
            return None
        if not reports:
            time.sleep(1.0)  # torchrun and deepspeed end all ranks when the first exits: let the cause be shown
            message = f"Rank {self._assignment.launcher} stopped, for the cause above."
            failure = dataclasses.replace(failure, message=message)
        return LaunchResult(failure)

    def _await_outcome(self) -> Failure | None:
        while True:
            before = time.monotonic()
            if self._own_failure:
                time.sleep(TICK_SECONDS)
            else:
                self._watch_ranks()
            self._clock += min(time.monotonic() - before, 1.0)
            self._update_status()
            if (outcome := self._ask_store(self._exchange)) is not None:
                return Failure(**outcome) if outcome else None
            failure = self._first_cause()
            is_healthy = self._leads and not failure and not any(status.failures for status in self._statuses.values())
            is_finished = is_healthy and all(status.finished for status in self._statuses.values())
            if is_healthy and not is_finished:
                failure = self._stall()
            if failure or is_finished:
                if self._leads:
                    self._ask_store(self._store.set, "outcome", json.dumps(vars(failure) if failure else {}))
                return failure

    # ---- this launcher's ranks

    def _watch_ranks(self) -> None:
        attempt, heartbeat = self._attempt, self._attempt.heartbeat
        if len(self._ranks) < len(attempt.ranks):  # elastic hands out no processes, but their names count up
            started = {*self._ranks, *multiprocessing.active_children()}
            self._ranks = sorted(started, key=lambda process: (len(process.name), process.name))
        running = {index: process for index, process in enumerate(self._ranks) if index not in self._results}
        sources = [
            source for at, process in running.items() for source in (attempt.watchdog_ends[at], process.sentinel)
        ]
        connection.wait([*sources, self._launcher], TICK_SECONDS if len(self._ranks) == len(attempt.ranks) else 0.002)
        to_ranks = heartbeat.signal  # read first: once a rank has died, elastic sends SIGTERM to the others
        for index, process in running.items():
            if attempt.watchdog_ends[index].poll():
                self._results[index] = attempt.watchdog_ends[index].recv()
            elif process.exitcode is not None:
                self._results[index] = LaunchResult(self._death(index, process.exitcode))
        if self._launcher.poll():
            self._take_signal(receive_signal(self._launcher))
        elif to_ranks and not self._failures():
            self._take_signal(to_ranks)

    def _take_signal(self, number: int | None) -> None:
        heartbeat = self._attempt.heartbeat
        if number is None:
            jobs = _listing(heartbeat.activities(), self._attempt.ranks[0])
            self._abandon(Failure("lost", f"The launcher of {self._assignment.name} was killed. Last seen:{jobs}"))
        elif number == ABORT or not heartbeat.heeded:
            self._abandon(Failure("interrupted", "", signal.SIGINT if number == ABORT else number))
        elif not self._stop_signal:
            self._stop_signal = heartbeat.signal = number
            if self._assignment.first_local_rank == 0:
                advice = "Press Ctrl-C to exit at once, without saving."
                notify(self._launcher, f"\nStopping: finishing this step and saving. {advice}")

    def _abandon(self, failure: Failure) -> None:
        self._own_failure = failure
        processes.kill_descendants()

    def _failures(self) -> list[Failure]:
        failures = [result.failure for result in self._results.values() if result.failure]
        return [self._own_failure] if self._own_failure else failures

    def _update_status(self) -> None:
        heartbeat, status, (total, measured) = self._attempt.heartbeat, self._status, self._effort
        if not heartbeat.heeded and self._clock - measured >= min(1.0, self._timeout / 2):
            waiting = [process.pid for process, waits in zip(self._ranks, heartbeat.waiting) if waits]
            self._effort = processes.effort(ignored=waiting), self._clock
            status.effort += self._effort[0] - total > BUSY_EFFORT * (self._clock - measured)
        status.beat += 1
        status.activities, status.progress = heartbeat.activities(), heartbeat.progress
        status.finished = len(self._results) == len(self._attempt.ranks)
        status.failures = [dataclasses.asdict(failure) for failure in self._failures()]

    def _death(self, index: int, code: int) -> Failure:
        if code >= 0:
            what = f"exited with status {code} before its work was done."
        elif code == -signal.SIGKILL:
            what = f"was killed by SIGKILL. If nobody sent it, the machine ran out of memory. {rank.MEMORY_ADVICE}"
        else:
            what = f"was killed by signal {-code} ({signal.strsignal(-code)}).\n\n{self._stack(index)[0]}"
        return Failure("crashed", self._attempt.blame(index, what.rstrip()))

    def _stacks(self) -> str:
        """Where in Python each unfinished rank is."""
        running = [index for index in range(len(self._ranks)) if index not in self._results]
        for index in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._ranks[index].pid or 0, rank.STACK_SIGNAL)
        deadline = time.monotonic() + ANSWER_SECONDS
        while not all(self._stack(index)[1] for index in running) and time.monotonic() < deadline:
            time.sleep(0.02)
        stacks = {self._attempt.ranks[index]: self._stack(index)[0] for index in running}
        return "".join(f"\n\nRank {at}: {stack or 'no answer; it may be stopped.'}" for at, stack in stacks.items())

    def _stack(self, index: int) -> tuple[str, bool]:
        """The lines to show, and whether they are all there: a stack is written a few bytes at a time."""
        lines = os.pread(self._attempt.stacks[index].fileno(), 1 << 16, 0).decode(errors="replace").splitlines()
        shown = min(STACK_LINES, next((at for at, line in enumerate(lines) if rank.__file__ in line), len(lines)))
        return "\n".join(lines[:shown]), shown < len(lines)

    # ---- all launchers

    def _ask_store(self, function: Callable[..., T], *arguments: object, patience: int = SILENT_SECONDS) -> T:
        """A call to a store whose machine has vanished may never return."""
        answer = self._store_thread.submit(function, *arguments)
        any(wait([answer], 1.0).done for _ in range(patience))  # in steps, so that Ctrl-Z costs only one
        return answer.result(timeout=0)

    def _exchange(self) -> dict[str, Any] | None:
        """Returns the outcome once launcher 0 has decided: a failure's fields, or none for success."""
        store, keys = self._store, [f"status{launcher}" for launcher in self._statuses]
        store.set(f"status{self._assignment.launcher}", json.dumps(dataclasses.asdict(self._status)))
        present = keys if store.check(keys) else [key for key in keys if store.check([key])]
        for key, text in zip(present, store.multi_get(present) if present else []):
            self._statuses[int(key.removeprefix("status"))] = _Status(**json.loads(text))
        return json.loads(store.get("outcome")) if store.check(["outcome"]) else None

    def _leave(self, is_last: bool, seconds: float) -> bool:
        """Returns whether this is the launcher that reports a failure on its machine."""
        store, assignment = self._store, self._assignment
        is_alive = not (self._own_failure and self._own_failure.kind == "lost")
        reports = is_alive and store.add(f"reporter{assignment.ranks[0] - assignment.first_local_rank}", 1) == 1
        self._attempt.membership.store.add("left", is_last)
        store.add("left", 1)
        deadline = time.monotonic() + seconds
        while self._leads and store.add("left", 0) < assignment.launchers and time.monotonic() < deadline:
            time.sleep(0.01)  # the store may live in this process
        return reports

    def _first_cause(self) -> Failure | None:
        """Another launcher decides only that launcher 0 is lost."""
        statuses = self._statuses.values() if self._leads else [self._status]
        failures = sorted((Failure(**fields) for at in statuses for fields in at.failures), key=lambda at: at.time)
        if self._leads and (causes := [failure for failure in failures if failure.kind != "lost_peer"]):
            return causes[0]
        is_overdue = self._unchanged("failures", bool(failures)) >= LOST_PEER_SECONDS and bool(failures)
        for launcher, status in self._statuses.items():
            if self._unchanged(launcher, status.beat) >= (LOST_PEER_SECONDS - 1 if is_overdue else SILENT_SECONDS):
                return self._lost(launcher)
        return failures[0] if is_overdue and self._leads else None

    def _lost(self, launcher: int) -> Failure:
        jobs = _listing(self._statuses[launcher].activities, launcher * len(self._attempt.ranks))
        name = self._assignment.name_of(launcher)
        return Failure("lost", f"Lost {name}: it was killed, or its machine or network failed. Last seen:{jobs}")

    def _stall(self) -> Failure | None:
        statuses, timeout = self._statuses.values(), self._timeout
        still = self._unchanged("progress", [status.progress for status in statuses])
        idle = self._unchanged("effort", [status.effort for status in statuses])
        told, self._told_busy = self._told_busy, still > timeout
        if still <= timeout:
            return None
        size = len(self._attempt.ranks)
        jobs = "".join(_listing(status.activities, at * size) for at, status in enumerate(statuses))
        if idle <= timeout and still <= SET_UP_TIMEOUTS * timeout:
            if not told:
                busy = f"Set-up is taking longer than launch.timeout={timeout:g} s, but is still busy:{jobs}"
                notify(self._launcher, busy)
            return None
        return Failure(
            "stalled",
            f"The run stalled: no rank moved on for {still:.0f} s (launch.timeout={timeout:g}). "
            f"If this work is only slow, raise launch.timeout.{jobs}",
        )

    def _unchanged(self, key: object, value: object) -> float:
        """For how many seconds `key` has had this value."""
        if key not in self._changes or self._changes[key][0] != value:
            self._changes[key] = value, self._clock
        return self._clock - self._changes[key][1]


def _listing(activities: list[str], first_rank: int) -> str:
    return "".join(f"\n  rank {rank}: {activity}" for rank, activity in enumerate(activities, first_rank))
