import os
import re
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

from pipetrain.checkpoint import Checkpoint
from pipetrain.config.schema import Config, TrainConfig
from pipetrain.trainer.callbacks import Callbacks
from pipetrain.utils.errors import RefusedError, RunError
from tests.support import Result, Scenario, assert_same, train_plain
from tests.trainer import scripted
from tests.trainer.scripted import Net, lines_of, rows, step_in

train = scripted.train

HEARD = []


class Asks:
    """Does what each argument names at its step, on one rank."""

    def __init__(self, rank=0, event="on_step", **steps):
        self.rank, self.event, self.steps = rank, event, steps

    def hear(self, event, run):
        HEARD.append((event, run.step))
        for request, step in self.steps.items():
            if (run.rank, event, run.step) == (self.rank, self.event, step):
                if request == "fail":
                    raise ValueError("out of ink")
                os.kill(os.getpid(), signal.SIGTERM) if request == "signal" else getattr(run, request)()

    def on_start(self, run):
        self.hear("on_start", run)

    def on_step(self, run, metrics):
        assert metrics.pop("step") == run.step and metrics.pop("loss") > 0
        self.hear("on_step", run)

    def on_evaluation(self, run, metrics):
        assert metrics["eval_loss"] > 0
        self.hear("on_evaluation", run)

    def on_save(self, run, path):
        assert Checkpoint(path).step == run.step
        self.hear("on_save", run)

    def on_end(self, run, summary):
        assert summary.steps == run.step
        self.hear("on_end", run)


def asks(arguments):
    HEARD.clear()
    return f"train.callbacks=[{{_target_:{__name__}.Asks,{arguments}}}]"


def test_events_come_in_order_and_a_stop_finishes_the_run_for_good(train):
    settings = asks("evaluate:1,save:2,stop:3"), "train.steps=9"
    summary = train(*settings)
    assert [
        *[("on_start", 0), ("on_step", 1), ("on_evaluation", 1), ("on_step", 2), ("on_save", 2), ("on_step", 3)],
        *[("on_evaluation", 3), ("on_save", 3), ("on_end", 3)],
    ] == HEARD
    assert (summary.steps, summary.stopped_early, summary.stop_signal, step_in("run/model")) == (3, True, None, 3)
    assert summary.eval_loss == lines_of("run")[-1]["eval_loss"]
    assert train(*settings).steps == 3
    assert train("train.steps=4").steps == 4


def test_a_stop_after_a_save_is_recorded_in_it(train):
    settings = asks("event:on_save,stop:1"), "train.steps=9", "checkpoint.every=1"
    assert [train(*settings).steps for _ in range(2)] == [1, 1]


def test_a_run_without_callbacks_exchanges_nothing_and_may_gain_them_when_finished(train, world, monkeypatch):
    train("train.steps=1")
    train("train.steps=1", asks("stop:5"), "train.patience=2", "train.eval_every=1", "export.dtype=bf16")
    monkeypatch.setattr(dist, "all_reduce", pytest.fail)
    Callbacks(Config(), world).step({"step": 1}, 1)


def test_a_callback_that_raises_ends_the_run_after_a_save(train):
    with pytest.raises(RunError, match=r"(?s)callbacks.0 .*on_step on rank 0: ValueError: out of ink.*Step 2 is saved"):
        train(asks("fail:2"), "train.steps=9", "train.eval_every=2")
    assert (os.listdir("run/checkpoints"), HEARD[-1]) == (["step_2"], ("on_step", 2))
    assert "eval_loss" in lines_of("run")[-1] and not Path("run/model").exists()
    with pytest.raises(RefusedError, match="failed in on_start: ValueError: out of ink"):
        train(asks("event:on_start,fail:2"), "train.steps=9")


class Misspelt:
    def on_step(self, run, metrics): ...
    def on_evaluate(self, run, metrics): ...


class RunTogether:
    def on_end(self, run, summary): ...
    def onStep(self, run, metrics): ...


class TooFewArguments:
    def on_step(self, run): ...


@pytest.mark.parametrize(
    "target, message",
    [
        (f"{__name__}.Misspelt", "on_evaluate, which is no event. Did you mean 'on_evaluation'"),
        (f"{__name__}.RunTogether", "Did you mean 'on_step'"),
        (f"{__name__}.TooFewArguments", r"on_step must take \(run, metrics\)"),
        ("builtins.dict", "none of the methods"),
        ("no_such.Callback", "no_such"),
    ],
)
def test_a_callback_that_would_not_be_heard_is_refused(world, target, message):
    with pytest.raises(RefusedError, match=rf"train\.callbacks\.0.*{message}"):
        Callbacks(Config(train=TrainConfig(callbacks=[{"_target_": target}])), world)


def test_the_last_ranks_requests_reach_all_and_change_no_result(tmp_path):
    job, best = Scenario(Net, rows(), eval_samples=rows()), "checkpoint.best=eval_loss"
    summary = job.launch(tmp_path, asks("rank:1,evaluate:1,save:2,stop:3"), best, "train.steps=9", "optim.lr=0.01")
    assert_same(Result.read(tmp_path), train_plain(job, job.config("train.steps=3", "optim.lr=0.01")), 1e-3)
    assert ["eval_loss" in line for line in lines_of(tmp_path)] == [True, False, True]
    assert (summary.best_step, summary.stopped_early) == (3, True)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["best", "step_1", "step_2", "step_3"]


@pytest.mark.slow
def test_one_ranks_failure_or_signal_saves_the_step_on_all(tmp_path):
    job, settings = Scenario(Net, rows()), ("mesh.pp=1", "mesh.dp=2", "train.steps=9")
    with pytest.raises(RunError, match="on rank 1: ValueError: out of ink"):
        job.launch(tmp_path, asks("rank:1,fail:2"), *settings)
    summary = job.launch(tmp_path, asks("rank:1,signal:3"), *settings)
    assert (summary.steps, summary.stop_signal, summary.stopped_early) == (4, signal.SIGTERM, False)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step_2", "step_4"]


class NamesARate(Net):
    def forward(self, x):
        loss = super().forward(x)
        return {"loss": loss, "lr": loss + 5}


def test_an_output_that_is_named_like_a_column_is_announced_once(train, capsys):
    train(f"model._target_={__name__}.NamesARate", "log.outputs=[loss,lr]", "train.steps=2", "optim.lr=0.5")
    assert [line["lr"] for line in lines_of("run")] == [0.5, 0.5]
    assert re.findall(r"the output '(\w+)' is not recorded", capsys.readouterr().err) == ["lr"]
