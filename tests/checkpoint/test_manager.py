"""Which checkpoint a run resumes from, and that no saved work is lost on the way."""

import dataclasses
import errno
import json
import os
import shutil
import threading
from unittest.mock import patch

import pytest
import torch

from pipetrain.checkpoint import Checkpoint, Checkpoints, data_file, index, reader, writer
from pipetrain.config.schema import CheckpointConfig, Config, MeshConfig
from pipetrain.ir.shard import Shard
from pipetrain.launch import launch
from pipetrain.utils.errors import RefusedError, RunError
from tests.launch.program import wait_for


def manager(world, **settings):
    """Ready to save, as at the start of a run."""
    world.run_dir.mkdir(exist_ok=True)
    checkpoints = Checkpoints(CheckpointConfig(**settings), world, {})
    checkpoints.find()
    checkpoints.adopt()
    return checkpoints


def save(checkpoints, *steps, base=0):
    for step in steps:
        checkpoints.save(step, [("model/weight", Shard.whole(torch.full((40, 50), base + step * 1.0)))], {"at": step})
    checkpoints.wait()


def listing(world):
    return sorted(os.listdir(world.run_dir / "checkpoints"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_save_is_a_snapshot_and_invisible_until_whole(world, monkeypatch):
    checkpoints = manager(world, keep=1)
    save(checkpoints, 1)
    reached, release, write = threading.Event(), threading.Event(), writer.write_data_file

    def held(*arguments):
        reached.set()
        assert release.wait(60)
        return write(*arguments)

    monkeypatch.setattr(writer, "write_data_file", held)
    weight, state = torch.full((40, 50), 2.0), {"position": [2]}
    checkpoints.save(2, [("model/weight", Shard.whole(weight))], state)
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
    found = checkpoints.newest()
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
    assert checkpoints.newest().read("model/weight").eq(1).all()
    assert f"step_2 is damaged: {file}" in capsys.readouterr().err
    save(checkpoints, 2)
    assert contents(world.run_dir / "set_aside/step_2_damaged") == damaged
    assert manager(world).newest().step == 2


def test_an_edited_state_is_damage(world):
    save(manager(world), 1, 2)
    file = world.run_dir / "checkpoints/step_2/index.json"
    file.write_text(file.read_text().replace('"at": 2', '"at": 7'))
    assert manager(world).newest().step == 1


def test_with_no_usable_checkpoint_the_run_is_refused_every_time(world):
    save(manager(world), 1, 2)
    for path in world.run_dir.glob("checkpoints/*/rank_0.bin"):
        flip_middle_bit(path)
    before = contents(world.run_dir)
    for _ in range(2):
        with pytest.raises(RefusedError, match=r"(?s)step_2 is damaged.*step_1 is damaged.*no usable checkpoint"):
            manager(world).newest()
    assert contents(world.run_dir) == before


def test_a_newer_format_is_refused_not_skipped(world):
    save(manager(world), 1, 2)
    (world.run_dir / "checkpoints/step_2/index.json").write_text(json.dumps({"format": 7}))
    with pytest.raises(RefusedError, match="format 7, newer than the format 3"):
        manager(world).newest()
    assert listing(world) == ["step_1", "step_2"]


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_full_disk_harms_nothing_saved(world, monkeypatch, call):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpoints = manager(world, keep=1)
    save(checkpoints, 1)
    before = contents(world.run_dir)
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"step_2.*No space left on device"):
        if call == "write":
            patch.setattr(data_file, "open", lambda *_: open("/dev/full", "wb"), raising=False)  # noqa: SIM115
        else:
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
    assert checkpoints.newest().step == 2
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
    (world.run_dir / "metrics.jsonl").write_text('{"step": 1, "loss_scale": 1}\n')
    before = contents(world.run_dir)
    checkpoints = manager(world, resume=str(other.run_dir))
    assert checkpoints.newest().read("model/weight").eq(102).all()
    assert contents(world.run_dir / "set_aside/before_resuming_step_2") == before
    assert listing(world) == []


def test_a_named_checkpoint_that_is_damaged_has_no_substitute(world):
    save(manager(world), 1, 2)
    flip_middle_bit(world.run_dir / "checkpoints/step_2/rank_0.bin")
    with pytest.raises(RefusedError, match="step_2 is damaged"):
        manager(world, resume=str(world.run_dir / "checkpoints/step_2")).newest()


def test_a_restart_resumes_from_this_folders_newest(world):
    restarted = dataclasses.replace(world, restarts=1)
    assert manager(restarted, resume="never").newest() is None
    save(manager(world), 1, 2)
    assert manager(restarted, resume="never").newest().step == 2
    with pytest.raises(RefusedError, match="never"):
        manager(world, resume="never").newest()


def test_a_finished_model_without_checkpoints_is_not_trained_over(world):
    (world.run_dir / "model").mkdir()
    (world.run_dir / "model/model.safetensors").touch()
    with pytest.raises(RefusedError, match="would replace it"):
        manager(world).newest()


@pytest.mark.parametrize("path", ["other/checkpoints/step_2", "other", "run/checkpoints/step_2"])
@pytest.mark.parametrize("since", ["nothing", "moved on", "deleted"])
def test_a_run_that_began_from_a_path_goes_on_from_its_own_newest(world, tmp_path, path, since):
    source = dataclasses.replace(world, run_dir=tmp_path / path.split("/")[0])
    save(manager(source, keep=3), 1, 2, *[3] * (source.run_dir == world.run_dir))
    save(manager(world, resume=str(tmp_path / path)), 3, base=100)
    save(manager(world), 4, base=100)  # a run without the path does not forget it
    if since == "moved on":
        save(manager(source), 5, 6, base=100)
    elif since == "deleted":
        shutil.rmtree(tmp_path / path)
    step = 6 if since == "moved on" and source.run_dir == world.run_dir else 4
    assert manager(world, resume=str(tmp_path / path)).newest().read("model/weight").eq(100 + step).all()


def test_the_same_checkpoint_under_another_path_is_the_same_beginning_and_another_is_not(world, tmp_path):
    other = dataclasses.replace(world, run_dir=tmp_path / "other")
    save(manager(other), 1, 2)
    save(manager(world, resume=str(other.run_dir)), 3, base=100)
    moved = other.run_dir.rename(tmp_path / "moved")
    assert manager(world, resume=str(moved / "checkpoints/step_2")).newest().step == 3
    assert manager(world, resume=str(moved / "checkpoints/step_1")).newest().step == 1


def test_what_was_kept_under_a_larger_keep_stays(world, capsys):
    save(manager(world), 1, 2)
    save(manager(world, keep=4), 3, 4)
    for steps in (5, 6, 7), (8, 9):
        save(manager(world), *steps)
    assert listing(world) == [f"step_{step}" for step in (1, 2, 3, 4, 8, 9)]
    assert capsys.readouterr().err.count("larger checkpoint.keep") == 1


@pytest.mark.parametrize("wish", ["a file inside", "a link", "linked to", "read-only", "named", "another run's"])
def test_a_checkpoint_that_someone_wants_is_not_removed(world, tmp_path, wish):
    checkpoints, first = manager(world), world.run_dir / "checkpoints/step_1"
    other = dataclasses.replace(world, run_dir=tmp_path / "other")
    save(checkpoints, 1, 2)
    if wish == "a file inside":
        (first / "notes.txt").write_text("the good one")
    elif wish == "a link":
        first.symlink_to(first.rename(tmp_path / "elsewhere"))
    elif wish == "linked to":
        (world.run_dir / "best").symlink_to("checkpoints/step_1")
    elif wish == "read-only":
        (first / "index.json").chmod(0o444)
    elif wish == "named":
        manager(other, resume=str(first))
    else:
        save(manager(other), 1, base=100)
        shutil.copytree(other.run_dir / "checkpoints/step_1", first, dirs_exist_ok=True)
    before = contents(first)
    save(checkpoints, 3, 4, 5)
    assert listing(world) == ["step_1", "step_4", "step_5"]
    assert contents(first) == before


def test_a_users_files_with_our_names_are_set_aside(world):
    save(manager(world), 1)
    for name in ("metrics.jsonl", "plan.json", "summary.json"):
        (world.run_dir / name).write_text('{"step": 1, "mine": true}\n')
    checkpoints = manager(world)
    (world.run_dir / "checkpoints/step_2").mkdir()
    (world.run_dir / "checkpoints/step_2/weights.pt").write_text("mine")
    save(checkpoints, 2)
    kept = contents(world.run_dir / "set_aside")
    assert sorted(map(str, kept)) == ["metrics.jsonl", "plan.json", "step_2/weights.pt", "summary.json"]
    assert all(b"mine" in data for data in kept.values())


@pytest.mark.parametrize("when", ["between saves", "in a background save", "in the last save"])
@pytest.mark.parametrize("fate", ["moved", "replaced", "removed"])
def test_a_folder_that_goes_away_under_a_run_costs_no_work(world, tmp_path, monkeypatch, fate, when):
    def meddle():
        monkeypatch.undo()
        shutil.rmtree(world.run_dir) if fate == "removed" else world.run_dir.rename(tmp_path / "moved")
        if fate == "replaced":
            world.run_dir.mkdir()

    checkpoints, write = manager(world), writer.write_data_file
    save(checkpoints, 1)
    if when == "between saves":
        meddle()
    else:
        monkeypatch.setattr(writer, "write_data_file", lambda *arguments: (write(*arguments), meddle())[0])
    if when == "in a background save":
        save(checkpoints, 2)
    with pytest.raises(RunError, match="was moved or replaced") as stop:
        checkpoints.save(3, [("model/weight", Shard.whole(torch.full((4,), 3.0)))], {}, wait=when == "in the last save")
    (place,) = tmp_path.glob("run_rescued_*" if fate == "removed" else "moved")
    assert f"hydra.run.dir={place}" in str(stop.value)
    assert manager(dataclasses.replace(world, run_dir=place)).newest().read("model/weight").eq(3).all()
    assert os.listdir(world.run_dir) == [] if fate == "replaced" else not world.run_dir.exists()


def test_every_block_that_is_saved_verified_or_loaded_is_progress(world, monkeypatch):
    def posts(work):
        before = world._heartbeat.progress
        work()
        return world._heartbeat.progress - before

    def held(*arguments):
        wait_for(lambda: world.activity == "waiting for a checkpoint to be written")
        return write(*arguments)

    for module in (data_file, index, reader):
        monkeypatch.setattr(module, "BLOCK_BYTES", 4096)
    checkpoints, write = manager(world), writer.write_data_file
    shards = {"model/weight": Shard.whole(torch.ones(50, 1024))}
    assert posts(lambda: checkpoints.save(1, shards.items(), {}, wait=True)) >= 50
    monkeypatch.setattr(writer, "write_data_file", held)
    assert posts(lambda: (checkpoints.save(2, shards.items(), {}), checkpoints.wait())) >= 50
    assert posts(checkpoints.find) >= 50
    found = checkpoints.find()
    assert posts(lambda: found.load(shards.items())) >= 50
    assert posts(lambda: checkpoints.newest().read("model/weight")) >= 50


def look_ups_in_vain(config, world):
    """The names in the run folder that this rank asked for when they did not exist, for each rank."""
    missing = []

    def watched(call):
        def look(path, *arguments, **options):
            try:
                return call(path, *arguments, **options)
            except FileNotFoundError:
                missing.extend([str(path)] * str(path).startswith(str(world.run_dir)))
                raise

        return look

    with patch.multiple(os, **{name: watched(getattr(os, name)) for name in ("stat", "lstat", "open", "scandir")}):
        world = dataclasses.replace(world, local_size=1)
        shards = {f"model/{world.rank}": Shard.whole(torch.ones(4))}
        for steps in (1, 2, 3), (3, 4):
            checkpoints = manager(world)
            for step in steps:
                checkpoints.save(step, shards.items(), {}, wait=step == steps[-1])
            if world.rank == 0:
                (checkpoints.newest().path / "rank_1.bin").unlink()
    return checkpoints.ranks.on_all(lambda: missing)


def test_only_rank_0_looks_up_a_name_that_may_not_exist(tmp_path):
    first, second = launch(f"{__name__}.look_ups_in_vain", Config(mesh=MeshConfig(pp=2)), tmp_path)
    assert first and second == []
