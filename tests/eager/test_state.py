"""A model's state in eager stages, against plain loops and unbroken runs."""

import json
import random
from dataclasses import replace

import numpy
import pytest
import torch
from torch.utils.data import default_collate

from pipetrain.ir.mesh import Mesh
from pipetrain.trainer import check, evaluation, loop
from pipetrain.trainer.build import plan_job
from pipetrain.utils.errors import RefusedError
from tests import support
from tests.eager import stateful
from tests.eager.jobs import Trained
from tests.support import Scenario

pytestmark = pytest.mark.timeout(300)

EAGER = ("pipeline.capture=eager", "optim.lr=0.02", "data.prefetch=false")
THREE_STAGES = ("mesh.pp=1", "pipeline.schedule=interleaved", "pipeline.chunks=3")
ON_RANKS = ("CountsLast", "Draws", "ClearsLast")


def scenario(name, **parts):
    return Scenario(getattr(stateful, name), stateful.rows(), **parts)


def run(job, world, folder, *overrides, task=loop.train):
    """In this process."""
    support._GIVEN.update(job.objects())
    (world := replace(world, run_dir=world.run_dir / folder)).run_dir.mkdir(exist_ok=True)
    return task(job.config(*EAGER, *overrides), world)


def assert_equals_plain(job, world, *overrides):
    run(job, world, "ours", *overrides)
    random.seed(0)
    numpy.random.seed(0)
    plain = support.train_plain(job, job.config(*EAGER, *overrides))
    support.assert_same(support.Result.read(world.run_dir / "ours"), plain, 1e-3)


def assert_equals_alternating(name, folder, steps):
    """The plain loop of `support` runs all of a step's backward passes last. This one runs each after its forward."""
    torch.manual_seed(0)
    model, samples = getattr(stateful, name)(), stateful.rows()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for first in range(0, 8 * steps, 2):
        (model(**default_collate(samples[first : first + 2])) / 4).backward()
        if first % 8 == 6:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(support.Result.read(folder).weights, dict(model.state_dict()))


def planned(job, pp, dp):
    support._GIVEN.update(job.objects())
    config = job.config(*EAGER, f"mesh.pp={pp}", f"mesh.dp={dp}")
    _, model, variants = plan_job(config, Mesh({"pp": pp, "dp": dp, "tp": 1}), torch.device("cpu"))
    return model.module, variants.compiled


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr("pipetrain.report.run_logger.draw_curves", lambda lines: b"")


@pytest.mark.parametrize("name", ["Everything", "Averages", "CountsOnParameter", "DrawsAfterWarmUp", "ChangesPhase"])
def test_each_stage_of_a_rank_has_its_own_state(world, name):
    assert_equals_plain(scenario(name, eval_samples=stateful.rows(4, 1)), world, *THREE_STAGES, "train.steps=3")


@pytest.mark.parametrize(
    "name", ["HasBackwardHooks", "RemembersEachLayer", "NormalisesWeights", "AssignsBuffer", "AssignsBufferLate"]
)
def test_hooks_memories_and_assigned_buffers_work_across_cuts(world, name):
    assert_equals_plain(scenario(name), world, *THREE_STAGES, "pipeline.split=[blocks.1,blocks.3]", "train.steps=4")


def test_a_cut_inside_a_module_with_a_backward_hook_is_refused(world):
    with pytest.raises(RefusedError, match="inside a Sequential that has a backward hook"):
        run(scenario("HookAroundBlocks"), world, "refused", *THREE_STAGES, "pipeline.split=[blocks.1,head]")


def test_no_cut_falls_between_two_updates_of_a_batch_norm(world):
    assert_equals_plain(scenario("EncodesTwoViews"), world, *THREE_STAGES, "train.steps=3")
    with pytest.raises(RefusedError, match="two calls of one batch norm"):
        run(scenario("EncodesTwoViews"), world, "refused", *THREE_STAGES, "pipeline.split=[encoder.3,head]")


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def on_ranks(request, tmp_path_factory):
    pp = request.param
    jobs = {name: (scenario(name),) for name in (*ON_RANKS, "ReadsInBackward")}
    jobs["zb_v"] = scenario("Everything"), *["pipeline.schedule=zb_v"] * (pp == 2)
    jobs["replicas"] = scenario("Harmless"), "mesh.pp=1", f"mesh.dp={pp}", "train.batch_size=12"
    jobs["replicas' stages"] = *jobs["replicas"], *THREE_STAGES
    return Trained(tmp_path_factory.mktemp("state"), jobs, *EAGER, f"mesh.pp={pp}", "train.steps=3")


@pytest.mark.parametrize("name", [*ON_RANKS, "zb_v", "replicas", "replicas' stages"])
def test_state_on_ranks_equals_a_plain_loops(on_ranks, name):
    on_ranks.assert_equals_plain(name)


def test_backward_sees_the_state_that_its_own_forward_left(world, on_ranks):
    run(scenario("ReadsInBackward"), world, "ours", *THREE_STAGES)
    assert_equals_alternating("ReadsInBackward", world.run_dir / "ours", 2)
    assert_equals_alternating("ReadsInBackward", on_ranks.folder / "ReadsInBackward", 3)


@pytest.mark.slow
def test_a_resume_on_other_meshes_goes_on_with_the_state(tmp_path):
    job = scenario("Everything")
    job.train(tmp_path, *EAGER, "pipeline.schedule=zb_v")
    ours = job.train(tmp_path, *EAGER, "mesh.pp=3", "train.steps=4")
    random.seed(0)
    numpy.random.seed(0)
    support.assert_same(ours, support.train_plain(job, job.config(*EAGER, "train.steps=4")), 1e-3)


