"""The vocabulary head, fused with its loss and spread over stages."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.schedule import predict
from pipetrain.utils.errors import RunError
from tests import toys
from tests.support import Scenario, assert_equals_plain, assert_same, train_plain

WORDS = 12_301  # three blocks, of unequal size


def samples(lengths=(24,), ignored=-100):
    """Labels from every block, its first and last words included."""
    generator, rows = torch.Generator().manual_seed(0), []
    edges = torch.tensor([0, 1, 4095, 4096, 8199, 8200, WORDS - 1])
    for index in range(16):
        input_ids, labels = torch.randint(WORDS, (2, lengths[index % len(lengths)]), generator=generator)
        labels[-1], labels[: index % 3] = edges[index % len(edges)], ignored
        rows.append({"input_ids": input_ids, "labels": labels})
    return rows


class Model(toys.TinyLM):
    def __init__(self, tied=False, bias=None, frozen=(), extra=None, **settings):
        super().__init__(layers=1, tied=tied, vocabulary=WORDS)
        self.extra, self.settings = extra, settings
        if bias:
            self.head.bias = nn.Parameter(bias(torch.randn(WORDS)))
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def score(self, x, labels):
        logits = self.head(x).float().flatten(0, 1)
        loss = functional.cross_entropy(logits, labels.flatten(), **self.settings).mean()
        return loss + self.extra(logits) if self.extra else loss


def head_stages(job, *overrides):
    """The stages with a block of the fused head."""
    stages = job.plan(*overrides).stages
    return [at for at, stage in enumerate(stages) if any(op.name == "_softmax" for op in stage.ops)]


@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        ({"tied": True}, ["mesh.pp=3"]),
        ({"bias": torch.clone}, ["amp=bf16", "pipeline.schedule=zb_v"]),
        pytest.param(
            {"tied": True}, ["amp=fp16", "amp.init_scale=256", "pipeline.recompute=full"], marks=pytest.mark.slow
        ),
        ({"reduction": "none", "ignore_index": 0}, ["mesh.dp=2", "mesh.zero=2"]),
        pytest.param({"reduction": "sum", "frozen": ["head"]}, ["optim.lr=0.01"], marks=pytest.mark.slow),
        ({"bias": torch.clone, "frozen": ["embed", "blocks"]}, []),
    ],
    ids=["tied", "bias", "recomputed", "zero", "frozen head", "head alone"],
)
def test_a_spread_head_equals_plain(tmp_path, settings, overrides):
    model, rows = partial(Model, **settings), samples(ignored=settings.get("ignore_index", -100))
    assert len(head_stages(Scenario(model, rows), *overrides)) > 1
    assert_equals_plain(tmp_path, model, rows, *overrides, eval_samples=rows[:5])


def test_a_spread_head_follows_changing_shapes(tmp_path):
    rows = samples(lengths=(26, 4, 9, 3, 15))
    assert_equals_plain(tmp_path, Model, rows, collate=partial(toys.pad, mask=False), eval_samples=rows[:5])


def test_a_block_may_be_masked_out_and_logits_may_be_large(tmp_path):
    """One word is all but certain, so the loss is far smaller than the last digit of a logit."""

    def bias(values):
        return torch.cat([torch.full([4200], -torch.inf), values[4200:-1] + 300, torch.tensor([315.0])])

    rows = [row | {"labels": torch.full_like(row["labels"], WORDS - 1)} for row in samples()]
    ours = Scenario(partial(Model, bias=bias), rows).train(tmp_path, "train.steps=1")
    torch.manual_seed(0)
    batch = {name: torch.stack([row[name] for row in rows[:8]]) for name in rows[0]}
    assert ours.metrics[0]["loss"] == pytest.approx(Model(bias=bias)(**batch).item(), rel=1e-4)
    assert 0 < ours.metrics[0]["loss"] < 0.02 and not ours.metrics[0]["skipped"]


def test_a_masked_block_does_not_overflow_in_fp16(tmp_path):
    class Low(Model):
        """Every logit is near -30."""

        def __init__(self):
            super().__init__(bias=lambda values: values.masked_fill(torch.arange(WORDS) < 4200, -torch.inf))
            nn.init.normal_(self.head.weight, -0.06, 0.01)

        def hidden(self, input_ids):
            return super().hidden(input_ids) + 30

    job = Scenario(Low, [row | {"labels": row["labels"].clamp(min=4200)} for row in samples()])
    settings = ("amp=fp16", "amp.init_scale=8", "train.steps=1")
    (ours,), (plain,) = job.train(tmp_path, *settings).metrics, train_plain(job, job.config(*settings)).metrics
    assert {name: ours[name] for name in plain} == pytest.approx(plain, rel=1e-2) and not plain["skipped"]


def test_a_label_beyond_the_vocabulary_raises(tmp_path):
    rows = samples()
    rows[3]["labels"][-1] = WORDS
    with pytest.raises(RunError, match=f"Target {WORDS} is out of bounds"):
        Scenario(Model, rows).train(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"label_smoothing": 0.1}, {"weight": torch.ones(WORDS)}, {"extra": lambda logits: logits.square().mean()}],
    ids=["smoothed", "weighted", "read twice"],
)
def test_logits_that_are_needed_whole_are_left_whole(settings):
    assert head_stages(Scenario(partial(Model, **settings), samples())) == []


def test_only_a_head_that_outweighs_a_rank_is_spread():
    deep = Scenario(partial(toys.TinyLM, layers=4, width=1024, vocabulary=WORDS), samples())
    assert head_stages(deep) == [1]
    assert head_stages(deep, "mesh.pp=4") == [2, 3]
    assert head_stages(deep, "mesh.pp=4", "pipeline.disabled_passes=[spread_head]") == [3]


def test_a_fused_head_stores_its_logits_once():
    job, logits = Scenario(Model, samples(lengths=(512,))), 2 * 512 * WORDS * 4
    fused, whole = (
        predict(job.plan("mesh.pp=1", f"pipeline.disabled_passes=[{name}]")).peak_bytes[0] for name in ("", "fuse_head")
    )
    assert fused < 1.5 * logits and whole > 3 * logits


@pytest.mark.parametrize("tied", [False, True])
def test_a_part_of_a_spread_head_holds_only_its_own_rows(tied):
    plan = Scenario(partial(Model, tied=tied), samples()).plan("mesh.pp=3")
    table, last = WORDS * 16, plan.stages[-1]
    assert ("embed.weight" if tied else "head.weight") in last.parameters
    assert last.parameter_count < 0.4 * table and last.memory.weights + last.memory.gradients < 0.4 * 8 * table
    assert sum(stage.parameter_count for stage in plan.stages) < 2.02 * table


@pytest.mark.slow
def test_a_head_in_parts_resumes_whole_and_the_other_way_round(tmp_path):
    job, settings = Scenario(partial(Model, tied=True), samples()), ("optim=adamw", "optim.lr=0.01", "+optim.eps=1e-4")
    job.train(tmp_path, *settings, "train.steps=1", "mesh.dp=2", "mesh.zero=1")
    job.train(tmp_path, *settings, "train.steps=2", "mesh.pp=1")
    resumed = job.train(tmp_path, *settings, "train.steps=3", "mesh.pp=3")
    assert_same(resumed, train_plain(job, job.config(*settings, "train.steps=3")), 1e-3)


class Irregular(Model):
    """A padding word inside a later block, and an evaluation that reads the logits and the table whole."""

    def __init__(self):
        super().__init__(tied=True)
        self.embed.padding_idx = 4096

    def score(self, x, labels):
        self.extra = None if self.training else lambda logits: logits.square().mean() + self.head.weight.mean()
        loss, self.extra = super().score(x, labels), None
        return loss


def test_other_uses_of_a_head_in_parts_get_all_of_it(tmp_path):
    rows = samples()
    for row in rows:
        row["input_ids"][:3] = torch.tensor([4096, 0, WORDS - 1])
    assert_equals_plain(tmp_path / "a", Irregular, rows, "mesh.pp=3", eval_samples=rows[:5])
    rows[3]["input_ids"][-1] = WORDS
    with pytest.raises(RunError, match="index out of range"):
        Scenario(Irregular, rows).train(tmp_path / "b")
