"""Making sure that no process outlives its run."""

import contextlib
import ctypes
import signal
from collections.abc import Container

import psutil

from pipetrain.distributed.tuning import LINUX

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)


def die_with_parent(by: int = signal.SIGKILL) -> None:
    """`by=0` undoes it."""
    if LINUX:
        _LIBC.prctl(PR_SET_PDEATHSIG, by, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of whatever a dead rank leaves running, so that `kill_descendants` finds it."""
    if LINUX:
        _LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


def effort(ignored: Container[int | None]) -> float:
    """Work done so far by this process's descendants: seconds of CPU time plus megabytes read and written."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        if process.pid in ignored:
            continue
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
            if LINUX:
                counters = process.io_counters()
                total += (counters.read_chars + counters.write_chars) / 1e6
    return total
