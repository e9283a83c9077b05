"""However the model writes its mean, a step in microbatches gives the update of the whole batch."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.codegen.microbatch_weight import WeightCounter, check_agreement
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.guards import Guard
from pipetrain.compiler.passes.loss_weight import add_loss_weight
from pipetrain.eager.loss_weight import Denominators
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.program import BoundMicrobatch, Variant
from pipetrain.trainer.build import build_objective
from pipetrain.trainer.check import check
from pipetrain.utils.errors import RefusedError
from tests.support import Scenario, assert_same, train_plain
from tests.toys import VOCABULARY, pad, tokens


class Scored(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embed, self.head, self.loss = nn.Embedding(VOCABULARY, 6), nn.Linear(6, VOCABULARY), loss

    def forward(self, input_ids, labels):
        logits = self.head(self.embed(input_ids).tanh())
        each = functional.cross_entropy(logits.mT, labels, reduction="none")
        return self.loss(logits, labels, each, labels != -100)


def smoothed(logits, labels, *_):
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(0.1)({"logits": logits}, labels)


def entropy(logits, labels, **settings):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **settings)


# Each takes the logits z, the labels y, each position's loss e, and the mask m.
OVER_LABELS = {
    "masked": lambda z, y, e, m: (e * m).sum() / m.sum(),
    "summed": lambda z, y, e, m: entropy(z, y, reduction="sum") / m.float().sum(),
    "clamped": lambda z, y, e, m: e.sum() / m.sum().clamp(min=1),
    "epsilon": lambda z, y, e, m: e.sum() / (m.sum() + 1e-9),
    "maximum": lambda z, y, e, m: e.sum() / torch.maximum(m.sum(), torch.tensor(1)),
    "switched": lambda z, y, e, m: torch.where(m.sum() > 0, e.sum() / m.sum(), 0.0),
    "reciprocal": lambda z, y, e, m: -e.sum() * (1 / m.sum()),
    "item": lambda z, y, e, m: e.sum() / m.sum().item(),
    "inverse of an item": lambda z, y, e, m: e.sum() * (1 / m.sum().item()),
    "inverse of a size": lambda z, y, e, m: e.sum() * (1.0 / y[m].shape[0]),
    "clamped item": lambda z, y, e, m: e.sum() / m.sum().clamp(min=1).item(),
    "epsilon in a tensor": lambda z, y, e, m: e.sum() / (m.sum() + torch.tensor(1e-8)),
    "one for none": lambda z, y, e, m: e.sum() / (m.sum() + (m.sum() == 0)),
    "ratio": lambda z, y, e, m: e.mean() * (e.numel() / m.sum()),
    "elements by a reciprocal": lambda z, y, e, m: (e * (1 / m.sum())).sum(),
    "masked regression": lambda z, y, e, m: ((z[..., 0] - y).abs() * m).sum() / m.float().sum(),
    "indexed": lambda z, y, e, m: e[m].mean(),
    "selected": lambda z, y, e, m: z.square().masked_select(m[..., None]).mean(),
    "two means": lambda z, y, e, m: e.mean() / m.float().mean(),
    "elements": lambda z, y, e, m: (e / m.sum()).sum(),
    "normalised mask": lambda z, y, e, m: (e * (m / m.sum())).sum(),
    "elements by an item": lambda z, y, e, m: (e / m.sum().item()).sum(),
    "rows by the inverse of an item": lambda z, y, e, m: (e.sum(1) * (1 / m.sum().item())).sum(),
    "picked afterwards": lambda z, y, e, m: (e / m.sum()).T[m.T].sum(),
    "summed in Python": lambda z, y, e, m: e.sum() / sum(m.sum(1)),
    "summed in a list": lambda z, y, e, m: e.sum() / sum(m.sum(1).tolist()),
    "power": lambda z, y, e, m: e.sum() * m.float().sum().pow(-1),
    "power of an item": lambda z, y, e, m: e.sum() * m.sum().item() ** -1,
    "kept dimensions": lambda z, y, e, m: (e.sum((0, 1), keepdim=True) / m.sum((0, 1), keepdim=True)).mean(),
    "a kept dimension": lambda z, y, e, m: (e.flatten().sum(0, keepdim=True) / m.flatten().sum(0, keepdim=True))[0],
    "in place": lambda z, y, e, m: (e * m.float().div_(m.float().mean())).mean(),
    "smoothed": smoothed,
    "squares": lambda z, y, e, m: (z.square() * m[..., None]).sum() / (m.sum() * z.shape[-1]),
    "auxiliary": lambda z, y, e, m: e.sum() / m.sum() + 0.01 * z.square().mean(),
    "router": lambda z, y, e, m: e.sum() / m.sum() + 0.01 * (64 * z.softmax(-1).mean((0, 1)).square().sum()),
    "one entropy": lambda z, y, e, m: entropy(z, y) + z.square().mean(),
    "picked entropy": lambda z, y, e, m: entropy(z[m], y[m]),
}
OVER_POSITIONS = {
    "mean": lambda z, y, e, m: e.mean(),
    "logarithms": lambda z, y, e, m: -z.log_softmax(-1)[..., 0].sum() / z.shape[0] / z.shape[1],
    "numel": lambda z, y, e, m: e.sum() / y.numel(),
    "as a tensor": lambda z, y, e, m: e.sum() / torch.tensor(y.numel()),
    "soft labels": lambda z, y, e, m: functional.cross_entropy(z.mT, torch.ones_like(z.mT)),
}
OVER_SAMPLES = {
    "two heads": lambda z, y, e, m: torch.stack([entropy(z, y), entropy(z.tanh(), y, label_smoothing=0.1)]).mean(),
    "mse": lambda z, y, e, m: functional.mse_loss(z, torch.ones_like(z)),
    "in turn": lambda z, y, e, m: z.square().sum() / z.shape[0] / z.shape[1] + 0.01 * z[:, 0].mean(),
    "rows": lambda z, y, e, m: (e.sum(1) / m.sum(1).clamp(min=1)).mean(),
    "rows in a loop": lambda z, y, e, m: torch.stack([entropy(*row) for row in zip(z, y)]).mean(),
    "rows by index": lambda z, y, e, m: sum(e[at].sum() / m[at].sum() for at in range(len(y))) / len(y),
    "rows by their lengths": lambda z, y, e, m: sum((row / n).sum() for row, n in zip(e, m.sum(1).tolist())) / len(y),
    "rows in a rare way": lambda z, y, e, m: sum(row.sum() / (own.sum() / 2) for row, own in zip(e, m)) / len(y),
    "rows with a kept dimension": lambda z, y, e, m: (z[..., 0] * m / m.sum(1, keepdim=True)).sum(1).mean(),
    "balanced classes": lambda z, y, e, m: z.square().mean() * ((~m).sum() / m.sum()),
    "rows by a product": lambda z, y, e, m: (z[:, 0, 0].square() / (1.0 + m).prod(1)).mean(),
    "by the longest row": lambda z, y, e, m: z.square().sum() / m.sum(1).max(),
    "a small mean in a rare way": lambda z, y, e, m: z[:, 0].square().mean() + 0.01 * (e.sum() / m.float().norm(1)),
    "summed rows": lambda z, y, e, m: e.sum() / len(y),
    "times the length": lambda z, y, e, m: e.mean() * y.shape[1],
    "two classifiers": lambda z, y, e, m: entropy(z[:, 0], y[:, -1].abs() % 4) + entropy(z[:, 1], y[:, -1].abs() % 3),
    "tokens and a classifier": lambda z, y, e, m: entropy(z, y) + entropy(z[:, 0], y[:, -1].abs() % 4),
    "a small mean": lambda z, y, e, m: z[:, 0].square().mean() + 0.01 * e.sum() / m.sum(),
    "dice": lambda z, y, e, m: (z[..., 0] * m).sum() / (z[..., 0].square().sum() + m.sum()),
    "relative error": lambda z, y, e, m: (z[..., 0] - y).abs().sum() / y.abs().sum(),
    "normalised mse": lambda z, y, e, m: functional.mse_loss(z[..., 0], y.float()) / y.float().square().mean(),
    "distilled": lambda z, y, e, m: -z[:, 0].log_softmax(-1).mean() + z.square().mean(),
    "by itself": lambda z, y, e, m: e.mean() / e.mean().detach(),
    "root": lambda z, y, e, m: (e.sum() / m.sum()).sqrt(),
    "a sum again": lambda z, y, e, m: e.sum() / m.sum() * m.sum(),
}
UNREAD = {
    "norm": lambda z, y, e, m: e.sum() / m.float().norm(1),
    "normalize": lambda z, y, e, m: (e.flatten() * functional.normalize(m.flatten().float(), p=1, dim=0)).sum(),
    "product": lambda z, y, e, m: torch.einsum("bt,bt->", e, m / m.sum()),
    "divided twice": lambda z, y, e, m: (e / m.sum() / 2).sum(),
    "halved count": lambda z, y, e, m: e.sum() / (m.sum() / 2),
    "running sum": lambda z, y, e, m: e.sum() / m.flatten().cumsum(0)[-1],
    "elements summed in Python": lambda z, y, e, m: e.sum() / sum(m.flatten().long()),
    "a loss's weights": lambda z, y, e, m: functional.binary_cross_entropy(z[..., 0].sigmoid(), 1.0 * m, m / m.sum()),
}


def disagreeing(z, y, e, m):
    return e.sum() / m.sum() + 0.5 * (z[..., 0].square() * ~m).sum() / (~m).sum()


def by_activations(z, y, e, m):
    kept = m & (z[..., 0] > 0)
    return (e * kept).sum() / kept.sum() + z[kept].square().sum() / kept.sum()


def flat(microbatches):
    return [FlatBatch.of(pad(rows, mask=False), len(rows)) for rows in microbatches]


def planned_counts(loss, microbatches):
    objective, found = build_objective(Scored(loss), Scenario(None, []).config(), torch.device("cpu")), []
    capture = Capturer(objective, torch.device("cpu"))
    for batch in flat(microbatches):
        step = capture(batch, training=True)
        program, late = add_loss_weight(step)
        assert not late
        values = {f"batch:{at}": item for at, item in enumerate(batch.tensors.values())}
        variant = Variant((), step.constants, frozenset(), program)
        found.append(WeightCounter()(BoundMicrobatch(variant, values | Guard(step).bind(batch), 0, batch.samples, 0)))
    return found


def eager_weights(loss, microbatches):
    model, found = Scored(loss), []
    for batch in flat(microbatches):
        with (watched := Denominators(model, batch)).watching():
            result = model(**batch.batch)
        found.append(watched.weigh(result).counts.weight())
    return found


def weights(loss, microbatches):
    """What the planner and what `check` make of each microbatch, and the planner's counts."""
    found = planned_counts(loss, microbatches)
    return [counts.weight(found[0]) for counts in found], eager_weights(loss, microbatches), found


