"""The running statistics of torch's norms are those of one process, however many replicas there are."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import toys
from tests.runtime.test_cuda_graphs import ON, watched
from tests.support import Result, Scenario, assert_equals_plain, assert_same, train_plain


class Normed(nn.Module):
    """Each kind of norm, two of them called twice and one not for every length. Token 0 makes the loss overflow."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(toys.VOCABULARY, 6), nn.Linear(6, toys.VOCABULARY)
        self.twice, self.cumulative = nn.BatchNorm1d(6, momentum=0.3), nn.BatchNorm1d(6, momentum=None)
        self.block = toys.Block(6)
        self.instance = nn.InstanceNorm1d(6, momentum=0.2, affine=True, track_running_stats=True)
        self.sometimes = nn.BatchNorm1d(6, momentum=1.0)

    def forward(self, input_ids, labels):
        x = self.twice(self.twice(self.embed(input_ids).mT).exp())
        x = self.cumulative(self.cumulative(x + 1).exp())
        x = self.block(x.mT).mT
        x = x + self.instance(x)
        x = x + self.sometimes(x) if input_ids.shape[1] == 8 else x
        loss = functional.cross_entropy(self.head(x.mT).mT, labels)
        return loss * torch.where((input_ids == 0).any(), torch.inf, 1.0)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(["mesh.pp=1"], marks=pytest.mark.slow),
        ["mesh.pp=1", "mesh.dp=3", "mesh.zero=2", "pipeline.recompute=full"],
        ["mesh.dp=2", "pipeline.schedule=zb_v", "launch.blocking=true"],
        pytest.param(["mesh.pp=1", "mesh.dp=2", "mesh.tp=2"], marks=pytest.mark.slow),
    ],
)
def test_with_a_microbatch_of_no_weight_a_skipped_step_and_a_short_one(tmp_path, layout):
    samples = toys.tokens(21, length=[8, 8, 8, 8, 5, 5], counted=[5, 2, 0, 0, 3, 4, 1, 5, 5, 5])
    samples[10]["input_ids"][0] = 0
    overrides = "train.epochs=1", "train.batch_size=10", "optim.lr=0.01"
    ours = assert_equals_plain(tmp_path, Normed, samples, *overrides, *layout, eval_samples=samples[:4])
    assert [line["skipped"] for line in ours.metrics] == [False, True, False]
    assert ours.weights["cumulative.num_batches_tracked"] == 2 * 9


def test_in_cuda_graphs(tmp_path):
    job, overrides = Scenario(Normed, toys.tokens(24)), ("mesh.pp=1", "mesh.dp=2", "train.steps=3", "optim.lr=0.01")
    counts = job.launch(tmp_path, *ON, *overrides, "launch.device=cpu", task=watched)
    assert all(rank["replay"] for rank in counts)
    assert_same(Result.read(tmp_path), train_plain(job, job.config(*overrides)), 1e-3)


class Counting(toys.TinyLM):
    """Its own code sums its tokens in a buffer."""

    def __init__(self):
        super().__init__(layers=1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, input_ids, labels):
        self.seen += input_ids.sum()
        return super().forward(input_ids, labels)


def test_any_other_buffer_is_that_of_the_first_replica(tmp_path):
    samples = toys.tokens(16)
    ours = Scenario(Counting, samples).train(tmp_path, "mesh.pp=1", "mesh.dp=2")
    assert ours.weights["seen"] == sum(row["input_ids"].sum() for at, row in enumerate(samples) if at % 4 < 2)
