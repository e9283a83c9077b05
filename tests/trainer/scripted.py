"""A job whose evaluations give the scores that a test lists, and whose weights say which step they are of."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from pipetrain import load_config
from pipetrain.report import run_logger
from pipetrain.trainer import loop, model_identity
from pipetrain.utils import run_folder

JOB = (
    *(f"model._target_={__name__}.Net", f"data.train._target_={__name__}.rows", f"data.eval._target_={__name__}.rows"),
    *("train.batch_size=2", "train.microbatch_size=2", "mesh.pp=1", "data.prefetch=false", "launch.device=cpu"),
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 1)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        if self.training:
            self.steps.add_(1)
        return self.second(self.first(x)).square().mean()


def rows(first=0):
    return [{"x": torch.tensor([1.0, number])} for number in (first, first + 1)]


def configured(*overrides):
    given = {override.partition("=")[0]: override for override in (*JOB, *overrides)}
    return load_config(list(given.values()))


def step_in(folder):
    return int(load_file(Path(folder) / "model.safetensors")["steps"])


def lines_of(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def train(world, tmp_path, monkeypatch):
    """Trains on one rank in this process. `scores` are the eval_loss of steps 1, 2 and so on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_logger, "draw_curves", lambda lines: b"")
    monkeypatch.setattr(model_identity, "_computation", lambda *_: {"conditions": ""})  # a second capture
    prepare = loop.resuming.prepare

    def run(*overrides, scores=None, folder="run", config=None):
        def scripted(*arguments):
            engine, start = prepare(*arguments)
            done, step, evaluate = [start.step], engine.step, engine.evaluate
            engine.step = lambda number, *rest: (done.append(number), step(number, *rest))[1]
            if scores:
                engine.evaluate = lambda: dataclasses.replace(evaluate(), loss=float(scores[done[-1] - 1]))
            return engine, start

        config = config or configured(*overrides)
        monkeypatch.setattr(loop.resuming, "prepare", scripted)
        with run_folder.claim(tmp_path / folder, config.checkpoint.resume):
            return loop.train(config, dataclasses.replace(world, run_dir=tmp_path / folder))

    return run
