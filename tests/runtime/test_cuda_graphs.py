"""Each test runs on the CPU through the stand-in, and again on real CUDA where there is a GPU."""

import contextlib
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pipetrain.distributed.p2p import P2P
from pipetrain.ir.plan import assign_slots
from pipetrain.runtime import cuda_graph, cuda_graph_cache
from pipetrain.trainer import loop
from pipetrain.trainer.engine import TrainEngine
from pipetrain.utils import torch_private
from tests import graph_stand_in, toys
from tests.gpus import on_gpu
from tests.runtime import test_nf4
from tests.support import Result, Scenario, assert_same, train_plain

ON = ("cuda_graph.enabled=true", "cuda_graph.warmup_steps=1")
EIGHT = ("train.batch_size=16", "train.microbatch_size=2")


STAND_IN = pytest.param(("launch.device=cpu",), id="stand-in")
GLOO, NCCL = (on_gpu(f"launch.backend={backend}", name=backend) for backend in ("gloo", "nccl"))


@pytest.fixture(params=[STAND_IN, GLOO, NCCL])
def where(request):
    return request.param


def watched(config, world, meddle=contextlib.nullcontext):
    """Trains, and returns each rank's count of captures and replays, and of each thing that it said."""
    counts = Counter()

    def counting(owner, name):
        plain = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: counts.update([name]) or plain(*args))

    with (
        graph_stand_in.installed() if world.device.type == "cpu" else contextlib.nullcontext(),
        counting(cuda_graph, "_capture"),
        counting(cuda_graph.CapturedRegion, "replay"),
        mock.patch.object(cuda_graph_cache, "notice", lambda message: counts.update([message])),
        meddle(),
    ):
        loop.train(config, world)
    everyone = [None] * world.mesh.size()
    dist.all_gather_object(everyone, counts, group=world.control)
    return everyone


def train(job, run_dir, *overrides, meddle=contextlib.nullcontext):
    counts = job.launch(run_dir, *ON, *overrides, task=partial(watched, meddle=meddle))
    assert all(rank["replay"] > rank["_capture"] > 0 for rank in counts)
    return Result.read(run_dir), counts


def said(counts):
    return [message for rank in counts for message in rank.elements() if " " in message]


def assert_plain(result, job, *overrides):
    config = job.config(*overrides)
    assert_same(result, train_plain(job, config), 1e-3 if config.amp.kind == "fp32" else 5e-2)


@pytest.mark.parametrize("schedule", [pytest.param("1f1b", marks=pytest.mark.slow), "zb_v"])
def test_equals_plain_across_scale_changes_with_a_break_in_each_block(tmp_path, where, schedule):
    job = Scenario(partial(toys.TinyLM, layers=8), toys.tokens(80))
    settings = ("mesh.pp=4", f"pipeline.schedule={schedule}", "train.steps=5", *EIGHT, "cuda_graph.blacklist=[gelu]")
    settings += ("amp=fp16", "amp.init_scale=256", "amp.growth_interval=2")
    result, counts = train(job, tmp_path, *where, *settings)
    assert [line["loss_scale"] for line in result.metrics] == [256, 256, 512, 512, 1024]
    assert not said(counts)
    assert_plain(result, job, *settings)


def test_two_microbatches_that_share_buffers_are_caught(tmp_path, where):
    def one_slot():
        return mock.patch.object(cuda_graph_cache, "assign_slots", lambda jobs: dict.fromkeys(assign_slots(jobs), 0))

    job = Scenario(toys.TinyLM, toys.tokens(16))
    result, _ = train(job, tmp_path, *where, meddle=one_slot)
    with pytest.raises(AssertionError):
        assert_plain(result, job)