def shares(numbers):
    return [number / sum(numbers) for number in numbers]


ROWS = tokens(5, length=[8, 8, 5, 3, 7], counted=[1, 2, 5, 3, 4])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        pytest.param(loss, expected, id=name)
        for losses, expected in ((OVER_LABELS, [3, 8, 4]), (OVER_POSITIONS, [16, 10, 7]), (OVER_SAMPLES, [2, 2, 1]))
        for name, loss in losses.items()
    ],
)
def test_the_weight_is_what_the_loss_is_a_mean_over(loss, expected):
    ours, plain, counts = weights(loss, [ROWS[:2], ROWS[2:4], ROWS[4:]])
    check_agreement(counts)
    assert shares(ours) == pytest.approx(shares(expected))
    assert shares(plain) == pytest.approx(shares(expected))


@pytest.mark.parametrize("name", UNREAD)
def test_a_count_that_gives_no_weight_is_refused(name):
    for rows in ROWS[:2], ROWS[4:]:
        for weigh in planned_counts, eager_weights:
            with pytest.raises(RefusedError, match=r"divided by a total.*test_loss_weight.py:\d+.*loss_weight=samples"):
                weigh(UNREAD[name], [rows])


@pytest.mark.parametrize("name", ["clamped", "epsilon", "maximum", "indexed"])
def test_no_labels_weigh_nothing(name):
    assert weights(OVER_LABELS[name], [tokens(2, counted=[0])])[:2] == ([0], [0])


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, e, m: z.square().sum() / 2,
        lambda z, y, e, m: (z[:, 0] @ z[:, 1].T).sigmoid().mean(),
        lambda z, y, e, m: entropy(z[:, 1:], y[:, 1:]) + entropy(z[:, 2:], y[:, 2:]) + z.mean((0, 1)).square().mean(),
    ],
)
def test_rows_that_are_all_alike_count_as_samples(loss):
    rows = tokens(5)
    ours, _, counts = weights(loss, [rows[:2], rows[2:4], rows[4:]])
    check_agreement(counts)
    assert shares(ours) == pytest.approx(shares([2, 2, 1]))


