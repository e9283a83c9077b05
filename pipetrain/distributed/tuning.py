"""Settings of a rank's process: its allocator, its cores and its threads' scheduling."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

LINUX = sys.platform == "linux"
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4


def reuse_memory() -> None:
    """Make glibc keep freed memory. By default every large tensor is mapped afresh and page-faulted in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_TOP_PAD, 16 << 20)


def allowed_cpus() -> list[int]:
    """The logical CPUs that this process may use, with the threads of one core side by side."""
    return sorted(os.sched_getaffinity(0) if LINUX else range(os.cpu_count() or 1), key=lambda cpu: (_core(cpu), cpu))


def crowding_warning(ranks: int) -> str | None:
    """For `ranks` that share this process's CPUs."""
    cores = math.ceil(min(len(allowed_cpus()), _cpu_quota()))
    if ranks <= cores:
        return None
    advice = "Ask for more with --cpus-per-task" if "SLURM_JOB_ID" in os.environ else "Use more cores or a smaller mesh"
    return f"Warning: {ranks} ranks share {cores} CPU core{'s' * (cores > 1)} on this node, which is slow. {advice}."


def share_cores(index: int, sharers: int, *, pin: bool) -> int:
    """Take share `index` of the CPUs that `sharers` ranks have between them. Returns the threads to use.

    Ranks are pinned only when they fill all the CPUs, so that runs side by side never crowd onto a few.
    """
    cpus = allowed_cpus()
    width = max(1, len(cpus) // sharers)
    mine = cpus[index * width % len(cpus) :][:width]
    cores = len({_core(cpu) for cpu in mine})
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(1, int(min(cores, _cpu_quota() / sharers, int(asked) if asked.isdecimal() else cores)))
    if pin and LINUX and width * sharers == len(cpus) and threads == cores:
        os.sched_setaffinity(0, mine)
    return threads


@contextlib.contextmanager
def background_threads() -> Iterator[None]:
    """Threads started inside get SCHED_BATCH.

    Otherwise gloo's I/O thread preempts the thread that woke it, and spins on a lock which that thread holds.
    """
    if not LINUX or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _set_policy(os.SCHED_BATCH)
    try:
        yield
    finally:
        _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with contextlib.suppress(OSError):  # some sandboxes forbid it, which costs only speed
        os.sched_setscheduler(0, policy, os.sched_param(0))


def _core(cpu: int) -> int:
    """The first logical CPU of this one's physical core."""
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return cpu


def _cpu_quota() -> float:
    """The cores' worth of time that a container is allowed."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return math.inf
