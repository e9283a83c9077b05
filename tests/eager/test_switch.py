"""The choice between a graph and eager stages: at the start, at a later batch, and at a resume."""

import inspect
import itertools
import json
import random
from dataclasses import replace
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.checkpoint import Checkpoint
from pipetrain.trainer import check, evaluation, loop
from pipetrain.utils.errors import RefusedError
from tests import support
from tests.support import Result, Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import vectors

pytestmark = pytest.mark.timeout(240)

IN_PROCESS = ("mesh.pp=1", "pipeline.schedule=interleaved", "pipeline.chunks=2", "data.prefetch=false")
TICKS, GENERATOR = itertools.count(), numpy.random.default_rng(0)


class Net(nn.Module):
    """`act(self, hidden, image)` comes between its layers. Only some batches have an image."""

    def __init__(self, act):
        super().__init__()
        self.act, self.kept, self.losses, self.ticks = act, None, [], itertools.count()
        self.first, self.vision, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.last = nn.Linear(8, 4)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, labels, image=None):
        hidden = self.act(self, self.first(x), image)
        return functional.cross_entropy(self.last(self.middle(hidden).tanh()), labels)


def job(act, images=(), held_out=None):
    """The samples at `images` have one."""

    def rows(count, images):
        return [row | ({"image": row["x"].flip(0)} if at in images else {}) for at, row in enumerate(vectors(count))]

    return Scenario(partial(Net, act), rows(24, images), eval_samples=None if held_out is None else rows(12, held_out))


def line_of(act):
    lines, first = inspect.getsourcelines(act)
    return f"test_switch.py:{first + next(at for at, text in enumerate(lines) if text.endswith('# here' + chr(10)))} "


def run(world, scenario, *overrides, task=loop.train):
    support._GIVEN.clear()
    support._GIVEN.update(scenario.objects())
    return task(scenario.config(*IN_PROCESS, *overrides), world)


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr("pipetrain.report.run_logger.draw_curves", lambda lines: b"")


def assert_plain(folder, scenario, *overrides):
    assert_same(Result.read(folder), train_plain(scenario, scenario.config(*overrides)), 1e-3)


def branch(self, x, image):
    return x if x.sum() > 0 else -x  # here


def listed(self, x, image):
    return x * len(set(x.detach().argmax(1)[None].tolist()[0]))  # here


def seeded(self, x, image):
    torch.manual_seed(7)  # here
    return x


def drawn(self, x, image):
    return x * GENERATOR.random() * random.random()  # here


@pytest.mark.parametrize("act", [branch, listed, seeded, drawn])
def test_the_cause_is_one_clause_with_the_line(act):
    before = GENERATOR.bit_generator.state, random.getstate()
    plan = job(act).plan()
    assert plan.capture == "eager" and line_of(act) in plan.no_graph
    assert not any(text in plan.no_graph for text in (". ", "\n", "Error"))
    assert sum(plan.no_graph in note for note in plan.notes) == 1
    assert (GENERATOR.bit_generator.state, random.getstate()) == before


def raising(self, x, image):
    return x @ x  # here


@pytest.mark.parametrize(
    ("scenario", "overrides", "words"),
    [
        (job(raising), [], line_of(raising)),
        (job(raising), ["mesh.tp=2"], line_of(raising)),
        (Scenario(partial(nn.Linear, 8, 4), [{"input": torch.ones(8)}] * 8), ["mesh.tp=2"], "Return a scalar loss"),
        (job(branch), ["train.loss_weight=lables"], "Did you mean 'labels'"),
    ],
)
def test_what_is_no_fault_of_the_graph_is_refused_as_it_is(scenario, overrides, words):
    with pytest.raises(RefusedError, match=words) as refusal:
        scenario.plan(*overrides)
    assert "eager stages" not in str(refusal.value)


def test_a_graph_that_cannot_be_cut_gives_way():
    class Picking(Net):
        def forward(self, x, labels):
            picked = x[:, 0] > -9
            return self.last(self.middle(self.first(x[picked]))).square().sum()

    scenario = Scenario(partial(Picking, None), vectors())
    with pytest.raises(RefusedError, match="no cut can fall at 'middle'"):
        scenario.plan("pipeline.split=[middle]", "pipeline.capture=graph")
    assert "x[picked]" in scenario.plan("pipeline.split=[middle]").no_graph
    with pytest.raises(RefusedError, match="can be cut into at most"):
        scenario.plan("mesh.pp=9")


