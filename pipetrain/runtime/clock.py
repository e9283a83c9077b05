"""Times what a rank computes, without its waiting and without ever making the host wait for the device."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from pipetrain.ir.plan import Job

T = TypeVar("T")


class TimedSpan(NamedTuple):
    job: Job
    start: float  # seconds into the step
    end: float


class TimedStep(NamedTuple):
    number: int
    seconds: float
    computing: list[TimedSpan]
    jobs: list[TimedSpan]  # of a detailed step: every job, with its waiting


@dataclass
class _Marks:
    number: int
    detailed: bool
    start: Any
    end: Any = None
    computing: list[tuple[Job, Any, Any]] = field(default_factory=list)
    jobs: list[tuple[Job, Any]] = field(default_factory=list)


class Clock:
    """It does nothing outside `begin` and `end`. On CUDA a mark is an event, which is read once it has passed."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self.mark: Callable[[], Any] = _event if self._is_cuda else time.perf_counter
        self._open: _Marks | None = None
        self._ended: deque[_Marks] = deque()

    def between(self, first: Any, second: Any) -> float:
        return first.elapsed_time(second) / 1e3 if self._is_cuda else second - first

    def wait_for(self, mark: Any) -> None:
        if self._is_cuda:
            mark.synchronize()

    def begin(self, number: int, *, detailed: bool) -> None:
        self._open = _Marks(number, detailed, self.mark())

    def reach(self, job: Job) -> None:
        if self._open and self._open.detailed:
            self._open.jobs.append((job, self.mark()))

    def time(self, job: Job, function: Callable[..., T], *arguments: Any) -> T:
        if self._open is None:
            return function(*arguments)
        start = self.mark()
        result = function(*arguments)
        self._open.computing.append((job, start, self.mark()))
        return result

    def end(self) -> None:
        assert self._open is not None
        self._open.end = self.mark()
        self._ended.append(self._open)
        self._open = None

    def collect(self, *, wait: bool) -> list[TimedStep]:
        """The steps that the device has finished since the last call."""
        if wait and self._ended:
            self.wait_for(self._ended[-1].end)
        steps = []
        while self._ended and (not self._is_cuda or self._ended[0].end.query()):
            steps.append(self._read(self._ended.popleft()))
        return steps

    def _read(self, marks: _Marks) -> TimedStep:
        def span(job: Job, start: Any, end: Any) -> TimedSpan:
            return TimedSpan(job, self.between(marks.start, start), self.between(marks.start, end))

        ends = [*(mark for _, mark in marks.jobs[1:]), marks.end]
        jobs = [span(job, start, end) for (job, start), end in zip(marks.jobs, ends)]
        computing = [span(*entry) for entry in marks.computing]
        return TimedStep(marks.number, self.between(marks.start, marks.end), computing, jobs)


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
