"""What `mesh=search` chooses, what it leaves alone, and what it says."""

import json
import random
import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from pipetrain.cli.main import main
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.search.search import Search
from pipetrain.config.search import as_overrides
from pipetrain.report.memory import fits
from pipetrain.schedule import predict
from pipetrain.trainer import loop
from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.support import Result, Scenario, assert_equals_plain, assert_same, train_plain

SEARCH = "mesh=search", "mesh.pp=auto"
DEEP = partial(toys.TinyLM, layers=6, width=64)
JOB = Scenario(DEEP, toys.tokens(32, length=128))
# Wide enough that a GPU's time goes into its matmuls. Its weights are never made.
WIDE = Scenario(partial(toys.TinyLM, layers=8, width=4096), toys.tokens(64, length=2048))
ON_GPUS = "amp=bf16", "amp.level=O2", "optim=adamw", "train.batch_size=64", "train.microbatch_size=1"
SMALL_LLAMA = "{model_type:llama,hidden_size:256,intermediate_size:1024,num_hidden_layers:2,num_attention_heads:4}"


def seconds(plan):
    return predict(plan).step_seconds


def limit(size):
    return f"hardware.memory_gib={size / 2**30}"


def test_it_captures_once_repeats_itself_and_gives_overrides_that_reproduce_it():
    settings = *SEARCH, "hardware.devices=4", limit(6e6), "train.batch_size=16"
    with mock.patch.object(Capturer, "__call__", autospec=True, side_effect=Capturer.__call__) as capture:
        plan = JOB.plan(*settings)
    assert capture.call_count == 1 and fits(plan) and plan.choice.mesh.size() == 4
    assert JOB.plan(*settings) == plan
    again = JOB.plan(*settings, *as_overrides(plan.choice.settings))
    assert again.search is None and (again.stages, again.jobs, again.cuts) == (plan.stages, plan.jobs, plan.cuts)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_mesh_that_is_planned_in_full_is_much_faster(seed):
    """On random links and under a random limit, against every mesh with the usual schedules."""
    generator = random.Random(seed)
    job = Scenario(partial(toys.TinyLM, layers=4, width=2048, tied=seed % 2), toys.tokens(16, length=2048))
    link, memory = generator.choice([2, 20, 200]), generator.uniform(0.55, 1.2) * 2**30
    settings = *ON_GPUS, "train.batch_size=16", "hardware=a100_80", f"hardware.link_gb_per_s={link}", limit(memory)
    chosen = job.plan(*settings, *SEARCH, "hardware.devices=4")
    meshes = [(4, 1, 1, 0, "1f1b"), (4, 1, 1, 0, "zb_v"), (2, 2, 1, 1, "interleaved"), (2, 1, 2, 0, "1f1b")]
    meshes += [(1, 4, 1, 1, "1f1b"), (1, 4, 1, 3, "1f1b"), (1, 2, 2, 1, "1f1b"), (1, 1, 4, 0, "1f1b")]
    keys = "mesh.pp", "mesh.dp", "mesh.tp", "mesh.zero", "pipeline.schedule"
    others = [job.plan(*settings, "pipeline.recompute=auto", *as_overrides(dict(zip(keys, at)))) for at in meshes]
    assert fits(chosen) and seconds(chosen) <= 1.03 * min(seconds(other) for other in others if fits(other))


def test_slow_links_get_a_deep_pipeline_and_fast_ones_with_room_do_not():
    slow = WIDE.plan(*SEARCH, *ON_GPUS, "hardware=rtx4090", "hardware.devices=4", "hardware.memory_gib=4")
    fast = WIDE.plan(*SEARCH, *ON_GPUS, "hardware=h100", "hardware.devices=4")
    assert (slow.choice[:3], fast.choice[:3]) == ((4, 1, 1), (1, 4, 1))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("mesh.tp=2", "mesh.zero=2"), {"tp": 2, "zero": 2}),
        (("mesh.dp=1", "pipeline.schedule=gpipe", "pipeline.recompute=full"), {"dp": 1, "schedule": "gpipe"}),
        (("mesh.pp=2", "pipeline.chunks=3"), {"pp": 2, "schedule": "interleaved", "chunks": 3}),
        (("pipeline.split=[blocks.1,blocks.3,blocks.5]", "pipeline.schedule=zb_v"), {"pp": 2, "chunks": 2}),
        (("mesh.pp=4", "pipeline.schedule=auto"), {"pp": 4, "schedule": "auto", "chunks": None}),
    ],
)
def test_what_the_user_sets_stays(given, expected):
    plan = JOB.plan(*SEARCH, "hardware.devices=4", *given)
    for trial in plan.search.trials:
        assert trial.candidate._asdict().items() >= (expected | {"microbatch_size": 2}).items()


