"""`pipetrain runs`, on run folders that are written by hand."""

import json
import random
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from pipetrain.cli.main import main
from pipetrain.report import curves
from pipetrain.utils import run_folder, run_log

FIXTURES = Path(__file__).parents[1] / "checkpoint/fixtures"


def make(folder, evaluations, summary=None, **sections):
    """A step for each evaluation, whose loss is the step's number."""
    Path(folder, ".hydra").mkdir(parents=True)
    Path(folder, ".hydra/config.yaml").write_text(yaml.safe_dump({"pipeline": {"schedule": "1f1b"}} | sections))
    lines = [{"step": at, "loss": at, "grad_norm": 1, "loss_scale": 1} | own for at, own in enumerate(evaluations, 1)]
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if summary is not None:
        Path(folder, "summary.json").write_text(json.dumps({"steps": len(lines)} | summary))


@pytest.fixture
def table(tmp_path, monkeypatch, capsys):
    """The rows by name, in order, and the whole output. Nothing is drawn."""

    def table(*folders):
        assert main(["runs", *folders]) == 0
        output = capsys.readouterr().out
        rows = [re.split(r" {2,}", line.strip()) for line in output.partition("Ranked")[0].splitlines()[1:]]
        return {name: cells for name, *cells in rows}, output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(curves, "draw_comparison", lambda _: b"")
    return table


def test_runs_in_every_state_best_first(table):
    make("all/done", [{}, {"eval_loss": 0.5}], {}, optim={"lr": 0.1})
    make("all/deep/live", [{"eval_loss": 0.25}, {}], optim={"lr": 0.2})
    make("all/killed", [{"eval_loss": 0.1}, {"eval_loss": 0.75}], {"steps": 1, "eval_loss": 0.1}, optim={"lr": 0.3})
    make("all/diverged", [{"eval_loss": 0.01}, {"eval_loss": None}], {}, optim={"lr": 9})
    make("all/failed", [{}], optim={"lr": 0.1})
    make("all/done/set_aside/old", [{}])
    run_log.RunLog(Path("all/failed/pipetrain.log")).begin()
    run_log.RunLog(Path("all/failed/pipetrain.log")).write("Error: it broke")
    with Path("all/killed/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    Path("all/loop").symlink_to(".")
    Path("all/source/model").mkdir(parents=True)
    Path("all/source/model/code.py").touch()
    with run_folder.claim(Path("all/deep/live")):
        rows, output = table("all", "all/done")
    assert list(rows.items()) == [
        ("all/deep/live", ["optim.lr=0.2", "running", "2", "2.0000", "0.2500"]),
        ("all/done", ["optim.lr=0.1", "done", "2", "2.0000", "0.5000"]),
        ("all/killed", ["optim.lr=0.3", "unfinished", "2", "2.0000", "0.7500"]),
        ("all/failed", ["optim.lr=0.1", "failed", "1", "1.0000", "-"]),
        ("all/diverged", ["optim.lr=9", "done", "2", "2.0000", "-"]),
    ]
    assert "Ranked by the last eval_loss, lowest first." in output


def test_the_order_is_that_of_the_shared_best_metric(table):
    chance = random.Random(0)
    for mode, pick in (("min", min), ("max", max)):
        scores = {f"{mode}/{number}": [chance.random() for _ in range(3)] for number in range(5)}
        for number, (name, values) in enumerate(scores.items()):
            best = {"best_metric": "eval_f1", "best_mode": mode, "best_value": pick(values), "best_step": 1}
            evaluations = [{"eval_f1": value, "eval_loss": number} for value in values]
            make(name, evaluations, best if number % 2 else None, checkpoint={"best": "eval_f1", "best_mode": "auto"})
        rows, output = table(mode)
        assert list(rows) == sorted(scores, key=lambda name: pick(scores[name]), reverse=mode == "max")
        assert "Ranked by the best eval_f1" in output
    assert "Ranked by the last eval_loss" in table("min", "max")[1]


def test_released_runs_and_their_secrets(table):
    shutil.copytree(FIXTURES / "format_1", "no_record")
    make("old", [{}], {}, data={"train": {"token": "hf_first0123456789abcdef"}})
    make("new", [{}, {}], {}, data={"train": {"token": "other-secret"}, "packing": False}, import_paths=["/a"])
    rows, output = table(".")
    assert set(rows) == {"no_record", "old", "new"} and rows["old"][0] == "data.train.token=(not shown)"
    assert "hf_first" not in output and "other-secret" not in output


def test_the_picture_keeps_text_as_text_and_spares_a_users_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = "_[red]$a$ <b>"
    make(name, [{"eval_f1": 0.5}], model={"note": "\x1b[2J"})
    make("plain", [{}, {}])
    Path("runs.svg").write_text("<svg>mine</svg>")
    assert main(["runs", "."]) == 0
    output = capsys.readouterr().out
    assert name in output and "\x1b" not in output and output.endswith("Curves: runs_2.svg\n")
    texts = "\n".join(ElementTree.parse("runs_2.svg").getroot().itertext())
    assert all(text in texts for text in (name, "plain", "Gradient norm", "Evaluation f1"))
    assert Path("runs.svg").read_text() == "<svg>mine</svg>"
    assert run_folder.own_path(Path("runs.svg"), curves.is_comparison) == Path("runs_2.svg")
    Path("runs.svg").unlink()
    Path("runs_2.svg").rename("runs_2026_baseline.svg")  # to keep it
    assert run_folder.own_path(Path("runs.svg"), curves.is_comparison) == Path("runs.svg")


@pytest.mark.parametrize(("folders", "words"), [([], "takes folders"), (["frist"], "'first'"), (["first"], "no run")])
def test_what_holds_no_run_is_refused(table, capsys, folders, words):
    Path("first").mkdir()
    assert main(["runs", *folders]) == 2
    assert words in capsys.readouterr().err
