import contextlib
import errno
import io
import json
import os
import re
from pathlib import Path

import pytest
import yaml
from safetensors import safe_open

import pipetrain
from pipetrain.cli import commands
from pipetrain.cli.main import main
from pipetrain.trainer.summary import Summary
from pipetrain.utils import bundled, run_folder


def steps_in(folder):
    return [json.loads(line)["step"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_help_and_version(capsys):
    assert main(["--help"]) == main(["--version"]) == 0
    output = capsys.readouterr().out
    for word in ["plan", "check", "simulate", "export", "Examples", *bundled.recipes(), *bundled.groups()]:
        assert word in output
    assert output.endswith(f"pipetrain {pipetrain.__version__}\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("paln", "'plan'"),
        ("--verison", "'--version'"),
        ("mine.yaml", "recipe=mine.yaml"),
        ("train.stesp=1", "'train.steps'"),
        ("amp=BF16", "mean 'bf16'"),
        ("model=hf", "model.name"),
        ("model.name=gpt2", "data.path"),
        ("data=images", "model.task"),
        ("data.path=nothing.txt", "nothing.txt does not exist"),
        ("check data.path=*.txt", "data.path: no file matches"),
        ("plan train.init_from=nothing", "train.init_from: "),
        ("model.name=./nothing data.path=python:docs", "model.name: "),
        ("data.tokenizer=runs/a/model", "data.tokenizer: "),
        ("-m optim.lr=1,2 data.path=nothing.txt", "does not exist"),
        ("export only_one", "two paths"),
        ("plan mesh.pp=1,2", "Add -m"),
        ("--learning_rate 1e-3", "optim.lr"),
        ("--config-dir nothing", "not a folder"),
        ("--cfg jobs", "'job'"),
        ("--cfg --package nothing", "has no nothing"),
        ("-sc install=dos", "bash, zsh or fish"),
        ("hydra.run.dri=a", "hydra.run.dri"),
        ("hydra.run.dir=${nothing}", "nothing"),
        ("hydra.job.env_copy=[NO_SUCH_VARIABLE]", "no variable 'NO_SUCH_VARIABLE'"),
        ("hydra.job.chdir=true", "working directory"),
        ("-m hydra/launcher=nothing", "hydra/launcher/nothing"),
        ("-m optim.lr=1,2 train.stesp=1", "'train.steps'"),
        ("-m optim.lr=interval(0,1)", "optuna"),
        ("-m train.seed=range(1000000000)", "limit"),
    ],
)
def test_a_slip_is_refused_and_leaves_nothing(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_sruns_spare_tasks_are_refused(project, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert main([project.recipe]) == main(["-m", project.recipe, "train.seed=0,1"]) == 2
    assert capsys.readouterr().err.count("--ntasks-per-node=1") == 2
    assert main(["simulate"]) == 0
    assert main(["launch.nodes=1", "data.path=nothing.txt"]) == 2 and "exist" in capsys.readouterr().err


def test_a_wrong_path_gets_the_nearest_name(project, capsys):
    assert main(["data.path=ma tache/recipe.yaml"]) == 2
    assert "Did you mean 'ma tâche'?" in capsys.readouterr().err


def test_a_slip_in_the_models_config_is_refused_before_the_data_is_read(project, capsys):
    Path("empty.txt").touch()
    assert main(["data.path=empty.txt", "model.config.hiden_size=8"]) == 2
    assert (
        "model.config.hiden_size is not a setting of LlamaConfig. Did you mean 'hidden_size'?"
        in capsys.readouterr().err
    )


def test_a_failing_dataset_is_shown_with_its_rank_and_the_users_frames(project, capsys):
    assert main([project.recipe, "data.train.broken=true", "mesh.pp=1"]) == 1
    headline, _, _, frame, *_ = capsys.readouterr().err.splitlines()
    assert headline.startswith("Error: Rank 0 (stage 0, waiting for data): Loading sample ")
    assert headline.endswith("OSError: the disk is on fire") and "my_task.py" in frame

    assert main([project.recipe, "data.train.size=many"]) == 2
    message = capsys.readouterr().err
    assert "my_task.py" in message and message.count("File ") == 1


def test_cfg_prints_a_recipe_and_ignores_deepspeeds_flag(project, capsys):
    assert main(["--local_rank=0", project.recipe, "--cfg", "job", r"+model.note='\${literal}'", "+model.n=1e3"]) == 0
    Path("again.yaml").write_text(capsys.readouterr().out)
    target = pipetrain.load_config(["recipe=again.yaml"]).model.target
    assert target == {"_target_": "my_task.Model", "width": 8, "note": "${literal}", "n": 1000.0}


def test_cfg_keeps_accents_in_an_ascii_locale(project):
    with io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True) as output, contextlib.redirect_stdout(output):
        assert main([project.recipe, "+model.note=café", "--cfg"]) == 0
        assert yaml.safe_load(output.buffer.getvalue())["model"]["note"] == "café"


def test_commands_in_the_same_second_get_their_own_folders(project):
    assert [main(["simulate"]) for _ in range(3)] == [0, 0, 0]
    assert len(list(Path("outputs").glob("*/*/plan.json"))) == 3


def test_a_live_runs_folder_is_left_alone(project, capsys):
    with run_folder.claim(Path("run")):
        assert main([project.recipe, "hydra.run.dir=run"]) == 2
        assert "live run" in capsys.readouterr().err
        assert main(["simulate", "hydra.run.dir=run"]) == 0
    assert sorted(path.name for path in Path("run").iterdir()) == [".lock", "simulate"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*") if path.name != ".lock"}


@pytest.mark.parametrize("name", ["plan.json", "plan.html", "summary.json", ".hydra/config.yaml"])
def test_the_users_own_files_stay_as_they_were(project, name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text('{"mine": 1}')
    before = contents("mine")
    assert main([project.recipe, "hydra.run.dir=mine", "mesh.pp=1", "data.train.size=many"]) == 2
    assert contents("mine") == before
    assert main(["simulate", "hydra.run.dir=mine"]) == main(["simulate", "hydra.run.dir=mine"]) == 0
    assert {path: text for path, text in contents("mine").items() if path.parts[1] != "simulate"} == before
    assert {path.name for path in Path("mine/simulate").iterdir()} == {".hydra", ".lock", "plan.html", "plan.json"}


@pytest.mark.parametrize("name", ["config.yaml", "overrides.yaml", "summary.json"])
def test_a_full_disk_is_a_plain_message_and_the_record_stays_whole(project, monkeypatch, capsys, name):
    def write_some(path, text, **options):
        write_text(path, text[:5] if name in path.name else text, **options)
        if name in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(commands, "launch", lambda _, config, *__, **___: Summary(config.train.steps, 1, 1, 1, 1))
    assert main(["simulate", "hydra.run.dir=run"]) == main([project.recipe, "hydra.run.dir=run"]) == 0
    before, write_text = contents("run"), Path.write_text
    monkeypatch.setattr(Path, "write_text", write_some)
    assert main([project.recipe, "hydra.run.dir=run", "train.steps=9"]) == 1
    assert re.search(r"Error: Could not write run/\S+: No space left on device.\n$", capsys.readouterr().err)
    assert Path("run/summary.json").read_bytes() == before[Path("run/summary.json")]
    assert Path("run/pipetrain.log").read_text().endswith("No space left on device.\n")
    before[Path("run/pipetrain.log")] = Path("run/pipetrain.log").read_bytes()
    assert not list(Path("run").rglob("*partial*")) and (name == "summary.json" or contents("run") == before)


def test_the_life_of_a_run_folder(project, capsys):
    run = Path("mes essais/été")
    same = [project.recipe, f"hydra.run.dir={run}"]
    summary = pipetrain.train(pipetrain.load_config(same), run)
    assert summary.steps == 3 and summary.eval_loss == json.loads((run / "summary.json").read_text())["eval_loss"]
    first = (run / ".hydra" / "config.yaml").read_text()

    assert main([f"hydra.run.dir={run}", "train.steps=5"]) == 0
    assert "train.steps 3 -> 5" in capsys.readouterr().err
    log = (run / "pipetrain.log").read_text()
    assert re.findall(r"Finished after step (\d)|(Using the) settings|(3 -> 5)", log) == [
        ("3", "", ""),
        ("", "Using the", ""),
        ("", "", "3 -> 5"),
        ("5", "", ""),
    ]
    assert steps_in(run) == [1, 2, 3, 4, 5]
    assert (run / "set_aside" / "hydra" / "config.yaml").read_text() == first
    second, plan = (run / ".hydra" / "config.yaml").read_text(), (run / "plan.json").read_text()
    assert yaml.safe_load(second)["train"]["steps"] == 5

    figures = json.loads((run / "summary.json").read_text())
    assert main([*same, "train.steps=5"]) == 0
    assert json.loads((run / "summary.json").read_text()) == figures

    assert main([*same, "model.width=9"]) == 2
    assert main(["check", *same]) == 0
    assert main(["plan", *same, "pipeline.schedule=gpipe"]) == 0
    assert json.loads((run / "plan" / "plan.json").read_text())["schedule"] == "gpipe"
    assert ((run / ".hydra" / "config.yaml").read_text(), (run / "plan.json").read_text()) == (second, plan)

    assert main(["export", str(run / "checkpoints" / "step_5"), "weights.safetensors"]) == 0
    with safe_open("weights.safetensors", "np") as file:
        assert file.get_tensor("layers.0.weight").shape == (8, 4)


@pytest.mark.slow
def test_one_run_folder_and_one_note_under_torchrun(project):
    Path("ds.json").write_text('{"steps_per_print": 1}')
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # Each rank would name a different folder, as it does by default when the clock ticks between them.
    folder = "hydra.run.dir=runs/${oc.env:RANK}"
    output = project.run(project.recipe, "deepspeed.config=ds.json", folder, before=torchrun)
    assert [path.name for path in Path("runs").iterdir()] == ["0"]
    assert steps_in("runs/0") == [1, 2, 3]
    assert output.count("steps_per_print") == 1
    assert Path("runs/0/pipetrain.log").read_text().count("steps_per_print") == 1
