"""W&B in its offline mode and MLflow on a local store. Nothing is sent anywhere."""

import json
import os
import queue
import shutil
import sqlite3
import struct
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import psutil
import pytest

from pipetrain.report.metrics_file import MetricsFile
from pipetrain.report.trackers import mlflow_tracker, processes, worker
from pipetrain.report.trackers.tracker import Tracker
from pipetrain.utils.errors import RefusedError
from tests.trainer import scripted
from tests.trainer.scripted import configured, lines_of

train = scripted.train

SECRET = "hf_0123456789abcdefghij"
BOTH = ("log.wandb={project:trial,tags:[tiny]}", "log.mlflow=true")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_X_DISABLE_STATS": "true", **quiet, **folders}.items():
        monkeypatch.setenv(name, value)


def wandb_records(path):
    """The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, message = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        message += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(message)
            message = b""


def wandb_parts(folder):
    """Each start's run, config and rows."""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        records = list(wandb_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        yield run, values(run.config.update), [values(at.history.item) for at in records if at.HasField("history")]


def mlflow_rows(folder, query):
    with closing(sqlite3.connect(Path(folder, "mlflow.db"))) as store:
        return store.execute(query).fetchall()


def column(lines, name):
    return [(line["step"], line[name]) for line in lines if name in line]


class Token:
    def __init__(self, token): ...
    def on_start(self, run): ...


