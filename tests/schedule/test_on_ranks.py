"""Plans for real models, run on real ranks."""

import mmap
from functools import partial

import pytest
import torch

from pipetrain.schedule import predict
from pipetrain.trainer.engine import TrainEngine
from tests.compiler.memory import each, weigh
from tests.support import Scenario, assert_equals_plain
from tests.toys import TinyLM, tokens


class Revisiting(TinyLM):
    """Two weights that several stages share: the embedding, and a block that runs first and last."""

    def __init__(self):
        super().__init__(tied=True)

    def forward(self, input_ids, labels):
        return self.score(self.blocks[0](self.hidden(input_ids)), labels)


@pytest.mark.parametrize(("schedule", "ranks"), [("1f1b", 3), ("interleaved", 2)])
def test_two_shared_weights_are_summed_in_one_order(tmp_path, schedule, ranks):
    settings = (f"pipeline.schedule={schedule}", f"mesh.pp={ranks}", "launch.blocking=true", "mesh.bucket_mb=0.001")
    assert_equals_plain(tmp_path, Revisiting, tokens(), *settings, "train.batch_size=6")


def test_memory_grows_with_the_microbatch_count_under_gpipe_but_not_under_1f1b(tmp_path):
    job = Scenario(partial(TinyLM, layers=2, width=32), tokens(32, length=128))
    common = "pipeline.split=[blocks.1]", "train.microbatch_size=1"
    cases = [("1f1b", 4), ("1f1b", 32), ("gpipe", 32)]
    configs = [job.config(*common, f"pipeline.schedule={name}", f"train.batch_size={count}") for name, count in cases]
    message, sample = 128 * 32 * 4, 2 * 128 * 8
    for few, many, growing in zip(*job.launch(tmp_path, task=partial(each, weigh, configs))):
        assert growing.measured - few.measured > 28 * 4 * message
        assert many.measured - few.measured - 28 * sample < message
        assert 0 < many.messages <= 4  # sockets keep four, and a direct link fewer


class Spike:
    """A logger, so it runs between steps."""

    def log(self, step, values):
        if step == 1:
            with mmap.mmap(-1, 2**27, flags=mmap.MAP_PRIVATE) as fresh:  # the heap might have resident pages to spare
                fresh[:: mmap.PAGESIZE] = bytes(2**27 // mmap.PAGESIZE)


def test_the_metrics_show_a_passing_peak_in_resident_memory(tmp_path):
    job = Scenario(partial(TinyLM, layers=1), tokens())
    before, after = job.train(tmp_path, "mesh.pp=1", f"log.loggers=[{{_target_:{__name__}.Spike}}]").metrics
    assert 2**26 < after["peak_memory_bytes"] - before["peak_memory_bytes"] < 2**28


def test_a_vocabulary_head_gets_a_stage_almost_to_itself(tmp_path):
    model = partial(TinyLM, layers=8, width=32, vocabulary=8192)
    plan = Scenario(model, tokens(length=64)).plan()
    assert not any(name.startswith("blocks.6") for name in plan.stages[1].parameters)
    halved = Scenario(model, tokens(length=64)).plan("pipeline.split=[blocks.4]")
    assert predict(plan).step_seconds < 0.95 * predict(halved).step_seconds
    assert_equals_plain(tmp_path, model, tokens(length=64))


def gradient_at_sends(config, world):
    """At each of rank 1's sends in a step, whether the head has a gradient yet."""
    training, seen = TrainEngine(config, world), []
    training.start_afresh()
    batch, gradient = next(training.loader), training.store.resident.get("gradient:head.weight")
    send = training.runner._p2p.send
    if world.rank == 1:
        training.runner._p2p.send = lambda *arguments: (seen.append(bool(gradient.any())), send(*arguments))
    training.step(1, batch, 0.1)
    everyone = [None] * world.mesh.size()
    torch.distributed.all_gather_object(everyone, seen)
    return everyone[1]


def test_a_backward_job_sends_before_it_computes_weight_gradients(tmp_path):
    job, split = Scenario(TinyLM, tokens()), "pipeline.split=[blocks.2]"
    settings = [[split], [split, "pipeline.disabled_passes=[early_send]"], [split, "pipeline.recompute=full"]]
    configs = [job.config(*overrides) for overrides in settings]
    early, late, recomputed = job.launch(tmp_path, task=partial(each, gradient_at_sends, configs))
    assert early == [False, True, True, True] and late == recomputed == [True] * 4
    first, last = (stage.cost for stage in job.plan(split).stages)
    assert last.sends_early and not first.sends_early
    assert predict(job.plan(*settings[0])).step_seconds < predict(job.plan(*settings[1])).step_seconds
