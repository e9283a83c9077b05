"""checkpoint.best and train.patience, in whole runs on one rank."""

import errno
import math
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pipetrain.checkpoint import Checkpoint, best
from pipetrain.checkpoint.export import export
from pipetrain.trainer.best_step import best_step_of
from pipetrain.utils.errors import RefusedError
from tests.checkpoint.test_manager import contents, flip_middle_bit
from tests.trainer import scripted
from tests.trainer.scripted import configured, lines_of, step_in

train = scripted.train

BEST = ("checkpoint.best=eval_loss", "train.eval_every=1")


def listing(folder="run"):
    return sorted(os.listdir(f"{folder}/checkpoints"))


def assert_best(summary, step, folder="run"):
    assert (summary.best_step, step_in(f"{folder}/model")) == (step, step)
    assert os.readlink(f"{folder}/checkpoints/best") == f"step_{step}"


def test_the_best_step_is_saved_kept_and_exported(train, capsys):
    settings = "checkpoint.best=eval_loss", "train.eval_every=2", "checkpoint.every=3", "checkpoint.keep=1"
    summary = train(*settings, "train.steps=7", scores=[0, 1, 0, 2, 0, 1, 3])
    assert_best(summary, 2)
    assert listing() == ["best", "step_2", "step_7"]
    expected = {"best_metric": "eval_loss", "best_mode": "min", "best_value": 1, "stopped_early": False, "eval_loss": 3}
    assert summary.to_json().items() >= expected.items()
    assert "at step 2. model/ and checkpoints/best hold that step" in capsys.readouterr().out
    train("train.steps=2", folder="short")
    export(Path("run/checkpoints/best"), Path("exported"))
    for folder in ("run/model", "exported"):
        ours, short = (load_file(f"{each}/model.safetensors") for each in (folder, "short/model"))
        torch.testing.assert_close(ours, short, rtol=0, atol=0)


def test_the_last_evaluation_counts_and_outlasts_an_extension(train):
    settings, scores = ("checkpoint.best=eval_loss", "checkpoint.best_mode=max", "train.eval_every=2"), [0, 1, 3, 2]
    assert_best(train(*settings, "checkpoint.keep=1", "train.steps=3", scores=scores), 3)
    assert listing() == ["best", "step_3"]
    assert_best(train(*settings, "checkpoint.keep=1", "train.steps=4", scores=scores), 3)


def test_a_value_that_is_not_finite_is_never_the_best(train, capsys):
    scores = [math.nan, -math.inf, 5, math.nan]
    summary = train(*BEST, "train.steps=2", scores=scores)
    assert (summary.best_step, step_in("run/model"), listing()) == (None, 2, ["step_2"])
    assert "No step is the best" in capsys.readouterr().out
    assert_best(train(*BEST, "train.steps=4", scores=scores), 3)


def test_a_run_that_stopped_early_stays_stopped_until_it_has_more_patience(train, capsys):
    settings, scores = ("train.eval_every=1", "train.steps=9"), [2, 1, 1, 3, 3, 0]
    for _ in range(2):
        summary = train(*settings, "train.patience=2", scores=scores)
        assert (summary.steps, summary.stopped_early, summary.best_step, step_in("run/model")) == (4, True, None, 4)
    assert listing() == ["step_4"]
    assert "raise train.patience" in capsys.readouterr().err
    with pytest.raises(RefusedError, match=r"(?s)stopped early after step 4.*optim.lr was"):
        train(*settings, "train.patience=2", "optim.lr=0.5", scores=scores)
    assert train(*settings, "train.patience=3", scores=scores).steps == 5


class Killed(BaseException):
    pass


