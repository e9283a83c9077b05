"""Metrics, `eval` and `predict` on real ranks, against scikit-learn and plain loops. Most jobs share one launch."""

import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

from pipetrain.ir.fetch import Problem
from pipetrain.ir.mesh import Mesh
from pipetrain.metrics.torch_metrics import TorchMetrics
from pipetrain.trainer import evaluation
from pipetrain.trainer.engine import TrainEngine
from pipetrain.utils.errors import RefusedError
from tests import support, toys
from tests.support import Scenario

SAMPLES = 37  # which no mesh divides


class Net(nn.Module):
    """`loss` takes the scores and the labels."""

    def __init__(self, outputs, loss, returns_scores=True):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs))
        self.layers[-1].weight.data *= 8
        self.loss, self.returns_scores = loss, returns_scores

    def forward(self, x, labels=None):
        scores = self.layers(x)
        if labels is None:
            return scores
        return (
            {"loss": self.loss(scores, labels), "logits": scores} if self.returns_scores else self.loss(scores, labels)
        )


def rows(label, count=SAMPLES):
    generator = torch.Generator().manual_seed(count)
    return [{"x": 3 * torch.randn(4, generator=generator), "labels": label(generator)} for _ in range(count)]


def classes(count):
    return rows(lambda generator: torch.randint(count, (), generator=generator))


def squeezed_mse(scores, labels):
    return functional.mse_loss(scores.squeeze(), labels.squeeze())


def focal(scores, labels):
    chosen = scores.softmax(1).gather(1, labels[:, None])
    return (-((1 - chosen) ** 2) * chosen.log()).mean()


def job(model, samples, collate=None, loss=None):
    return Scenario(model, samples[:8], collate, samples, loss)


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


TEXT = toys.tokens(SAMPLES, [7, 4, 7, 7, 7], [3, 2, 0, 6, 1, 0, 0])
THREE = job(partial(Net, 3, functional.cross_entropy, returns_scores=False), classes(3))
TWO = job(partial(Net, 2, functional.cross_entropy), classes(2))
ONE_LOGIT = job(
    partial(Net, 1, lambda scores, labels: functional.binary_cross_entropy_with_logits(scores[:, 0], labels.float())),
    classes(2),
)
LABELS = job(
    partial(Net, 3, functional.binary_cross_entropy_with_logits),
    rows(lambda generator: torch.randint(2, (3,), generator=generator).float()),
)
VALUE = job(partial(Net, 1, squeezed_mse), rows(lambda generator: torch.randn((), generator=generator)))
VALUES = job(partial(Net, 2, squeezed_mse), rows(lambda generator: torch.randn(2, generator=generator)))
FOCAL = job(partial(Net, 3, None), classes(3), loss=focal)
UNLABELLED = replace(FOCAL, eval_samples=[{"x": row["x"]} for row in FOCAL.eval_samples])
LLAMA = job(partial(toys.llama, num_hidden_layers=1), TEXT, toys.pad)