@pytest.mark.parametrize(
    ("loss", "layout"),
    [
        (OVER_LABELS["squares"], ["mesh.dp=2"]),
        (OVER_LABELS["indexed"], ["pipeline.schedule=zb_h1"]),
        (lambda z, y, e, m: z[:, :6].sigmoid().sum() / (9 * (m / 5).sum().clamp(min=1)), ["mesh.dp=2", "mesh.pp=1"]),
        (by_activations, ["mesh.dp=2", "mesh.pp=1"]),
        (lambda z, y, e, m: e[m & (e > 3.3)].mean(), []),
        (lambda z, y, e, m: (e * (e > 3.3) * (e > 3.3).float().sum((0, 1), keepdim=True) ** -1).sum(), ["mesh.pp=1"]),
    ],
)
def test_the_update_and_evaluation_are_the_whole_batch_s(tmp_path, loss, layout):
    samples = tokens(13, length=[9, 9, 6, 6], counted=[1, 2, 0, 0, 6, 5, 3])
    job = Scenario(partial(Scored, loss), samples, partial(pad, mask=False), eval_samples=samples[:11])
    whole = train_plain(job, job.config("train.microbatch_size=16", "train.loss_weight=samples"))
    assert_same(job.train(tmp_path, *layout), whole, 1e-3)


