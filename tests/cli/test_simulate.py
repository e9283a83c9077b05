import json
import subprocess
import sys

import pytest

from benchmarks.bubbles import SETUPS, TOLERANCE, paper_rate, run
from pipetrain import load_config
from pipetrain.cli.simulate import simulate
from pipetrain.utils.errors import RefusedError


def name(setup):
    return f"{setup.model}-{setup.ranks}x{setup.microbatches}"


@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup.microbatches < 128], ids=name)
def test_the_published_rates_are_reproduced(setup):
    assert paper_rate(run(setup, "1f1b")) == pytest.approx(setup.one_f_one_b, abs=TOLERANCE)
    assert paper_rate(run(setup, "zb_h1")) == pytest.approx(setup.zb_h1, abs=TOLERANCE)


# benchmarks/bubbles.py runs all twelve.
@pytest.mark.parametrize("setup", [SETUPS[0], SETUPS[1], SETUPS[3]], ids=name)
def test_auto_matches_the_published_search_and_beats_the_v(setup):
    single, free = run(setup, "auto", chunks=1), run(setup, "auto")
    assert single.bubble <= setup.zb_1p + TOLERANCE
    assert free.bubble < setup.zb_v_step - TOLERANCE
    assert max(memory.activations for memory in (*single.memory, *free.memory)) <= setup.ranks + 1e-6


def test_chunks_take_equal_shares():
    plan = simulate(load_config(["pipeline.schedule=interleaved", "pipeline.chunks=5", "simulate.costs=[5,10,15]"]))
    assert [stage.cost.backward_input for stage in plan.stages] == pytest.approx([2] * 10)


@pytest.mark.parametrize("override", ["pipeline.split=[head]", "simulate.costs=[1e308,1e308,1]"])
def test_settings_that_cannot_be_simulated_are_refused(override):
    with pytest.raises(RefusedError, match=override.partition("=")[0]):
        simulate(load_config([override]))


def test_the_command_writes_the_whole_step_bubble_without_torch(tmp_path):
    overrides = ["mesh.pp=4", "simulate.microbatches=9", "simulate.costs=[1,2,3]", f"hydra.run.dir={tmp_path}"]
    command = [sys.executable, "-X", "importtime", "-m", "pipetrain", "simulate", *overrides]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "bubble 25.00%" in result.stdout
    assert json.loads((tmp_path / "plan.json").read_text())["bubble"] == pytest.approx(3 / 12)
    assert (tmp_path / "plan.html").exists()