class TimeMajor(nn.Module):
    """Its scores and its state begin with a dimension of 2 that is not the samples'."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x, labels):
        scores = self.layers(x)
        loss = functional.cross_entropy(scores.flatten(0, 1), labels.flatten())
        return {"loss": loss, "scores": scores, "last": scores[-1].squeeze()}


def time_major(samples):
    batch = default_collate(samples)
    return {"x": batch["x"].view(-1, 2, 2).transpose(0, 1), "labels": batch["labels"].expand(2, -1)}


def sorting(samples):
    samples.sort(key=lambda sample: sample["x"].sum())
    return default_collate(samples)


def noisy(samples):
    return default_collate(samples) | {"labels": torch.randint(3, (len(samples),))}


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x, labels):
        scores, mask = self.layers(x[..., None]), x[:, 1:] > -2
        losses = functional.cross_entropy(scores[:, 1:].flatten(0, 1), labels.flatten(), reduction="none")
        return (losses.view_as(mask) * mask).sum() / mask.sum()


MASKED = job(Masking, rows(lambda generator: torch.randint(3, (3,), generator=generator)))
TIMED = job(TimeMajor, classes(3), time_major)

OWN = (
    "log.metrics={top2: {_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 3, top_k: 2}, f1: f1, "
    "each: {_target_: torchmetrics.classification.MulticlassRecall, num_classes: 3, average: none}, auroc: auroc, "
    "micro: f1_micro, weighted: precision_weighted, mcc: mcc}"
)
OF_TWO = "log.metrics=[f1,f1_macro,auroc,average_precision,accuracy]"
OF_VALUES = "log.metrics=[mse,rmse,mae,r2,pearson,spearman]"
OF_TEXT = "log.metrics=[perplexity,accuracy,f1]"
PP, DP, TP = ("mesh.pp=2",), ("mesh.pp=1", "mesh.dp=2"), ("mesh.pp=1", "mesh.tp=2")
JOBS = {
    "three pp": ("eval", THREE, *PP, OWN, "pipeline.schedule=zb_v"),
    "three dp": ("eval", THREE, *DP, OWN, "mesh.zero=3", "train.microbatch_size=3"),
    "three tp": ("eval", THREE, *TP, OWN),
    "three stream": ("eval", replace(THREE, eval_samples=Rows(THREE.eval_samples)), *DP, OWN),
    "two": ("eval", TWO, *DP, OF_TWO),
    "one logit": ("eval", ONE_LOGIT, *PP, OF_TWO),
    "labels": ("eval", LABELS, *DP, "log.metrics=[f1,f1_micro,accuracy,recall]"),
    "value": ("eval", VALUE, *DP, OF_VALUES),
    "values": ("eval", VALUES, *PP, OF_VALUES),
    "focal": ("eval", FOCAL, *DP, "log.metrics=[f1,accuracy]"),
    "text tp": ("eval", LLAMA, *TP, OF_TEXT),
    "text packed": ("eval", LLAMA, *DP, OF_TEXT, "data.packing=true", "train.loss_weight=samples"),
    "masked": ("eval", MASKED, *TP, OF_TEXT),
    "predict three": ("predict", THREE, *DP),
    "predict labels": ("predict", LABELS, *TP),
    "predict values": ("predict", VALUES, *PP),
    "predict unlabelled": ("predict", UNLABELLED, *DP),
    "predict text": ("predict", LLAMA, *PP, "data.packing=true"),
    "predict time-major": ("predict", TIMED, *PP),
    "predict sorted": ("predict", replace(THREE, collate=sorting), *PP),
    "predict sorted alone": ("predict", replace(THREE, collate=sorting), *DP, "train.microbatch_size=1"),
    "predict noisy": ("predict", replace(THREE, collate=noisy), *DP),
    "wrong kind": ("eval", VALUE, *PP, "log.metrics=[f1]"),
    "no perplexity": ("eval", LABELS, *PP, "log.metrics=[perplexity]"),
    "wrong size": (
        "eval",
        THREE,
        *PP,
        "log.metrics={a: {_target_: torchmetrics.F1Score, task: multiclass, num_classes: 5}}",
    ),
    "matrix": ("eval", TWO, *PP, "log.metrics={a: {_target_: torchmetrics.ConfusionMatrix, task: binary}}"),
    "no metric": ("eval", TWO, *PP, "log.metrics={a: {_target_: torch.nn.Identity}}"),
    "no scores": ("eval", job(partial(Net, 3, focal, False), classes(3)), *PP, "log.metrics=[f1]"),
    "nothing to predict": ("predict", job(partial(Net, 3, focal, False), classes(3)), *PP),
    "no data": ("eval", replace(TWO, eval_samples=None), *PP),
}


def run_all(jobs, _, world):
    refusals, folder = {}, world.run_dir
    for name, (command, objects, config) in jobs.items():
        support._GIVEN.update(objects)
        world.mesh, world.run_dir = (
            Mesh({axis: getattr(config.mesh, axis) for axis in ("pp", "dp", "tp")}),
            folder / name,
        )
        world.run_dir.mkdir(exist_ok=True)
        try:
            (evaluation.evaluate if command == "eval" else evaluation.predict)(config, world)
        except RefusedError as error:
            refusals[name] = str(error)
    return refusals


def run(folder, jobs, *mesh):
    prepared = {
        name: (command, scenario.objects(), scenario.config("data.prefetch=false", *overrides))
        for name, (command, scenario, *overrides) in jobs.items()
    }
    results = TWO.launch(folder, *mesh, task=partial(run_all, prepared))
    for path in folder.glob("*/eval.json"):
        results[path.parent.name] = json.loads(path.read_text())
    for path in folder.glob("*/predictions.jsonl"):
        results[path.parent.name] = [json.loads(line) for line in path.read_text().splitlines()]
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(tmp_path_factory.mktemp("evaluations"), JOBS)


def plain(scenario):
    """All the scores and labels."""
    torch.manual_seed(0)
    batch = default_collate(FOCAL.eval_samples if scenario is UNLABELLED else scenario.eval_samples)
    with torch.no_grad():
        return scenario.model().layers(batch["x"]), batch["labels"]


def plain_text():
    """For each sample alone, the log-probabilities where a label counts, and those labels."""
    torch.manual_seed(0)
    model = LLAMA.model().eval()
    for sample in TEXT:
        with torch.no_grad():
            scores, labels = model(sample["input_ids"][None]).logits[0, :-1].log_softmax(1), sample["labels"][1:]
        yield scores[labels != -100], labels[labels != -100]


def assert_figures(found, **expected):
    assert isinstance(found, dict), found
    assert found["samples"] == SAMPLES
    assert {name: found[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def assert_three(found):
    scores, labels = plain(THREE)
    chosen = scores.argmax(1)
    assert len(set(chosen.tolist())) == 3
    assert_figures(
        found,
        loss=functional.cross_entropy(scores, labels).item(),
        accuracy=sk.accuracy_score(labels, chosen),
        top2=sk.top_k_accuracy_score(labels, scores, k=2),
        f1=sk.f1_score(labels, chosen, average="macro"),
        micro=sk.f1_score(labels, chosen, average="micro"),
        weighted=sk.precision_score(labels, chosen, average="weighted"),
        auroc=sk.roc_auc_score(labels, scores.softmax(1), multi_class="ovr"),
        mcc=sk.matthews_corrcoef(labels, chosen),
        **{f"each_{at}": recall for at, recall in enumerate(sk.recall_score(labels, chosen, average=None))},
    )


def assert_text(found):
    scores, labels = map(torch.cat, zip(*plain_text()))
    assert_figures(
        found,
        perplexity=math.exp(functional.nll_loss(scores, labels)),
        accuracy=sk.accuracy_score(labels, scores.argmax(1)),
        f1=sk.f1_score(labels, scores.argmax(1), average="macro"),
    )


@pytest.mark.parametrize("mesh", ["pp", "dp", "tp", "stream"])
def test_a_classifiers_metrics_are_scikit_learns_on_any_mesh(results, mesh):
    assert_three(results[f"three {mesh}"])


@pytest.mark.parametrize(("name", "scenario"), [("two", TWO), ("one logit", ONE_LOGIT)])
def test_two_classes_are_scored_by_the_second(results, name, scenario):
    scores, labels = plain(scenario)
    second = scores.softmax(1)[:, 1] if scores.shape[1] == 2 else scores[:, 0].sigmoid()
    assert_figures(
        results[name],
        f1=sk.f1_score(labels, second > 0.5),
        f1_macro=sk.f1_score(labels, second > 0.5, average="macro"),
        accuracy=sk.accuracy_score(labels, second > 0.5),
        auroc=sk.roc_auc_score(labels, second),
        average_precision=sk.average_precision_score(labels, second),
    )


def test_several_labels(results):
    scores, labels = plain(LABELS)
    assert_figures(
        results["labels"],
        f1=sk.f1_score(labels, scores > 0, average="macro"),
        f1_micro=sk.f1_score(labels, scores > 0, average="micro"),
        recall=sk.recall_score(labels, scores > 0, average="macro"),
        accuracy=sk.accuracy_score(labels, scores > 0),
    )


@pytest.mark.parametrize(("name", "scenario"), [("value", VALUE), ("values", VALUES)])
def test_regression_with_a_last_microbatch_of_one_sample(results, name, scenario):
    scores, labels = (at.reshape(SAMPLES, -1) for at in plain(scenario))
    squares, suffixes = sk.mean_squared_error(labels, scores), [""] if name == "value" else ["_0", "_1"]
    correlations = {}
    for suffix, *pair in zip(suffixes, scores.T, labels.T):
        correlations[f"pearson{suffix}"] = torch.stack(pair).corrcoef()[0, 1].item()
        correlations[f"spearman{suffix}"] = torch.stack(pair).argsort(1).argsort(1).double().corrcoef()[0, 1].item()
    errors = {"mse": squares, "rmse": squares**0.5, "mae": sk.mean_absolute_error(labels, scores)}
    assert_figures(results[name], r2=sk.r2_score(labels, scores), **errors, **correlations)


def test_a_loss_written_by_hand_is_measured_by_the_models_output(results):
    scores, labels = plain(FOCAL)
    chosen = scores.argmax(1)
    assert_figures(
        results["focal"], f1=sk.f1_score(labels, chosen, average="macro"), accuracy=sk.accuracy_score(labels, chosen)
    )


@pytest.mark.parametrize("name", ["text tp", "text packed"])
def test_perplexity_is_over_all_tokens_whatever_the_loss_weight(results, name):
    assert_text(results[name])


def test_positions_that_the_model_masks_out_of_its_loss_do_not_count(results):
    torch.manual_seed(0)
    batch = default_collate(MASKED.eval_samples)
    mask = batch["x"][:, 1:] > -2
    scores, labels = Masking().layers(batch["x"][:, 1:, None])[mask].detach(), batch["labels"][mask]
    assert_figures(
        results["masked"],
        perplexity=functional.cross_entropy(scores, labels).exp().item(),
        accuracy=sk.accuracy_score(labels, scores.argmax(1)),
        f1=sk.f1_score(labels, scores.argmax(1), average="macro"),
    )


@pytest.mark.parametrize("name", ["three", "sorted alone", "noisy"])
def test_a_classifiers_predictions_are_in_order_though_it_returns_only_its_loss(results, name):
    lines, probabilities = results[f"predict {name}"], plain(THREE)[0].softmax(1)
    assert [(line["index"], line["label"]) for line in lines] == list(enumerate(probabilities.argmax(1).tolist()))
    torch.testing.assert_close(torch.tensor([list(line["probabilities"].values()) for line in lines]), probabilities)


def test_predictions_of_labels_values_and_unlabelled_samples(results):
    scores = plain(LABELS)[0]
    assert [line["labels"] for line in results["predict labels"]] == [
        row.nonzero()[:, 0].tolist() for row in scores > 0
    ]
    for name, key, scenario in [
        ("labels", "logits", LABELS),
        ("values", "value", VALUES),
        ("unlabelled", "output", FOCAL),
    ]:
        torch.testing.assert_close(torch.tensor([line[key] for line in results[f"predict {name}"]]), plain(scenario)[0])


def test_a_dimension_that_only_has_the_microbatchs_size_is_not_taken_for_its_samples(results):
    lines = results["predict time-major"]
    assert all(line.keys() == {"index", "last"} for line in lines)
    torch.manual_seed(0)
    expected = TimeMajor()(**time_major(TIMED.eval_samples))["last"]
    torch.testing.assert_close(torch.tensor([line["last"] for line in lines]), expected)


def test_a_language_model_has_a_line_even_where_no_label_counts(results):
    for line, (scores, labels) in zip(results["predict text"], plain_text(), strict=True):
        assert line.keys() == {"index", "ids", "probabilities", "loss"}
        assert line["ids"] == scores.argmax(1).tolist()
        assert line["loss"] == (pytest.approx(functional.nll_loss(scores, labels).item()) if len(labels) else None)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wrong kind", "f1 needs one cross-entropy, but the model's loss has a regression loss"),
        ("no perplexity", "perplexity needs one cross-entropy"),
        ("wrong size", "log.metrics.a fails on predictions and targets of torch.float32[2, 3]"),
        ("matrix", "not a number, a vector or a dict"),
        ("no metric", "built a Identity, not a torchmetrics.Metric"),
        ("no scores", "Return the predictions as `logits`"),
        ("nothing to predict", "nothing with a row for each sample"),
        ("predict sorted", "data.collate changes the order of its samples"),
        ("no data", "needs evaluation samples, but there are none"),
    ],
)
def test_refusals(results, name, cause):
    assert cause in results[name]


def test_a_class_that_is_absent_or_never_predicted_gets_no_made_up_figure():
    def figures(scores, labels):
        metrics = TorchMetrics({"auroc": "auroc", "mcc": "mcc"}, Problem.MULTICLASS, [(scores, labels)])
        assert metrics.higher_is_better == {"auroc": True, "mcc": True}
        metrics.update(scores, labels)
        return metrics.compute()

    labels = torch.tensor([0, 0, 0, 1])
    assert figures(functional.one_hot(labels, 3).float(), labels) == {"auroc": 1, "mcc": 1}
    assert figures(torch.tensor([[0.9, 0.1]] * 4), labels) == {"auroc": 0.5, "mcc": 0}
    assert math.isnan(figures(torch.tensor([[0.9, 0.1]] * 4), labels * 0)["auroc"])


def held_and_gathered(config, world):
    engine = TrainEngine(config, world, command="eval")
    ops = [node for stage in engine.compiled.variants[0].variant.stages for node in stage.programs["forward"].nodes]
    widest = max(size for node in ops for size in getattr(node.meta["val"], "shape", ()))
    kinds = {name.partition(":")[0] for name in engine.store.resident}
    return (
        widest,
        sorted(kinds),
        len(engine.store.masters),
        engine.optimizer.state_shards(),
        engine.evaluation_metrics(),
    )


def test_evaluation_holds_no_gradients_and_perplexity_no_logits(tmp_path):
    scenario = job(partial(toys.llama, num_hidden_layers=1, vocab_size=4000), toys.tokens(4))
    overrides = *TP, "log.metrics={ppl: {_target_: torchmetrics.text.Perplexity}}", "amp=bf16", "amp.level=O2"
    widest, kinds, masters, state, names = scenario.launch(tmp_path, *overrides, "optim=adamw", task=held_and_gathered)
    assert (widest, masters, state) == (2000, 0, [])
    assert "parameter" in kinds and "gradient" not in kinds
    assert names == {"eval_loss": False, "eval_ppl": False}


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("mesh.zero=3", "pipeline.schedule=interleaved"), ("compile.enabled=true",)])
def test_all_three_axes_at_once(tmp_path, more):
    mesh = "mesh.pp=2", "mesh.dp=2", "mesh.tp=2"
    results = run(
        tmp_path, {"a": ("eval", THREE, *mesh, OWN, *more), "b": ("eval", LLAMA, *mesh, OF_TEXT, *more)}, *mesh
    )
    assert_three(results["a"])
    assert_text(results["b"])
