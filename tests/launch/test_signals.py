import os
import signal
import socket
import time

import psutil

from pipetrain.launch.launcher import DUPLICATE_SECONDS
from tests.launch.program import running, wait_for


def test_each_way_of_asking_lets_the_step_finish(start, tmp_path):
    run = start("steps", "steps", "steps")
    for ask in [
        lambda rank: os.killpg(run.process.pid, signal.SIGINT),  # a terminal
        lambda rank: run.process.terminate(),
        lambda rank: rank.terminate(),
    ]:
        rank = run.rank_process(1)
        ask(rank)
        wait_for(lambda rank=rank: not running(rank))
        (tmp_path / "pid1").unlink()
    assert run.finish() == 0
    assert run.results == ["saved"] * 3
    assert "Traceback" not in run.err


def test_ranks_save_though_ctrl_c_has_ended_the_reader_of_their_output(start, tmp_path):
    run = start("talkative_steps")
    run.rank_process(1)
    run.process.stdout.close()
    run.process.stderr.close()
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.process.wait(30) == 130
    assert {path.name for path in tmp_path.glob("saved*")} == {"saved0", "saved1"}


def test_a_second_ctrl_c_exits_at_once(start):
    run = start("endless_step")
    run.rank_process(1)
    run.process.send_signal(signal.SIGINT)  # to the launcher alone, so the notice shows that it has taken the signal
    assert any(line.startswith("Stopping") for line in run.process.stderr)
    time.sleep(2 * DUPLICATE_SECONDS)
    assert run.process.poll() is None
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish(10) == 130
    assert "Traceback" not in run.err


def test_a_signal_before_training_exits_at_once(start):
    run = start("endless_set_up")
    run.rank_process(1)
    run.process.terminate()
    assert (run.finish(10), run.err) == (143, "")


def test_ctrl_c_during_imports_exits_quietly(start):
    run = start("endless_set_up")
    wait_for(psutil.Process(run.process.pid).children)
    os.killpg(run.process.pid, signal.SIGINT)
    assert (run.finish(10), run.err) == (130, "")


def test_a_signal_while_waiting_for_a_node_exits_at_once_and_frees_the_port(start, port):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    run = start("describe", nodes=2, address=f"127.0.0.1:{port}")
    wait_for(is_listening)
    run.process.terminate()
    assert (run.finish(10), run.err) == (143, "")
    wait_for(lambda: not is_listening(), 10)
