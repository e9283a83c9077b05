"""What elastic does not do: find the first cause of a failure, notice stalls and lost nodes, and pass signals on.

The first outcome that a watchdog writes to the store is the attempt's. Launcher 0 watches the other launchers' status,
and they watch its own.
"""

import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import torch.distributed as dist

from pipetrain.launch import processes, rank
from pipetrain.launch.messages import ABORT, STARTED, Failure, LaunchResult, notify

TICK_SECONDS = 0.1
LOST_PEER_SECONDS = 3.0  # how long a lost-peer error waits for its cause to be reported
SILENT_SECONDS = 30  # after which a node is lost, even though no rank has missed it yet
EXIT_SECONDS = 5.0
ANSWER_SECONDS = 2  # for a rank to write its stack, and for the other launchers to read a failure
SET_UP_TIMEOUTS = 10  # how many times launch.timeout a busy phase before training may take
BUSY_EFFORT = 0.05  # per second; see `processes.effort`
STACK_LINES = 12

# A rank that was forked in the middle of a call to the store would inherit the locks that the call holds.
_NO_FORK = threading.Lock()


@dataclasses.dataclass
class _Status:
    beat: int = 0
    forked: bool = False  # its ranks may dial the store
    activities: str = ""
    progress: int = 0  # rises with every job
    effort: int = 0  # rises while ranks that have not begun training use the CPU, the disk or the network
    finished: bool = False
    lost_peer: str = ""


@functools.cache
def _delay_forks() -> None:
    os.register_at_fork(before=_NO_FORK.acquire, after_in_parent=_NO_FORK.release, after_in_child=_NO_FORK.release)


def _without_forks(function: Callable[..., Any], *arguments: object) -> Any:
    with _NO_FORK:
        return function(*arguments)


