"""launch.sh's decisions, with a stand-in for Python that records how it is called and installs nothing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = """#!/bin/bash
case "$2 $3" in
  venv*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "pip install") echo "$*" >> "$INSTALLS"; [ -z "$KILL" ] || kill -9 $PPID ;;
  pipetrain* | pytest*) shift; printf '%s\\n' "$PWD" "$@"; exit "${STATUS:-0}" ;;
esac
"""


@pytest.fixture
def launch(tmp_path):
    checkout, python, installs = tmp_path / "my checkout é", tmp_path / "python", tmp_path / "installs"
    checkout.mkdir()
    for name in ("launch.sh", "pyproject.toml", "setup.py", "constraints.txt"):
        shutil.copy(ROOT / name, checkout)
    python.write_text(PYTHON)
    python.chmod(0o755)

    def launch(*arguments, stdin=subprocess.DEVNULL, **env):
        """The exit status, the folder and arguments that Python was finally run with, and this call's installs."""
        installs.write_text("")
        env |= {"PATH": os.environ["PATH"], "PYTHON": str(python), "INSTALLS": str(installs)}
        command = [checkout / "launch.sh", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, stdin=stdin, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout.splitlines(), installs.read_text()

    launch.checkout = checkout
    return launch


def test_it_installs_once_and_stays_in_the_callers_folder(launch, tmp_path):
    status, called, installs = launch("data.path=a b.txt")
    assert (status, called) == (0, [str(tmp_path), "pipetrain", "data.path=a b.txt"])
    assert installs.endswith("-c constraints.txt -e .[all]\n")
    assert launch(STATUS="2") == (2, [str(tmp_path), "pipetrain"], "")
    (launch.checkout / "constraints.txt").write_text("changed")
    assert launch()[2] == installs


def test_the_tests_get_their_tools_and_arguments(launch):
    launch()
    _, called, installs = launch("test", "-k", "a or b")
    assert called == [str(launch.checkout), "pytest", "-k", "a or b"] and ".[test]" in installs
    assert launch("test")[2] == launch()[2] == ""


def test_an_install_that_was_killed_is_done_again(launch):
    status, called, _ = launch(KILL="1")
    assert status != 0 and called == []
    assert "--ignore-installed" in launch()[2]
    assert launch()[2] == ""


def test_slurm(launch):
    slurm = {"SLURM_NNODES": "3", "SLURM_NODEID": "2", "SLURM_JOB_NODELIST": "gpu[03-04],fat1", "SLURM_JOB_ID": "71234"}
    cluster = ["launch.nodes=3", "launch.node_rank=2", "launch.address=gpu03:21234"]
    assert launch("a=1", **slurm)[1][2:] == [*cluster, "a=1"]
    assert launch("check", "a=1", **slurm)[1][2:] == ["check", *cluster, "a=1"]
    assert launch("export", "a", "b", **slurm)[1][2:] == ["export", "a", "b"]
    assert launch(**slurm | {"SLURM_NNODES": "1"})[1][2:] == []
    assert launch(**slurm, SLURM_LOCALID="1")[0] == 2


BATCH_SCRIPT = {"SLURM_NNODES": "2", "SLURM_NTASKS": "2", "SLURM_NODEID": "0", "SLURM_JOB_NODELIST": "gpu[1-2]"}


def step(nodes, tasks):
    return BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": str(nodes), "SLURM_STEP_NUM_TASKS": str(tasks)}


@pytest.mark.parametrize("slurm", [BATCH_SCRIPT, step(1, 8), step(2, 16)])
def test_a_wrong_start_under_slurm_is_refused_before_the_install(launch, slurm):
    assert launch("a=1", **slurm) == launch("check", "note=a -m b", **slurm) == (2, [], "")
    for arguments in (["--help"], ["plan"], ["a=1", "--cfg"], ["launch.nodes=1"]):
        assert launch(*arguments, **slurm)[1][2:] == arguments
    assert launch("a=1", **slurm, RANK="0")[1][2:] == ["a=1"]


def test_right_starts_under_slurm(launch):
    assert launch(**step(2, 2))[1][2:4] == ["launch.nodes=2", "launch.node_rank=0"]
    assert launch("launch.node_rank=1", **BATCH_SCRIPT)[1][-1] == "launch.node_rank=1"
    one_node = BATCH_SCRIPT | {"SLURM_NNODES": "1", "SLURM_NTASKS": "8"}
    assert launch("a=1", **one_node)[1][2:] == launch("a=1", **step(1, 1))[1][2:] == ["a=1"]
    ours, terminal = os.openpty()
    with open(ours), open(terminal) as stdin:
        assert launch("a=1", stdin=stdin, **step(1, 8), SLURM_PTY_PORT="1")[1][2:] == ["a=1"]
