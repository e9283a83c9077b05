"""A schedule is added by one function."""

import json
from functools import partial

import pytest

from pipetrain.cli.main import main
from pipetrain.ir.plan import Kind
from pipetrain.schedule.registry import SCHEDULES, register_schedule
from tests.support import Result, Scenario, assert_same, train_plain
from tests.toys import TinyLM, tokens


def serial(rank, ranks, microbatches, chunks):
    return [(Kind.FORWARD, rank), (Kind.BACKWARD, rank)] * microbatches


def train_with_serial(config, world):
    from pipetrain.trainer import loop

    register_schedule("serial")(serial)
    return loop.train(config, world)


def test_the_command_knows_a_new_schedule(tmp_path, capsys):
    register_schedule("serial")(serial)
    try:
        assert main(["simulate", "pipeline.schedule=serial", "mesh.pp=4", f"hydra.run.dir={tmp_path}"]) == 0
        assert json.loads((tmp_path / "plan.json").read_text())["bubble"] == pytest.approx(3 / 4)
        assert main(["simulate", "pipeline.schedule=seriel", f"hydra.run.dir={tmp_path}"]) == 2
        assert "Did you mean 'serial'" in capsys.readouterr().err
    finally:
        del SCHEDULES["serial"]


def test_a_new_schedule_trains(tmp_path):
    job = Scenario(partial(TinyLM, layers=2), tokens())
    job.launch(tmp_path, "pipeline.schedule=serial", task=train_with_serial)
    assert json.loads((tmp_path / "plan.json").read_text())["schedule"] == "serial"
    assert_same(Result.read(tmp_path), train_plain(job, job.config()), 1e-3)


@pytest.mark.parametrize("name", ["1f1b", "auto"])
def test_a_name_is_taken_once(name):
    with pytest.raises(ValueError, match=f"already a schedule named '{name}'"):
        register_schedule(name)(serial)
