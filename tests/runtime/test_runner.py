"""Dropout, evaluation and optimizers."""

from functools import partial

import pytest
import torch
from torch import nn

from pipetrain.utils.errors import RefusedError
from tests.support import Scenario, assert_equals_plain
from tests.toys import TinyLM, tokens, vectors

SHALLOW = partial(TinyLM, layers=1)


def test_job_order_and_evaluation_do_not_change_dropout(tmp_path):
    job = Scenario(partial(TinyLM, layers=2, dropout=0.5), tokens(), eval_samples=tokens(3))
    settings = (
        ["pipeline.schedule=1f1b"],
        ["pipeline.schedule=gpipe", "train.eval_every=1"],
        ["pipeline.schedule=zb_h1"],
    )
    runs = [
        job.train(tmp_path / str(index), "pipeline.split=[blocks.1]", *more).weights
        for index, more in enumerate(settings)
    ]
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in runs[0])


def test_masks_differ_by_microbatch_step_and_replica(tmp_path):
    class Masks(nn.Module):
        """Row `slot` of the weight moves wherever that microbatch's mask keeps an element."""

        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.zeros(8, 64))

        def forward(self, slot):
            return nn.functional.dropout(self.rows[slot].exp(), 0.5).sum()

    job = Scenario(Masks, [{"slot": torch.tensor(slot)} for slot in range(8)])
    masks = job.train(tmp_path, "mesh.dp=2", "train.batch_size=4", "train.microbatch_size=1").weights["rows"] != 0
    assert len(masks.unique(dim=0)) == 8
    assert 0.35 < masks.float().mean() < 0.65


def test_evaluation_counts_each_sample_once(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))

    held_out = vectors(13, seed=1)
    ours = assert_equals_plain(
        tmp_path, build, vectors(), "mesh.dp=2", eval_samples=held_out, loss=nn.CrossEntropyLoss()
    )
    model = build()
    model.load_state_dict(ours.weights)
    correct = sum(int(model(sample["x"]).argmax() == sample["labels"]) for sample in held_out)
    assert ours.metrics[-1]["eval_accuracy"] == pytest.approx(correct / 13)


def evaluate_first(config, world):
    from pipetrain.trainer import loop
    from pipetrain.trainer.engine import TrainEngine

    start = TrainEngine.start_afresh
    TrainEngine.start_afresh = lambda self: (start(self), self.evaluate())
    return loop.train(config, world)


def test_evaluation_before_the_first_step_changes_nothing(tmp_path):
    job = Scenario(partial(TinyLM, layers=2, dropout=0.5), tokens(), eval_samples=tokens(13))
    plain, early = job.launch(tmp_path / "a", "mesh.dp=2"), job.launch(tmp_path / "b", "mesh.dp=2", task=evaluate_first)
    assert (early.loss, early.eval_loss) == (plain.loss, plain.eval_loss)


@pytest.mark.parametrize("name", ["Adafactor", "RMSprop"])
def test_other_optimizers(tmp_path, name):
    mesh = ["mesh.dp=2", "mesh.zero=1"] if name == "RMSprop" else []
    assert_equals_plain(tmp_path, SHALLOW, tokens(), f"optim._target_=torch.optim.{name}", "optim.lr=0.01", *mesh)


class Counting(torch.optim.SGD):
    """Keeps its step count in the parameter group."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in group["params"]:
                parameter.data -= group["lr"] * parameter.grad / group["count"]


def test_state_in_parameter_groups_is_resumed(tmp_path):
    job, optimizer = Scenario(SHALLOW, tokens()), ("optim._target_=tests.runtime.test_runner.Counting", "optim.lr=0.1")
    job.train(tmp_path / "broken", *optimizer)
    resumed, whole = (job.train(tmp_path / name, *optimizer, "train.steps=4").weights for name in ("broken", "whole"))
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)


class Normalised(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
        super().step()


@pytest.mark.parametrize(
    ("target", "mesh", "message"),
    [
        ("torch.optim.Adafactor", ["mesh.dp=2", "mesh.zero=1"], "needs whole matrices"),
        ("torch.optim.Muon", ["mesh.dp=2", "mesh.zero=3"], "needs whole matrices"),
        ("tests.runtime.test_runner.Normalised", [], "mixes all parameters"),
        ("torch.optim.LBFGS", [], "cannot take a plain step"),
    ],
)
def test_an_optimizer_that_would_differ_is_refused(target, mesh, message):
    with pytest.raises(RefusedError, match=message):
        Scenario(SHALLOW, tokens()).plan(f"optim._target_={target}", *mesh)


def test_a_model_in_double_precision(tmp_path):
    samples = [sample | {"x": sample["x"].double()} for sample in vectors()]

    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).double()

    overrides = "optim=adamw", "train.clip_norm=0.1"
    ours = assert_equals_plain(tmp_path, build, samples, *overrides, loss=nn.CrossEntropyLoss())
    assert ours.weights["0.weight"].dtype == torch.float64


def test_a_language_model_has_no_accuracy(tmp_path):
    job = Scenario(SHALLOW, tokens(), eval_samples=tokens(4, length=[1, 1, 8, 8]))
    assert "eval_accuracy" not in job.train(tmp_path).metrics[-1]
