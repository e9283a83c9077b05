"""Plans for real models, run on real ranks."""

from functools import partial

import pytest
import torch

from pipetrain.data.loader import Position
from pipetrain.schedule import predict
from pipetrain.training import Training
from tests.planner.memory import each
from tests.support import Job, assert_equals_plain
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
    job = Job(partial(TinyLM, layers=2, width=32), tokens(64, length=2048))

    def peaks(schedule, microbatches, steps):
        settings = (f"pipeline.schedule={schedule}", f"train.batch_size={microbatches}", f"train.steps={steps}")
        settings += ("data.prefetch=false",)  # the batches loaded ahead do grow with the step
        result = job.train(tmp_path / f"{schedule}{microbatches}", *settings, "train.microbatch_size=1")
        return [line["peak_memory_bytes"] for line in result.metrics]

    few, many, growing = peaks("1f1b", 4, 3), peaks("1f1b", 64, 3), peaks("gpipe", 64, 1)
    sixty_microbatches = growing[0] - few[0]
    assert sixty_microbatches > 80 * 2**20
    assert max(many) - min(few) < 0.1 * sixty_microbatches


def test_a_vocabulary_head_gets_a_stage_almost_to_itself(tmp_path):
    model = partial(TinyLM, layers=8, width=32, vocabulary=8192)
    plan = Job(model, tokens(length=64)).plan()
    assert not any(name.startswith("blocks.6") for name in plan.stages[1].parameters)
    halved = Job(model, tokens(length=64)).plan("pipeline.split=[blocks.4]")
    assert predict(plan).step_seconds < 0.95 * predict(halved).step_seconds
    assert_equals_plain(tmp_path, model, tokens(length=64))


def gradient_at_sends(config, world):
    """At each of rank 1's sends in a step, whether the head has a gradient yet."""
    training, seen = Training(config, world), []
    training.start_afresh()
    batch, gradient = next(training.batches(Position())), training.store.resident.get("gradient:head.weight")
    send = training.runner._links.send
    if world.rank == 1:
        training.runner._links.send = lambda *arguments: (seen.append(bool(gradient.any())), send(*arguments))
    training.step(1, batch, 0.1)
    everyone = [None] * world.mesh.size
    torch.distributed.all_gather_object(everyone, seen)
    return everyone[1]


def test_a_backward_job_sends_before_it_computes_weight_gradients(tmp_path):
    job, split = Job(TinyLM, tokens()), "pipeline.split=[blocks.2]"
    settings = [[split], [split, "pipeline.disabled_passes=[early_send]"], [split, "pipeline.recompute=full"]]
    configs = [job.config(*overrides) for overrides in settings]
    early, late, recomputed = job.launch(tmp_path, task=partial(each, gradient_at_sends, configs))
    assert early == [False, True, True, True] and late == recomputed == [True] * 4
    first, last = (stage.cost for stage in job.plan(split).stages)
    assert last.sends_early and not first.sends_early
    assert predict(job.plan(*settings[0])).step_seconds < predict(job.plan(*settings[1])).step_seconds
