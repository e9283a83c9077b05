import importlib.util
import os
import re
import signal

import pytest

from pipetrain.launch import launch
from pipetrain.utils.errors import RefusedError, RunError
from tests.launch.program import MODULE, make_config

CAUSE = "Rank 3 (stage 3, job backward, microbatch 1) raised ValueError: bad sample"


def nodes(port, **settings):
    return {"nodes": 2, "address": f"127.0.0.1:{port}"} | settings


def test_two_nodes_share_a_folder_a_result_a_cause_and_a_restart(start, tmp_path, port):
    settings = nodes(port, pp=4, max_restarts=1)
    tasks = ["describe", "last_rank_raises", "last_rank_dies_once"]
    runs = [start(*tasks, run_dir=tmp_path / f"node{node}", node_rank=node, **settings) for node in range(2)]
    for run in runs:
        assert run.finish() == 1
        assert run.results == [{"sum": 6, "pp": 4, "run_dir": str(tmp_path / "node0")}, 4]
        assert re.sub(r"(?m)^Warning: .* CPU cores? .*\n", "", run.err).startswith(CAUSE)
        assert "by peer" not in run.err


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_is_named(start, port, lost):
    settings = nodes(port)
    runs = [start("steps", node_rank=node, **settings) for node in range(2)]
    for node, run in enumerate(runs):
        run.rank_process(node)
    os.killpg(runs[lost].process.pid, signal.SIGKILL)
    survivor = runs[1 - lost]
    assert survivor.finish(10) == 1
    assert survivor.err.startswith(f"Lost node {lost}")


def test_a_node_of_another_job_is_turned_away_and_the_run_waits_for_its_own(start, tmp_path, port):
    def node_one(**settings):
        return launch(f"{MODULE}.describe", make_config(**nodes(port, node_rank=1, **settings)), tmp_path / "other")

    run = start("describe", **nodes(port))
    with pytest.raises(RefusedError, match=r"node 1 has another job than node 0: they differ in mesh\.pp, mesh\.dp\."):
        node_one(pp=1, dp=2)
    assert node_one(timeout=100) == {"sum": 1, "pp": 2, "run_dir": str(tmp_path)}
    assert run.finish() == 0
    assert run.err.startswith("Turned a launcher away, and still waiting.")


@pytest.mark.parametrize(("node", "words"), [(0, "Missing: node 1"), (1, "Could not join node 0")])
def test_an_absent_node_is_reported(tmp_path, port, node, words):
    with pytest.raises(RunError, match=words):
        launch(f"{MODULE}.describe", make_config(**nodes(port, node_rank=node, timeout=0.3)), tmp_path)


def test_under_torchrun(start, tmp_path, port):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run = start("describe", "last_rank_raises", under=[*torchrun, f"--master-port={port}", "-m"], pp="auto")
    assert run.finish() == 1
    assert run.results == [{"sum": 1, "pp": 2, "run_dir": str(tmp_path)}] * 2
    assert run.err.count("Rank 1 (stage 1, job backward, microbatch 1) raised ValueError") == 1


@pytest.mark.slow
def test_two_torchruns_restart_together_though_they_count_restarts_apart(start, port):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=2"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1", "-m"]
    runs = [start("last_launcher_dies_once", under=torchrun, timeout=60) for _ in range(2)]
    for run in runs:
        assert run.finish() == 0, run.err
        assert run.results == [1]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_under_the_deepspeed_launcher(start, tmp_path, port):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    deepspeed = ["-m", "deepspeed.launcher.runner", f"--hostfile={tmp_path / 'hosts'}", "--no_ssh", "--node_rank=0"]
    address = ["--master_addr=127.0.0.1", f"--master_port={port}"]
    run = start("describe", under=[*deepspeed, *address, "--module"], pp="auto")
    assert run.finish() == 0, run.err
    assert run.results == [{"sum": 1, "pp": 2, "run_dir": str(tmp_path)}] * 2
