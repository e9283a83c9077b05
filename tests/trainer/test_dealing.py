"""Microbatches that are dealt by their work, on real ranks."""

import json
import shutil

import torch
from torch import nn

from pipetrain.compiler.parallel import packing
from pipetrain.trainer import dealing, loop
from tests.compiler.parallel.packing.packed import Own, pad, rows
from tests.support import Scenario, assert_same, train_plain

LENGTHS = [2, 3, 19, 20, 9, 4, 14, 17, 5, 12, 18, 3, 7, 20, 2, 6] * 2


def train_noting_shares(config, world):
    """Appends a line to this rank's file for each step, with the indices of the microbatches that it runs."""
    packing.NARROWEST, deal = 1, dealing.Dealer.deal

    def noting(*args):
        bound = deal(*args)
        with (world.run_dir / f"shares_{world.rank}").open("a") as file:
            print([each.index for each in bound], file=file)
        return bound

    dealing.Dealer.deal = noting
    return loop.train(config, world)


def shares(folder):
    """For each step, those of both replicas."""
    ranks = (map(json.loads, (folder / f"shares_{rank}").read_text().splitlines()) for rank in range(2))
    return list(zip(*ranks, strict=True))


def test_a_resumed_run_deals_alike_and_repeats_the_same_bits(tmp_path):
    job = Scenario(lambda: Own(mix=nn.Dropout(0.3)), rows(LENGTHS), pad)
    settings = "mesh.pp=1", "mesh.dp=2", "pipeline.schedule=interleaved", "train.batch_size=16", "data.shuffle=true"
    settings += "train.steps=4", "checkpoint.every=1", "checkpoint.keep=4"
    whole = job.train(tmp_path / "whole", *settings, task=train_noting_shares)
    after_step_1 = shutil.ignore_patterns("step_[234]", "model", "shares_*")
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=after_step_1)
    resumed = job.train(tmp_path / "resumed", *settings, task=train_noting_shares)

    dealt = shares(tmp_path / "resumed")
    assert dealt == shares(tmp_path / "whole")[1:] and len(dealt) == 3
    for first, second in dealt:
        assert sorted(first + second) == list(range(8))
        assert sorted(first) != [0, 2, 4, 6] and first != sorted(first)
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in resumed.metrics] == [line[name] for line in whole.metrics]
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


class FailsOnOneRank(list):
    def __getitem__(self, index):
        if index >= 8 and torch.distributed.get_rank() == 1:
            raise OSError("a passing fault")
        return super().__getitem__(index)


def test_replicas_deal_alike_though_only_one_could_load_the_samples_that_show_uneven_lengths(tmp_path):
    settings = "mesh.pp=1", "mesh.dp=2", "train.batch_size=8", "train.steps=1"
    job, plain = (Scenario(Own, kind(rows(range(2, 34))), pad) for kind in (FailsOnOneRank, list))
    assert_same(job.train(tmp_path, *settings), train_plain(plain, plain.config(*settings)), 1e-4)
