"""The plans of eager stages: the probe, costs and memory, notes, refusals, and the search."""

import dataclasses
import json
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.config.search import as_overrides
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.ir.plan import Role
from pipetrain.report.plan_json import render_json
from pipetrain.schedule import predict
from pipetrain.trainer.build import plan_job
from pipetrain.trainer.preview import preview
from pipetrain.trainer.remedies import fitting_settings
from pipetrain.utils.errors import RefusedError
from tests import support
from tests.eager.jobs import Trained
from tests.support import Scenario

EAGER, CPU = "pipeline.capture=eager", torch.device("cpu")


def plain(net, h):
    for block in net.blocks:
        h = h + block(h)
    return h


def branches(net, h):
    return plain(net, h if h.sum() > 0 else -h)  # here


def counts(net, h):
    net.calls = getattr(net, "calls", 0) + 1
    return plain(net, h / net.calls)


class Net(nn.Module):
    def __init__(self, body=plain, width=8, depth=4, classes=4, norm=nn.Identity):
        super().__init__()
        self.body, self.stem = body, nn.Linear(8, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), norm(width))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, classes)

    def forward(self, x, labels):
        return functional.cross_entropy(self.head(self.body(self, self.stem(x))).mean(1), labels)


def job(*args, tokens=8, **kwargs):
    draws = torch.Generator().manual_seed(0)
    rows = [{"x": torch.randn(tokens, 8, generator=draws), "labels": torch.tensor(at % 4)} for at in range(24)]
    return Scenario(partial(Net, *args, **kwargs), rows)


def require(condition):
    """An `assert` here would make all of pytest's objects part of the model's state, which is slow to watch."""
    if not condition:
        raise ValueError("the model's own check has failed")


def peak(plan):
    return max(predict(plan).peak_bytes)


def test_a_large_model_is_planned_without_its_weights(monkeypatch):
    def routes(net, h):
        for block in net.blocks:
            share, choice = h[..., :4].softmax(-1).max(-1)
            require(0 <= int(choice.min()) <= int(choice.max()) < 4)
            h = h + block(h) * share[choice >= 0].view(*h.shape[:2], 1)
        return h

    monkeypatch.setattr("pipetrain.models.model._value", lambda _: pytest.fail("a weight was read"))
    plan = job(routes, width=32768, tokens=4096).plan(EAGER)
    assert sum(stage.parameter_count for stage in plan.stages) > 3e10
    # Of 2 x 4096 tokens, a block stores its input, two of 4 times the width, and the result that it scales.
    assert sum(stage.cost.activation_bytes for stage in plan.stages) == pytest.approx(41 * 2**30, rel=0.02)


def test_real_weights_are_read_if_made_up_values_fail(monkeypatch):
    def checks(net, h):
        require(net.blocks[0][3].weight.eq(1).all())
        return plain(net, h)

    monkeypatch.setattr("pipetrain.compiler.eager.lent_values._READ_ELEMENTS", 0)
    assert len(job(checks, norm=nn.LayerNorm).plan(EAGER).stages) == 2


def test_a_loop_on_made_up_values_ends(monkeypatch):
    def waits(net, h):
        while net.blocks[0][3].weight[0] != 1:
            pass
        return plain(net, h)

    monkeypatch.setattr("pipetrain.compiler.eager.lent_values._READ_ELEMENTS", 0)
    monkeypatch.setattr("pipetrain.compiler.eager.units._MOST_READS", (10, 0))
    assert len(job(waits, norm=nn.LayerNorm).plan(EAGER).stages) == 2


def test_a_change_to_a_parameter_is_refused_before_training():
    def shrinks(net, h):
        net.head.weight.data.mul_(0.9)
        return plain(net, h)

    with pytest.raises(RefusedError, match=r"mul_\(0.9\)`\) changes a parameter"):
        job(shrinks).plan(EAGER)


@pytest.mark.parametrize("name", ["bias", "code"])
def test_a_new_parameter_is_refused_before_training(name):
    def assigns(net, h):
        setattr(net.head, name, nn.Parameter(torch.ones(4)))
        return plain(net, h)

    with pytest.raises(RefusedError, match=f"sets head.{name} to a new parameter"):
        job(assigns).plan(EAGER)


def test_only_the_first_call_must_succeed():
    def fails(after, net, h):
        h = counts(net, h)
        return h if net.calls <= after else h[100]

    assert len(job(partial(fails, 2)).plan(EAGER).stages) == 2
    with pytest.raises(RefusedError, match=r"h\[100\]`\) failed: IndexError"):
        job(partial(fails, 0)).plan(EAGER, "mesh.dp=2")


def test_the_cut_accounts_for_a_large_head():
    plan = job(width=32, classes=8192, tokens=64).plan(EAGER)
    assert set(plan.stages[1].parameters) == {"head.weight", "head.bias"}


def test_memory_is_planned_for_the_largest_microbatch():
    short, long = job(), job(tokens=64)
    mixed = dataclasses.replace(short, samples=[*short.samples[:13], long.samples[0], *short.samples[13:]])
    sizes = [peak(each.plan(EAGER, "mesh.pp=1", "train.microbatch_size=1")) for each in (short, mixed, long)]
    assert sizes[0] < sizes[1] == pytest.approx(sizes[2], rel=0.02)