def test_both_get_each_value_once_and_no_secret_across_a_move_and_repeated_steps(train, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    secret = f"train.callbacks=[{{_target_:{__name__}.Token,token:'${{oc.env:HF_TOKEN}}'}}]"
    settings = *BOTH, secret, "checkpoint.every=2", "train.eval_every=2", "checkpoint.best=eval_loss"
    train(*settings, "train.steps=3", folder="first")
    os.rmdir("run")
    Path("first").rename("run")
    shutil.rmtree("run/checkpoints/step_3")  # as after a crash
    expected = column(lines_of("run"), "eval_loss")
    summary = train(*settings, "train.steps=4")
    expected = {"loss": column(lines_of("run"), "loss"), "eval_loss": [*expected, (4, summary.eval_loss)]}

    (first, config, early), (second, later_config, late) = wandb_parts("run")
    assert (first.run_id, first.project, list(first.tags)) == (second.run_id, "trial", ["tiny"])
    assert (config["train"]["steps"], later_config["train"]["steps"]) == (3, 4)
    assert config["train"]["callbacks"][0]["token"] == "${oc.env:HF_TOKEN}"
    assert column(early + late, "_step") == [(step, step) for step in (1, 2, 3, 4)]
    assert {name: column(early + late, name) for name in expected} == expected

    assert mlflow_rows("run", "select status from runs") == [("FINISHED",)]
    query = "select step, value from metrics where key = '{}' order by step"
    assert {name: mlflow_rows("run", query.format(name)) for name in expected} == expected
    params, tags = (dict(mlflow_rows("run", f"select key, value from {table}")) for table in ("params", "tags"))
    assert (params["train.steps"], tags["resumed.train.steps"], tags["best_step"]) == ("3", "4", "4")

    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert {path.parts[0] for path in files} <= {"run", "home"}


@pytest.mark.slow
def test_folders_that_share_a_store_have_their_own_records_and_a_late_tracker_catches_up(train, tmp_path):
    shared = f"log.mlflow={{tracking_uri:'sqlite:///{tmp_path}/mlflow.db',experiment_name:sweep}}"
    train("train.steps=2", folder="0")
    for folder in "01":
        train("train.steps=2", shared, "log.wandb=true", folder=folder)
    counts = mlflow_rows(
        tmp_path, "select name, count(*) from runs join metrics using (run_uuid) where key = 'loss' group by run_uuid"
    )
    assert sorted(counts) == [(f"{tmp_path.name}/{folder}", 2) for folder in "01"]
    assert len({run.run_id for folder in "01" for run, _, _ in wandb_parts(folder)}) == 2


@pytest.mark.parametrize("is_killed", [True, False])
def test_nobody_sees_a_half_built_store_and_the_first_whole_one_stays(tmp_path, monkeypatch, is_killed):
    store = tmp_path / "mlflow.db"

    def build(uri):
        Path(uri.removeprefix("sqlite:///")).write_text("ours")
        assert not store.exists()
        if is_killed:
            raise KeyboardInterrupt
        store.write_text("another job's")

    monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(MlflowClient=build))
    with pytest.raises(KeyboardInterrupt) if is_killed else nullcontext():
        mlflow_tracker._create_store(f"sqlite:///{store}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ([] if is_killed else ["another job's"])


class Memory(Tracker):
    """Has had the loss up to step 2, and writes the run's next lines whenever it is sent some."""

    rows: ClassVar[list] = []

    def start(self, config):
        self.metrics = MetricsFile(self._run_dir, 4)
        self.later = [{"step": 3, "eval_loss": 0.5}, {"step": 4, "loss": 4, "grad_norm": None}]

    def state(self):
        return {"id": self._earlier.get("id", "new")}

    def last_step(self, metric):
        return 2 if metric == "loss" else 0

    def log(self, rows):
        self.rows += rows
        self.metrics.write(self.later.pop(0)) if self.later else self._settings["end"]()

    def finish(self, ending, summary):
        self.metrics.close()


@pytest.mark.timeout(30)
@pytest.mark.parametrize("first_step, record", [(4, "old"), (1, "new")])
def test_an_evaluation_that_is_added_to_a_sent_step_is_sent_too(tmp_path, monkeypatch, first_step, record):
    monkeypatch.setitem(worker.KINDS, "memory", Memory)
    monkeypatch.setattr(Memory, "rows", [])
    monkeypatch.setattr(worker, "POLL_SECONDS", 0)
    monkeypatch.setattr(worker, "BATCH_BYTES", 70)
    lines = [{"step": 1, "loss": 1}, {"step": 2, "loss": 2}, {"step": 3, "loss": 3}]
    (tmp_path / "metrics.jsonl").write_text("# a note\n" * 9 + "".join(f"{json.dumps(line)}\n" for line in lines))
    state, endings = tmp_path / "memory.json", queue.Queue()
    state.write_text('{"id": "old", "config": "another"}')
    settings = {"end": lambda: endings.put({"ending": "finished", "summary": {}})}
    job = {"key": "memory", "name": "", "config": {}, "run_dir": tmp_path, "state": state, "first_step": first_step}
    worker.follow(job | {"settings": settings}, endings)
    assert Memory.rows == [(3, {"loss": 3}), (3, {"eval_loss": 0.5}), (4, {"loss": 4})]
    assert json.loads(state.read_text())["id"] == record


@pytest.mark.parametrize(
    "package, message",
    [
        (f"raise ConnectionError('{SECRET} is wrong')", "ConnectionError: ${oc.env:WANDB_API_KEY} is wrong"),
        ("import os; os.kill(os.getpid(), 9)", "log.wandb failed, and is switched off"),
        ("import time; time.sleep(200)", "log.wandb did not answer in time"),
    ],
)
def test_a_tracker_that_fails_or_hangs_ends_no_run(train, monkeypatch, capsys, package, message):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    Path("broken").mkdir()
    Path("broken/wandb.py").write_text(package)
    monkeypatch.syspath_prepend(Path("broken").absolute())
    if "sleep" in package:
        monkeypatch.setattr(processes, "PATIENCE_SECONDS", 0.5)
    started, start = [], processes._Process  # held here, so that the garbage collector does not reap them
    monkeypatch.setattr(processes, "_Process", lambda *arguments: started.append(start(*arguments)) or started[-1])
    assert train("train.steps=2", "log.wandb=true").steps == 2
    assert message in capsys.readouterr().err
    assert Path("run/model/model.safetensors").exists()
    assert [psutil.pid_exists(each._process.pid) for each in started] == [False]  # not even as a zombie


def test_a_missing_package_or_an_unknown_setting_is_refused(world, monkeypatch):
    with pytest.raises(
        RefusedError, match=r"log\.mlflow\.experiment is not a setting\. Did you mean 'experiment_name'"
    ):
        processes.Trackers(configured("log.mlflow={experiment:a}"), world)
    monkeypatch.setitem(sys.modules, "alembic", None)
    with pytest.raises(RefusedError, match=r"alembic.*pipetrain\[mlflow\]"):
        processes.Trackers(configured("log.mlflow=true"), world)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(RefusedError, match=r"pipetrain\[wandb\]"):
        processes.Trackers(configured("log.wandb={}"), world)
