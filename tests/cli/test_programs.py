"""Objects that are defined in a notebook or a script, against a plain loop in the same program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEFINITIONS = """
import copy, os, time
import torch
import pipetrain

SCALE = 2.0


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def forward(self, x, y):
        return (SCALE * self.layers(x) - y).square().mean()


def assert_trained(model, start, steps):
    plain = copy.deepcopy(start)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        plain(**collate(rows[step % 2 * 4 :][:4])).backward()
        optimizer.step()
    for ours, theirs, first in zip(model.parameters(), plain.parameters(), start.parameters()):
        assert (ours - theirs).norm() < 1e-3 * (theirs - first).norm()
    print("equal after", steps)


rows = list(torch.randn(8, 4, generator=torch.Generator().manual_seed(0)))
collate = lambda samples: {"x": torch.stack(samples), "y": torch.stack(samples).sum(1, keepdim=True)}
config = pipetrain.load_config({
    "launch": {"device": "cpu", "timeout": 120},
    "optim": {"kind": "sgd", "lr": 0.01},
    "data": {"shuffle": False},
    "train": {"steps": 3, "batch_size": 4, "clip_norm": None},
})
"""
ENDLESS = """
model = Net()
start = copy.deepcopy(model)
config.train.steps = 10**6
summary = pipetrain.train(config, "run", model=model, train_data=rows, collate=collate)
print("signal", summary.stop_signal)
assert_trained(model, start, summary.steps)
"""
FAILING = """
config.train.steps = summary.steps + 2
pipetrain.train(config, "run", model=model, train_data=rows, collate=collate)
assert_trained(model, start, summary.steps + 2)


def broken(samples):
    return samples["no such thing"]


pipetrain.train(config, "other", model=model, train_data=rows, collate=broken)
"""
SCRIPT = """
import sys
sys.path.insert(0, "hidden")
from my_rows import Rows

torch.manual_seed(0)
start = Net()
torch.manual_seed(int(os.environ.get("RANK", 0)))
model = Net()
for config.train.steps in (2, 3):
    pipetrain.train(config, "run", model=model, train_data=Rows(rows), collate=collate)
assert_trained(model, start, 3)
"""


@pytest.fixture
def run_cell(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    environment = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path / "ipython")}
    manager.start_kernel(cwd=str(tmp_path), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = manager.client()

    def run(code, interrupt_at=None):
        shown = []

        def show(message):
            was_due = interrupt_at and interrupt_at in "".join(shown)
            content = message["content"]
            shown.append(content.get("text") or content.get("evalue") or "")
            if interrupt_at and not was_due and interrupt_at in "".join(shown):
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=show, timeout=200)
        return reply["content"].get("ename"), "".join(shown)

    try:
        client.start_channels()
        client.wait_for_ready(timeout=100)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.timeout(400)
def test_a_notebook_is_interrupted_goes_on_and_shows_an_error(run_cell):
    assert run_cell(DEFINITIONS) == (None, "")
    error, shown = run_cell(ENDLESS, interrupt_at="/1000000  loss")
    assert error is None and "signal 2" in shown and "equal after" in shown, shown
    assert shown.count("Saved and stopped after step") == 1
    error, shown = run_cell(FAILING)
    assert error == "RunError" and "equal after" in shown and 'return samples["no such thing"]' in shown, shown


@pytest.mark.slow
@pytest.mark.parametrize("before", [[], ["-m", "torch.distributed.run", "--nproc-per-node=2"]])
def test_a_script_needs_no_main_guard_and_all_ranks_start_from_the_first_ones_weights(tmp_path, before):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "my_rows.py").write_text("class Rows(list):\n    pass\n")
    (tmp_path / "script.py").write_text(DEFINITIONS + SCRIPT)
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"] if before else []
    command, environment = [sys.executable, *before, *address, "script.py"], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("equal after") == (2 if before else 1), done.stdout + done.stderr
