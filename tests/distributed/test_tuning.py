import math

import pytest

from pipetrain.distributed import tuning


@pytest.mark.parametrize(
    ("cores", "sharers", "asked", "quota", "threads", "pinned"),
    [
        (4, 2, None, math.inf, 2, [2, 6, 3, 7]),  # whole cores, with their sibling threads
        (4, 3, None, math.inf, 1, None),  # CPUs are left over, and another run could use them
        (4, 16, None, math.inf, 1, None),
        (4, 2, "1", math.inf, 1, None),  # as in a parallel sweep
        (64, 2, None, 4.0, 2, None),  # a container on a large host
    ],
)
def test_the_second_ranks_share(monkeypatch, cores, sharers, asked, quota, threads, pinned):
    pins = []
    monkeypatch.setattr(tuning, "LINUX", True)
    monkeypatch.setattr(tuning, "_core", lambda cpu: cpu % cores)
    monkeypatch.setattr(tuning, "_cpu_quota", lambda: quota)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(2 * cores)), raising=False)
    monkeypatch.setattr("os.sched_setaffinity", lambda pid, cpus: pins.append(cpus), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked or "")
    assert tuning.share_cores(1, sharers, pin=True) == threads
    assert pins == ([pinned] if pinned else [])


def test_a_warning_when_ranks_outnumber_cores(monkeypatch):
    monkeypatch.setattr(tuning, "allowed_cpus", lambda: [0])
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert tuning.crowding_warning(1) is None
    assert "8 ranks share 1 CPU core " in tuning.crowding_warning(8) and "--cpus-per-task" in tuning.crowding_warning(8)
