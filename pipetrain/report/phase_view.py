"""Showing a phase that lasts: one live line in a terminal, a plain line now and then anywhere else."""

import mmap
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from pipetrain.report import progress
from pipetrain.utils import phases, run_log
from pipetrain.utils.redaction import conceal
from pipetrain.utils.streams import filtering

TICK_SECONDS = 0.25
LIVE_SECONDS = 1.0  # that a phase lasts before a terminal shows it
LINE_SECONDS = 5.0  # before its first plain line. The gaps then double
LONGEST_GAP_SECONDS = 60.0

_FREE, _OURS, _TAKEN = range(3)  # the terminal's last line. Another's bar or unfinished text takes it
_COUNT = re.compile(r", \d.*")

# A process that was forked in the middle of a print would inherit the stream's lock.
_NO_FORK = threading.Lock()
os.register_at_fork(before=_NO_FORK.acquire, after_in_parent=_NO_FORK.release, after_in_child=_NO_FORK.release)


class PhaseView:
    """Processes that are forked after it is made share it: one shows the phases, and all make room when they print."""

    def __init__(self, descriptor: int = 2) -> None:
        self._descriptor = descriptor
        self._is_terminal = os.isatty(descriptor) and os.environ.get("TERM") not in ("dumb", "unknown")
        memory = memoryview(mmap.mmap(-1, 16))
        self._last_line, self._printed_at = memory[:8].cast("q"), memory[8:].cast("d")
        self._key: object = None
        self._begun = self._due = 0.0

    @contextmanager
    def making_room(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stream in {sys.stdout, sys.stderr}:
                stack.enter_context(filtering(stream, partial(self._before_print, _is_terminal(stream))))
            yield

    @contextmanager
    def showing(self, read: Callable[[], str] = phases.current) -> Iterator[None]:
        """`read` gives the present phase, or "" if there is none."""
        has_ended = threading.Event()

        def watch() -> None:
            with suppress(OSError, ValueError):  # a closed terminal must not end the run
                while not has_ended.wait(TICK_SECONDS):
                    with _NO_FORK:
                        self.show(read(), time.monotonic())

        thread = threading.Thread(target=watch, daemon=True)
        with self.making_room():
            thread.start()
            try:
                yield
            finally:
                has_ended.set()
                thread.join()
                self.clear()

    def show(self, phase: str, now: float) -> None:
        steps = progress.ProgressView.open
        key = _COUNT.sub("", phase), steps and steps.last_step  # a phase of every step begins anew with each
        if key != self._key:
            self._key, self._begun, self._due = key, now, now + LINE_SECONDS
        lasted = now - self._begun
        text = run_log.plain(conceal(f"{phase} ({progress.duration(lasted)})"))
        live = text if phase and lasted >= LIVE_SECONDS else ""
        if steps and steps.has_bar:
            steps.show_phase(live)
        elif self._is_terminal:
            self._draw(live)
        if phase and now >= max(self._due, self._printed_at[0] + LINE_SECONDS):
            self._due = now + min(lasted + LINE_SECONDS, LONGEST_GAP_SECONDS)
            run_log.add(text) if self._is_terminal else print(f"{text}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._last_line[0] == _OURS:
            self._last_line[0] = _FREE
            with suppress(OSError):
                os.write(self._descriptor, b"\r\x1b[K")

    def _draw(self, text: str) -> None:
        if not text:
            self.clear()
        elif self._last_line[0] != _TAKEN:
            width = os.get_terminal_size(self._descriptor).columns or 80
            self._last_line[0] = _OURS
            os.write(self._descriptor, f"\r{text[: width - 1]}\x1b[K".encode(errors="replace"))

    def _before_print(self, is_terminal: bool, text: str) -> str:
        self.clear()
        if "\n" in text:
            self._printed_at[0] = time.monotonic()
        rest = text.rpartition("\n")[2].rpartition("\r")[2]
        if is_terminal and (run_log.plain(rest) or "\n" in text or "\r" in text):
            self._last_line[0] = _TAKEN if run_log.plain(rest) else _FREE
        return text


def _is_terminal(stream: Any) -> bool:
    with suppress(AttributeError, ValueError):
        return stream.isatty()
    return False
