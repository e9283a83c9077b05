"""Calls functions in another process, so that no crash or hang there can stop this one."""

import contextlib
import os
import pkgutil
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

from pipetrain.launch.processes import adopt_orphans, die_with_parent

ROOT = Path(__file__).parent.parent.parent
_DYING_SECONDS = 3  # a process that is stuck in the driver may outlast a kill


class CallFailed(Exception):
    """The message says why."""


class TimedOut(CallFailed):
    pass


class Worker:
    """The process serves call after call, as its imports are slow, and is replaced when it dies or hangs."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._process: psutil.Popen | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()

    def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        """`function` is a dotted name. What it prints goes to the log."""
        if self._process is None:
            self._start()
        try:
            self._channel.send((function, arguments))
            if not self._channel.poll(max(seconds, 0)):
                self._kill()
                raise TimedOut(f"stopped after {seconds:.0f} s")
            error, result = self._channel.recv()
        except (EOFError, ConnectionError):
            raise CallFailed(f"the worker process died with status {self._kill()}") from None
        if error:
            raise CallFailed(error)
        return result

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("a") as log:
            self._process = psutil.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._channel = Connection(ours.detach())

    def _kill(self) -> int | None:
        """Ends the process and all that it started, which frees the GPU. Returns its status."""
        process, self._process = self._process, None
        if process is None:
            return None
        family = [process, *process.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        psutil.wait_procs(family, _DYING_SECONDS)
        self._channel.close()
        return process.returncode


def _serve(channel: Connection) -> None:
    die_with_parent()
    adopt_orphans()
    while True:
        function, arguments = channel.recv()
        try:
            channel.send((None, pkgutil.resolve_name(function)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            channel.send((f"{type(error).__name__}: {error}".splitlines()[0], None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
