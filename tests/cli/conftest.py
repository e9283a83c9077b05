import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TASK = """
import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

    def forward(self, x):
        return (self.layers(x) - x.sum(1, keepdim=True)).square().mean()


class Rows:
    def __init__(self, size, broken=False):
        self.rows, self.broken = torch.randn(size, 4, generator=torch.Generator().manual_seed(size)), broken

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.broken:
            raise OSError("the disk is on fire")
        return {"x": self.rows[index]}
"""
RECIPE = """
model: {_target_: my_task.Model, width: 8}
data:
  train: {_target_: my_task.Rows, size: 32, broken: false}
  eval: {_target_: my_task.Rows, size: 5}
mesh: {pp: 2}
launch: {device: cpu}
optim: {kind: sgd, lr: 0.1}
train: {steps: 3, batch_size: 8}
"""


class Project:
    """A user's folder, with a recipe and its module in a subfolder."""

    def __init__(self, path):
        self.path = path
        (path / "ma tâche").mkdir()
        (path / "ma tâche" / "my_task.py").write_text(TASK)
        (path / "ma tâche" / "recipe.yaml").write_text(RECIPE)
        self.recipe = "recipe=ma tâche/recipe.yaml"

    def start(self, *arguments, before=()):
        command = [sys.executable, *before, "-m", "pipetrain", *arguments]
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.Popen(command, cwd=self.path, env=env, stdout=-1, stderr=subprocess.STDOUT, text=True)

    def run(self, *arguments, status=0, before=()):
        with self.start(*arguments, before=before) as process:
            try:
                output = process.communicate(timeout=240)[0]
            finally:
                process.kill()
        assert process.returncode == status, output
        return output


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
