"""A plan's memory is that of the run's largest microbatch, with its own optimizer's state."""

from functools import partial

import pytest
import torch

from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.compile import plan
from pipetrain.compiler.variant_cache import VariantCache
from pipetrain.distributed.devices import resolve_mesh
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import Mesh
from pipetrain.schedule import predict
from pipetrain.trainer.build import build_objective, plan_job, plan_settings
from tests import support, toys
from tests.compiler.parallel.packing.packed import Own, pad
from tests.compiler.parallel.packing.packed import rows as padded_rows
from tests.support import Scenario


def rows(length):
    return FlatBatch.of(toys.pad(toys.tokens(2, length=length), mask=False), 2)


def variants(first, largest=None):
    config, device = Scenario(toys.TinyLM, []).config("pipeline.split=[blocks.1]"), torch.device("cpu")
    capture = Capturer(build_objective(toys.TinyLM(layers=2), config, device), device)
    graph, larger = capture(rows(first), True), largest and capture(rows(largest), True)
    return VariantCache(plan(graph, Hardware("cpu"), Mesh({"pp": 2}), plan_settings(config, 2.0), larger), capture)


def test_memory_is_the_largest_microbatchs_and_all_else_the_firsts():
    caches = variants(4), variants(4, 300), variants(300)
    short, uneven, long = (cache.compiled for cache in caches)
    for few, ours, wanted in zip(*(predict(at.plan).memory for at in (short, uneven, long))):
        assert 10 * few.activations < wanted.activations
        assert 0.95 < ours.activations / wanted.activations < 1.05 and 0.95 < ours.total / wanted.total < 1.05
    assert uneven.plan.jobs == short.plan.jobs
    assert [stage.ops for stage in uneven.plan.stages] == [stage.ops for stage in short.plan.stages]
    assert predict(uneven.plan).step_seconds == predict(short.plan).step_seconds

    caches[1].bind(rows(77).batch, 2, 0, training=True)
    assert (caches[0].planned, caches[1].planned) == (1, 2)


def planned(lengths, *overrides, build=Own, collate=pad):
    job = Scenario(build, padded_rows(lengths), collate)
    sizes = "train.batch_size=2", "train.microbatch_size=2", "data.shuffle=false"
    config = job.config("mesh.pp=2", "pipeline.split=[outputs.0]", *sizes, *overrides)
    support._GIVEN.update(job.objects())
    return plan_job(config, resolve_mesh(config), torch.device("cpu"))[2]


@pytest.mark.parametrize("packing", [False, True])
def test_where_lengths_vary_one_graph_serves_all_and_has_room_for_the_largest(packing):
    uneven = planned([3, 5, 7, 9, 11, 13, 60, 8, 17, 4], f"data.packing={packing}")
    longest = planned([60, 60], f"data.packing={packing}")
    for lengths in ([5, 3], [60, 60], [9, 20]):
        uneven.bind(pad(padded_rows(lengths)), 2, 0, training=True)
    assert uneven.planned == 1
    ours, wanted = (predict(at.compiled.plan) for at in (uneven, longest))
    for own, other in zip(ours.memory, wanted.memory):
        assert own.activations == pytest.approx(other.activations, rel=0.05)
    assert ours.step_seconds < wanted.step_seconds


class WithContext(Own):
    def forward(self, context, **batch):
        return super().forward(**batch) + self.embed(context).tanh().square().mean()


def test_the_largest_gets_a_graph_of_its_own_where_a_pass_takes_two_lengths_for_one():
    def collate(samples):  # only in the first microbatch is the context as long as the rows
        batch = pad(samples)
        length = batch["input_ids"].shape[1]
        return batch | {"context": torch.ones(2, 5 if length == 5 else 40 * length, dtype=torch.long)}

    uneven, longest = (
        planned(lengths, "data.packing=true", "train.loss_weight=samples", build=WithContext, collate=collate)
        for lengths in ([3, 5, 7, 9, 11, 13, 60, 8, 17, 4], [60, 60])
    )
    ours, wanted = (sum(stage.cost.activation_bytes for stage in at.compiled.plan.stages) for at in (uneven, longest))
    assert uneven.planned == 2 and ours == pytest.approx(wanted, rel=0.05)


def test_where_most_microbatches_have_the_firsts_shapes_its_graph_is_for_exactly_those():
    first, largest = planned([8, 3] * 4 + [20, 5]).compiled.variants
    assert not first.guard.step.sizes and largest.guard.step.sizes


@pytest.mark.parametrize(
    ("settings", "tensors"),
    [
        ("optim=adamw", 2),
        ("optim=adamw +optim.amsgrad=true", 3),
        ("optim._target_=torch.optim.SGD", 0),
        ("optim._target_=torch.optim.RMSprop +optim.centered=true +optim.momentum=0.9", 3),
        ("optim._target_=torch.optim.Adafactor", 0.01),
        ("optim._target_=tests.optim.optimizers.Lookahead", 2),
    ],
)
def test_the_optimizers_state_is_priced_as_it_is(settings, tensors):
    (stage,) = Scenario(partial(toys.TinyLM, layers=1), toys.tokens()).plan("mesh.pp=1", *settings.split()).stages
    assert stage.memory.optimizer == pytest.approx(tensors * stage.memory.gradients, abs=1)
