"""Optimizers written in unusual ways, and runs that end badly."""

from functools import partial

import pytest
import torch

from pipetrain.utils.errors import RefusedError
from tests.support import Scenario, assert_same, train_plain
from tests.toys import TinyLM, tokens

SHALLOW = partial(TinyLM, layers=1)


class Rebinding(torch.optim.Optimizer):
    """Assigns to `.data`, keeps the last gradient without a copy, and pulls towards the weights it was built on."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for parameter in self.trained():
            self.state[parameter].update(start=parameter.data.clone(), last=torch.zeros_like(parameter.data))

    def trained(self):
        return [parameter for group in self.param_groups for parameter in group["params"] if parameter.requires_grad]

    def direction(self, parameter):
        state = self.state[parameter]
        last, state["last"] = state["last"], parameter.grad.data
        parameter.grad.data = parameter.grad.data + last + (parameter.data - state["start"])
        return parameter.grad.data

    def step(self):
        for parameter in self.trained():
            parameter.data = parameter.data - self.param_groups[0]["lr"] * self.direction(parameter)


class Normalising(Rebinding):
    def direction(self, parameter):
        return parameter.grad / parameter.grad.norm()


def test_an_optimizer_that_rebinds_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.optim, "Rebinding", Rebinding, raising=False)  # where the plain loop looks
    job, overrides = Scenario(SHALLOW, tokens()), (f"optim._target_={__name__}.Rebinding", "train.steps=3")
    assert_same(job.train(tmp_path, *overrides), train_plain(job, job.config(*overrides)), 1e-3)


def test_one_that_also_needs_whole_matrices_is_refused_under_zero():
    with pytest.raises(RefusedError, match="needs whole matrices"):
        Scenario(SHALLOW, tokens()).plan(f"optim._target_={__name__}.Normalising", "mesh.dp=2", "mesh.zero=1")


def test_a_failed_last_evaluation_loses_no_training(tmp_path):
    class Branching(TinyLM):
        def hidden(self, input_ids):
            return super().hidden(input_ids if self.training or input_ids.any() else input_ids + 1)

    with pytest.raises(RefusedError, match="branches on a tensor's value"):
        Scenario(partial(Branching, layers=1), tokens(), eval_samples=tokens(3)).train(
            tmp_path, "pipeline.capture=graph"
        )
    assert (tmp_path / "checkpoints" / "step_2").is_dir()
    mended = Scenario(SHALLOW, tokens(), eval_samples=tokens(3))
    assert_same(mended.train(tmp_path), train_plain(mended, mended.config()), 1e-3)


def test_empty_values_cross_a_cut_and_a_scalar_weight_resumes(tmp_path):
    class WithExtras(TinyLM):
        def __init__(self):
            super().__init__(layers=1)
            self.scalar = torch.nn.Parameter(torch.tensor(0.5))

        def forward(self, input_ids, labels, extra):
            extra = self.embed(extra).tanh()
            return self.score(self.hidden(input_ids) * self.scalar + extra.sum(1, keepdim=True), labels)

    samples = [row | {"extra": torch.arange([0, 3, 1, 0][at // 2 % 4])} for at, row in enumerate(tokens(15))]
    job = Scenario(WithExtras, samples, eval_samples=samples[:3])
    overrides = "pipeline.split=[blocks.0]", "+optim.momentum=0.9", "mesh.dp=2", "mesh.zero=1"
    job.train(tmp_path, *overrides, "train.steps=1")
    assert_same(job.train(tmp_path, *overrides), train_plain(job, job.config(*overrides)), 1e-3)