class Watchdog:
    """Watches one attempt, from the ranks' start to their end."""

    def __init__(self, attempt: rank.Attempt, launcher: connection.Connection) -> None:
        self._attempt, self._launcher, self._assignment = attempt, launcher, attempt.membership.assignment
        self._store = dist.PrefixStore(f"attempt{attempt.number}/watchdog", attempt.membership.store)
        self._store_thread = ThreadPoolExecutor(1)
        self._timeout, self._leads = attempt.request.config.launch.timeout, self._assignment.launcher == 0
        self._status = _Status()
        self._watched = {at: _Status() for at in (range(self._assignment.launchers) if self._leads else [0])}
        self._ranks: list[BaseProcess] = []
        self._results: dict[int, LaunchResult] = {}
        self._resident_bytes: dict[int, int] = {}  # the most seen, since a rank that is killed cannot tell
        self._clock = 0.0  # stands still while the run is suspended, as by Ctrl-Z
        self._changes: dict[object, tuple[object, float]] = {}
        self._effort = 0.0, 0.0  # its total, and when that was measured
        self._told_busy = self._stopping = False
        _delay_forks()

    def watch(self) -> LaunchResult | None:
        """Returns once the ranks are dead: the run's result, or None if they are to start again."""
        failure = self._await_outcome()
        if failure and failure.kind == "stalled":
            failure = dataclasses.replace(failure, message=failure.message + self._stacks())
        processes.kill_descendants()
        for process in self._ranks:
            process.join(EXIT_SECONDS)
        self._attempt.phase_view.clear()
        restart, allowed = self._attempt.number + 1, self._attempt.request.config.launch.max_restarts
        is_last = not (failure and failure.restartable) or restart > allowed or self._stopping
        seconds = ANSWER_SECONDS if failure else SILENT_SECONDS
        with contextlib.suppress(dist.DistError, TimeoutError):
            self._ask_store(self._leave, is_last, seconds, patience=seconds + 1)
        if failure is None:
            imported = dict.fromkeys(name for result in self._results.values() for name in result.imported)
            return LaunchResult(None, self._results[0].result, list(imported))
        if not is_last:
            restarting = f"Restarting from the newest checkpoint ({restart} of {allowed})."
            notify(self._launcher, f"{failure.message}\n\n{restarting}")
            return None
        if self._assignment.first_local_rank and failure.kind != "lost":  # this machine's first launcher reports it
            time.sleep(1.0)  # torchrun and deepspeed end all ranks when the first exits: let the cause be shown
            message = f"Rank {self._assignment.launcher} stopped, for the cause above."
            failure = dataclasses.replace(failure, message=message)
        return LaunchResult(failure)

    def _await_outcome(self) -> Failure | None:
        outcome = None
        while outcome is None:
            before = time.monotonic()
            failure = self._watch_ranks()
            self._clock += min(time.monotonic() - before, 1.0)
            self._update_status()
            try:
                outcome = self._ask_store(self._exchange)
                is_finished = self._leads and all(status.finished for status in self._watched.values())
                if outcome is None and (is_finished or (failure := failure or self._silence() or self._stall())):
                    proposal = json.dumps(failure and vars(failure))
                    outcome = self._ask_store(self._store.compare_set, "outcome", "", proposal)
            except (dist.DistError, TimeoutError):
                return failure or self._lost(max(self._watched))
        fields = json.loads(outcome)
        return fields and Failure(**fields)

    # ---- this launcher's ranks

    def _watch_ranks(self) -> Failure | None:
        """Waits a tick for news, and returns any cause of failure. A lost-peer error goes into the status instead."""
        attempt = self._attempt
        if len(self._ranks) < len(attempt.ranks):  # elastic hands out no processes, but their names count up
            time.sleep(0.002)
            started = {*self._ranks, *multiprocessing.active_children()}
            self._ranks = sorted(started, key=lambda process: (len(process.name), process.name))
            return self._take_signal(0)
        if not self._status.forked and (self._leads or self._watched[0].forked):  # launcher 0 may host the store
            self._status.forked = True
            for end in attempt.watchdog_ends:
                end.send(STARTED)
        running = {index: process for index, process in enumerate(self._ranks) if index not in self._results}
        sentinels = [process.sentinel for process in running.values()]
        connection.wait([*(attempt.watchdog_ends[at] for at in running), *sentinels, self._launcher], TICK_SECONDS)
        to_ranks = attempt.heartbeat.signal  # read first: once a rank has died, elastic sends SIGTERM to the others
        for index, process in running.items():
            if attempt.watchdog_ends[index].poll():
                self._results[index] = attempt.watchdog_ends[index].recv()
            elif process.exitcode is not None:
                return self._death(index, process.exitcode)
            with contextlib.suppress(psutil.Error):
                resident = psutil.Process(process.pid).memory_info().rss
                self._resident_bytes[index] = max(resident, self._resident_bytes.get(index, 0))
        for failure in filter(None, (result.failure for result in self._results.values())):
            if failure.kind != "lost_peer":
                return failure
            self._status.lost_peer = failure.message
        return self._take_signal(to_ranks if all(process.exitcode is None for process in self._ranks) else 0)

    def _take_signal(self, to_ranks: int) -> Failure | None:
        heartbeat = self._attempt.heartbeat
        try:
            number = self._launcher.recv() if self._launcher.poll() else to_ranks
        except (EOFError, ConnectionError):
            name = self._assignment.name
            return Failure("lost", f"The launcher of {name} was killed. Last seen:{self._activities()}")
        if number == ABORT or (number and not heartbeat.heeded):
            return Failure("interrupted", "", signal.SIGINT if number == ABORT else number)
        if number and not self._stopping:
            self._stopping, heartbeat.signal = True, number
            if self._assignment.first_local_rank == 0:
                advice = "Press Ctrl-C to exit at once, without saving."
                notify(self._launcher, f"\nStopping: finishing this step and saving. {advice}")
        return None

    def _update_status(self) -> None:
        heartbeat, status, (total, measured) = self._attempt.heartbeat, self._status, self._effort
        if not heartbeat.heeded and self._clock - measured >= min(1.0, self._timeout / 2):
            waiting = [process.pid for process, waits in zip(self._ranks, heartbeat.waiting) if waits]
            self._effort = processes.effort(ignored=waiting), self._clock
            status.effort += self._effort[0] - total > BUSY_EFFORT * (self._clock - measured)
        status.beat += 1
        status.activities, status.progress = self._activities(), heartbeat.progress
        status.finished = sum(not result.failure for result in self._results.values()) == len(self._attempt.ranks)

    def _activities(self) -> str:
        pairs = zip(self._attempt.ranks, self._attempt.heartbeat.activities())
        return "".join(f"\n  rank {number}: {activity}" for number, activity in pairs)

    def _death(self, index: int, code: int) -> Failure:
        if code >= 0:
            what = f"exited with status {code} before its work was done."
        elif code == -signal.SIGKILL:
            advice = self._attempt.memory_advice(index, self._resident_bytes.get(index, 0))
            what = f"was killed by SIGKILL. If nobody sent it, the machine ran out of memory. {advice}"
        else:
            what = f"was killed by signal {-code} ({signal.strsignal(-code)}).\n\n{self._stack(index)}"
        return Failure("crashed", self._attempt.blame(index, what.rstrip()))

    def _stacks(self) -> str:
        """Where in Python each unfinished rank is."""
        running = [index for index in range(len(self._ranks)) if index not in self._results]
        for index in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._ranks[index].pid or 0, rank.STACK_SIGNAL)
        time.sleep(ANSWER_SECONDS)
        stacks = {self._attempt.ranks[index]: self._stack(index) for index in running}
        return "".join(f"\n\nRank {at}: {stack or 'no answer; it may be stopped.'}" for at, stack in stacks.items())

    def _stack(self, index: int) -> str:
        text = os.pread(self._attempt.stacks[index].fileno(), 1 << 16, 0).decode(errors="replace")
        return "\n".join(text.partition(f'\n  File "{rank.__file__}"')[0].splitlines()[:STACK_LINES])

    # ---- all launchers

    def _ask_store(self, function: Callable[..., Any], *arguments: object, patience: int = SILENT_SECONDS) -> Any:
        """A call to a store whose machine has vanished may never return."""
        answer = self._store_thread.submit(_without_forks, function, *arguments)
        any(wait([answer], 1.0).done for _ in range(patience))  # in steps, so that Ctrl-Z costs only one
        return answer.result(timeout=0)

    def _exchange(self) -> bytes | None:
        """Swaps statuses, and returns the outcome if there is one."""
        store, keys = self._store, [f"status{launcher}" for launcher in self._watched]
        store.set(f"status{self._assignment.launcher}", json.dumps(vars(self._status)))
        present = keys if store.check(keys) else [key for key in keys if store.check([key])]
        for key, text in zip(present, store.multi_get(present) if present else []):
            self._watched[int(key.removeprefix("status"))] = _Status(**json.loads(text))
        return store.get("outcome") if store.check(["outcome"]) else None

    def _leave(self, is_last: bool, seconds: float) -> None:
        """Launcher 0 waits for the others to read the outcome, as the store may live in its process."""
        self._attempt.membership.store.add("left", is_last)
        self._store.add("left", 1)
        deadline = time.monotonic() + seconds
        while self._leads and self._store.add("left", 0) < self._assignment.launchers and time.monotonic() < deadline:
            time.sleep(0.01)

    def _silence(self) -> Failure | None:
        """A silent launcher, or else a lost-peer error for which no cause has turned up."""
        errors = [status.lost_peer for status in (self._status, *self._watched.values()) if status.lost_peer]
        is_overdue = self._unchanged("lost_peer", bool(errors)) >= LOST_PEER_SECONDS and bool(errors)
        for launcher, status in self._watched.items():
            if self._unchanged(launcher, status.beat) >= (LOST_PEER_SECONDS - 1 if is_overdue else SILENT_SECONDS):
                return self._lost(launcher)
        return Failure("lost_peer", errors[0]) if is_overdue and self._leads else None

    def _lost(self, launcher: int) -> Failure:
        name, jobs = self._assignment.name_of(launcher), self._watched[launcher].activities or " starting"
        return Failure("lost", f"Lost {name}: it was killed, or its machine or network failed. Last seen:{jobs}")

    def _stall(self) -> Failure | None:
        statuses, timeout = self._watched.values(), self._timeout
        still = self._unchanged("progress", [status.progress for status in statuses])
        idle = self._unchanged("effort", [status.effort for status in statuses])
        told, self._told_busy = self._told_busy, still > timeout
        if still <= timeout or not self._leads or any(status.lost_peer for status in statuses):
            return None
        jobs = "".join(status.activities for status in statuses)
        if idle > timeout or still > SET_UP_TIMEOUTS * timeout:
            stalled = f"The run stalled: no rank moved on for {still:.0f} s (launch.timeout={timeout:g})."
            return Failure("stalled", f"{stalled} If this work is only slow, raise launch.timeout.{jobs}")
        if not told:
            busy = f"Set-up is taking longer than launch.timeout={timeout:g} s, but is still busy:{jobs}"
            notify(self._launcher, busy)
        return None

    def _unchanged(self, key: object, value: object) -> float:
        """For how many seconds `key` has had this value."""
        if key not in self._changes or self._changes[key][0] != value:
            self._changes[key] = value, self._clock
        return self._clock - self._changes[key][1]
