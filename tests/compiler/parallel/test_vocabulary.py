"""An embedding, a head and their loss, with a part of the vocabulary on each tp rank."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.utils.errors import RunError
from tests.compiler.parallel.test_tensor_parallel import TP2, sharded
from tests.support import Scenario, assert_equals_plain, slow_among
from tests.toys import TinyLM

FUSED = 16_411  # two blocks on each of two ranks


class Model(TinyLM):
    def __init__(self, words, tied=False, bias=False, capped=False, by_channel=False, weighted=False, **settings):
        super().__init__(layers=1, tied=tied, vocabulary=words)
        self.embed.padding_idx, self.capped, self.by_channel, self.settings = words - 2, capped, by_channel, settings
        self.head.bias = nn.Parameter(torch.randn(words)) if bias else None
        self.register_buffer("weights", torch.rand(words) + 0.5 if weighted else None)

    def score(self, x, labels):
        logits = (self.head(x) / 3).tanh() * 3 if self.capped else self.head(x)
        logits, labels = (
            (logits.transpose(1, 2), labels) if self.by_channel else (logits.flatten(0, 1), labels.flatten())
        )
        return functional.cross_entropy(logits, labels, self.weights, **self.settings).mean()


def samples(words, ignored=-100, labels=None):
    """With the first and last words of both halves."""
    generator, rows = torch.Generator().manual_seed(0), []
    edges = torch.tensor([0, words // 2, words // 2 + 1, words - 2, words - 1])
    for index in range(16):
        input_ids, drawn = torch.randint(words, (2, 7), generator=generator)
        drawn = drawn if labels is None else drawn % labels
        input_ids[0], drawn[: index % 3] = edges[index % 5], ignored
        drawn[-1] = edges[index % 5] if labels is None else 0
        rows.append({"input_ids": input_ids, "labels": drawn})
    return rows


CASES = {
    "smoothed and tied": ({"words": 33, "tied": True, "bias": True, "label_smoothing": 0.2}, TP2),
    "a rank without words": ({"words": 5, "reduction": "sum", "ignore_index": 1}, ("mesh.pp=1", "mesh.tp=4")),
    "weighted and capped": ({"words": 33, "weighted": True, "capped": True, "label_smoothing": 0.1}, TP2),
    "by channel": ({"words": 32, "by_channel": True, "reduction": "none", "ignore_index": -1}, TP2),
    "fused": ({"words": FUSED, "tied": True, "bias": True}, ("mesh.tp=2",)),
    "fused in bf16": ({"words": FUSED + 1}, (*TP2, "amp=bf16", "amp.level=O2", "pipeline.recompute=full")),
}


@pytest.mark.parametrize("case", slow_among(CASES, "by channel", "fused in bf16"))
def test_it_equals_plain_and_never_gathers_the_logits(tmp_path, case):
    settings, mesh = CASES[case]
    model, rows = partial(Model, **settings), samples(settings["words"], settings.get("ignore_index", -100))
    assert_equals_plain(tmp_path, model, rows, *mesh, "train.clip_norm=0.1", eval_samples=rows[:4])
    plan = Scenario(model, rows).plan(*mesh, "mesh.sequence_parallel=false", "train.microbatch_size=1")
    assert {name: at for name, at in sharded(plan).items() if "blocks" not in name} == {
        name: "shard:0" for name, _ in model().named_parameters() if "blocks" not in name
    }
    ops = [op.name for stage in plan.stages for op in stage.ops]
    assert ("_softmax" in ops) == case.startswith("fused")
    # The one gather is of a number or two for each of the 7 tokens and each rank.
    gathers = [line for stage in plan.stages for line in stage.collectives if re.match("forward.*gather", line)]
    assert gathers == [
        f"forward: 1 all-gather along tp, {7 * 8 * plan.tp * (1 + ('_softmax' in ops))} B per microbatch"
    ]


class Distilled(Model):
    """A second log-softmax runs whole, so its result comes to the divided backward op padded with zeros."""

    def __init__(self):
        super().__init__(33)
        self.shift = nn.Linear(16, 1)

    def score(self, x, labels):
        own, prior = (
            self.head(x).log_softmax(-1),
            (torch.linspace(0, 1, 33) * self.shift(x) + self.shift(x)).log_softmax(-1),
        )
        return functional.nll_loss(own.flatten(0, 1), labels.flatten()) + (own.exp() * (own - prior)).sum(-1).mean()


def test_padding_stays_out_of_a_sum_over_the_words(tmp_path):
    assert_equals_plain(tmp_path, Distilled, samples(33), *TP2)


def test_the_head_may_get_only_some_rows_or_none(tmp_path):
    class Picking(Model):
        def score(self, x, labels):
            return functional.cross_entropy(self.head(x[labels > 8]), labels[labels > 8], reduction="sum")

    rows = samples(33)
    rows[0]["labels"][:] = rows[1]["labels"][:] = 0
    assert_equals_plain(tmp_path, partial(Picking, 33), rows, *TP2)


def test_every_target_in_one_part_gives_both_their_gradient(tmp_path):
    assert_equals_plain(tmp_path, partial(Model, 33), samples(33, labels=16), *TP2)


@pytest.mark.parametrize(("words", "key"), [(33, "input_ids"), (33, "labels"), (FUSED, "labels")])
def test_a_word_in_the_padding_still_raises(tmp_path, words, key):
    rows = samples(words)
    rows[3][key][3] = words
    with pytest.raises(RunError, match=r"out of (range|bounds)"):
        Scenario(partial(Model, words), rows).train(tmp_path, *TP2)


def test_a_loss_that_needs_whole_logits_keeps_its_head_whole_and_says_why():
    class ByHand(TinyLM):
        def score(self, x, labels):
            return -self.head(x).log_softmax(-1).gather(-1, labels[..., None]).mean()

    plan = Scenario(partial(ByHand, layers=1), samples(32, ignored=0)).plan(*TP2)
    assert "embed.weight" in sharded(plan) and "head.weight" not in sharded(plan)
    assert any("as gather cannot work" in note and "head.weight" in note for note in plan.notes)
