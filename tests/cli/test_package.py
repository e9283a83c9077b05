import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from pipetrain.utils import bundled

ROOT = Path(__file__).parents[2]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind and the installed package must do without the checkout."""
    copy = tmp_path / "source"
    for name in ("pipetrain", "conf", "recipes"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in [ROOT / "pyproject.toml", ROOT / "setup.py", *ROOT.glob("README*"), *ROOT.glob("LICENSE*")]:
        shutil.copy(file, copy)
    return copy


def install(tmp_path, *what):
    """A new environment that borrows this one's dependencies. Returns its `pipetrain` command and an empty folder."""
    venv, empty = tmp_path / "venv", tmp_path / "empty é"
    empty.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=empty)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(venv / "bin" / "python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, *what, cwd=empty)
    return venv / "bin" / "pipetrain", empty


def test_the_wheel_trains_the_quickstart_from_an_empty_folder(tmp_path, source):
    folders = {"pipetrain": "", "conf": "pipetrain/", "recipes": "pipetrain/"}
    files = [(prefix, file) for name, prefix in folders.items() for file in (source / name).rglob("*")]
    expected = {f"{prefix}{file.relative_to(source)}" for prefix, file in files if file.is_file()}
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", tmp_path, source, cwd=tmp_path)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected

    command, empty = install(tmp_path, wheel)
    run(command, "train.steps=8", "data.eval_fraction=0.002", cwd=empty)
    (metrics,) = empty.glob("outputs/*/*/metrics.jsonl")
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert len(lines) == 8 and lines[-1]["eval_loss"] < lines[0]["loss"] - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("how", ["git", "editable"])
def test_other_installs_find_every_recipe(tmp_path, source, how):
    if how == "git":
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *arguments, cwd=source)
        command, empty = install(tmp_path, f"git+{source.as_uri()}")
        shutil.rmtree(source)
    else:
        command, empty = install(tmp_path, "-e", source)
    listed = run(command, "--help", cwd=empty)
    assert all(f"\n  {name}" in listed for name in bundled.recipes())
    assert f"- {tmp_path}" in run(command, "recipe=sweep", "--cfg", cwd=empty).partition("import_paths:")[2][:200]