def test_a_global_iterator_that_capture_has_advanced_is_refused():
    with pytest.raises(RefusedError, match="iterator"):
        job(lambda self, x, image: x * next(TICKS)).plan()


def test_a_sparse_buffer_is_refused():
    def build():
        model = Net(branch)
        model.register_buffer("edges", torch.eye(8).to_sparse())
        return model

    with pytest.raises(RefusedError, match=r"sparse .*edges"):
        Scenario(build, vectors()).plan()


def with_images(self, x, image):
    if image is None:
        return x
    seen = self.vision(image)
    return x + seen if seen.sum() > 0 else x - seen  # here


def counting_images(self, x, image):
    if image is not None:
        self.total += image.abs().mean()
    return x


def recording(self, x, image):
    self.kept = x.detach()
    return with_images(self, x, image)


LATE = ("train.steps=3", "optim=adamw", "optim.lr=0.01")


@pytest.mark.parametrize(
    ("act", "images", "held_out"),
    [
        (recording, [10, 11], ()),
        (with_images, [], [4, 5]),
        pytest.param(with_images, [2, 3], None, marks=pytest.mark.slow),
        pytest.param(counting_images, [10, 11], None, marks=pytest.mark.slow),
    ],
)
def test_a_later_batch_goes_to_eager_stages(world, capsys, act, images, held_out):
    scenario = job(act, images, held_out)
    run(world, scenario, *LATE, "checkpoint.resume=never")
    assert_plain(world.run_dir, scenario, *LATE)
    assert capsys.readouterr().out.count("eager stages, because") == 1


class Events:
    seen = []  # noqa: RUF012

    def on_start(self, run):
        self.seen.append("start")

    def on_step(self, run, metrics):
        self.seen.append(metrics["step"])


@pytest.mark.slow
def test_the_best_step_the_schedule_and_callbacks_outlast_the_change(world):
    scenario, found = job(with_images, (), [4, 5]), {}
    overrides = *LATE[:2], "train.eval_every=1", "checkpoint.best=eval_loss", "checkpoint.keep=1"
    overrides += "lr_schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "+lr_schedule.patience=0"
    overrides += "+lr_schedule.threshold=0.9", f"train.callbacks=[{{_target_:{__name__}.Events}}]", "optim.lr=0.5"
    for capture in ("eager", "auto"):
        Events.seen.clear()
        (folder := world.run_dir / capture).mkdir()
        summary = run(replace(world, run_dir=folder), scenario, *overrides, f"pipeline.capture={capture}")
        lines = Result.read(folder).metrics
        found[capture] = [summary.best_step, *(line[key] for line in lines for key in ("lr", "eval_loss"))]
        assert Events.seen == ["start", 1, 2, 3]
    assert found["auto"] == pytest.approx(found["eager"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "captures"),
    [([10, 11], ["auto", "auto", "auto"]), ([], ["graph", "eager", "graph"]), ([], ["eager", "auto", "eager"])],
)
def test_a_resume_may_be_of_the_other_kind(world, images, captures):
    scenario = job(with_images, images)
    for steps, capture in enumerate(captures, 1):
        run(world, scenario, *LATE[1:], f"train.steps={steps}", f"pipeline.capture={capture}")
    assert_plain(world.run_dir, scenario, *LATE)
    assert bool(Checkpoint(world.run_dir / "checkpoints/step_3").state["no_graph"]) == bool(images)


def set_by_images(self, x, image):
    self.kept = self.kept if image is None else 0.5
    return x * (self.kept or 1.0) if image is None else x


@pytest.mark.slow
def test_a_resume_keeps_the_state_that_a_graph_would_not_see(world):
    scenario = job(set_by_images, [4, 5])
    run(world, scenario, *LATE[1:], "train.steps=1", "pipeline.capture=eager")
    run(world, scenario, *LATE)
    assert_plain(world.run_dir, scenario, *LATE)


