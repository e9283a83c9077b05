"""Two nodes with their own addresses, in network namespaces joined by a virtual cable."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.launch.program import PATIENCE, ROOT, wait_for
from tests.support import Result, Scenario
from tests.toys import TinyLM, tokens

ADDRESSES = ("192.0.2.1", "192.0.2.2")
SETTINGS = ("train.steps=6", "checkpoint.every=2")
HOLD = "PIPETRAIN_TEST_HOLD"


def model():
    return TinyLM(layers=2, dropout=0.1)


class Rows(list):
    """While the file that HOLD names exists, the fifth step gets no data."""

    def __init__(self):
        super().__init__(tokens(48))

    def __getitem__(self, index):
        while index == 32 and os.path.exists(os.environ.get(HOLD, "")):
            time.sleep(0.05)
        return super().__getitem__(index)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True, timeout=30)


@pytest.fixture
def namespaces():
    names = [f"pipetrain-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name, node0 in zip(names, ["127.0.1.1", ADDRESSES[0]]):  # as Debian resolves a machine's own name
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
                (folder := Path("/etc/netns", name)).mkdir(parents=True)
                stack.callback(shutil.rmtree, folder)
                (folder / "hosts").write_text(f"127.0.0.1 localhost\n{node0} node0\n127.0.1.1 {os.uname().nodename}\n")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
            for name, address in zip(names, ADDRESSES):
                ip(f"-n {name} address add {address}/24 dev cable")
                ip(f"-n {name} link set cable up")
                ip(f"netns exec {name} ip link set lo up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2 and the right to make network namespaces: {getattr(error, 'stderr', error)}")
        yield names


def listeners(namespace):
    table = subprocess.check_output(["ip", "netns", "exec", namespace, "ss", "-Hltn"], text=True, timeout=30)
    return {line.split()[3].rpartition(":")[0] for line in table.splitlines()}


def test_two_nodes_lose_a_rank_restart_and_end_as_an_unbroken_run(namespaces, tmp_path):
    recipe = {"model": {"_target_": f"{__name__}.model"}, "data": {"train": {"_target_": f"{__name__}.Rows"}}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    (hold := tmp_path / "hold").touch()
    run, logs = tmp_path / "run", [tmp_path / f"node{node}.log" for node in range(2)]
    job = [f"recipe={tmp_path / 'recipe.yaml'}", f"hydra.run.dir={run}", *SETTINGS, "data.shuffle=false", "optim=sgd"]
    job += ["optim.lr=0.1", "train.clip_norm=null", "train.batch_size=8", "launch.max_restarts=1"]
    job += ["launch.nodes=2", "launch.address=node0:29500"]
    with contextlib.ExitStack() as stack:
        nodes = []
        for node, (namespace, log) in enumerate(zip(namespaces, logs)):
            command = ["ip", "netns", "exec", namespace, sys.executable, "-m", "pipetrain", *job]
            output = stack.enter_context(log.open("w"))
            options = {"cwd": ROOT, "env": os.environ | {HOLD: str(hold)}, "stdout": output, "stderr": output}
            nodes.append(stack.enter_context(subprocess.Popen([*command, f"launch.node_rank={node}"], **options)))
            stack.callback(nodes[-1].kill)
        unbroken = Scenario(model, tokens(48)).train(tmp_path / "unbroken", *SETTINGS)
        wait_for(lambda: (run / "checkpoints/step_2").exists() or any(node.poll() is not None for node in nodes))
        assert [node.poll() for node in nodes] == [None, None], [log.read_text() for log in logs]
        assert list(map(listeners, namespaces)) == [{address} for address in ADDRESSES]
        [server] = psutil.Process(nodes[1].pid).children()
        [rank] = server.children()[0].children()
        rank.send_signal(signal.SIGKILL)
        hold.unlink()
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0], [log.read_text() for log in logs]
    for log in logs:
        assert "was killed by SIGKILL" in log.read_text() and "Restarting" in log.read_text()
    broken = Result.read(run)
    assert [line["loss"] for line in broken.metrics] == [line["loss"] for line in unbroken.metrics]
    torch.testing.assert_close(broken.weights, unbroken.weights, rtol=0, atol=0)
