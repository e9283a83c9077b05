"""Cuts and recomputation under a memory limit, and what a job that cannot fit is told."""

import re
from functools import partial
from unittest import mock

import pytest
import torch

from pipetrain.cli.main import main
from pipetrain.report.memory import fits
from pipetrain.schedule import predict
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.hardware import check_precision, resolve_hardware
from pipetrain.utils.errors import RefusedError, RunError
from tests import toys
from tests.compiler.memory import weigh
from tests.support import Scenario, assert_equals_plain

DEEP = partial(toys.TinyLM, layers=8, width=32)
JOB, MESH = Scenario(DEEP, toys.tokens(length=256)), ("mesh.pp=3", "train.batch_size=16")
AUTO = "pipeline.recompute=auto"


def peak(plan):
    return max(predict(plan).peak_bytes)


def limit(size):
    return f"hardware.memory_gib={size / 2**30}"


def recomputed(plan):
    """For each stage, the matmuls that its backward runs beyond the gradients'."""
    return [sum(op.name == "addmm" and op.role != "forward" for op in stage.ops) for stage in plan.stages]


@pytest.mark.parametrize("schedule", ["1f1b", pytest.param("zb_h1", marks=pytest.mark.slow)])
def test_automatic_cuts_fit_wherever_cuts_between_blocks_do(schedule):
    settings = *MESH, f"pipeline.schedule={schedule}"
    splits = [(1, 3), (1, 4), (2, 4), (2, 5), (3, 6)]
    least = min(peak(JOB.plan(*settings, f"pipeline.split=[blocks.{a},blocks.{b}]")) for a, b in splits)
    free, bound = JOB.plan(*settings), JOB.plan(*settings, limit(least))
    assert peak(bound) <= least and recomputed(bound) == [0] * 3
    assert peak(free) <= least or any("cuts are moved" in note for note in bound.notes)
    assert JOB.plan(*settings, limit(peak(free))).stages == free.stages


@pytest.mark.slow
def test_auto_recomputes_more_as_memory_shrinks_and_most_on_the_first_stage():
    settings = *MESH, "pipeline.split=[blocks.3,blocks.6]"
    none, full = (peak(JOB.plan(*settings, f"pipeline.recompute={mode}")) for mode in ("none", "full"))
    plans = [JOB.plan(*settings, AUTO, limit(full + share * (none - full))) for share in (1, 0.7, 0.35, 0)]
    counts = list(map(recomputed, plans))
    assert all(map(fits, plans)) and counts[0] == [0, 0, 0]
    assert counts[1][0] > 0 == counts[1][2] and sum(counts[1]) < sum(counts[2]) < sum(counts[3])
    assert all(each == sorted(each, reverse=True) for each in counts)


def test_fastest_recomputes_where_moving_the_cuts_alone_would_cost_more():
    settings = "mesh.pp=4", "train.batch_size=64", limit(0.62 * peak(JOB.plan("mesh.pp=4", "train.batch_size=64")))
    least, fastest = JOB.plan(*settings, AUTO), JOB.plan(*settings, "pipeline.recompute=fastest")
    assert fits(least) and fits(fastest) and not any(recomputed(least)) and any(recomputed(fastest))
    assert predict(fastest).step_seconds < 0.97 * predict(least).step_seconds


def test_a_fitted_plan_equals_plain(tmp_path):
    settings, samples = (*MESH, AUTO, limit(0.5 * peak(JOB.plan(*MESH)))), toys.tokens(length=[256, 256, 100, 30])
    assert any(recomputed(JOB.plan(*settings)))
    collate = partial(toys.pad, mask=False)
    assert_equals_plain(tmp_path, DEEP, samples, *settings, collate=collate, eval_samples=samples[:3])


def test_a_fitted_plan_stays_within_its_limit(tmp_path):
    """The model is wide, because a plan does not count the batches that wait in the host's memory."""
    job = Scenario(partial(DEEP, width=192), toys.tokens(length=256))
    size = 0.7 * peak(job.plan(*MESH))
    assert max(rank.measured for rank in job.launch(tmp_path, *MESH, AUTO, limit(size), task=weigh)) < 1.05 * size


@pytest.mark.slow
def test_ranks_plan_for_the_longest_sample_of_a_user_s_dataset_too(tmp_path):
    job = Scenario(DEEP, toys.tokens(8, length=8) + toys.tokens(8, length=256), partial(toys.pad, mask=False))
    settings = AUTO, limit(0.6 * peak(job.plan()))

    def task(config, world):
        return recomputed(TrainEngine(config, world).plan)

    assert job.launch(tmp_path, *settings, task=task) == recomputed(job.plan(*settings)) != [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("gib", "needed"), [(0.042, "pipeline.recompute=auto"), (0.016, "model.lora.rank")])
def test_the_settings_that_are_offered_fit(tmp_path, capsys, gib, needed):
    def plan(*more):
        sizes = (
            "model.config.hidden_size=256",
            "model.config.intermediate_size=1024",
            "model.config.num_hidden_layers=4",
        )
        given = "plan", "recipe=quickstart", "hardware=rtx4090", f"hardware.memory_gib={gib}", "mesh.pp=2", *sizes
        assert main([*given, "data.seq_len=256", "train.microbatch_size=1", f"hydra.run.dir={tmp_path}", *more]) == 0
        return capsys.readouterr().out

    first, *_, last = plan().splitlines()
    assert re.match(r"It does not fit 2 x RTX 4090\. Pipeline rank \d is predicted to need", first)
    offers = re.findall("`(.*?)`", last)
    assert needed in offers[0] and '"fits": false' in (tmp_path / "plan.json").read_text()
    for offer in offers:
        assert "does not fit" not in plan(*offer.split()) and '"fits": true' in (tmp_path / "plan.json").read_text()


def test_a_run_says_first_that_it_will_not_fit_and_then_what_it_used(tmp_path, capfd):
    def task(config, world):
        TrainEngine(config, world)
        torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(
        RunError, match=r"out of memory. The plan predicted [\d.]+ MiB of tensors, .* reached [\d.]+ .iB"
    ):
        JOB.launch(tmp_path, "mesh.pp=1", limit(0.6 * peak(JOB.plan("mesh.pp=1"))), task=task)
    assert re.search(f"Warning: Pipeline rank 0 is predicted to need.*\n.*fit with `{AUTO}", capfd.readouterr().err)


def test_a_named_gpu_keeps_a_reserve_and_is_needed_to_train(tmp_path):
    def usable(*settings):
        return resolve_hardware(JOB.config(*settings), 2, torch.device("cpu"), None).memory / 2**30

    assert [usable("hardware=rtx3090"), usable("hardware=a100_80")] == pytest.approx([21.5, 0.95 * 79.1])
    with pytest.raises(RefusedError, match="as in hardware=h100"):
        usable("launch.device=cuda", AUTO)
    with pytest.raises(RefusedError, match=r"names the H100.*hardware=local"):
        JOB.launch(tmp_path, "hardware=h100")


def test_bf16_is_refused_on_a_card_that_only_emulates_it():
    old_card = {
        "is_bf16_supported": lambda including_emulation=True: including_emulation,
        "get_device_name": lambda _: "T4",
    }
    with (
        mock.patch.multiple(torch.cuda, **old_card),
        pytest.raises(RefusedError, match=r"T4 has no bf16. Use amp=fp16"),
    ):
        check_precision(JOB.config("amp=bf16"), torch.device("cuda", 0))
