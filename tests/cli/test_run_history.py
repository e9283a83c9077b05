"""The log and the versions. test_commands.py and test_environment.py have them from real ranks."""

import json
import sys
from importlib import metadata

import pytest

from pipetrain.cli.run_history import keeping
from pipetrain.utils import run_folder, run_log
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.redaction import concealing


@pytest.fixture(autouse=True)
def wanted(monkeypatch):
    few = [metadata.distribution("torch")]
    monkeypatch.setattr(metadata, "distributions", lambda: few)
    with run_log.wanted(True):
        yield


def test_the_log_has_plain_lines_of_every_start_and_the_cause_of_a_failure(tmp_path):
    write = sys.stdout.write  # which importing wandb replaces
    with keeping(tmp_path, ["a note"]):
        print("\x1b[1;31mred\x1b[0m \x1b]0;title\atext")
        print("\r10%", "\r90%", "\rdone", sep="", file=sys.stderr)
    assert not run_log.has_failed(tmp_path)
    with pytest.raises(RunError), concealing({"hf_secret_token": "${oc.env:T}"}), keeping(tmp_path, []):
        print("hf_secret", "_token", sep="")
        raise RunError("hf_secret_token expired")
    lines = [line for line in (tmp_path / "pipetrain.log").read_text().splitlines() if not line.startswith("====")]
    assert lines == ["a note", "red text", "done", "${oc.env:T}", "Error: ${oc.env:T} expired"]
    assert run_log.has_failed(tmp_path) and sys.stdout.write == write


def test_a_refused_start_leaves_no_trace_and_new_versions_are_told(tmp_path, capsys):
    with keeping(tmp_path, []):
        versions = json.loads((tmp_path / "versions.json").read_text())
    assert versions["torch"] == metadata.version("torch") and run_folder.is_training_run(tmp_path)
    (tmp_path / "versions.json").write_text(json.dumps(versions | {"torch": "1.0"}))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(RefusedError), keeping(tmp_path, []):
        raise RefusedError("no")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert f"torch 1.0 -> {versions['torch']}" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", '{"python": "mine"}'])
def test_a_users_files_of_these_names_stay(tmp_path, text):
    mine = [tmp_path / "pipetrain.log", tmp_path / "versions.json"]
    for path in mine:
        path.write_text(text)
    for word in ("first", "second"):
        with keeping(tmp_path, []):
            print(word)
    assert [path.read_text() for path in mine] == [text, text] and len([*tmp_path.iterdir()]) == 4
    assert (tmp_path / "pipetrain_2.log").read_text().splitlines()[1::2] == ["first", "second"]