def test_check_keeps_a_microbatch_that_has_a_sum_but_no_count(tmp_path):
    job = Scenario(
        partial(Scored, lambda z, y, e, m: z.sigmoid().mean() / (m.sum() + 1e-6)), tokens(counted=[1, 2, 0, 0])
    )
    assert job.launch(
        tmp_path, "mesh.pp=1", "optim._target_=tests.optim.optimizers.Paired", "lr_schedule=linear", task=check
    )


def test_a_constant_divisor_and_a_short_microbatch_on_another_replica(tmp_path):
    job = Scenario(partial(Scored, lambda z, *_: z.square().sum() / 400), tokens(3))
    assert_same(job.train(tmp_path, "mesh.pp=1", "mesh.dp=2"), train_plain(job, job.config()), 1e-3)
    assert job.launch(tmp_path, "mesh.pp=1", "mesh.dp=2", task=check)


def test_means_over_different_counts_are_refused_until_a_weight_is_chosen(tmp_path):
    job, overrides = Scenario(partial(Scored, disagreeing), tokens(counted=[1, 2, 6, 7])), ("mesh.dp=2", "mesh.pp=1")
    with pytest.raises(RefusedError, match=r"test_loss_weight.py:\d+.*train.loss_weight=samples"):
        job.train(tmp_path / "refused", *overrides, "train.batch_size=4")
    assert not list((tmp_path / "refused").glob("checkpoints/step_*"))
    ours = job.train(tmp_path / "chosen", *overrides, "train.loss_weight=samples")
    assert_same(ours, train_plain(job, job.config()), 1e-3)


def test_so_are_different_counts_that_follow_from_activations():
    job = Scenario(partial(Scored, lambda z, y, e, m: disagreeing(z, y, e, z[..., 0] > 0)), tokens())
    with pytest.raises(RefusedError, match="loss_weight=samples"):
        job.plan()