class Averaging(toys.TinyLM):
    def __init__(self, norm):
        super().__init__(width=64)
        self.norm = nn.BatchNorm1d(64) if norm else None
        self.register_buffer("mean", torch.zeros(64))

    def forward(self, input_ids, labels):
        x = self.hidden(input_ids)
        if self.norm:
            return self.score(self.norm(x.mT).mT, labels)
        self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
        return self.score(x - self.mean, labels)


def test_replicas_are_left_out_where_they_would_change_a_buffer():
    own, torchs = (Scenario(partial(Averaging, norm), JOB.samples).plan(*SEARCH).search for norm in (False, True))
    assert {trial.candidate.dp for trial in own.trials} == {1} and "the model itself updates mean" in own.notes[0]
    assert {trial.candidate.dp for trial in torchs.trials} == {1, 2}


def test_what_an_optimizer_or_cuda_graphs_rule_out_is_left_out():
    whole = JOB.plan(*SEARCH, "optim._target_=torch.optim.Adafactor").search
    assert {(at.candidate.tp, at.candidate.zero) for at in whole.trials} == {(1, 0)} and "whole" in whole.notes[0]
    graphs = JOB.plan(*SEARCH, "hardware=h100", "cuda_graph.enabled=true").search
    assert all(trial.candidate.zero < 3 for trial in graphs.trials) and "mesh.zero=3" in graphs.notes[0]


@pytest.mark.slow
def test_the_microbatch_grows_until_memory_or_the_gain_ends():
    job, settings = Scenario(DEEP, toys.tokens(64, length=512)), ("hardware=h100", "train.batch_size=16", "mesh.pp=1")
    assert job.plan(*settings, "train.microbatch_size=auto").choice.microbatch_size == 16
    room = max(predict(job.plan(*settings, "train.microbatch_size=4")).peak_bytes) * 1.2
    bound = job.plan(*settings, "train.microbatch_size=auto", limit(room))
    assert bound.choice[:] == (1, 1, 1, 0, "1f1b", 1, "none", 4) and fits(bound)


def test_the_microbatch_grows_past_sizes_that_the_replicas_share_badly_or_the_model_refuses():
    def model():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))

    job = Scenario(model, toys.vectors(), loss=nn.CrossEntropyLoss())
    plan = job.plan("hardware=h100", "mesh.pp=1", "mesh.dp=2", "train.batch_size=12", "train.microbatch_size=auto")
    assert plan.choice.microbatch_size == 6 and "Microbatches of 1," in plan.search.notes[0]


@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_a_mesh_is_found_at_the_least_memory_that_its_plan_needs(schedule):
    job = Scenario(partial(toys.TinyLM, layers=4, width=1024, tied=True, vocabulary=8192), toys.tokens(length=512))
    settings = *ON_GPUS, "train.batch_size=16", "hardware=rtx4090", "hardware.link_gb_per_s=4"
    settings += f"pipeline.schedule={schedule}", "pipeline.recompute=none"
    fixed = job.plan(*settings, "mesh.pp=2")
    chosen = job.plan(*settings, *SEARCH, limit(max(predict(fixed).peak_bytes)))
    assert fits(chosen) and seconds(chosen) <= seconds(fixed)


def test_the_nearest_miss_is_the_mesh_that_needs_least():
    job, small = Scenario(partial(toys.TinyLM, layers=1, vocabulary=512), toys.tokens()), limit(100)
    meshes = [("mesh.pp=2",), ("mesh.pp=1", "mesh.tp=2"), ("mesh.pp=1", "mesh.dp=2", "mesh.zero=3")]
    peaks = [max(predict(job.plan(*mesh, small, "pipeline.recompute=fastest")).peak_bytes) for mesh in meshes]
    assert max(predict(job.plan(*SEARCH, small)).peak_bytes) <= min(peaks)


