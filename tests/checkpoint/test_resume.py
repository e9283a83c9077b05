"""Whole runs on real ranks. Step 3, where they resume, is in the middle of the second shuffled epoch."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import faults
from pipetrain import load_config
from pipetrain.checkpoint import Checkpoint, writer
from pipetrain.checkpoint.export import export
from pipetrain.checkpoint.index import FORMAT
from pipetrain.cli.api import train
from pipetrain.utils.errors import RefusedError, RunError
from tests.launch.program import wait_for

FIXTURES = Path(__file__).parent / "fixtures"
RECIPE = f"recipe='{FIXTURES / 'recipe.yaml'}'"
STATEFUL = ("model.dropout=0.3", "model.batch_norm=true", "amp=fp16", "amp.init_scale=64", "amp.growth_interval=2")
SHARDED = ("mesh.dp=2", "mesh.zero=1", "pipeline.split=[second]")
EXACT = ("step", "lr", "loss_scale", "skipped")
ROUNDED = ("loss", "grad_norm", "eval_loss")


def run(folder, *overrides):
    train(load_config([RECIPE, *overrides]), folder)
    return folder


def history(folder, names=EXACT + ROUNDED):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: line[name] for name in names if name in line} for line in lines]


def weights(folder):
    return load_file(folder / "model/model.safetensors")


def killed_before_last_save(unbroken, folder):
    shutil.copytree(unbroken, folder, ignore=shutil.ignore_patterns("step_6", "model"))
    return folder


def assert_identical(folder, unbroken):
    assert history(folder) == history(unbroken)
    ours, theirs = (Checkpoint(each / "checkpoints/step_6") for each in (folder, unbroken))
    assert (ours.state, ours.index.files) == (theirs.state, theirs.index.files)
    torch.testing.assert_close(weights(folder), weights(unbroken), rtol=0, atol=0)


def assert_within_rounding(folder, unbroken):
    """A repeated or missed sample, or lost moments, would change the losses and weights far more than this."""
    assert history(folder, EXACT) == [pytest.approx(line, rel=0, abs=1e-20) for line in history(unbroken, EXACT)]
    assert history(folder, ROUNDED) == [pytest.approx(line, rel=1e-4) for line in history(unbroken, ROUNDED)]
    torch.testing.assert_close(weights(folder), weights(unbroken), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), *SHARDED)


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    return run(tmp_path_factory.mktemp("stateful"), *STATEFUL)


def test_three_steps_and_three_more_are_six_bit_for_bit(stateful, tmp_path):
    assert [line["loss_scale"] for line in history(stateful)] == [64, 64, 128, 128, 256, 256]
    assert_identical(run(killed_before_last_save(stateful, tmp_path / "resumed"), *STATEFUL), stateful)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("mesh.pp=1", marks=pytest.mark.slow),
        "mesh.pp=1 mesh.dp=3 mesh.zero=2",
        pytest.param("mesh.pp=2 pipeline.schedule=zb_v", marks=pytest.mark.slow),
        "mesh.pp=1 mesh.tp=2",
        pytest.param("mesh.pp=2 train.engine=deepspeed", marks=pytest.mark.slow),
    ],
)
def test_another_layout_continues_the_same_run(unbroken, tmp_path, layout):
    assert_within_rounding(run(killed_before_last_save(unbroken, tmp_path / "run"), *layout.split()), unbroken)


def test_a_damaged_checkpoint_costs_only_its_steps(unbroken, tmp_path, capfd):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    os.truncate(folder / "checkpoints/step_6/rank_3.bin", 16)
    assert_identical(run(folder, *SHARDED), unbroken)
    assert "step_6 is damaged: rank_3.bin was truncated" in capfd.readouterr().err


def test_a_finished_run_refuses_another_model_and_survives_a_repeat(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(RefusedError, match=r"first.weight: \(8, 8\) in the checkpoint, \(16, 16\) in the model"):
        run(folder, "mesh.pp=1", "model.width=16")
    run(folder, "mesh.pp=1")
    torch.testing.assert_close(weights(folder), weights(unbroken), rtol=0, atol=0)
    assert history(folder, EXACT) == history(unbroken, EXACT)


def test_an_export_equals_the_final_model(unbroken, tmp_path):
    exported = load_file(export(unbroken, tmp_path / "weights.safetensors"))
    assert "shift" not in exported
    torch.testing.assert_close(exported, weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_folder_of_every_format_resumes(tmp_path, version):
    """Each was written on pp=2, dp=2, zero=1 by the release that introduced the format. Never regenerate one."""
    kept = FIXTURES / f"format_{version}"
    torch.testing.assert_close(load_file(export(kept, tmp_path / "export")), weights(kept), rtol=0, atol=0)
    # The release of format 1 began its decay a step earlier, which these settings now give.
    old_rates = "lr_schedule.warmup_steps=1", "lr_schedule.total_steps=5", "lr_schedule.min_lr=1e-30"
    folder = run(killed_before_last_save(kept, tmp_path / "run"), "mesh.pp=1", *old_rates * (version == 1))
    assert (folder / "set_aside/metrics_from_step_4.jsonl").exists()
    assert_within_rounding(folder, kept)


class Hang:
    """A logger that keeps the run in step 5."""

    def log(self, step, values):
        if step == 5:
            Path("hanging").touch()
            time.sleep(faults.PATIENCE_SECONDS)


class DieSaving:
    """A logger whose rank is killed when it has written its next data file."""

    def log(self, step, values):
        write = writer.write_data_file
        writer.write_data_file = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))


def test_a_killed_launcher_and_a_rank_killed_during_a_save_change_nothing(stateful, tmp_path, monkeypatch):
    def logger(kind):
        return f"log.loggers=[{{_target_:{__name__}.{kind.__name__}}}]"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    broken = faults.Run(tmp_path / "run", [RECIPE, *STATEFUL, logger(Hang)])
    with broken.attempt():
        broken.wait_until(lambda: Path("hanging").exists() and Path("run/checkpoints/step_3").exists(), "step 5")
        assert len(broken.generations()) > 3  # the launcher, its server, the agent and the ranks
        broken.launcher.kill()
        wait_for(lambda: not broken.survivors(), faults.EXIT_SECONDS)
    with pytest.raises(RunError, match="killed by SIGKILL"):
        run(broken.folder, *STATEFUL, logger(DieSaving))
    assert broken.saving()
    assert_identical(run(broken.folder, *STATEFUL), stateful)
    assert not broken.saving() and not list(broken.folder.glob("set_aside/*damaged*"))


@pytest.mark.slow
def test_random_kills_change_nothing(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/faults.py"
    command = [sys.executable, script, "--kills=2", "--seed=0", f"--folder={tmp_path / 'runs'}", "launch.device=cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(part in result.stdout for part in ("a rank", "the launcher", "during a save", "bit-identical"))