def test_messages_arrive_in_the_memory_that_graphs_read(tmp_path):
    @contextlib.contextmanager
    def compare_addresses():
        with mock.patch.object(P2P, "receive", autospec=True, side_effect=P2P.receive) as receive:
            yield
        read = {storage().data_ptr() for graph in graph_stand_in.Graph.made for storage in graph.outside if storage()}
        last_step = {call.args[1].data_ptr() for call in receive.call_args_list[-4:]}
        assert last_step and last_step <= read

    train(
        Scenario(toys.TinyLM, toys.tokens(24)), tmp_path, "launch.device=cpu", "train.steps=3", meddle=compare_addresses
    )


def test_short_batches_unweighted_microbatches_tied_weights_and_evaluation(tmp_path, where):
    counted = [1, 3, 8, 2, 0, 0, 5, 7, 4, 6, 8, 8, 2, 1]
    job = Scenario(
        partial(toys.TinyLM, tied=True), toys.tokens(43, counted=counted), eval_samples=toys.tokens(40, seed=1)
    )
    settings = ("pipeline.schedule=interleaved", "train.epochs=2", "train.eval_every=2", *EIGHT)
    result, counts = train(job, tmp_path, *where, *settings)
    assert not said(counts)
    assert_plain(result, job, *settings)


def test_zero_2_with_prepared_weights(tmp_path, where):
    job = Scenario(toys.llama, toys.tokens(32))
    settings = ("mesh.pp=1", "mesh.dp=2", "mesh.zero=2", "amp=bf16", "train.steps=4")
    result, counts = train(job, tmp_path, *where, *settings)
    assert not said(counts)
    assert_plain(result, job, *settings)


def test_graphs_run_between_overlapped_collectives_along_tp(tmp_path, where):
    job = Scenario(partial(toys.TinyLM, layers=2, vocabulary=33), toys.tokens(24, length=7))
    settings = ("mesh.pp=1", "mesh.tp=2", "train.microbatch_size=1", "train.batch_size=2", "train.steps=4")
    result, counts = train(job, tmp_path, *where, *settings)
    assert not said(counts)
    assert_plain(result, job, *settings)


@pytest.mark.slow
def test_half_precision_weights_over_an_nf4_base_compiled(tmp_path, where):
    def traced_only():  # tracing is what could lose a dequantisation, and building the C++ takes a minute
        if where != STAND_IN.values[0]:
            return contextlib.nullcontext()
        return mock.patch.object(torch_private, "inductor_compile", lambda graph, *_: graph)

    build = partial(test_nf4.adapted, num_hidden_layers=2)
    settings = ("train.steps=3", "pipeline.cost_model=profile", *test_nf4.O2)
    more = test_nf4.NF4, "compile.enabled=true"
    result, counts = train(Scenario(build, toys.tokens(24)), tmp_path, *where, *settings, *more, meddle=traced_only)
    assert not said(counts)
    assert_plain(result, Scenario(partial(test_nf4.dequantized, build), toys.tokens(24)), *settings)


def test_a_graph_adds_to_a_gradient_and_to_a_view_of_it_made_outside(tmp_path, where):
    """The blocks of a fused head add to views of the tied weight's gradient, and the embedding to all of it."""
    job = Scenario(partial(toys.TinyLM, layers=1, tied=True, vocabulary=32_768), toys.tokens(24))
    settings = ("mesh.pp=1", "train.steps=3", "cuda_graph.blacklist=[slice]")
    result, counts = train(job, tmp_path, *where, *settings)
    assert not said(counts)
    assert_plain(result, job, *settings)


class Selective(toys.TinyLM):
    """It has running statistics, a shape that depends on values, and a loss that overflows for token 0."""

    def __init__(self):
        super().__init__(layers=2)
        self.statistics = nn.BatchNorm1d(16)

    def forward(self, input_ids, labels):
        x = self.statistics(self.hidden(input_ids).transpose(1, 2)).transpose(1, 2)
        extra = x[input_ids > 15].square().sum() / 100
        return (self.score(x, labels) + extra) * torch.where((input_ids == 0).any(), torch.inf, 1.0)