@pytest.mark.parametrize("fixed", ["mesh.zero=3", pytest.param("mesh.dp=1", marks=pytest.mark.slow)])
def test_a_searched_run_equals_plain(tmp_path, fixed):
    settings = *SEARCH, fixed, "hardware.devices=4", limit(3e6)
    samples = toys.tokens(length=[128, 128, 100, 30], counted=[20, 5, 11])
    assert_equals_plain(tmp_path, DEEP, samples, *settings, collate=partial(toys.pad, mask=False))
    assert json.loads((tmp_path / "plan.json").read_text())["overrides"] == as_overrides(
        Scenario(DEEP, samples, partial(toys.pad, mask=False)).plan(*settings).choice.settings
    )


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choice_on_the_same_devices_only(tmp_path):
    def train(steps, *more, task=None):
        JOB.launch(tmp_path, *SEARCH, "train.microbatch_size=auto", f"train.steps={steps}", *more, task=task)
        return json.loads((tmp_path / "plan.json").read_text())

    def without_estimates(config, world):
        Search._estimate_size = None
        return loop.train(config, world)

    first = train(1, "hardware.link_gb_per_s=0.001")
    assert train(2, task=without_estimates)["overrides"] == first["overrides"] and first["mesh"]["dp"] == 1
    assert train(3, "hardware.devices=1")["mesh"] == {"pp": 1, "dp": 1, "tp": 1, "zero": 0}
    assert_same(Result.read(tmp_path), train_plain(JOB, JOB.config("train.steps=3")), 1e-3)


def test_a_run_for_which_nothing_fits_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"nothing that fits 2 CPU ranks.\nThe nearest miss is pp=.* weights "):
        JOB.launch(tmp_path, *SEARCH, limit(1e5))
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.fixture
def plan_llama(tmp_path, capsys):
    def plan(*more, status=0):
        given = f"+model.config={SMALL_LLAMA}", "+model.config.vocab_size=512", "data.seq_len=2048", "hardware=rtx4090"
        given += "hardware.devices=2", "mesh=search", "train.microbatch_size=1", f"hydra.run.dir={tmp_path}"
        assert main(["plan", *given, *more]) == status
        return "".join(capsys.readouterr())

    return plan


@pytest.mark.slow
def test_the_plan_explains_itself_on_one_screen(plan_llama, tmp_path):
    lines, plan = plan_llama("train.steps=1000").splitlines(), json.loads((tmp_path / "plan.json").read_text())
    assert lines[0].startswith("It fits 2 x RTX 4090: the fullest is predicted") and len(lines) <= 36
    assert plan["fits"] and plan["hardware"]["devices"] == 2
    assert plan["tokens_per_second"] == pytest.approx(16 * 2048 / plan["step_seconds"])
    text = "\n".join(lines)
    assert re.search(rf"{plan['tokens_per_second']:,.0f} .* chosen", text) and " ".join(plan["overrides"]) in text
    assert re.search(r"pp=1 dp=1 tp=2 .*% more time, mostly (tp's collectives|smaller ops)", text)
    assert all(label in text for label in ("for 1,000 steps", "host memory", "for a checkpoint"))
    assert (tmp_path / "plan.html").read_text().count("<circle") == len(plan["search"]) > 5


@pytest.mark.slow
def test_a_refusal_gives_the_nearest_miss_and_settings_that_fit(plan_llama):
    small = "hardware.memory_gib=0.04"
    refusal = plan_llama(small, status=2)
    assert re.search(r"nearest miss is pp=\d.* optimizer state .* activations ", refusal)
    offers = re.findall("`(.*?)`", refusal.splitlines()[-1])
    assert ["amp.level=O2" in offers[0], "hardware.devices=" in offers[1], "data.seq_len=" in offers[2]] == [True] * 3
    for offer in offers:
        assert "It fits" in plan_llama(small, *offer.split())
