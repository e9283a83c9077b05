"""A run's log: the lines that its processes print, as a terminal would end up showing them, with no control codes."""

import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from pipetrain.utils.redaction import conceal
from pipetrain.utils.run_folder import LOG, notice, own_path
from pipetrain.utils.streams import filtering

is_wanted = ContextVar("is_wanted", default=False)  # whether the ranks that are launched from here add to the log

_HEADING = re.compile(rb"==== pipetrain started ")
_CONTROL = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[ -/]*[0-~])|[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_TAIL_BYTES = 1 << 20
_copying: list["RunLog"] = []


@contextmanager
def wanted(value: bool) -> Iterator[None]:
    token = is_wanted.set(value)
    try:
        yield
    finally:
        is_wanted.reset(token)


def find(run_dir: Path, takes_empty: bool = False) -> Path:
    """An empty file is the user's by default, as a shell may be about to fill it."""

    def is_ours(path: Path) -> bool:
        with open(path, "rb") as file:
            start = file.read(100)
        return bool(_HEADING.match(start) or (takes_empty and not start))

    return own_path(run_dir / LOG, is_ours)


def has_failed(run_dir: Path) -> bool:
    """Whether the last start in the log ended with an error."""
    with suppress(OSError), open(find(run_dir), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return b"\nError: " in _HEADING.split(file.read())[-1]
    return False


def plain(line: str) -> str:
    """A bar that redraws itself leaves only its last form."""
    return _CONTROL.sub("", line.rstrip("\r").rpartition("\r")[2])


def add(line: str) -> None:
    """For the log alone, in place of what a terminal is shown."""
    for log in _copying:
        log.write(line)


class RunLog:
    """Each line is one write to the file's end, so that several processes can add to it."""

    def __init__(self, path: Path) -> None:
        self.path, self._has_failed = path, False
        self._descriptor: int | None = None
        self._unfinished: dict[object, str] = {}

    def begin(self) -> None:
        self.write(f"==== pipetrain started {time.strftime('%F %T %z')} on {socket.gethostname()}")

    def write(self, text: str) -> None:
        data = "".join(f"{conceal(plain(line))}\n" for line in text.split("\n")).encode(errors="backslashreplace")
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            os.write(self._descriptor, data)
        except OSError as error:
            had_failed, self._has_failed = self._has_failed, True
            if not had_failed:
                notice(f"Could not write {self.path}: {error.strerror}. The run goes on without its log.")

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    @contextmanager
    def copying(self, *, all_threads: bool) -> Iterator[None]:
        """Inside, whatever goes to `sys.stdout` or `sys.stderr` goes to the log too."""
        thread = None if all_threads else threading.get_ident()
        with ExitStack() as stack:
            for stream in {sys.stdout, sys.stderr}:
                stack.enter_context(filtering(stream, partial(self._copy, stream, thread)))
            _copying.append(self)
            try:
                yield
            finally:
                _copying.remove(self)
                for line in filter(plain, list(self._unfinished.values())):
                    self.write(line)

    def _copy(self, stream: object, thread: int | None, text: str) -> str:
        if thread in (None, threading.get_ident()):
            lines, has_ended, rest = (self._unfinished.get(stream, "") + text).rpartition("\n")
            self._unfinished[stream] = rest[rest.rfind("\r", 0, -1) + 1 :]
            if has_ended:
                self.write(lines)
        return text