def test_buffers_value_dependent_shapes_and_a_skipped_step(tmp_path, where):
    job = Scenario(Selective, toys.tokens(32))
    job.samples[18]["input_ids"][0] = 0
    result, counts = train(job, tmp_path, *where, "train.steps=4")
    assert [line["skipped"] for line in result.metrics] == [False, False, True, False]
    assert not said(counts)
    assert_plain(result, job, "train.steps=4")


def test_shapes_beyond_the_limit_run_plainly(tmp_path, where):
    job = Scenario(toys.TinyLM, toys.tokens(24, length=[5, 5, 9, 9, 7, 7, 12, 12]), partial(toys.pad, mask=False))
    settings = ("mesh.pp=1", "train.steps=3", "cuda_graph.max_shapes=3")
    result, counts = train(job, tmp_path, *where, *settings)
    assert (counts[0]["_capture"], counts[0]["replay"]) == (3 * 2, 3 * 2 * 2)  # shapes, jobs and steps
    assert ["max_shapes=3" in message for message in said(counts)] == [True]
    assert_plain(result, job, *settings)


def test_moved_inputs_are_copied_in_with_one_warning(tmp_path, where):
    plain_step = TrainEngine.step

    def step(training, number, *arguments):
        resident = training.store.resident
        if number == 3:
            resident["buffer:statistics.running_mean"] = moved = resident["buffer:statistics.running_mean"].clone()
            training.store.tensors["statistics.running_mean"] = moved
        return plain_step(training, number, *arguments)

    job, settings = Scenario(Selective, toys.tokens(32)), ("mesh.pp=1", "train.steps=4")
    result, counts = train(
        job, tmp_path, *where, *settings, meddle=partial(mock.patch.object, TrainEngine, "step", step)
    )
    assert ["running_mean has moved" in message for message in said(counts)] == [True]
    assert_plain(result, job, *settings)


def test_dropout_recomputation_and_resume_give_the_bits_of_a_run_without_graphs(tmp_path, where):
    job = Scenario(partial(toys.TinyLM, dropout=0.5), toys.tokens(8))
    settings = (*where, "pipeline.recompute=full", "pipeline.schedule=zb_h1")
    without = job.train(tmp_path / "off", *settings, "train.steps=6")
    train(job, tmp_path / "on", *settings, "train.steps=3")
    resumed, _ = train(job, tmp_path / "on", *settings, "train.steps=6")
    assert [line["loss"] for line in resumed.metrics] == [line["loss"] for line in without.metrics]
    assert all(torch.equal(resumed.weights[name], weight) for name, weight in without.weights.items())


@pytest.mark.slow
def test_compiled_regions(tmp_path, where):
    job, settings = Scenario(toys.TinyLM, toys.tokens(24)), ("train.steps=3", "compile.enabled=true")
    result, _ = train(job, tmp_path, *where, *settings)
    assert_plain(result, job, *settings)


@pytest.mark.parametrize("device", [on_gpu("mesh.pp=1", name="one-rank"), NCCL])
def test_a_steady_step_waits_for_the_device_once(tmp_path, device):
    plain_step = TrainEngine.step

    def step(training, number, *arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            outcome = plain_step(training, number, *arguments)
            torch.cuda.set_sync_debug_mode("default")
        waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
        assert number < 4 or len(waits) == 1, [(wait.filename, wait.lineno) for wait in waits]
        return outcome

    meddle = partial(mock.patch.object, TrainEngine, "step", step)
    train(Scenario(toys.llama, toys.tokens(40)), tmp_path, *device, "train.steps=5", "optim=adamw", meddle=meddle)


def test_without_cuda_it_says_once_that_graphs_are_off(tmp_path, capfd):
    job = Scenario(toys.TinyLM, toys.tokens(16))
    result = job.train(tmp_path, *ON, "launch.device=cpu")
    assert capfd.readouterr().err.count("CUDA graphs are off") == 1
    assert_plain(result, job)
