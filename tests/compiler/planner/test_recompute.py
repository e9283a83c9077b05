from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

from pipetrain import load_config
from pipetrain.compiler.capture.capture import capture
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import origin
from pipetrain.trainer.build import build_objective
from pipetrain.trainer.engine import TrainEngine
from tests import toys
from tests.compiler.memory import each, weigh
from tests.support import Scenario, assert_equals_plain

MODES = ("none", "selective", "full")


def two_steps(config, world):
    training = TrainEngine(config, world)
    training.start_afresh()
    batches = training.loader
    outcomes = [training.step(step, next(batches), 0.1) for step in (1, 2)]
    weights = [None] * world.mesh.size()
    torch.distributed.all_gather_object(weights, {name: at.clone() for name, at in training.store.tensors.items()})
    backward_ops = sum(op.role != "forward" for stage in training.plan.stages for op in stage.ops)
    return [(outcome.loss, outcome.grad_norm) for outcome in outcomes], weights, backward_ops


def assert_changes_nothing(run_dir, job, *settings, mesh=()):
    configs = [
        job.config(*mesh, *setting.split(), f"pipeline.recompute={mode}") for setting in settings for mode in MODES
    ]
    results = job.launch(run_dir, *mesh, task=partial(each, two_steps, configs))
    for first in range(0, len(results), len(MODES)):
        (figures, weights, ops), *others = results[first : first + len(MODES)]
        for other_figures, other_weights, _ in others:
            assert other_figures == figures
            torch.testing.assert_close(other_weights, weights, rtol=0, atol=0)
        assert ops < others[0][2] < others[1][2]


def test_dropout_and_changing_lengths_give_the_same_bits_under_any_schedule(tmp_path):
    model = partial(toys.TinyLM, layers=2, tied=True, dropout=0.5)
    job = Scenario(model, toys.tokens(length=[5, 3, 9, 7]), partial(toys.pad, mask=0))
    assert_changes_nothing(tmp_path, job, "pipeline.schedule=1f1b", "pipeline.schedule=zb_v amp=bf16")


def test_attention_with_dropout_gives_the_same_bits(tmp_path):
    job = Scenario(partial(toys.llama, num_hidden_layers=1, attention_dropout=0.5), toys.tokens())
    assert_changes_nothing(tmp_path, job, "pipeline.schedule=zb_h1")


def test_tensor_parallel_ranks_give_the_same_bits(tmp_path):
    job = Scenario(partial(toys.TinyLM, layers=2), toys.tokens())
    assert_changes_nothing(tmp_path, job, "", mesh=("mesh.pp=1", "mesh.tp=2"))


class Stateful(nn.Module):
    """Reads a buffer that it then changes, keeps running statistics, and picks rows by their values."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(3)))
        self.head = nn.Linear(8, 4)
        self.register_buffer("gain", torch.ones(8))

    def forward(self, x, labels):
        x = self.blocks(x)
        x = (x * (self.gain + 1)).sin()
        self.gain.mul_(0.8)
        return functional.cross_entropy(self.head(x), labels) + x[x > 0].exp().sum() / 10


def test_buffers_change_once_for_each_microbatch(tmp_path):
    settings = "pipeline.recompute=full", "train.steps=3", "train.batch_size=16", "train.microbatch_size=4"
    result = assert_equals_plain(tmp_path, Stateful, toys.vectors(48), *settings)
    assert [int(result.weights[f"blocks.{block}.1.num_batches_tracked"]) for block in range(3)] == [12] * 3


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted():
    model = toys.TinyLM().requires_grad_(False)
    for block in model.blocks:
        block.up = Adapted(block.up)
    return model


def test_adapters_train_behind_a_frozen_embedding(tmp_path):
    result = assert_equals_plain(tmp_path, adapted, toys.tokens(), "pipeline.recompute=full")
    changed = {name for name, weight in result.weights.items() if not torch.equal(weight, result.start[name])}
    assert changed == {name for name, parameter in adapted().named_parameters() if parameter.requires_grad}


@pytest.mark.slow
def test_live_memory_falls_as_the_plan_says_and_time_rises(tmp_path):
    job = Scenario(partial(toys.TinyLM, layers=12, width=32), toys.tokens(length=1024))
    settings = "pipeline.split=[blocks.6]", "pipeline.disabled_passes=[cheap_recompute]"
    configs = [job.config(f"pipeline.recompute={mode}", *settings) for mode in MODES]
    results = job.launch(tmp_path, task=partial(each, weigh, configs))
    for predicted, measured, _ in (rank for ranks in results for rank in ranks):
        assert predicted == pytest.approx(measured, rel=0.1)
    none, selective, full = (ranks[0].measured for ranks in results)
    assert full < 0.5 * none and full < selective < 0.8 * none

    costs = [job.plan(f"pipeline.recompute={mode}").stages[0].cost for mode in MODES]
    assert costs[0].backward_input < costs[1].backward_input < costs[2].backward_input


class Parts(nn.Module):
    """Its parts one after another, or side by side."""

    def __init__(self, parallel=False, **parts):
        super().__init__()
        self.parallel = parallel
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        for part in self.children():
            members = list(part.children()) if isinstance(part, nn.ModuleList | nn.ModuleDict) else [part]
            x = sum(member(x) for member in members) if self.parallel else nn.Sequential(*members)(x)
        return x


class Layer(Parts):
    def __init__(self, **parts):
        super().__init__(up=nn.Linear(8, 64), act=nn.Tanh(), down=nn.Linear(64, 8), **parts)


def layers(count, kind=nn.ModuleList):
    made = [Layer() for _ in range(count)]
    return kind(*made) if kind is nn.Sequential else kind(made)


def with_experts():
    return Layer(mixture=Parts(parallel=True, experts=layers(4)))


TREES = {
    "gpt2.h.0 gpt2.h.1": lambda: Parts(gpt2=Parts(h=layers(2))),
    "block1 block2": lambda: Parts(block1=Layer(), block2=Layer()),
    "t5.encoder.at.0 t5.encoder.at.1 t5.decoder.at.0 t5.decoder.at.1": lambda: Parts(
        t5=Parts(encoder=Parts(at=layers(2)), decoder=Parts(at=layers(2)))
    ),
    "0.0 0.1 1.0 1.1 2.0 2.1": lambda: nn.Sequential(*(layers(2, nn.Sequential) for _ in range(3))),
    "named.low named.high": lambda: Parts(named=nn.ModuleDict({"low": Layer(), "high": Layer()})),
    "at.0 at.1": lambda: Parts(at=nn.ModuleList([with_experts(), with_experts()])),
}


@pytest.mark.parametrize("expected", TREES)
def test_blocks_follow_the_module_tree(expected):
    config, device = load_config(["loss._target_=torch.nn.CrossEntropyLoss"]), torch.device("cpu")
    batch = FlatBatch.of(default_collate(toys.vectors(2)), 2)
    step = capture(build_objective(TREES[expected](), config, device), batch, device, training=True)
    assert {origin(node).block for node in step.ops()} - {""} == set(expected.split())
