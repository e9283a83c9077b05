"""Streams on real ranks."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset

from pipetrain.trainer.check import check
from pipetrain.utils.errors import RefusedError, RunError
from tests.support import Result, Scenario, assert_same, train_plain


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, y):
        return functional.mse_loss(self.layers(x), y)


class Rows(IterableDataset):
    def __init__(self, rows, fails_at=None, sharded_from=None):
        self.rows, self.fails_at, self.sharded_from = rows, fails_at, sharded_from

    def __iter__(self):
        for index, row in enumerate(self.rows):
            if index == self.fails_at:
                raise OSError("the connection was lost")
            if self.sharded_from is None or index < self.sharded_from or index % 2 == dist.get_rank():
                yield row


ROWS = [{"x": row[:4], "y": row[4:]} for row in torch.randn(21, 5, generator=torch.Generator().manual_seed(0))]
LISTS = Scenario(Regression, ROWS, eval_samples=ROWS[:13])


def streaming(**faults):
    return dataclasses.replace(LISTS, samples=Rows(ROWS, **faults), eval_samples=Rows(ROWS[:13]))


def test_a_failed_stream_resumes_on_another_mesh_and_equals_a_plain_loop(tmp_path):
    settings = "train.epochs=2", "checkpoint.every=1", "train.eval_every=4"
    with pytest.raises(RunError, match=r"(?s)sample 19 of data.train failed.*test_streams.py"):
        streaming(fails_at=19).launch(tmp_path, *settings)
    assert (tmp_path / "checkpoints/step_2").is_dir()  # it was still being written
    streaming().launch(tmp_path, *settings, "mesh.pp=1", "mesh.dp=2")
    assert_same(Result.read(tmp_path), train_plain(LISTS, LISTS.config(*settings)), 1e-3)


@pytest.mark.parametrize("start", [pytest.param(0, marks=pytest.mark.slow), 12])
def test_a_stream_that_differs_between_ranks_is_refused(tmp_path, start):
    with pytest.raises(RefusedError, match="gives ranks 0 and 1 different samples"):
        streaming(sharded_from=start).launch(tmp_path, "train.epochs=1")


def test_a_plan_needs_no_length():
    assert streaming().plan("train.epochs=1", "lr_schedule=cosine").run.steps is None
    assert streaming().plan("train.epochs=2", "data.max_samples=9").run.steps == 4


@pytest.mark.slow
def test_check_needs_no_length(tmp_path):
    assert streaming().launch(tmp_path, "train.epochs=1", "lr_schedule=cosine", task=check)


@pytest.mark.slow
def test_a_decaying_rate_needs_the_length_and_a_finished_run_stays_finished(tmp_path):
    with pytest.raises(RefusedError, match=r"unknown length\. Set train\.steps"):
        streaming().launch(tmp_path, "train.epochs=1", "lr_schedule=cosine")
    assert [streaming().launch(tmp_path, f"train.epochs={epochs}").steps for epochs in (1, 1, 2)] == [3, 3, 6]
    assert_same(Result.read(tmp_path), train_plain(LISTS, LISTS.config("train.epochs=2")), 1e-3)
