"""The agent: starts one launcher's ranks, watches them until there is a verdict, and restarts them if allowed."""

import contextlib
import dataclasses
import itertools
import logging
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection

from pipetrain.distributed import tuning
from pipetrain.distributed.devices import RankAssignment, assign_ranks, resolve_mesh
from pipetrain.distributed.heartbeat import Heartbeat
from pipetrain.ir.mesh import Mesh
from pipetrain.launch import processes
from pipetrain.launch.crew import Crew
from pipetrain.launch.link import Link
from pipetrain.launch.meeting import Meeting, meet
from pipetrain.launch.messages import ABORT, STARTED, Failure, LaunchRequest, LaunchResult
from pipetrain.launch.rank import Attempt
from pipetrain.launch.verdict import Judge, Status, Verdict, listing
from pipetrain.utils.errors import Interrupted, RefusedError, RunError

TICK_SECONDS = 0.1
BUSY_EFFORT = 0.05  # per second; see `processes.effort`


def run(request: LaunchRequest, launcher: Connection) -> None:
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
    processes.adopt_orphans()
    with contextlib.suppress(ConnectionError):  # a dead launcher needs no answer
        launcher.send(STARTED)
        try:
            outcome = _attempts(request, launcher)
        except (RefusedError, RunError, Interrupted) as error:
            outcome = LaunchResult(Failure.of(error, time.time()))
        launcher.send(outcome)


def _attempts(request: LaunchRequest, launcher: Connection) -> LaunchResult:
    mesh = resolve_mesh(request.config)
    seats = assign_ranks(request.config, mesh)
    if request.precheck:
        pkgutil.resolve_name(request.precheck)(request.config)
    with _store_muted():
        meeting = _meet(request, mesh, seats, launcher)
    if meeting.first_sharer == 0 and (warning := tuning.crowding_warning(meeting.sharers)):
        _say(warning)
    allowed = request.config.launch.max_restarts
    for restarts in itertools.count():
        board = Heartbeat(len(seats.ranks))
        attempt = Attempt(request, mesh, seats, meeting, board, restarts)
        crew = Crew(attempt, launcher)
        with _store_muted():
            outcome = Watch(attempt, crew, launcher).outcome()
        if not (outcome.failure and outcome.failure.restartable and restarts < allowed) or board.signal:
            break
        _say(f"{outcome.failure.message}\n\nRestarting from the newest checkpoint ({restarts + 1} of {allowed}).")
    return outcome


def _meet(request: LaunchRequest, mesh: Mesh, seats: RankAssignment, launcher: Connection) -> Meeting:
    """Meet the other agents, unless the launcher is interrupted or killed first."""
    pool = ThreadPoolExecutor(1)
    meeting = pool.submit(meet, request, mesh, seats)
    while not wait([meeting], TICK_SECONDS).done:
        if launcher.poll():
            raise Interrupted(_receive(launcher) or ABORT)
    pool.shutdown()
    return meeting.result()


