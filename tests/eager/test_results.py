"""The loss weight, metrics and predictions of eager stages, against the whole batch, scikit-learn and a graph."""

from dataclasses import replace
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipetrain.eager.loss_weight import Denominators, check_step
from pipetrain.eager.weight_guess import fit_guess
from pipetrain.ir.batch import FlatBatch
from pipetrain.utils.errors import RefusedError
from tests.compiler.passes import test_loss_weight as losses
from tests.compiler.passes.test_loss_weight import ROWS, Scored, entropy, shares
from tests.eager.jobs import Trained
from tests.support import Result, Scenario, assert_same, train_plain
from tests.toys import VOCABULARY, pad, tokens
from tests.trainer import test_evaluation as evaluations

EAGER = "pipeline.capture=eager"
PADDING = partial(pad, mask=False)
BY_CHANCE = 512 / 3  # the first microbatch's logits over its count


class Fused(torch.autograd.Function):
    """Only the stage that runs it sees its cross-entropy."""

    @staticmethod
    def forward(context, logits, labels):
        with torch.enable_grad():
            loss = entropy(own := logits.detach().requires_grad_(), labels)
        context.save_for_backward(*torch.autograd.grad(loss, own))
        return loss.detach()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def masked_mean(e, m):
    return (e * m).sum() / m.sum()


def scripted(z, y, e, m):
    return torch.jit.CompilationUnit("def mean(e, m):\n    return (e * m).sum() / m.sum()\n").mean(e, m)


def in_a_loop(z, y, e, m, read=lambda count: count):
    total = count = 0
    for row, mask in zip(e, m):
        total += row.sum()
        count += read(mask.sum())
    return total / count


def through_a_view(z, y, e, m):
    parts = z.new_zeros(3)
    parts[0].add_(entropy(z, y))
    return parts.sum()


def gathered(z, y, e, m):
    where = m.flatten().nonzero()[:, 0]
    return z.flatten(0, 1)[where].square().sum(-1).mean()


def put_back(z, y, e, m):
    z = z.clone()
    z[m] = z[m].tanh()
    return functional.mse_loss(z, torch.ones_like(z))


def unused(z, y, e, m):
    entropy(z[:, 0], y[:, -1].abs() % 4)
    return entropy(z, y)


def squares(z, m):
    return (z[..., 0].square() * m).sum()


OVER_LABELS = {
    "custom function": lambda z, y, e, m: Fused.apply(z, y),
    "checkpoint": lambda z, y, e, m: checkpoint(masked_mean, e, m, use_reentrant=True),
    "script": scripted,
    "loop": in_a_loop,
    "loop over items": partial(in_a_loop, read=torch.Tensor.item),
    "written through a view": through_a_view,
    "gathered": gathered,
    "one that is not used": unused,
    "guarded in Python": lambda z, y, e, m: squares(z, m) / max(int(m.sum()), 1),
    "epsilon in Python": lambda z, y, e, m: 0.5 * squares(z, m) / (m.sum().item() + 1e-8),
    "summed in NumPy": lambda z, y, e, m: squares(z, m) / m.numpy().sum(),
    "mask from NumPy": lambda z, y, e, m: masked_mean(z[..., 0], torch.from_numpy(numpy.array(m.tolist()))),
    "times a width": lambda z, y, e, m: (z.square() * m[..., None]).sum() / (m.sum().item() * z.shape[-1]),
    "length of a pick": lambda z, y, e, m: z[m].square().sum() / len(z[m]),
    "clamped in place": lambda z, y, e, m: squares(z, m) / m.sum().clamp_(min=1),
    "mask of the same type": lambda z, y, e, m: torch.div(squares(z, m), other=m.type_as(z).sum()),
    "elements by what equals a read": lambda z, y, e, m: (e / 8).sum() / m.sum() if m.sum().item() else 0,
    "dot": lambda z, y, e, m: e.flatten() @ m.flatten().float() / m.count_nonzero(),
    "nanmean": lambda z, y, e, m: e.masked_fill(~m, torch.nan).nanmean(),
    "picked regression": lambda z, y, e, m: functional.l1_loss(z[..., 0][m], y[m].float()),
}
OVER_SAMPLES = {
    "put back": put_back,
    "after a branch": lambda z, y, e, m: z.square().mean() if m.sum().item() > 0 else 0,
    "scaled after a read of 0": lambda z, y, e, m: 0 if (y > 99).sum().item() else z.square().sum() / 0.25,
    "divided by what equals a read": lambda z, y, e, m: (z.square() / 8).mean() if m.sum().item() else 0,
    "times what fits a read": lambda z, y, e, m: z.square().mean() * BY_CHANCE if m.sum().item() else 0,
    "divergence": lambda z, y, e, m: functional.kl_div(z[:, 0], z[:, 1].softmax(1), reduction="batchmean"),
    "by its own item": lambda z, y, e, m: (mean := e.mean()) / mean.item(),
}


