import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from pipetrain.ir.plan import Job, Kind
from pipetrain.launch import fork_server, launch
from pipetrain.utils.errors import RefusedError, RunError
from tests.launch import program
from tests.launch.program import make_config, running, total, wait_for

SHORT_TIMEOUT = 3  # the ranks must start within it, however busy the cores are


def failure_of(task, run_dir, **settings):
    with pytest.raises(RunError) as caught:
        launch(task, make_config(**settings), run_dir)
    return str(caught.value)


def in_stage_one(act):
    """A task in which rank 1 acts while the others wait for it."""

    def task(config, world):
        assert world.stop_signal is None
        world.activity = Job(Kind.FORWARD if world.rank == 1 else Kind.RECV, world.rank, 3)
        total(world, 1)
        if world.rank == 1:
            act()
        total(world, 1)

    return task


def test_a_raising_rank_is_named_with_its_job_and_traceback(tmp_path, capfd):
    message = failure_of(program.last_rank_raises, tmp_path, pp=3)
    assert message.startswith("Rank 2 (stage 2, job backward, microbatch 1) raised ValueError: bad sample\n")
    assert 'in last_rank_raises\n    raise ValueError("bad sample")' in message
    assert "pipetrain/launch" not in message
    assert [line for line in capfd.readouterr().err.splitlines() if "3 ranks share" not in line] == []


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: sys.exit(3), "raised SystemExit: 3"),
        (lambda: ctypes.string_at(0), "was killed by signal 11"),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "ran out of memory"),
    ],
)
def test_a_dead_rank_is_the_cause_and_not_its_peers_broken_connections(tmp_path, capfd, act, words):
    message = failure_of(in_stage_one(act), tmp_path, pp=3)
    assert message.startswith(f"Rank 1 (stage 1, job forward, microbatch 3) {words}")
    assert "by peer" not in message + capfd.readouterr().err


@pytest.mark.parametrize("kind", [RefusedError, RunError])
def test_a_message_for_the_user_comes_once_as_it_is_and_is_not_retried(tmp_path, capfd, kind):
    def task(config, world):
        raise kind("data.path is empty.")

    with pytest.raises(kind) as caught:
        launch(task, make_config(max_restarts=1), tmp_path)
    assert (str(caught.value), capfd.readouterr().err) == ("data.path is empty.", "")


def test_what_a_killed_rank_had_started_ends_too(tmp_path):
    def act():
        child = subprocess.Popen(["sleep", "100"], start_new_session=True)
        (tmp_path / "child").write_text(str(child.pid))
        os.kill(os.getpid(), signal.SIGKILL)

    failure_of(in_stage_one(act), tmp_path)
    child = int((tmp_path / "child").read_text())
    wait_for(lambda: not psutil.pid_exists(child) or not running(psutil.Process(child)), 10)


def test_ending_a_ranks_own_worker_does_not_stop_the_run(tmp_path):
    def task(config, world):
        context = multiprocessing.get_context("fork")
        ready = context.Event()  # Python drops a signal that comes during the fork
        worker = context.Process(target=lambda: (ready.set(), wait_for(lambda: False)))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
        return worker.exitcode, world.stop_signal

    assert launch(task, make_config(pp=1), tmp_path) == (128 + signal.SIGTERM, None)


def test_a_stall_lists_every_ranks_job_and_line(tmp_path):
    def stuck_here():
        ctypes.PyDLL(None).pause()  # holds the interpreter lock
        time.sleep(100)

    message = failure_of(in_stage_one(stuck_here), tmp_path, timeout=SHORT_TIMEOUT)
    assert message.startswith("The run stalled")
    assert "rank 0: stage 0, job recv, microbatch 3\n  rank 1: stage 1, job forward, microbatch 3" in message
    assert "in stuck_here" in message


def test_busy_set_up_outlasts_the_timeout_with_a_notice(tmp_path, capfd):
    stderr = Path(f"/proc/{os.getpid()}/fd/2")  # which capfd makes a file

    def task(config, world):
        world.activity = "tokenising"
        while b"tokenising" not in stderr.read_bytes():
            Path(os.devnull).write_bytes(bytes(1 << 20))  # a disk could block
            time.sleep(0.05)
        return "done"

    assert launch(task, make_config(pp=1, timeout=SHORT_TIMEOUT), tmp_path) == "done"
    assert "still busy:\n  rank 0: tokenising" in capfd.readouterr().err


def test_a_rank_that_spins_inside_a_send_as_nccl_does_is_stalled_and_not_busy(tmp_path, capfd):
    def task(config, world):
        spin, held = ctypes.CDLL(None).pthread_spin_lock, ctypes.c_int()
        ctypes.CDLL(None).pthread_spin_init(ctypes.byref(held), 0)
        spin(ctypes.byref(held))
        spin.argtypes = [ctypes.c_void_p, *[ctypes.py_object] * 3]
        torch.distributed.ProcessGroup.send = staticmethod(partial(spin, ctypes.byref(held)))
        world.activity = "connecting"
        torch.distributed.isend(torch.zeros(1), 0)

    message = failure_of(task, tmp_path, pp=1, timeout=SHORT_TIMEOUT)
    assert int(re.match(r"The run stalled: no rank moved on for (\d+) s", message)[1]) < 2 * SHORT_TIMEOUT
    assert "in isend" in message


def test_restarts(tmp_path, capfd):
    assert launch(program.last_rank_dies_once, make_config(max_restarts=2), tmp_path) == 2
    assert "Rank 1 (starting) was killed" in capfd.readouterr().err
    assert "bad sample" in failure_of(program.last_rank_raises, tmp_path, max_restarts=2)
    assert capfd.readouterr().err.count("Restarting") == 2
    assert launch(lambda config, world: world.restarts or os._exit(0), make_config(pp=1, max_restarts=1), tmp_path) == 1


def test_a_killed_launcher_leaves_nothing_running(start):
    run = start("steps")
    run.rank_process(1)
    assert len(run.family) >= 2
    run.process.kill()
    run.finish(10)
    assert run.err == ""


def test_a_killed_agent_takes_its_ranks_with_it(tmp_path):
    def task(config, world):
        program.announce(world)
        total(world, 1)
        if world.rank == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)

    with fork_server.borrow():  # this failure ends its server, so the one that the tests share is kept out of it
        assert "watches the ranks was killed" in failure_of(task, tmp_path)
    ranks = [int((tmp_path / f"pid{rank}").read_text()) for rank in range(2)]
    wait_for(lambda: not any(p.pid in ranks and running(p) for p in psutil.process_iter()), 10)