class KillAt:
    def __init__(self, step):
        self.step = step

    def on_step(self, run, metrics):
        if run.step == self.step:
            raise Killed

    def on_save(self, run, path):
        """Makes the run wait for each save, so that none goes on after the kill."""


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_a_broken_run_ends_as_a_plain_search_of_its_scores_does(train, seed):
    """It is killed between saves, finished and extended, and moved."""
    draw = random.Random(seed)
    every, patience, steps = draw.randint(1, 2), draw.randint(2, 3), 14
    scores = [math.nan if draw.random() < 0.1 else draw.randint(0, 6) - step // 3 for step in range(steps)]
    winner, waited = None, 0
    for last in range(every, steps + 1, every):
        is_better = scores[last - 1] < (scores[winner - 1] if winner else math.inf)
        winner, waited = (last, 0) if is_better else (winner, waited + 1)
        if waited == patience:
            break
    settings = ["checkpoint.best=eval_loss", f"train.eval_every={every}", f"train.patience={patience}"]
    settings += [f"checkpoint.every={draw.randint(1, 4)}", f"checkpoint.keep={draw.randint(1, 2)}"]
    train(*settings, f"train.steps={last - every}", scores=scores, folder="first")
    Path("first").rename("run")
    kill = f"train.callbacks=[{{_target_:{__name__}.KillAt,step:{last}}}]"
    with pytest.raises(Killed):
        train(*settings, f"train.steps={steps}", kill, scores=scores)
    summary = train(*settings, f"train.steps={steps}", scores=scores)
    assert (summary.steps, summary.stopped_early, len(lines_of("run"))) == (last, last < steps, last)
    assert_best(summary, winner)


def test_an_evaluation_at_an_odd_end_uses_no_patience(train):
    settings, scores = ("train.eval_every=2", "train.patience=2"), [9, 1, 9, 9, 9, 9, 9, 9]
    train(*settings, "train.steps=3", scores=scores)
    assert train(*settings, "train.steps=8", scores=scores).steps == 6


OLDER = (*BEST, "checkpoint.every=2", "train.steps=3")  # step 2 is kept, its best is step 1, and step 3 is better


@pytest.mark.parametrize("how", ["by path", "after damage", "in another folder"])
def test_an_older_checkpoint_brings_its_own_best(train, how):
    assert_best(train(*OLDER, scores=[2, 3, 1]), 3)
    assert listing() == ["best", "step_1", "step_2", "step_3"]
    folder = "other" if how == "in another folder" else "run"
    resume = "auto" if how == "after damage" else "run/checkpoints/step_2"
    if how == "after damage":
        flip_middle_bit(Path("run/checkpoints/step_3/rank_0.bin"))
    summary = train(*OLDER, f"checkpoint.resume={resume}", scores=[2, 3, 4], folder=folder)
    if how == "in another folder":
        shutil.rmtree("run")
    assert_best(summary, 1, folder)
    Checkpoint(Path(folder, "checkpoints/best")).verify()


@pytest.mark.parametrize("folder", ["run", "other"])
def test_a_run_goes_on_from_a_best_that_a_copy_made_a_folder(train, folder):
    train(*BEST, "train.steps=2", scores=[1, 2], folder="first")
    shutil.copytree("first", "run", dirs_exist_ok=True)
    summary = train(*BEST, "train.steps=3", "checkpoint.resume=run/checkpoints/best", scores=[1, 5, 5], folder=folder)
    assert_best(summary, 1, folder)
    assert [line["eval_loss"] for line in lines_of(folder)][-2:] == [5, 5]
    assert listing(folder) == ["best", "step_1", "step_3"]


def test_a_crash_between_a_save_and_its_link_loses_neither_best(train, monkeypatch):
    def link(folder, step):
        if step == 2:
            raise Killed
        real(folder, step)

    real, settings = best.link, (*BEST, "checkpoint.keep=1", "train.steps=3")
    monkeypatch.setattr(best, "link", link)
    with pytest.raises(Killed):
        train(*settings, scores=[2, 1, 3])
    Checkpoint(Path("run/checkpoints/best")).verify()
    monkeypatch.setattr(best, "link", real)
    assert_best(train(*settings, scores=[2, 1, 3]), 2)


def test_a_lost_best_never_passes_unnoticed(train, capsys):
    train(*BEST, "train.steps=2", scores=[1, 2])
    flip_middle_bit(Path("run/checkpoints/step_1/rank_0.bin"))
    before = contents(Path("run/model"))
    with pytest.raises(RefusedError, match="step_1, is missing or damaged"):
        train(*BEST, "train.steps=2", scores=[1, 2])
    assert contents(Path("run/model")) == before
    assert_best(train(*BEST, "train.steps=3", scores=[1, 2, 3]), 3)
    assert "step_1, is missing or damaged" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["+data.eval.first=5", "checkpoint.best_mode=max", "checkpoint.best=null"])
def test_other_terms_begin_another_search_and_spare_the_earlier_best(train, capsys, change):
    train(*BEST, "checkpoint.keep=1", "train.steps=2", scores=[1, 9])
    summary = train(*BEST, "checkpoint.keep=1", "train.steps=3", change, scores=[1, 9, 3])
    is_off = change.endswith("null")
    assert (summary.best_step, step_in("run/model")) == (None if is_off else 3, 3)
    assert listing() == ["best"] * (not is_off) + ["step_1", "step_3"]
    assert "step_1, which stays until you remove it" in capsys.readouterr().err


def test_a_users_own_best_is_set_aside_and_a_disk_without_links_costs_only_the_link(train, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    Path("run/checkpoints/best").mkdir(parents=True)
    Path("run/checkpoints/best/notes.txt").write_text("mine")
    monkeypatch.setattr(Path, "symlink_to", refuse)
    train(*BEST, "checkpoint.keep=1", "train.steps=2", scores=[1, 2])
    assert Path("run/set_aside/best/notes.txt").read_text() == "mine"
    assert (step_in("run/model"), listing()) == (1, ["step_1", "step_2"])
    assert "Could not make the link" in capsys.readouterr().err
    export(Path("run"), Path("exported"))
    assert step_in("exported") == 1


def test_an_open_best_stays_with_its_step_when_the_link_moves(train):
    train(*BEST, "train.steps=2", scores=[1, 2])
    opened = Checkpoint(Path("run/checkpoints/best"))
    best.link(Path("run/checkpoints"), 2)
    assert opened.read("model/steps") == 1


def test_an_unknown_metric_is_refused_before_the_folder_changes(train):
    with pytest.raises(RefusedError, match="Did you mean 'eval_loss'"):
        train("checkpoint.best=loss")
    assert os.listdir("run") == [".lock"]


@pytest.mark.parametrize(
    "override, metrics, message",
    [
        ("checkpoint.best=f1", {"eval_loss": False, "eval_f1": True}, "Did you mean 'eval_f1'"),
        ("checkpoint.best=eval_aux", {"eval_aux": None}, "Set checkpoint.best_mode"),
        ("checkpoint.best=eval_loss", {}, "no evaluation data"),
        ("train.patience=2", {}, "no evaluation data"),
        ("train.patience=2", {"eval_loss": False}, "Set train.eval_every"),
    ],
)
def test_what_cannot_be_watched_is_refused(override, metrics, message):
    with pytest.raises(RefusedError, match=message):
        best_step_of(configured(override), metrics)


def test_a_metric_brings_its_direction():
    assert best_step_of(configured("checkpoint.best=eval_f1"), {"eval_f1": True}).mode == "max"
