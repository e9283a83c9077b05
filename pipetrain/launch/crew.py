"""One agent's ranks during one attempt."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from multiprocessing.connection import Connection, wait

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from pipetrain.launch import processes, rank
from pipetrain.launch.messages import Failure, LaunchResult

EXIT_SECONDS = 5.0
STACK_SECONDS = 2.0  # only a rank that cannot answer takes this long
STACK_LINES = 12


class Crew:
    def __init__(self, attempt: rank.Attempt, launcher: Connection) -> None:
        self._attempt = attempt
        indices = range(len(attempt.seats.ranks))
        self._lines, theirs = zip(*(multiprocessing.Pipe() for _ in indices))
        self._stacks = [tempfile.TemporaryFile() for _ in indices]  # noqa: SIM115
        self.outcomes: dict[int, LaunchResult] = {}
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM"  # blocked here; its default list would undo nohup
        context = start_processes(
            name="pipetrain",
            entrypoint=rank.main,
            args={i: (attempt, i, theirs[i], self._stacks[i], [launcher, *self._lines]) for i in indices},
            envs={i: self._environment(i) for i in indices},
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
            start_method="fork",
        )
        # Elastic's own monitor blames whichever rank it sees first, so the ranks are watched here instead.
        alive = {process.pid: process for process in multiprocessing.active_children()}
        self._processes = [alive.get(pid) for pid in context.pids().values()]

    def _environment(self, index: int) -> dict[str, str]:
        seats, meeting = self._attempt.seats, self._attempt.meeting
        values = {
            "RANK": seats.ranks[index],
            "WORLD_SIZE": self._attempt.mesh.size(),
            "LOCAL_RANK": seats.first_local_rank + index,
            "LOCAL_WORLD_SIZE": seats.local_size,
            "MASTER_ADDR": meeting.host,
            "MASTER_PORT": meeting.port,
        }
        return {name: str(value) for name, value in values.items()} | meeting.interfaces

    @property
    def finished(self) -> bool:
        return len(self.outcomes) == len(self._lines)

    @property
    def failures(self) -> list[Failure]:
        return [outcome.failure for outcome in self.outcomes.values() if outcome.failure]

    def watch(self, seconds: float, *also: Connection) -> None:
        """Wait for news from a rank or on `also`, and note the ranks' outcomes."""
        running = {index: process for index, process in enumerate(self._processes) if index not in self.outcomes}
        sentinels = [process.sentinel for process in running.values() if process]
        wait([*(self._lines[index] for index in running), *sentinels, *also], seconds)
        for index, process in running.items():
            if self._lines[index].poll():
                with contextlib.suppress(EOFError, OSError):
                    self.outcomes[index] = self._lines[index].recv()
                    continue
            if process is None or process.exitcode is not None:
                self.outcomes[index] = LaunchResult(self._death(index, process.exitcode if process else None))

    def _death(self, index: int, code: int | None) -> Failure:
        if code is None:
            what = "ended as soon as it started."
        elif code >= 0:
            what = f"exited with status {code} before its work was done."
        elif code == -signal.SIGKILL:
            what = f"was killed by SIGKILL. If nobody sent it, the machine ran out of memory. {rank.MEMORY_ADVICE}"
        else:
            what = f"was killed by signal {-code} ({signal.strsignal(-code)}).\n\n{self._stack(index)}"
        return Failure("crashed", self._attempt.blame(index, what.rstrip()), time.time())

    def stacks(self) -> str:
        """Where in Python each unfinished rank is."""
        running = {i: p for i, p in enumerate(self._processes) if i not in self.outcomes and p and p.pid}
        for process in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid or 0, rank.STACK_SIGNAL)
        deadline = time.monotonic() + STACK_SECONDS
        while not all(map(self._has_answered, running)) and time.monotonic() < deadline:
            time.sleep(0.02)
        ranks = self._attempt.seats.ranks
        return "".join(f"\n\nRank {ranks[i]}: {self._stack(i) or 'no answer; it may be stopped.'}" for i in running)

    def _written(self, index: int) -> list[str]:
        return os.pread(self._stacks[index].fileno(), 1 << 16, 0).decode(errors="replace").splitlines()

    def _has_answered(self, index: int) -> bool:
        """A stack is written a few bytes at a time, so this looks for a line past those that are shown."""
        lines = self._written(index)
        return len(lines) > STACK_LINES or any(rank.__file__ in line for line in lines)

    def _stack(self, index: int) -> str:
        lines = self._written(index)
        ours = next((at for at, line in enumerate(lines) if rank.__file__ in line), len(lines))
        return "\n".join(lines[: min(ours, STACK_LINES)])

    def dismiss(self) -> None:
        """Let ranks that have all finished leave in order."""
        for line in self._lines:
            with contextlib.suppress(OSError):
                line.send(None)
        deadline = time.monotonic() + EXIT_SECONDS
        for process in filter(None, self._processes):
            process.join(max(0.0, deadline - time.monotonic()))

    def kill(self) -> None:
        processes.kill_descendants()
        for process in filter(None, self._processes):
            process.join(EXIT_SECONDS)
