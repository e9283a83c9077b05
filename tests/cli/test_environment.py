"""A value from the environment stays a reference in all that a run writes or prints."""

import json
import random
from pathlib import Path

import pytest
import yaml

import pipetrain
from pipetrain.cli import run_record
from pipetrain.cli.main import main
from pipetrain.cli.run_record import settings_files
from pipetrain.config.record import changed_settings, settings_of
from pipetrain.utils.redaction import conceal, concealing, hidden_values

TOKEN, ROTATED = "hf_first0123456789abcdef", "hf_second9876543210fedcba"
PRIVATE = """

def private_rows(token, fail=False):
    print("logging in with", token)
    if fail:
        raise PermissionError(f"401 for https://example.invalid/?key={token!r}")
    return Rows(32)
"""


@pytest.fixture
def private(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    task = Path("ma tâche/my_task.py")
    task.write_text(task.read_text() + PRIVATE)
    recipe = yaml.safe_load(Path("ma tâche/recipe.yaml").read_text()) | {"mesh": {"pp": 1}}
    recipe["data"] = {"train": {"_target_": "my_task.private_rows", "token": "${oc.env:HF_TOKEN}"}}
    Path("ma tâche/recipe.yaml").write_text(yaml.safe_dump(recipe))
    return project


def holding(text, folder="."):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def reloaded(config):
    text = settings_files(config)["config.yaml"]
    Path("again.yaml").write_text(text)
    return text, pipetrain.load_config(["recipe=again.yaml"])


def test_a_run_and_its_resume_with_a_rotated_token(private, monkeypatch, capfd):
    same = [private.recipe, "hydra.run.dir=run", "optim.lr=${oc.env:LR}", "hydra.job.env_copy=[HF_TOKEN]"]
    monkeypatch.setenv("LR", "0.1")
    assert main([*same, "--cfg", "all"]) == main(same) == 0
    monkeypatch.setenv("HF_TOKEN", ROTATED)
    monkeypatch.setenv("LR", "0.2")
    assert main([*same, "train.steps=4"]) == 0
    assert main([*same, "+data.train.fail=true"]) == 2
    output = "".join(capfd.readouterr())
    assert TOKEN not in output and ROTATED not in output and holding(TOKEN) == holding(ROTATED) == []
    assert "logging in with ${oc.env:HF_TOKEN}" in output and "key='${oc.env:HF_TOKEN}'" in output
    changes = next(line for line in output.splitlines() if "settings differ" in line)
    assert "optim.lr" in changes and "token" not in changes.rpartition("hydra")[2]


def test_a_refusal_in_python_holds_no_value(private, monkeypatch):
    monkeypatch.setenv("LONG", TOKEN * 6)
    for overrides in (["+data.train.fail=true"], ["train.steps=${oc.env:LONG}"], ["deepspeed.config=${oc.env:LONG}"]):
        with pytest.raises(pipetrain.RefusedError, match=r"oc\.env") as refusal:
            pipetrain.train(pipetrain.load_config([private.recipe, *overrides]), "run")
        assert TOKEN not in str(refusal.value) and refusal.value.__cause__ is None


def test_a_plans_notes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("client-acme.txt").write_text("some words " * 500)
    monkeypatch.setenv("CORPUS", "client-acme.txt")
    assert main(["plan", "data.path=${oc.env:CORPUS}", "hydra.run.dir=run"]) == 0
    assert "acme" not in "".join(capfd.readouterr()) and holding("acme", "run") == []
    assert "${oc.env:CORPUS}" in " ".join(json.loads(Path("run/plan.json").read_text())["notes"])


@pytest.mark.slow
def test_a_sweep_under_submitit(private):
    launcher = ["hydra/launcher=submitit_local", "hydra.job.env_copy=[HF_TOKEN]", "hydra.sweep.dir=sweep"]
    with Path("ma tâche/recipe.yaml").open("a") as recipe:
        recipe.write("hydra: {sweeper: {params: {data.train.token: '${oc.env:HF_TOKEN},public'}}}")
    output = private.run("-m", private.recipe, *launcher)
    assert TOKEN not in output and holding(TOKEN) == []
    assert Path("sweep/results.csv").read_text().count(",done,") == 2


def test_the_record_loads_to_the_same_config_however_the_value_is_reached(private, monkeypatch):
    monkeypatch.setenv("OPTIONS", f"{{depth: 3, token: {TOKEN}}}")
    monkeypatch.setenv("ONE", "1")
    forms = [
        "${oc.env:HF_TOKEN}",
        "https://me:${oc.env:HF_TOKEN}@host/${train.seed}/\\${kept}",
        "${data.train.token}",
        "${data.train}",
        "${oc.select:data.train.token}",
        "${oc.env:UNSET,${oc.env:HF_TOKEN}}",
        "${oc.decode:${oc.env:OPTIONS}}",
        "${oc.decode:${oc.env:ONE}}",
        "run1/${oc.env:ONE}",
        "a\\b 1",
    ]
    chance = random.Random(0)

    def value(depth):
        if depth == 0 or chance.random() < 0.4:
            return chance.choice(forms)
        return chance.choice([[value(depth - 1), 1], {"_target_": "a.b", "inner": value(depth - 1)}])

    for arguments in [dict(zip("abcdefghij", forms)), *({name: value(2) for name in "abc"} for _ in range(5))]:
        Path("ma tâche/more.yaml").write_text(yaml.safe_dump({"defaults": ["recipe"], "model": arguments}))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        config = pipetrain.load_config(["recipe=ma tâche/more.yaml"])
        config.train.seed = 5
        text, again = reloaded(config)
        assert again == config and TOKEN not in text + json.dumps(settings_of(config))
        monkeypatch.setenv("HF_TOKEN", ROTATED)
        assert changed_settings(settings_of(config), settings_of(pipetrain.load_config(["recipe=again.yaml"]))) == []


def test_a_program_may_change_the_config(private, monkeypatch):
    monkeypatch.setenv("LR", "0.1")
    config = pipetrain.load_config([private.recipe, "optim.lr=${oc.env:LR}"])
    config.optim.target["lr"] = 0.5
    config.data.eval = config.data.train | {"header": f"Bearer {TOKEN}"}
    text, again = reloaded(config)
    assert again == config and "oc.env:LR" not in text and TOKEN not in text + json.dumps(settings_of(config))


@pytest.mark.parametrize(("first", "second"), [("1", "2"), ("relu", "gelu"), ("/data/first/a", "/data/second/a")])
def test_a_setting_from_the_environment_is_compared(private, monkeypatch, first, second):
    def settings(text, value):
        monkeypatch.setenv("CHOICE", value)
        return settings_of(pipetrain.load_config([private.recipe, f"+model.choice={text}"]))

    referred, plain = settings("${oc.env:CHOICE}", first), settings(f"'{first}'", first)
    assert changed_settings(referred, plain) == changed_settings(plain, referred) == []
    for before in (referred, plain):
        (change,) = changed_settings(before, settings("${oc.env:CHOICE}", second))
        assert change.startswith("model.choice was ") and f'"{first}"' not in change and f'"{second}"' not in change


def test_a_record_in_clear_is_neither_shown_nor_copied_on(private, monkeypatch, capsys):
    old = pipetrain.load_config([private.recipe, f"data.train.token={TOKEN}"])
    with run_record.recording(Path(), settings_files(old)):
        monkeypatch.setenv("HF_TOKEN", ROTATED)
    new = pipetrain.load_config([private.recipe, "train.steps=9"])
    assert changed_settings(settings_of(old), settings_of(new)) == ["train.steps was 3, is 9"]
    without = pipetrain.load_config([private.recipe, "~data.train.token"])
    assert changed_settings(settings_of(old), settings_of(without)) == ["data.train.token was (not shown), is null"]
    with run_record.recording(Path(), settings_files(new)):
        assert capsys.readouterr().err.endswith(": train.steps 3 -> 9\n")
    assert holding(TOKEN) == [] and holding("steps: 3", "set_aside")


def test_short_values_garble_nothing():
    text = "step 1 of 10, lr 0.0000001, validation of model/layers in my_split_10"
    values = {"A": "1", "LR": "0.0000001", "SPLIT": "validation", "B": "model", "C": "my_split_1", "TOKEN": "of"}
    with concealing(hidden_values(values)):
        assert conceal(text) == text
        assert conceal("in my_split_1.") == "in ${oc.env:C}."
