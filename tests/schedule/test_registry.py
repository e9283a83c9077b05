"""A schedule is added by one function."""

import json
import re
from functools import partial

import pytest

from pipetrain.cli.main import main
from pipetrain.ir.plan import Kind
from pipetrain.schedule.orders import SCHEDULES, register_schedule
from tests.support import Result, Scenario, assert_same, train_plain
from tests.toys import TinyLM, tokens


def serial(rank, ranks, microbatches, chunks):
    return [(Kind.FORWARD, rank), (Kind.BACKWARD, rank)] * microbatches


def train_with_serial(config, world):
    from pipetrain.trainer import loop

    register_schedule("serial")(serial)
    return loop.train(config, world)


@pytest.fixture
def registered():
    register_schedule("serial")(serial)
    yield
    del SCHEDULES["serial"]


def test_the_command_knows_a_new_schedule(tmp_path, capsys, registered):
    assert main(["simulate", "pipeline.schedule=serial", "mesh.pp=4", f"hydra.run.dir={tmp_path}"]) == 0
    assert json.loads((tmp_path / "plan.json").read_text())["bubble"] == pytest.approx(3 / 4)
    (tmp_path / "mine.yaml").write_text("mesh: {pp: 2}\npipeline: {schedule: seriel}\n")
    assert main(["simulate", f"recipe={tmp_path / 'mine.yaml'}"]) == 2
    assert re.search("Did you mean 'serial'.*mine.yaml, line 2", capsys.readouterr().err)


def test_a_new_schedule_trains(tmp_path, registered):
    job = Scenario(partial(TinyLM, layers=2), tokens())
    job.launch(tmp_path, "pipeline.schedule=serial", task=train_with_serial)
    assert json.loads((tmp_path / "plan.json").read_text())["schedule"] == "serial"
    assert_same(Result.read(tmp_path), train_plain(job, job.config()), 1e-3)


@pytest.mark.parametrize("name", ["1f1b", "auto"])
def test_a_name_is_taken_once(name):
    with pytest.raises(ValueError, match=f"already a schedule named '{name}'"):
        register_schedule(name)(serial)