def weighings(loss, microbatches, **expected):
    model = Scored(loss)
    for rows in microbatches:
        batch = FlatBatch.of(PADDING(rows), len(rows))
        with (watch := Denominators(model, batch)).watching():
            result = model(**batch.batch)
        yield watch.weigh(result, **expected)


@pytest.mark.parametrize("name", [*OVER_LABELS, *OVER_SAMPLES])
def test_the_weight_of_losses_that_only_eager_calls_have(name):
    found = list(weighings((OVER_LABELS | OVER_SAMPLES)[name], [ROWS[:2], ROWS[2:4], ROWS[4:]]))
    check_step(found)
    expected = [3, 8, 4] if name in OVER_LABELS else [2, 2, 1]
    assert shares([at.counts.weight(found[0].counts) for at in found]) == pytest.approx(shares(expected))


def test_a_number_that_is_a_count_only_by_chance_is_refused():
    def loss(z, y, e, m):
        return z.square().sum() / 8 if m.sum().item() else 0

    with pytest.raises(RefusedError, match=r"test_results.py:\d+.*train.loss_weight=samples"):
        check_step(list(weighings(loss, [ROWS[:2], ROWS[2:4]])))


@pytest.mark.parametrize("expects_count", [False, True])
@pytest.mark.parametrize("other", [lambda z, y: z.square().mean(), lambda z, y: entropy(z, y) + entropy(2 * z, y)])
def test_a_step_that_would_mix_counts_and_samples_is_refused(other, expects_count):
    def loss(z, y, e, m):
        return entropy(z, y) if m.sum() > 4 else other(z, y)

    found = list(weighings(loss, [ROWS[:2], ROWS[2:4]], expects_count=expects_count))
    assert not all(weighing.stands_alone for weighing in found)
    with pytest.raises(RefusedError, match=r"only some of a step's microbatches.*train.loss_weight=samples"):
        check_step(found)


@pytest.mark.parametrize("shift", [0, 1])
def test_the_guess_is_the_weight_where_the_labels_tell_it(shift):
    batches = [FlatBatch.of(PADDING(rows), len(rows)) for rows in (ROWS[:2], ROWS[2:4], ROWS[4:], ROWS[1:4])]
    weights = [int((batch.batch["labels"][:, shift:] != -100).sum()) for batch in batches]
    guess = fit_guess(list(zip(batches[:2], weights)))
    assert [guess.of(batch) for batch in batches] == pytest.approx(weights)
    assert guess.of(FlatBatch.of(PADDING(tokens(2, counted=[0])), 2)) > 0


def test_it_holds_no_tensor_but_scalars():
    batch, model = FlatBatch.of(PADDING(ROWS), len(ROWS)), Scored(losses.OVER_LABELS["router"])
    with (watch := Denominators(model, batch)).watching():
        model(**batch.batch)
    assert {tensor.untyped_storage().nbytes() for node in watch.nodes for tensor in node.held.values()} <= {4, 8}


