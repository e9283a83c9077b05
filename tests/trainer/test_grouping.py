"""`train.group_by_length=true` on real ranks."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.trainer.check import check
from tests.support import Scenario, assert_same, train_plain


class PoolsPadding(nn.Module):
    """Its result shows which samples share a microbatch, and its statistics in which order those come."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.drop = nn.Dropout(dropout)

    def forward(self, ids, labels):
        return functional.cross_entropy(self.head(self.drop(self.norm(self.embed(ids).mT).tanh().mean(2))), labels)


def pad(samples):
    ids = nn.utils.rnn.pad_sequence([sample["ids"] for sample in samples], batch_first=True)
    return {"ids": ids, "labels": torch.tensor([sample["labels"] for sample in samples])}


SAMPLES = [{"ids": (torch.arange(size) + size) % 9, "labels": size % 2} for size in (3, 9, 2, 7, 12, 4, 8, 5, 6, 2, 9)]
JOB = Scenario(PoolsPadding, SAMPLES, pad)
GROUPED = "train.group_by_length=true", "mesh.pp=1", "mesh.dp=2"


def test_a_step_equals_a_plain_loop_over_its_sorted_samples(tmp_path):
    steps = (sorted(SAMPLES[start : start + 8], key=lambda sample: -len(sample["ids"])) for start in (0, 8))
    plain = dataclasses.replace(JOB, samples=[sample for step in steps for sample in step])
    assert_same(JOB.train(tmp_path, *GROUPED), train_plain(plain, JOB.config()), 1e-3)


@pytest.mark.slow
def test_check_compares_the_same_microbatches(tmp_path):
    assert JOB.launch(tmp_path, *GROUPED, task=check)


@pytest.mark.slow
def test_a_resume_is_bit_identical_and_dropout_is_the_same_with_any_dp(tmp_path):
    job = dataclasses.replace(JOB, model=lambda: PoolsPadding(0.5))
    whole = job.train(tmp_path / "whole", *GROUPED, "train.steps=4")
    job.launch(tmp_path / "parts", *GROUPED, "train.steps=1")
    torch.testing.assert_close(
        job.train(tmp_path / "parts", *GROUPED, "train.steps=4").weights, whole.weights, rtol=0, atol=0
    )
    alone = job.train(tmp_path / "alone", *GROUPED[:2], "train.steps=4")
    torch.testing.assert_close(alone.weights, whole.weights)