def test_auto_recomputes_the_fewest_blocks_that_fit():
    scenario = job(width=16, depth=8, tokens=512)
    none, full = (scenario.plan(EAGER, f"pipeline.recompute={mode}") for mode in ("none", "full"))
    limit = (peak(none) + 2 * peak(full)) / 3
    auto = scenario.plan(EAGER, "pipeline.recompute=auto", f"hardware.memory_gib={limit / 2**30}")
    assert peak(full) < peak(auto) <= limit < peak(none)
    assert predict(none).step_seconds < predict(auto).step_seconds < predict(full).step_seconds
    assert any(re.match(r"pipeline.recompute=auto recomputes \d of \d blocks on stage 0", at) for at in auto.notes)


def test_the_plan_names_the_line_once_and_lists_ops_by_role():
    plan = job(branches).plan("pipeline.split=[blocks.1]", "cuda_graph.enabled=true", "pipeline.cost_model=profile")
    document = json.loads(render_json(plan, predict(plan)))
    assert [note.partition(" ")[0] for note in plan.notes] == [
        "The",
        "pipeline.cost_model=profile",
        "cuda_graph.enabled:",
    ]
    assert re.search(r"eager stages, because .*# here`\).*no tensor parallelism", plan.notes[0])
    assert {name.rpartition(".")[0] for name in plan.stages[0].parameters} == {"stem", "blocks.0.0", "blocks.0.2"}
    assert all({op["role"] for op in stage["ops"]} == set(Role) for stage in document["stages"])


def test_tensor_parallelism_is_refused_with_the_pipeline_of_the_same_ranks():
    with pytest.raises(RefusedError, match=r"(?s)# here`\).*tensor parallelism. Set mesh.tp=1 mesh.pp=4\."):
        job(branches).plan("mesh.tp=2")


SEARCH = "mesh.search=true", "mesh.pp=auto", "hardware.devices=4"


def test_a_search_gives_settings_that_reproduce_its_plan():
    scenario = job(branches)
    found = scenario.plan(*SEARCH, "train.microbatch_size=auto")
    assert all(trial.candidate.tp == 1 and trial.candidate.zero < 3 for trial in found.search.trials)
    assert {trial.candidate.dp for trial in found.search.trials} == {1, 2, 4}
    again = scenario.plan(EAGER, *as_overrides(found.choice.settings))
    assert (again.stages, again.jobs) == (found.stages, found.jobs)


def test_a_search_keeps_a_counter_on_one_replica():
    found = job(counts).plan(EAGER, *SEARCH)
    assert {trial.candidate.dp for trial in found.search.trials} == {1}
    assert "mesh.dp above 1 would change the result" in found.search.notes[0]


def test_remedies_offer_only_what_eager_stages_take():
    scenario, mesh = job(width=64), ("mesh.pp=1", "mesh.dp=4", "optim=adamw")
    limit = 0.99 * peak(scenario.plan(EAGER, *mesh, "mesh.zero=1"))
    config = scenario.config(EAGER, *mesh, "data.prefetch=false", f"hardware.memory_gib={limit / 2**30}")
    sentence = fitting_settings(config, *preview(config), CPU)
    assert "predicted to fit" in sentence
    assert "mesh.zero=3" not in sentence


def _plans_of_all_ranks(config, world):
    plan = plan_job(config, world.mesh, world.device, world)[2].compiled.plan
    return all_gather_json(repr((plan.stages, plan.jobs)), world.control)


@pytest.mark.slow
def test_ranks_that_see_other_paths_make_one_plan(tmp_path):
    def by_rank(net, h):
        return net.blocks[torch.distributed.get_rank()](h)

    first, second = job(by_rank).launch(tmp_path, EAGER, task=_plans_of_all_ranks)
    assert first == second


def late_blocks(net, h):
    """The planner sees only the first block."""
    net.calls = getattr(net, "calls", 0) + 1
    for index, block in enumerate(net.blocks):
        if index == 0 or (net.calls > 14 and (net.calls + index) % 3):
            h = h + block(h)
    return h


def late_depth(net, h):
    net.calls = getattr(net, "calls", 0) + 1
    for block in net.blocks[: 1 if net.calls < 14 else net.calls % 5]:
        h = h + block(h)
        h = h * net.head(h).sigmoid().mean()
    return h


@pytest.mark.slow
def test_blocks_that_planning_never_reached_are_trained(tmp_path):
    jobs = {body.__name__: (job(body, norm=nn.BatchNorm1d),) for body in (late_blocks, late_depth)}
    jobs["recomputed"] = job(late_blocks), "pipeline.recompute=full"
    trained = Trained(tmp_path, jobs, EAGER, "mesh.pp=3", "train.steps=6")
    for name in jobs:
        trained.assert_equals_plain(name)


@pytest.mark.slow
def test_a_searched_plan_trains(tmp_path):
    scenario, overrides = job(branches), ("mesh.search=true", "mesh.pp=auto", "hardware.devices=2")
    support.assert_same(scenario.train(tmp_path, *overrides), support.train_plain(scenario, scenario.config()), 1e-3)