@pytest.mark.parametrize("name", ["CountsOnParameter", "TakesTurns", "UsesUpSet"])
def test_a_resume_restores_a_counter_on_a_parameter_an_order_and_a_set(world, name):
    run(scenario(name), world, "ours", *THREE_STAGES, "train.steps=1")
    assert_equals_plain(scenario(name), world, "mesh.pp=1")


def test_a_resume_restores_the_state_and_eval_sees_it(world):
    job = scenario("Everything", eval_samples=stateful.rows(4, 1))
    settings = *THREE_STAGES, "train.eval_every=3"
    run(job, world, "whole", *settings, "train.steps=5")
    run(job, world, "broken", *settings, "train.steps=3")
    run(job, world, "broken", "mesh.pp=1", task=evaluation.evaluate)
    run(job, world, "broken", *settings, "train.steps=5")
    whole, broken = (support.Result.read(world.run_dir / name) for name in ("whole", "broken"))
    assert [line["loss"] for line in broken.metrics] == [line["loss"] for line in whole.metrics]
    torch.testing.assert_close(broken.weights, whole.weights, rtol=0, atol=0)
    assert "table" not in whole.weights
    evaluated = json.loads((world.run_dir / "broken" / "eval.json").read_text())
    assert evaluated["eval_loss"] == pytest.approx(whole.metrics[2]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("CountsLast", "self.calls += 1"),
        ("ReadsLength", "self.losses.append"),
        ("Averages", "self.average = 0.9"),
        ("StartsFromData", "self.spread = x.std()"),
        ("KeepsMaximum", "self.largest = max"),
        ("OwnGenerator", "self.generator.random()"),
        ("TakesTurns", "self.gains.move_to_end"),
    ],
)
def test_state_that_would_depend_on_the_replicas_is_refused(name, line):
    with pytest.raises(RefusedError, match=r"mesh\.dp=1 with mesh\.pp=4") as refusal:
        planned(scenario(name), 2, 2)
    assert line in str(refusal.value)


def test_a_counter_that_only_some_batches_advance_is_refused():
    job = scenario("CountsRarely")
    for sample in job.samples[2:12]:
        sample["x"][0] = 60.0
    with pytest.raises(RefusedError, match=r"self\.outliers \+= 1"):
        planned(job, 1, 2)


@pytest.mark.parametrize(
    ("name", "line"), [("CoolsByAverage", "1 + self.average"), ("RemembersOutput", "x + self.memory")]
)
def test_state_that_a_later_stage_computes_for_an_earlier_one_is_refused(name, line):
    with pytest.raises(RefusedError, match=r"on stage 1.*mesh\.pp=1") as refusal:
        planned(scenario(name), 2, 1)
    assert line in str(refusal.value)


@pytest.mark.slow
def test_a_counter_that_starts_late_ends_a_run_with_replicas(tmp_path):
    job = Scenario(stateful.CountsRarely, stateful.rows(32))
    job.samples[-1]["x"][0] = 60.0
    with pytest.raises(RefusedError, match=r"self\.outliers \+= 1.*mesh\.dp=1 with mesh\.pp=2"):
        job.train(tmp_path, *EAGER, "mesh.pp=1", "mesh.dp=2", "train.steps=4")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Iterates", r"next\(self\.scales\).*iterator"), ("GrowsSavedBuffer", r"self\.seen = .*persistent=False")],
)
def test_state_that_no_checkpoint_can_hold_is_refused(name, expected):
    with pytest.raises(RefusedError, match=expected):
        planned(scenario(name), 2, 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("WritesInBackward", "scale.*during backward"), ("CountsInFunction", r"model\.tally \+= 1.*autograd function")],
)
def test_what_other_stages_would_miss_is_refused_and_one_stage_trains_it(world, name, expected):
    with pytest.raises(RefusedError, match=expected):
        run(scenario(name), world, "refused", *THREE_STAGES)
    run(scenario(name), world, "ours", "mesh.pp=1")
    assert_equals_alternating(name, world.run_dir / "ours", 2)


@pytest.mark.parametrize(
    ("name", "runs_ahead"), [("Stashes", False), ("CountsFirst", False), ("Harmless", False), ("CountsLast", True)]
)
def test_a_stage_runs_ahead_only_for_state_that_it_may_read(name, runs_ahead):
    assert planned(scenario(name), 2, 1)[1].spec.runs_ahead == (runs_ahead, False)


def test_replicas_take_harmless_state_and_a_note_tells_of_draws():
    assert not any("NumPy" in note for note in planned(scenario("Harmless"), 2, 2)[1].plan.notes)
    assert any("NumPy" in note for note in planned(scenario("Draws"), 2, 2)[1].plan.notes)


def test_the_probe_leaves_no_trace():
    model, _ = planned(scenario("Everything"), 2, 1)
    assert (stateful.CLOCK["calls"], model.rounds, model.meter, model.losses, len(model.table)) == (0, 0, None, [], 1)
    assert not (model.ticks or model.counts.any() or model.window or hasattr(model, "stash"))
    fresh = stateful.Everything()
    assert [at.random() for at in model.generators[:2]] == [at.random() for at in fresh.generators[:2]]
    assert torch.equal(model.generators[2].get_state(), fresh.generators[2].get_state())


def test_check_gives_the_plain_loop_the_same_draws_and_its_own_state(world):
    assert run(scenario("Everything"), world, "checked", *THREE_STAGES, task=check.check)


@pytest.mark.slow
def test_a_llama_does_not_run_ahead():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    samples = [{"input_ids": torch.arange(at, at + 5), "labels": torch.arange(5)} for at in range(8)]
    job = Scenario(lambda: LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)), samples, eval_samples=samples)
    assert planned(job, 2, 2)[1].spec.runs_ahead == (False, False)