class Late(nn.Module):
    """Its count comes first and its loss next, so that both cross the cuts."""

    def __init__(self, loss):
        super().__init__()
        self.embed, self.head, self.loss = nn.Embedding(VOCABULARY, 6), nn.Linear(6, VOCABULARY), loss
        self.later, self.last = nn.Linear(1, 1), nn.Linear(1, 1)

    def forward(self, input_ids, labels):
        mask = labels != -100
        logits = self.head(self.embed(input_ids).tanh())
        loss = self.loss(logits, labels, functional.cross_entropy(logits.mT, labels, reduction="none"), mask)
        if input_ids[0, 0] % 2:
            return loss
        return loss + 0.0 * self.last(self.later(torch.ones(1))).sum()


SAMPLES = tokens(13, length=[9, 9, 6, 6], counted=[1, 2, 0, 0, 6, 5, 3])
WHOLE = {
    **{name: losses.OVER_LABELS[name] for name in ("masked", "clamped item", "indexed", "squares")},
    **{name: OVER_LABELS[name] for name in ("custom function", "script", "guarded in Python")},
    "class weights": lambda z, y, e, m: entropy(z, y, weight=torch.arange(VOCABULARY) / 9),
    "by activations": losses.by_activations,
    "guarded by a branch": lambda z, y, e, m: entropy(z, y) if m.any() else z.sum() * 0,
    "guarded by max": lambda z, y, e, m: z[:, :6].sigmoid().sum() / max(m.sum(), 1),
    "no positives": lambda z, y, e, m: z[:, :6].sigmoid().sum() / (9 * (m / 5).sum().clamp(min=1)),
}
CUT = "pipeline.split=[later]"
LAYOUTS = {"pp": (CUT,), "dp": ("mesh.pp=1", "mesh.dp=2")}
CASES = [(name, layout) for name in WHOLE for layout in LAYOUTS if layout == "pp" or name in ("masked", "no positives")]


def hooked():
    def loss(z, y, e, m):
        z.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        return entropy(z, y)

    return Scored(loss)


def with_weight(rows):
    batch = PADDING(rows)
    return batch | {"weight": (batch["labels"] != -100).sum().square()}


OTHERS = {
    "constant": (Scenario(partial(Scored, lambda z, *_: z.log_softmax(-1).sum() / -400), tokens(3)), *LAYOUTS["dp"]),
    "nothing": (Scenario(partial(Scored, WHOLE["masked"]), tokens(16, counted=[0])), "amp=fp16", "amp.hysteresis=1"),
    "hooked": (Scenario(hooked, tokens(16, counted=[1, 2, 0, 0, 6, 5, 3, 1, 1, 1, 1]), PADDING),),
    "key": (Scenario(partial(Scored, WHOLE["clamped item"]), SAMPLES, with_weight), "train.loss_weight=weight"),
}


def whole_batch_job(name):
    return Scenario(partial(Late, WHOLE[name]), SAMPLES, PADDING, eval_samples=SAMPLES[:11])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    jobs = {f"{name} {layout}": (whole_batch_job(name), *LAYOUTS[layout]) for name, layout in CASES}
    jobs |= OTHERS
    return Trained(tmp_path_factory.mktemp("weights"), jobs, EAGER)


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_the_update_and_evaluation_are_the_whole_batch_s(trained, name, layout):
    job = whole_batch_job(name)
    whole = train_plain(job, job.config("train.microbatch_size=16", "train.loss_weight=samples"))
    assert not trained.refusals
    assert_same(Result.read(trained.folder / f"{name} {layout}"), whole, 1e-3)


def test_a_constant_divisor_and_a_short_microbatch_on_another_replica(trained):
    trained.assert_equals_plain("constant")


def test_a_gradient_hook_sees_what_it_would_in_a_plain_loop(trained):
    trained.assert_equals_plain("hooked")


