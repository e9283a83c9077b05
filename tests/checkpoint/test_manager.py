"""Which checkpoint a run resumes from, and that no saved work is lost on the way."""

import dataclasses
import errno
import json
import os
import shutil
import threading

import pytest
import torch

from pipetrain.checkpoint import Checkpoint, Checkpoints, writer
from pipetrain.config.schema import CheckpointConfig, Config, TrainConfig
from pipetrain.errors import RefusedError, RunError
from pipetrain.shard import Shard

SHAPES = {"weight": (40, 50)}


def manager(world, shapes=SHAPES, **settings):
    return Checkpoints(Config(checkpoint=CheckpointConfig(**settings)), world, shapes)


def save(checkpoints, *steps, base=0):
    for step in steps:
        checkpoints.save(step, {"model/weight": Shard.whole(torch.full((40, 50), base + step * 1.0))}, {"at": step})
    checkpoints.wait()


def listing(world):
    return sorted(os.listdir(world.run_dir / "checkpoints"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_save_is_a_snapshot_and_invisible_until_whole(world, monkeypatch):
    checkpoints = manager(world, keep=1)
    save(checkpoints, 1)
    reached, release, write = threading.Event(), threading.Event(), writer.write_data_file

    def held(path, blocks):
        reached.set()
        assert release.wait(60)
        return write(path, blocks)

    monkeypatch.setattr(writer, "write_data_file", held)
    weight, state = torch.full((40, 50), 2.0), {"position": [2]}
    checkpoints.save(2, {"model/weight": Shard.whole(weight)}, state)
    assert reached.wait(60)
    weight.zero_()
    state["position"].clear()
    assert listing(world) == [".unfinished_step_2", "step_1"]
    release.set()
    newest = checkpoints.newest()
    assert listing(world) == ["step_2"]
    assert newest.state == {"position": [2]}
    assert newest.read("model/weight").eq(2).all()


def test_the_newest_are_kept_and_leftovers_removed(world):
    save(manager(world), 8, 9, 10, 10)
    assert listing(world) == ["step_10", "step_9"]
    shutil.copytree(world.run_dir / "checkpoints/step_10", world.run_dir / "checkpoints/.unfinished_step_11")
    checkpoints = manager(world)
    found = checkpoints.find()
    assert (found.step, found.state) == (10, {"at": 10})
    save(checkpoints, 10, 11)
    assert listing(world) == ["step_10", "step_11"]


def flip_middle_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "flipped": flip_middle_bit,
    "missing": os.unlink,
}


@pytest.mark.parametrize("file", ["rank_0.bin", "index.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_reported_and_the_previous_checkpoint_used(world, capsys, file, damage):
    save(manager(world), 1, 2)
    DAMAGE[damage](world.run_dir / "checkpoints/step_2" / file)
    damaged = contents(world.run_dir / "checkpoints/step_2")
    checkpoints = manager(world)
    assert checkpoints.find().read("model/weight").eq(1).all()
    assert f"step_2 is damaged: {file}" in capsys.readouterr().err
    save(checkpoints, 2)
    assert contents(world.run_dir / "set_aside/step_2_damaged") == damaged
    assert manager(world).find().step == 2


def test_an_edited_state_is_damage(world):
    save(manager(world), 1, 2)
    index = world.run_dir / "checkpoints/step_2/index.json"
    index.write_text(index.read_text().replace('"at": 2', '"at": 7'))
    assert manager(world).find().step == 1


def test_with_no_usable_checkpoint_the_run_is_refused_every_time(world):
    save(manager(world), 1, 2)
    for path in world.run_dir.glob("checkpoints/*/rank_0.bin"):
        flip_middle_bit(path)
    before = contents(world.run_dir)
    for _ in range(2):
        with pytest.raises(RefusedError, match=r"(?s)step_2 is damaged.*step_1 is damaged.*no usable checkpoint"):
            manager(world).find()
    assert contents(world.run_dir) == before


def test_a_newer_format_is_refused_not_skipped(world):
    save(manager(world), 1, 2)
    (world.run_dir / "checkpoints/step_2/index.json").write_text(json.dumps({"format": 7}))
    with pytest.raises(RefusedError, match="format 7, newer than the format 1"):
        manager(world).find()
    assert listing(world) == ["step_1", "step_2"]


def test_a_different_model_is_refused_with_the_difference(world):
    save(manager(world), 1)
    with pytest.raises(RefusedError) as refusal:
        manager(world, {"weight": (40, 60), "bias": (60,)}).find()
    assert "weight: (40, 50) in the checkpoint, (40, 60) in the model" in str(refusal.value)
    assert "bias: absent in the checkpoint, (60,) in the model" in str(refusal.value)
    with pytest.raises(RefusedError, match=r"weight: \(40, 50\) in the checkpoint, absent in the model"):
        manager(world, {}).find()


def test_changed_settings_are_named(world, capsys):
    save(manager(world), 1)
    config = Config(train=TrainConfig(seed=5), checkpoint=CheckpointConfig(resume=str(world.run_dir)))
    config.optim.target["lr"] = 0.5
    Checkpoints(config, world, SHAPES).find()
    assert ": optim.lr was 0.0001, is 0.5; train.seed was 0, is 5.\n" in capsys.readouterr().err


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_full_disk_harms_nothing_saved(world, monkeypatch, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpoints = manager(world, keep=1)
    save(checkpoints, 1)
    before = contents(world.run_dir)
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"step_2.*No space left on device"):
        patch.setattr(os, call, full)
        save(checkpoints, 2)
    assert contents(world.run_dir) == before
    assert listing(world) == ["step_1"]


@pytest.mark.parametrize("copied", [False, True])
def test_going_back_sets_later_work_aside(world, tmp_path, capsys, copied):
    save(manager(world, keep=3), 1, 2, 3)
    (world.run_dir / "model").mkdir()
    (world.run_dir / "model/model.safetensors").write_text("final")
    start = world.run_dir / "checkpoints/step_2"
    if copied:
        start = shutil.copytree(start, tmp_path / "backup")
    checkpoints = manager(world, resume=str(start), keep=1)
    assert checkpoints.find().step == 2
    assert listing(world) == ["step_1", "step_2"]
    save(checkpoints, 3, 4, base=100)
    aside = world.run_dir / "set_aside/before_resuming_step_2"
    assert str(aside) in capsys.readouterr().err
    assert Checkpoint(aside / "checkpoints/step_3").read("model/weight").eq(3).all()
    assert (aside / "model/model.safetensors").read_text() == "final"
    assert Checkpoint(start).step == 2  # what the user named outlives `keep`


def test_another_runs_checkpoint_does_not_mix_with_this_folders(world, tmp_path):
    other = dataclasses.replace(world, run_dir=tmp_path / "other")
    save(manager(other), 2, base=100)
    save(manager(world), 1, 2)
    (world.run_dir / "metrics.jsonl").write_text('{"step": 1}\n')
    before = contents(world.run_dir)
    checkpoints = manager(world, resume=str(other.run_dir))
    assert checkpoints.find().read("model/weight").eq(102).all()
    assert contents(world.run_dir / "set_aside/before_resuming_step_2") == before
    assert listing(world) == []


def test_a_named_checkpoint_that_is_damaged_has_no_substitute(world):
    save(manager(world), 1, 2)
    flip_middle_bit(world.run_dir / "checkpoints/step_2/rank_0.bin")
    with pytest.raises(RefusedError, match="step_2 is damaged"):
        manager(world, resume=str(world.run_dir / "checkpoints/step_2")).find()


def test_a_restart_resumes_from_this_folders_newest(world):
    restarted = dataclasses.replace(world, restarts=1)
    assert manager(restarted, resume="never").find() is None
    save(manager(world), 1, 2)
    assert manager(restarted, resume="never").find().step == 2
    assert manager(restarted, resume=str(world.run_dir / "checkpoints/step_1")).find().step == 2
    with pytest.raises(RefusedError, match="never"):
        manager(world, resume="never").find()


def test_a_finished_model_without_checkpoints_is_not_trained_over(world):
    (world.run_dir / "model").mkdir()
    (world.run_dir / "model/model.safetensors").touch()
    with pytest.raises(RefusedError, match="would replace it"):
        manager(world).find()
