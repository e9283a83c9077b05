import errno
import random
from pathlib import Path

import pytest

from pipetrain.models.export.model_folder import replace_model
from pipetrain.utils.errors import RunError

FIRST = {"model.safetensors": "weights 1", "config.json": "config", "tokenizer_config.json": "tokens 1"}
SECOND = {"model.safetensors": "weights 2", "config.json": "config", "tokenizer_config.json": "tokens 2"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save(folder, files):
    replace_model(folder, lambda new: put(new, files))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path):
    save(tmp_path / "run/model", FIRST)
    return tmp_path / "run/model"


def test_a_users_files_stay_and_our_old_ones_go(model):
    theirs = {"README.md": "card", ".git/HEAD": "main", "onnx/model.onnx": "graph", "base/notes": "mine"}
    save(model, FIRST | {"base/config.json": "old", "other/adapter_config.json": "old"})
    put(model, theirs)
    save(model, SECOND)
    assert contents(model) == SECOND | theirs
    assert not (model / "other").exists()
    assert not (model.parent / "set_aside").exists()


def test_edits_and_files_that_would_win_are_set_aside(model, capsys):
    theirs = {
        "config.json": "edited",
        "model.safetensors.index.json": "index",
        "model-00001-of-00002.safetensors": "shard",
        "adapter_config.json": "adapter",
        "special_tokens_map.json": "tokens",
    }
    put(model, theirs)
    save(model, SECOND)
    assert contents(model) == SECOND
    assert contents(model.parent / "set_aside/model") == theirs
    assert "set_aside" in capsys.readouterr().err


def test_a_config_and_tokenizer_stay_where_we_write_none(tmp_path):
    theirs = {"config.json": "mine", "tokenizer.json": "mine"}
    put(tmp_path / "model", theirs)
    save(tmp_path / "model", {"model.safetensors": "weights"})
    assert contents(tmp_path / "model") == theirs | {"model.safetensors": "weights"}


@pytest.mark.parametrize("exists", [True, False])
def test_a_linked_folder_stays_a_link(tmp_path, exists):
    theirs = {"README.md": "card"} if exists else {}
    put(tmp_path / "disk/model", theirs)
    (tmp_path / "model").symlink_to(tmp_path / "disk/model")
    for files in (FIRST, SECOND):
        save(tmp_path / "model", files)
    assert (tmp_path / "model").is_symlink()
    assert contents(tmp_path / "disk/model") == SECOND | theirs


def test_nothing_is_written_through_a_link_inside(model, tmp_path):
    put(tmp_path / "elsewhere", FIRST)
    (model / "base").symlink_to(tmp_path / "elsewhere")
    (model / "config.json").unlink()
    (model / "config.json").symlink_to(tmp_path / "elsewhere/config.json")
    files = SECOND | {"config.json": "new", "base/config.json": "new"}
    save(model, files)
    assert (contents(model), contents(tmp_path / "elsewhere")) == (files, FIRST)
    assert (model.parent / "set_aside/model/base").is_symlink()


def test_a_folder_that_a_killed_earlier_release_had_moved_comes_back(model):
    put(model, {"README.md": "card"})
    model.rename(model.with_name(".model.replaced"))
    save(model, SECOND)
    assert contents(model) == SECOND | {"README.md": "card"}


def test_a_failed_write_changes_nothing(model):
    def fill_disk(new):
        put(new, SECOND)
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(model.parent)
    with pytest.raises(RunError, match="No space left"):
        replace_model(model, fill_disk)
    assert contents(model.parent) == before


@pytest.mark.parametrize("seed", range(8))
def test_whatever_is_edited_and_wherever_writes_stop_nothing_of_the_users_is_lost(model, seed, monkeypatch):
    draw, replace, theirs = random.Random(seed), Path.replace, set()

    def may_stop(path, target):
        if draw.random() < 0.2:
            raise KeyboardInterrupt
        return replace(path, target)

    for turn in range(12):
        name = draw.choice([*FIRST, "README.md", "tokenizer.json", "base/config.json"])
        if contents(model).get(name) not in theirs:
            put(model, {name: f"user {turn}"})
            theirs.add(f"user {turn}")
        files = dict.fromkeys([*FIRST, *draw.sample(["base/config.json", "tokenizer.json"], 1)], f"ours {turn}")
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", may_stop)
            try:
                save(model, files)
            except KeyboardInterrupt:
                continue
        assert contents(model).items() >= files.items()
        assert {text for text in contents(model).values() if text.startswith("ours")} == {f"ours {turn}"}
    assert theirs <= set(contents(model.parent).values())
    assert set(contents(model.parent / "set_aside").values()) <= theirs
