"""Hydra's flags."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import pipetrain
from pipetrain.cli.main import main

EXPERIMENT = """# @package _global_
defaults: [override /amp: bf16]
size: 4
train: {seed: "${size}", init_from: "${hydra:runtime.cwd}/${oc.env:CLIENT}"}
hydra: {run: {dir: "runs/${oc.env:CLIENT}"}}
"""
MINE = "--config-dir conf +experiment=mine"


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLIENT", "client-acme")
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra prints --info through the root logger
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(EXPERIMENT)

    def show(line):
        assert main(line.split()) == 0
        output = capsys.readouterr().out
        assert "acme" not in output
        return output

    return show


def test_cfg(show):
    Path("again.yaml").write_text(show(f"{MINE} --cfg job"))
    again = pipetrain.load_config(["recipe=again.yaml"])
    assert again == pipetrain.load_config(["+experiment=mine"], "conf") and again.amp.kind == "bf16"
    assert show(f"--cfg {MINE} --package train.seed") == "${size}\n"
    everything = yaml.safe_load(show(f"{MINE} --cfg all --resolve"))
    assert (everything["train"]["seed"], everything["size"]) == (4, 4)
    assert everything["hydra"]["runtime"]["choices"]["experiment"] == "mine"
    assert list(yaml.safe_load(show(f"{MINE} --cfg hydra"))) == ["hydra"]
    assert show("-cd conf -cn experiment/mine -c job -p amp").startswith("# @package amp\nkind: bf16\n")


def test_info_and_hydra_help(show):
    assert "hydra/launcher: basic" in show("--hydra-help")
    output = show(f"{MINE} --info recipe=char_gpt")
    for text in (os.path.abspath("conf"), "experiment/mine", "amp: bf16", "recipe/char_gpt", "tokenizer: char"):
        assert text in output


def test_the_jobs_own_variables_do_not_name_its_folder(show, monkeypatch):
    monkeypatch.setenv("TAG", "a")
    line = "hydra.run.dir=runs/${oc.env:TAG} +hydra.job.env_set.TAG=b"
    assert "/runs/" in show(f"{line} --cfg hydra --package hydra.runtime.output_dir")
    show(f"simulate {line}")
    assert os.listdir("runs") == ["a"]


def test_the_output_dir_is_the_folder_that_the_run_gets(show):
    for _ in range(3):
        show("simulate train.init_from=${hydra:runtime.output_dir}")
    records = list(Path("outputs").absolute().glob("*/*/.hydra/config.yaml"))
    named = [yaml.safe_load(path.read_text())["train"]["init_from"] for path in records]
    assert len(named) == 3 and named == [str(path.parents[1]) for path in records]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pl", "plan"),
        ("da", "data data. data="),
        ("data data.max", "data.max_samples="),
        ("plan -m mesh.pp=1,2 train.mi", "train.microbatch_size="),
        ("amp=", "amp=bf16 amp=fp16 amp=fp32"),
        ("recipe=own_model model.", "model._target_= model.depth= model.width="),
        ("--config-dir conf +experiment=", "+experiment=mine"),
        ("recipe=nothing train.", ""),
    ],
)
def test_completion(show, monkeypatch, line, words):
    monkeypatch.setenv("COMP_LINE", f"pipetrain {line}")
    assert show("-sc query=bash").split() == words.split()


def test_completion_in_bash(tmp_path):
    script = tmp_path / "pipetrain"
    script.write_text(f"#!{sys.executable}\nimport sys\nfrom pipetrain.cli.main import main\nsys.exit(main())")
    script.chmod(0o755)
    lines = 'eval "$(pipetrain -sc install=bash)"; COMP_LINE="pipetrain data=t" COMP_CWORD=1 hydra_bash_completion'
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = ["bash", "-c", lines + '; echo "${COMPREPLY[@]}"']
    assert subprocess.check_output(command, env=env, text=True, timeout=120).split() == ["data=text", "data=tokens"]
