"""`pipetrain hydra.run.dir=DIR`, with the config that DIR has recorded."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml

from pipetrain.cli import commands, dispatch
from pipetrain.cli.main import main
from pipetrain.config.search import open_keys
from pipetrain.trainer.summary import Summary

HERE = "hydra.run.dir=runs/a"


@pytest.fixture
def start(project, monkeypatch):
    """Runs a command whose ranks only leave a checkpoint's folder. Returns their config and working directory."""
    seen = []

    def launch(task, config, folder, **_):
        seen.append((config, Path.cwd()))
        (folder / "checkpoints/step_1").mkdir(parents=True, exist_ok=True)
        (folder / "checkpoints/step_1/rank_0.bin").touch()
        return Summary(1, 1.0, 1.0, 1.0, 1.0)

    def start(*arguments):
        assert main(arguments) == 0
        return seen[-1]

    monkeypatch.setattr(commands, "launch", launch)
    monkeypatch.setattr(dispatch.fork_server, "borrow", contextlib.nullcontext)
    return start


def test_the_folder_alone_and_the_repeated_command_give_the_first_config(start, capsys):
    Path("ds.json").write_text('{"train_batch_size": 64, "optimizer": {"type": "SGD", "params": {"lr": 0.5}}}')
    choices = [
        *("train.epochs=2", "mesh=search", "mesh.dp=2", "amp=bf16", "model.lora.rank=2", "optim.lr=0.25"),
        *("~model.config.hidden_size", "deepspeed.config=ds.json", "train.batch_size=8", "lr_schedule=constant"),
        *("model.config.name='\\${kept}'", "data.seq_len=null"),
    ]
    for number, overrides in enumerate([choices, random.Random(0).sample(choices, 5)]):
        folder = f"hydra.run.dir={number}"
        first, _ = start(*overrides, folder)
        for again, _ in (start(*overrides, folder), start(folder)):
            assert again == first and open_keys(again) == open_keys(first)
    assert "settings differ" not in capsys.readouterr().err


def test_overrides_go_on_top_and_a_recipe_or_a_model_starts_from_nothing(project, start):
    start(project.recipe, "mesh=search", "mesh.pp=auto", "train.seed=7", HERE)
    config, _ = start(HERE, "train.epochs=2", "model.width=9", "mesh.dp=1")
    assert (config.train.steps, config.train.epochs, config.train.seed) == (None, 2, 7)
    assert config.model.target == {"_target_": "my_task.Model", "width": 9}
    assert "mesh.dp" not in open_keys(config) and "mesh.tp" in open_keys(config)
    assert start(HERE, "hydra.job.num=0")[0].train.steps == 150  # a sweep's job has all its settings
    start(project.recipe, "train.seed=7", HERE)
    assert start(project.recipe, HERE)[0].train.seed == 0
    assert start("model.config.model_type=gpt2", "data.path=python:docs", HERE)[0].train.steps is None


def test_what_belonged_to_the_first_start_is_left_out(project, start, monkeypatch):
    monkeypatch.setenv("MODE", "")
    nodes = ["launch.nodes=2", "launch.address=127.0.0.1:1", "launch.timeout=5", "+hydra.job.env_set.MODE=fast"]
    start(*nodes, "checkpoint.resume=never", HERE)
    assert start(*nodes, HERE)[0].launch.nodes == 2
    os.environ["MODE"] = ""
    config, _ = start(HERE)
    assert (config.launch.nodes, config.launch.address, config.launch.timeout) == (1, None, 5)
    assert os.environ["MODE"] == "fast"

    start("checkpoint.resume=runs/a", "hydra.run.dir=b")
    shutil.rmtree("b/checkpoints")
    Path("b/metrics.jsonl").write_text('{"step": 2, "loss_scale": 1}\n')
    assert [start("hydra.run.dir=b")[0].checkpoint.resume for _ in range(2)] == ["runs/a", "auto"]


def test_a_value_from_the_environment_is_read_again(project, start, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_first0123456789abcdef")
    start(project.recipe, "+data.train.token=${oc.env:HF_TOKEN}", HERE)
    monkeypatch.setenv("HF_TOKEN", "hf_second9876543210fedcba")
    assert start(HERE, "train.steps=9")[0].data.train["token"] == "hf_second9876543210fedcba"
    assert "hf_second" not in Path("runs/a/.hydra/config.yaml").read_text()
    monkeypatch.delenv("HF_TOKEN")
    assert main([HERE]) == 2
    assert "HF_TOKEN" in capsys.readouterr().err.splitlines()[-1]


def test_relative_paths_keep_their_meaning(start, tmp_path, monkeypatch):
    first, other, copy, moved = (tmp_path / name for name in ("first", "other", "copy", "moved"))
    for folder in (first, other):
        folder.mkdir()
        (folder / "text.txt").write_text(folder.name)
    monkeypatch.chdir(first)
    config, _ = start("data.path=text.txt", HERE)
    shutil.copytree(first, copy)

    monkeypatch.chdir(other)
    assert start("hydra.run.dir=../first/runs/a") == (config, first)
    changed, _ = start("hydra.run.dir=../first/runs/a", "data.eval_path=[text.txt]")
    assert (changed.data.path, changed.data.eval_path) == ("text.txt", [str(other / "text.txt")])
    assert Path.cwd() == other and os.listdir() == ["text.txt"]

    monkeypatch.chdir(copy)
    config, directory = start(HERE)
    assert directory == copy and config.import_paths[0] == str(copy)
    monkeypatch.chdir(other)
    copy.rename(moved)
    assert start("hydra.run.dir=../moved/runs/a")[1] == moved


def test_a_damaged_record_is_refused_rather_than_taken_for_the_quickstart(project, start, capsys):
    start(project.recipe, HERE)
    record = Path("runs/a/.hydra/config.yaml")
    for text in (record.read_text()[:900], "", "[" + record.read_text()):
        record.write_text(text)
        assert main([HERE]) == 2
        assert "config.yaml" in capsys.readouterr().err
    assert start(project.recipe, HERE)[0].train.steps == 3


def test_the_other_commands_take_the_record_too(project, start, capsys):
    start(project.recipe, HERE)
    assert main([HERE, "--cfg"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["width"] == 8
    assert main(["data", HERE]) == 0
    assert "32" in capsys.readouterr().out
    assert main(["-m", HERE, "mesh.pp=1,2"]) == 2
    assert "recipe=runs/a/.hydra/config.yaml" in capsys.readouterr().err


def test_eval_takes_the_settings_of_its_checkpoints_run_on_a_mesh_of_its_own(project, start, tmp_path, monkeypatch):
    start(project.recipe, "mesh.dp=2", "pipeline.split=[layers.2]", HERE)
    Path("other").mkdir()
    monkeypatch.chdir("other")
    for named in ("hydra.run.dir=../runs/a", "checkpoint.resume=../runs/a/checkpoints/step_1"):
        config, directory = start("eval", named, "mesh.pp=1")
        assert (config.model.target["width"], config.mesh.dp, config.pipeline.split) == (8, 1, "auto")
    assert (config.checkpoint.resume, directory) == (str(tmp_path / "runs/a/checkpoints/step_1"), tmp_path)
    assert len(list(Path("outputs").glob("*/*/.hydra"))) == 1 and not (tmp_path / "outputs").exists()
