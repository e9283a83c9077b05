"""All ranks skip or step together, and hold one scale."""

import copy

import pytest
import torch
import torch.distributed as dist

from pipetrain.config.schema import AmpConfig
from pipetrain.runtime.scaler import Scaler
from pipetrain.utils.errors import RunError
from tests.support import Scenario, assert_equals_plain
from tests.toys import TinyLM, tokens


class Spiking(TinyLM):
    """Makes one block's weight gradient infinite, and nothing else, when the batch's `spike` names it."""

    def forward(self, input_ids, labels, spike):
        x = self.embed(input_ids)
        for index, block in enumerate(self.blocks):
            weight = block.norm.bias * 1
            weight.register_hook(lambda gradient, index=index: gradient / (spike != index).all())
            x = block(x + weight)
        return self.score(x, labels)


def spiked(spikes):
    return [
        sample | {"spike": torch.tensor(spikes[index // 2])} for index, sample in enumerate(tokens(2 * len(spikes)))
    ]


def watch_steps(config, world):
    """For each rank and step: whether it skipped, whether its state changed, and its next scale."""
    from pipetrain.trainer.engine import TrainEngine

    training = TrainEngine(config, world)
    training.start_afresh()

    def state():
        shards = dict(training.store.weight_shards() + training.optimizer.state_shards())
        return {name: shard.data.tolist() for name, shard in shards.items()}

    seen = []
    for step, batch in zip(range(1, config.train.steps + 1), training.loader):
        before = copy.deepcopy(state())
        skipped = training.step(step, batch, 0.01).skipped
        seen.append((skipped, state() != before, training.stepper.scaler.scale))
    everyone = [None] * world.mesh.size()
    dist.all_gather_object(everyone, seen)
    return everyone


def test_an_overflow_in_each_stage_in_turn(tmp_path):
    overrides = "mesh.pp=4", "pipeline.split=[blocks.1,blocks.2,blocks.3]", "train.batch_size=2", "train.steps=7"
    overrides += "amp=fp16", "amp.init_scale=1024", "amp.growth_interval=2", "optim=adamw"
    everyone = Scenario(Spiking, spiked([-1, 0, 1, 2, 3, -1, -1])).launch(tmp_path, *overrides, task=watch_steps)
    skips = [(True, False, scale) for scale in (512, 256, 128, 64)]
    assert everyone == [[(False, True, 1024), *skips, (False, True, 64), (False, True, 128)]] * 4


def test_a_gradient_that_is_not_finite_skips_an_fp32_step(tmp_path):
    ours = assert_equals_plain(tmp_path, Spiking, spiked([-1, 3, -1]), "train.batch_size=2", "train.steps=3")
    assert (ours.metrics[1]["skipped"], ours.metrics[1]["grad_norm"]) == (True, None)


@pytest.mark.parametrize("amp", [["amp=fp32"], ["amp=fp16", "amp.init_scale=4"]])
def test_lasting_overflow_names_the_stage_and_parameter(tmp_path, amp):
    with pytest.raises(RunError, match=r"stage 1, at blocks\.2\.norm\.bias"):
        Scenario(Spiking, spiked([2])).train(tmp_path, *amp, "pipeline.split=[blocks.2]", "train.steps=20")


def test_hysteresis_and_the_least_scale():
    amp = AmpConfig("fp16", init_scale=8, growth_interval=2, hysteresis=2, min_scale=2)
    scaler, scales = Scaler.start(amp), []
    for overflowed in (True, True, True, True, False, False, True):
        scaler.update(amp, overflowed)
        scales.append(scaler.scale)
    assert scales == [8, 4, 2, 2, 2, 4, 4]