@pytest.mark.slow
def test_the_probe_sees_the_batch_that_no_graph_held(world):
    scenario = job(counting_images)
    scenario.samples = vectors(8) + job(None, range(24)).samples[:2] + vectors(190)
    for steps in (2, 3):
        run(world, scenario, *LATE[1:], f"train.steps={steps}")
        assert Checkpoint(world.run_dir / f"checkpoints/step_{steps}").state["no_graph"][1] == [8, 9]
    assert_plain(world.run_dir, scenario, *LATE)


@pytest.mark.slow
def test_a_stream_is_read_on(world):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(scenario.samples)

    scenario = job(with_images, [10, 11])
    run(world, replace(scenario, samples=Rows()), *LATE)
    assert_plain(world.run_dir, scenario, *LATE)


def reading_the_last(self, x, image):
    if image is None:
        self.kept = x.detach().mean()
        return x
    return with_images(self, x, image) + (0 if self.kept is None else self.kept)


def reading_a_record(self, x, image):
    self.losses.append(x.detach())
    return x if image is None else with_images(self, x, image) * (1 + (len(self.losses) > 4))


def reading_a_flag(self, x, image):
    if image is None:
        self.kept = 2.0
        return x
    return x * (self.kept or 1.0)


def raising_for_images(self, x, image):
    return x if image is None else x @ image


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (reading_the_last, "may read kept.*pipeline.capture=eager"),
        pytest.param(reading_a_record, "may read losses", marks=pytest.mark.slow),
        pytest.param(reading_a_flag, "may read kept", marks=pytest.mark.slow),
        (raising_for_images, "x @ image.* failed: RuntimeError"),
    ],
)
def test_what_eager_stages_cannot_take_over_is_refused_and_saved(world, capsys, act, words):
    with pytest.raises(RefusedError, match=f"(?s){words}.*Step 1 is saved"):
        run(world, job(act, [10, 11]), *LATE)
    assert Checkpoint(world.run_dir / "checkpoints/step_1").state["position"]["sample"] == 8
    assert "eager stages, because" not in capsys.readouterr().out


def in_turn(scenarios, overrides, config, world):
    """Every command that may meet a later refusal, in one launch."""
    tasks = {"train": loop.train, "late eval": loop.train, "eval": evaluation.evaluate}
    tasks |= {"predict": evaluation.predict, "check": check.check}
    results = {}
    for name, task in tasks.items():
        scenario = scenarios[name == "late eval"]
        (folder := world.run_dir / name).mkdir(exist_ok=True)
        support._GIVEN.update(scenario.objects())
        results[name] = task(scenario.config(*overrides), replace(world, run_dir=folder))
    return results["check"]


@pytest.mark.parametrize("layout", ["mesh.pp=1", "mesh.pp=2 mesh.zero=2"])
@pytest.mark.slow
def test_one_replica_alone_meets_the_batch(tmp_path, layout):
    scenarios = job(with_images, [10, 11], [2, 3]), job(with_images, [], [2, 3])
    overrides = *LATE, "mesh.dp=2", "data.prefetch=false", *layout.split()
    assert scenarios[0].launch(tmp_path, *overrides, task=partial(in_turn, scenarios, overrides))
    assert_plain(tmp_path / "train", scenarios[0], *LATE)
    assert_plain(tmp_path / "late eval", scenarios[1], *LATE)
    untrained = train_plain(scenarios[0], scenarios[0].config("optim.lr=0")).metrics[-1]["eval_loss"]
    assert json.loads((tmp_path / "eval/eval.json").read_text())["eval_loss"] == pytest.approx(untrained, rel=1e-4)
    lines = (tmp_path / "predict/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["index"] for line in lines] == list(range(12))


def test_the_other_replica_does_not_wait(tmp_path):
    scenario = job(with_images, [10, 11])
    assert_equals_plain(tmp_path, scenario.model, scenario.samples, "mesh.pp=1", "mesh.dp=2")


@pytest.mark.slow
def test_with_tensor_parallelism_the_run_is_saved_and_goes_on_without(tmp_path):
    scenario = job(with_images, [10, 11])
    with pytest.raises(RefusedError, match=f"(?s){line_of(with_images)}.*mesh.tp=1.*Step 1 is saved"):
        scenario.train(tmp_path, *LATE, "mesh.pp=1", "mesh.tp=2")
    scenario.train(tmp_path, *LATE)
    assert_plain(tmp_path, scenario, *LATE)