class Watch:
    """One attempt, from the ranks' start to their end."""

    def __init__(self, attempt: Attempt, crew: Crew, launcher: Connection) -> None:
        self._attempt, self._crew, self._launcher = attempt, crew, launcher
        self._link = Link(attempt.meeting.store, attempt.seats, attempt.restarts)
        self._judge = Judge(attempt.seats, attempt.request.config.launch.timeout)
        self._own_failure: Failure | None = None
        self._announced = False
        self._effort, self._effort_total, self._effort_time = 0, 0.0, 0.0

    def outcome(self) -> LaunchResult:
        crew, link = self._crew, self._link
        try:
            failure = self._await_verdict().failure
            if failure is None:
                crew.dismiss()
            elif failure.kind == "stalled":
                failure = dataclasses.replace(failure, message=failure.message + crew.stacks())
        finally:
            crew.kill()
        link.close()
        if failure is None:
            imported = dict.fromkeys(name for outcome in crew.outcomes.values() for name in outcome.imported)
            return LaunchResult(None, crew.outcomes[0].result, list(imported))
        if not link.speaks:
            time.sleep(1.0)  # torchrun and deepspeed end all ranks when the first exits: let the cause be shown
            failure = dataclasses.replace(
                failure, message=f"Rank {self._attempt.seats.launcher} stopped, for the cause above."
            )
        return LaunchResult(failure)

    def _await_verdict(self) -> Verdict:
        link, clock, beats = self._link, 0.0, itertools.count(1)
        while link.verdict is None:
            before = time.monotonic()
            self._crew.watch(TICK_SECONDS, *([] if self._own_failure else [self._launcher]))
            self._heed_launcher()
            clock += min(time.monotonic() - before, 1.0)  # time spent suspended, as by Ctrl-Z, is no stall
            link.status = self._status(next(beats), clock)
            if verdict := self._decide(link.status, clock):
                link.verdict = verdict
        return link.verdict

    def _decide(self, status: Status, clock: float) -> Verdict | None:
        judge, link, seats = self._judge, self._link, self._attempt.seats
        if link.broken:
            causes = [failure for failure in status.failures if failure.kind != "echo"]
            host = 0 if seats.launcher else seats.launchers - 1
            return link.verdict or Verdict(causes[0] if causes else judge.lost(host, link.others[host]))
        if seats.launcher > 0:
            # Agent 0 decides, unless it has fallen silent.
            echoes = [failure for failure in status.failures if failure.kind == "echo"]
            failure = judge.first_cause({0: dataclasses.replace(link.others[0], failures=echoes)}, clock)
            return Verdict(failure) if failure and failure.kind == "lost" else None
        noticed = judge.notice
        verdict = judge.decide({0: status} | link.others, clock)
        if judge.notice and not noticed:
            _say(judge.notice)
        return verdict

    def _heed_launcher(self) -> None:
        board, seats = self._attempt.board, self._attempt.seats
        if self._own_failure:
            return
        if self._launcher.poll():
            number = _receive(self._launcher)
            if number is None:
                jobs = listing(board.activities(), seats.ranks[0])
                self._abandon(
                    Failure("lost", f"The launcher of {seats.name} was killed. Last seen:{jobs}", time.time())
                )
                return
            if number == ABORT:
                self._abandon(Failure("interrupted", "", time.time(), signal.SIGINT))
                return
            board.signal = board.signal or number
        if board.signal and not board.heeded:
            self._abandon(Failure("interrupted", "", time.time(), board.signal))
        elif board.signal and not self._announced and seats.first_local_rank == 0:
            self._announced = True
            _say("\nStopping: finishing this step and saving. Press Ctrl-C to exit at once, without saving.")

    def _abandon(self, failure: Failure) -> None:
        self._own_failure = failure
        self._crew.kill()

    def _status(self, beat: int, clock: float) -> Status:
        board, crew = self._attempt.board, self._crew
        if not board.heeded and clock - self._effort_time >= min(1.0, self._attempt.request.config.launch.timeout / 2):
            total = processes.effort()
            self._effort += abs(total - self._effort_total) > BUSY_EFFORT * (clock - self._effort_time)
            self._effort_total, self._effort_time = total, clock
        failures = [self._own_failure] if self._own_failure else crew.failures
        return Status(beat, board.activities(), board.progress, self._effort, crew.finished, failures)


def _receive(launcher: Connection) -> int | None:
    """A signal to pass on, ABORT, or None when the launcher is dead."""
    try:
        return launcher.recv()
    except (EOFError, ConnectionError):
        return None


@contextlib.contextmanager
def _store_muted() -> Iterator[None]:
    """TCPStore prints a C++ backtrace when its host goes, which would come before the cause. Python's stderr stays."""
    with open(os.dup(2), "w") as real, open(os.devnull, "w") as null, contextlib.redirect_stderr(real):
        os.dup2(null.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not stop the watching
        print(text, file=sys.stderr, flush=True)
