import os
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipetrain.checkpoint import Checkpoint, Checkpoints
from pipetrain.checkpoint.export import export
from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError
from pipetrain.shard import Shard


def weights(step):
    return {
        "a.weight": torch.arange(12.0).view(3, 4) * step,
        "b.weight": torch.arange(3.0).bfloat16(),
        "count": torch.tensor(step),
        "empty": torch.zeros(2, 0),
    }


@pytest.fixture
def run(world):
    checkpoints = Checkpoints(Config(), world, {})
    for step in (1, 2):
        tensors = {f"model/{name}": value for name, value in weights(step).items()}
        tensors |= {"model/cache": torch.ones(2), "optimizer/a.weight/exp_avg": torch.ones(3, 4)}
        shards = {key: Shard.whole(value) for key, value in tensors.items()}
        checkpoints.save(step, shards, {"unsaved_buffers": ["cache"]}, wait=True)
    return world.run_dir


@pytest.mark.parametrize(
    "source, out, file, step",
    [
        ("checkpoints/step_1", "my é.safetensors", "my é.safetensors", 1),
        ("checkpoints", "a/b", "a/b/model.safetensors", 2),
        (".", ".", "model.safetensors", 2),
    ],
)
def test_the_state_dict_is_exported(run, tmp_path, source, out, file, step):
    export(run / source, tmp_path / out)
    torch.testing.assert_close(load_file(tmp_path / file), weights(step), rtol=0, atol=0)


def test_tensors_are_not_gathered_in_memory(run, tmp_path, monkeypatch):
    read, references, most_alive = Checkpoint.read, [], []

    def watched(self, key):
        tensor = read(self, key)
        references.extend([weakref.ref(tensor.untyped_storage())] if tensor.numel() else [])
        most_alive.append(sum(reference() is not None for reference in references))
        return tensor

    monkeypatch.setattr(Checkpoint, "read", watched)
    export(run, tmp_path / "out")
    assert len(most_alive) == 4
    assert max(most_alive) <= 2  # the one being read, and the one just written


@pytest.mark.parametrize("existing, out", [("w.safetensors",) * 2, ("model.safetensors", "."), ("notes", "notes")])
def test_nothing_is_overwritten(run, tmp_path, existing, out):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(RefusedError, match="already exists"):
        export(run, tmp_path / out)
    assert (tmp_path / existing).read_text() == "mine"


def test_damage_is_never_exported(run, tmp_path, capsys):
    os.truncate(run / "checkpoints/step_2/rank_0.bin", 80)
    with pytest.raises(RefusedError, match=r"rank_0\.bin was truncated"):
        export(run / "checkpoints/step_2", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert load_file(export(run, tmp_path / "out"))["count"] == 1
    assert "step_2 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("source, message", [("nowhere", "no such folder"), (".", "neither index.json")])
def test_what_is_not_a_checkpoint_is_refused(tmp_path, source, message):
    with pytest.raises(RefusedError, match=message):
        export(tmp_path / source, tmp_path / "out")


@pytest.mark.parametrize("final, described", [(weights(2), True), ({"merged": torch.ones(1)}, False)])
def test_a_folder_gets_the_config_of_a_matching_final_model(run, tmp_path, final, described):
    (run / "model").mkdir()
    save_file(final, run / "model/model.safetensors")
    (run / "model/config.json").write_text("{}")
    assert load_file(export(run / "checkpoints/step_1", tmp_path / "out"))["count"] == 1
    assert (tmp_path / "out/config.json").exists() == described
