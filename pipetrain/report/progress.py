"""Showing a run's progress: a bar in a terminal, plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pipetrain.report.metrics_file import is_number
from pipetrain.utils import run_log

BAR_SECONDS = 0.2  # between redraws, which take time from the step
LINE_SECONDS = 2.0  # between plain lines
RATE_WINDOW = 50  # steps behind the throughput and the time left


class ProgressView:
    open: ClassVar["ProgressView | None"] = None  # this process's, whose bar also shows any phase that lasts

    def __init__(self, first_step: int, total_steps: int | None) -> None:
        self.total = total_steps  # a stream's may be unknown, or change
        self._recent: deque[tuple[float, Mapping[str, Any]]] = deque(maxlen=RATE_WINDOW)
        self.last_step = first_step - 1
        self._shown_at = self._logged_at = -float("inf")
        self._figures, self._phase = "starting", ""
        self._unshown = False
        self._bar: Progress | None = None
        # The bar takes over what anybody prints. That is no markup, and a secret must not be folded out of recognition.
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        if sys.stdout.isatty() and console.is_interactive:
            columns = "step", MofNCompleteColumn(), BarColumn(None), TextColumn("{task.description}", markup=False)
            # With no refresh thread of its own, and messages to a redirected stderr left there.
            self._bar = Progress(*columns, console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty())
            self._task = self._bar.add_task(self._figures, total=total_steps, completed=first_step - 1)
            self._bar.start()
            console.show_cursor()  # a killed run could not bring it back
        ProgressView.open = self

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def step(self, line: Mapping[str, Any]) -> None:
        now = time.monotonic()
        self._recent.append((now, line))
        self.last_step, self._unshown, self._phase = line["step"], True, ""
        if now - self._shown_at >= (BAR_SECONDS if self._bar else LINE_SECONDS) or line["step"] == self.total:
            self._show()

    def announce(self, step: int, values: Mapping[str, Any]) -> None:
        """Print values that come only now and then, such as an evaluation's."""
        self.show_phase("")
        if self._unshown:
            self._show()
        figures = "  ".join(f"{name} {_figure(value, '.4f')}" for name, value in values.items() if name != "step")
        print(f"{self._place(step)}  {figures}", flush=True)

    def show_phase(self, text: str) -> None:
        """In the bar, in place of the last step's figures. Another thread calls this."""
        if self._bar and text != self._phase:
            self._phase = text
            self._bar.update(self._task, completed=self.last_step, description=text or self._figures, refresh=True)

    def close(self) -> None:
        ProgressView.open = None
        self.show_phase("")
        if self._unshown:
            self._show()
        if self._bar:
            self._bar.stop()

    def _show(self) -> None:
        self._shown_at, self._unshown = time.monotonic(), False
        line = self._recent[-1][1]
        parts = [f"loss {_figure(line.get('loss'), '.4f')}", f"lr {_figure(line.get('lr'), '.2e')}"]
        for unit in ("tokens", "samples"):
            if is_number(rate := line.get(f"{unit}_per_second")) and rate:
                parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} {unit}/s")
                break
        if self.total and line["step"] < self.total and (seconds := self._seconds_per_step()) is not None:
            parts.append(f"{duration(seconds * (self.total - line['step']))} left")
        if line.get("skipped"):
            parts.append("skipped")
        self._figures = text = "  ".join(parts)
        plain = f"{self._place(line['step'])}  {text}"
        if not self._bar:
            print(plain, flush=True)
            return
        self._bar.update(self._task, total=self.total, completed=line["step"], description=text, refresh=True)
        if self._shown_at - self._logged_at >= LINE_SECONDS or line["step"] == self.total:
            self._logged_at = self._shown_at
            run_log.add(plain)

    def _place(self, step: int) -> str:
        return f"step {step}" if self.total is None else f"step {step}/{self.total}"

    def _seconds_per_step(self) -> float | None:
        """By the clock, so evaluations and saves count. The first step, which warms up, does not."""
        if len(self._recent) < 2:
            return None
        return (self._recent[-1][0] - self._recent[0][0]) / (len(self._recent) - 1)


def _figure(value: Any, style: str) -> str:
    return format(value, style) if is_number(value) else "-" if value is None else str(value)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
