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

    def launch(*arguments, **env):
        """The exit status, the folder and arguments that Python was finally run with, and this call's installs."""
        installs.write_text("")
        env |= {"PATH": os.environ["PATH"], "PYTHON": str(python), "INSTALLS": str(installs)}
        command = [checkout / "launch.sh", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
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
