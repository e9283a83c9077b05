from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from pipetrain.trainer.check import check
from tests.runtime.test_statistics import Counting, Normed
from tests.support import Scenario
from tests.toys import TinyLM, llama, tokens


@pytest.mark.parametrize("more", [["mesh.dp=2", "mesh.zero=2"], ["amp=bf16"], ["amp=fp16", "amp.init_scale=1e6"]])
def test_it_passes_with_dropout_in_the_model(tmp_path, more):
    model = partial(llama, num_hidden_layers=1, attention_dropout=0.5, attention_bias=True)
    job = Scenario(model, tokens(counted=[1, 5, 0]))
    assert job.launch(tmp_path, "optim=adamw", "train.clip_norm=0.5", *more, task=check)


def check_with_a_wrong_gradient(config, world):
    from pipetrain.runtime.step import Stepper

    agree = Stepper._agree

    def spoil(self, *args, **kwargs):
        if (gradient := self._store.resident.get("gradient:blocks.3.norm.bias")) is not None:
            gradient.mul_(1.01)
        return agree(self, *args, **kwargs)

    Stepper._agree = spoil
    return check(config, world)


def test_it_fails_when_one_small_gradient_is_off_by_a_percent(tmp_path, capfd):
    assert not Scenario(TinyLM, tokens()).launch(tmp_path, "optim=adamw", task=check_with_a_wrong_gradient)
    assert "blocks.3.norm.bias" in capfd.readouterr().out


def test_it_passes_with_norms_on_replicas_and_reports_any_other_buffer(tmp_path, capfd):
    overrides = "mesh.pp=1", "mesh.dp=2", "optim.lr=0.01"
    assert Scenario(Normed, tokens(counted=[3, 5, 0, 0, 8, 1])).launch(tmp_path, *overrides, task=check)
    assert not Scenario(Counting, tokens()).launch(tmp_path, *overrides, task=check)
    assert "own code updates seen" in capfd.readouterr().out


CALLS = []


class Damping(TinyLM):
    """The embedding's gradient, a small one, changes with the calls that the model has had. Capture sees no call."""

    def __init__(self, shared):
        super().__init__(layers=1)
        self.calls = CALLS if shared else []

    def forward(self, input_ids, labels):
        share = 0.002 if len(self.calls) // 8 % 2 else 0.001
        if not torch.compiler.is_compiling():
            self.calls.append(None)
        x = self.embed(input_ids)
        return self.score(self.blocks[0](share * x + (1 - share) * x.detach()), labels)


@pytest.mark.parametrize(("shared", "amp"), [(False, "fp32"), (True, "bf16")])
def test_state_that_a_graph_froze_does_not_pass_for_rounding_noise(tmp_path, capfd, shared, amp):
    assert not Scenario(partial(Damping, shared), tokens()).launch(tmp_path, "mesh.pp=1", f"amp={amp}", task=check)
    assert "embed.weight, step 3" in capfd.readouterr().out


def check_with_weights_by_samples(config, world):
    from pipetrain.compiler import compile

    compile.add_loss_weight = lambda *_: (None, None)
    return check(config, world)


def test_it_finds_the_loss_weight_by_itself(tmp_path):
    class Masked(TinyLM):
        def score(self, x, labels):
            return (self.head(x).square().mean(-1) * (labels >= 0)).sum() / (labels >= 0).sum()

    job = Scenario(partial(Masked, layers=1), tokens(counted=[1, 2, 7]))
    assert job.launch(tmp_path, "mesh.pp=1", task=check)
    assert not job.launch(tmp_path, "mesh.pp=1", task=check_with_weights_by_samples)


class Halving(torch.optim.SGD):
    """Vectors have a lower rate, and in eval mode the weights are halved."""

    def __init__(self, params, lr):
        given = [each for item in params for each in (item["params"] if isinstance(item, dict) else [item])]
        super().__init__([{"params": [each], "lr": lr / 10 ** (each.dim() < 2)} for each in given], lr)
        self.train()

    def train(self):
        self.rescale(1.0)

    def eval(self):
        self.rescale(0.5)

    def rescale(self, factor):
        for group in self.param_groups:
            group["params"][0].data.mul_(factor / group.get("factor", 1.0))
            group["factor"] = factor


def check_without_eval_mode(config, world):
    from pipetrain.optim.optimizer import NativeOptimizer

    NativeOptimizer.evaluating = lambda _: nullcontext()
    return check(config, world)


def test_it_keeps_each_group_s_rate_and_uses_the_optimizer_s_eval_mode(tmp_path):
    job = Scenario(partial(TinyLM, layers=1), tokens())
    overrides = f"optim._target_={__name__}.Halving", "optim.lr=0.1", "lr_schedule.warmup_steps=2", "mesh.pp=1"
    assert job.launch(tmp_path, *overrides, task=check)
    assert not job.launch(tmp_path, *overrides, task=check_without_eval_mode)


def test_a_frozen_module_stays_in_eval_mode(tmp_path):
    def build():
        model = TinyLM(layers=1)
        model.blocks.append(nn.BatchNorm1d(8).eval().requires_grad_(False))
        return model

    def run(config, world):
        from pipetrain.trainer.engine import TrainEngine
        from pipetrain.trainer.reference import PlainLoop

        plain = PlainLoop(config, TrainEngine(config, world).data, world.device)
        plain.next_gradients(1.0, {})
        return int(plain.tensors()["blocks.1.num_batches_tracked"])

    assert Scenario(build, tokens()).launch(tmp_path, "mesh.pp=1", task=run) == 0