def test_the_batch_may_give_the_weight(trained):
    trained.assert_equals_plain("key")


def test_a_step_without_labels_is_skipped_and_keeps_its_scale(trained):
    lines = Result.read(trained.folder / "nothing").metrics
    assert [(line["skipped"], line["loss_scale"]) for line in lines] == [(True, 65536)] * 2


@pytest.mark.slow
def test_means_over_different_counts_are_refused(tmp_path):
    job = Scenario(partial(Scored, losses.disagreeing), tokens(counted=[1, 2, 6, 7]))
    with pytest.raises(RefusedError, match=r"test_loss_weight.py:\d+.*train.loss_weight=samples"):
        job.train(tmp_path, EAGER, *LAYOUTS["dp"], "train.batch_size=4")
    assert not list(tmp_path.glob("checkpoints/step_*"))


@pytest.mark.slow
def test_the_best_step_and_outputs_are_a_graph_s(tmp_path):
    class Reporting(evaluations.Net):
        def forward(self, x, labels):
            output = super().forward(x, labels)
            return output | {"size": output["logits"].abs().mean()}

    samples = [row | {"labels": torch.tensor(-100)} for row in evaluations.THREE.eval_samples[:3]]
    samples = evaluations.THREE.eval_samples[:4] + samples + evaluations.THREE.eval_samples[4:]
    job = Scenario(partial(Reporting, 3, functional.cross_entropy), samples, eval_samples=samples)
    jobs = {kind: (job, f"pipeline.capture={kind}") for kind in ("graph", "eager")}
    common = "log.outputs=[size]", "log.metrics=[f1,perplexity]", "checkpoint.best=eval_accuracy", "train.eval_every=1"
    assert not Trained(tmp_path, jobs, *common).refusals
    for graph, eager in zip(*(Result.read(tmp_path / kind).metrics for kind in jobs), strict=True):
        names = ["loss", "size", "eval_size", "eval_loss", "eval_accuracy", "eval_f1", "eval_perplexity"]
        assert [eager[name] for name in names] == pytest.approx([graph[name] for name in names], rel=1e-4)
    assert len({(tmp_path / kind / "checkpoints" / "best").resolve(strict=True).name for kind in jobs}) == 1


def guarded(scores, labels):
    return functional.cross_entropy(scores, labels) if (labels >= 0).any() else scores.sum() * 0


def in_eager_stages(command, scenario, *overrides):
    kept = [at for at in overrides if at not in ("mesh.zero=3", "data.packing=true", "pipeline.schedule=zb_v")]
    return command, scenario, *(at.replace("mesh.tp", "mesh.dp") for at in kept), EAGER


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    jobs = {name: in_eager_stages(*job) for name, job in evaluations.JOBS.items()}
    unlabelled = [row | {"labels": torch.tensor(-100)} for row in evaluations.THREE.eval_samples[:2]]
    samples = [*evaluations.THREE.eval_samples[:8], *unlabelled, *evaluations.THREE.eval_samples[8:]]
    scenario = replace(evaluations.THREE, model=partial(evaluations.Net, 3, guarded), eval_samples=samples)
    jobs["guarded"] = in_eager_stages("eval", scenario, *evaluations.DP, "log.metrics=[f1]")
    return evaluations.run(tmp_path_factory.mktemp("evaluations"), jobs)


@pytest.mark.slow
class TestEvaluation:
    """The tests of a graph's metrics and predictions, on the results of eager stages."""

    def test_a_microbatch_that_skips_its_loss_adds_to_no_metric(self, results):
        for name in ("eval_accuracy", "eval_f1"):
            assert results["guarded"][name] == pytest.approx(results["three pp"][name])


for _name, _test in vars(evaluations).items():
    if _name.startswith("test_") and _test.__code__.co_varnames[:1] == ("results",):
        setattr(TestEvaluation, _name, staticmethod(_test))
