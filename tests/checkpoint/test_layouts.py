"""Any layout saves, and any other loads."""

import itertools
import math
import os
import pickle
import resource

import pytest
import torch

from pipetrain.checkpoint import Checkpoint, Checkpoints, data_file, reader
from pipetrain.checkpoint.boxes import boxes_of
from pipetrain.config.schema import Config, MeshConfig
from pipetrain.ir.shard import Shard
from pipetrain.launch import launch
from pipetrain.utils.errors import RunError
from tests.gpus import on_gpu
from tests.support import Scenario
from tests.toys import TinyLM, tokens


def tensors():
    generator = torch.Generator().manual_seed(0)
    return {
        "model/matrix": torch.randn(67, 41, generator=generator),
        "model/mask": torch.rand(7, generator=generator) > 0.5,
        "model/kernel": torch.randn(5, 3, 2, 3, generator=generator).bfloat16(),
        "model/counter": torch.tensor(2**40 + 1),
        "model/empty": torch.zeros(0, 4),
        "model/größe.0": torch.randn(3, 2, dtype=torch.complex64, generator=generator),
        "optimizer/matrix/step": torch.tensor(3.0),
        "optimizer/matrix/codes": torch.randint(255, (1, 9), dtype=torch.uint8, generator=generator),
    }


def shards_of(tensor, dim, boxes, ranges):
    """Cut along `dim` as tensor parallelism does, then each box into flat ranges as ZeRO does."""
    shape = tuple(tensor.shape)
    dim = dim % tensor.dim() if shape else None
    offset = 0
    for box in tensor.tensor_split(boxes, dim) if shape else [tensor]:
        offsets = tuple(offset if each == dim else 0 for each in range(len(shape)))
        start = 0
        for part in box.reshape(-1).tensor_split(ranges):
            yield Shard(part.clone(), shape, offsets, tuple(box.shape), start)
            start += len(part)
        offset += box.shape[dim] if shape else 0


def assert_holds_tensors(checkpoint):
    assert set(checkpoint.tensors) == set(tensors())
    for key, expected in tensors().items():
        torch.testing.assert_close(checkpoint.read(key), expected, rtol=0, atol=0)
        for layout in [(0, 2, 1), (-1, 3, 2), (1, 1, 7)]:
            for shard in shards_of(expected, *layout):
                wanted = shard.data.clone()
                shard.data.zero_()
                checkpoint.load([(key, shard)])
                assert torch.equal(shard.data, wanted)


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 4), (2, 1, 3, 2)])
def test_every_flat_range_is_tiled_by_its_boxes(shape):
    whole = torch.arange(math.prod(shape)).view(shape)
    for start, end in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
        boxes = boxes_of(Shard(whole.view(-1)[start:end], shape, (0,) * len(shape), shape, start))
        assert [value for box in boxes for value in box.data.flatten().tolist()] == list(range(start, end))
        for offsets, data in boxes:
            assert torch.equal(whole[tuple(slice(at, at + size) for at, size in zip(offsets, data.shape))], data)


def save_on_four_ranks(config, world):
    checkpoints = Checkpoints(config.checkpoint, world, {})
    assert checkpoints.find() is None
    shards = {key: each for key, value in tensors().items() for each in [*shards_of(value, -1, 2, 2)][world.rank :][:1]}
    checkpoints.save(1, shards.items(), {"rank": world.rank})
    checkpoints.wait()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if world.rank == 2:  # the kernel refuses this rank's writes, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    with pytest.raises(RunError, match=r"step_2: rank 2: .*too large.*unharmed"):
        checkpoints.save(2, shards.items(), {}, wait=True)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    checkpoints.save(3, shards.items(), {}, wait=True)
    if world.rank == 3:  # a file that only this rank verifies
        os.truncate(world.run_dir / "checkpoints/step_3/rank_3.bin", 10)
    checkpoints = Checkpoints(config.checkpoint, world, {})
    assert checkpoints.find().step == 1
    checkpoints.adopt()


def test_four_ranks_save_and_agree_on_failures(tmp_path):
    launch("tests.checkpoint.test_layouts.save_on_four_ranks", Config(mesh=MeshConfig(pp=4)), tmp_path)
    assert os.listdir(tmp_path / "checkpoints") == ["step_1"]
    checkpoint = Checkpoint(tmp_path / "checkpoints/step_1")
    assert checkpoint.state == {"rank": 0}
    assert_holds_tensors(checkpoint)


def save_whole(world, wait=True):
    checkpoints = Checkpoints(Config().checkpoint, world, {})
    checkpoints.save(1, [(key, Shard.whole(value)) for key, value in tensors().items()], {}, wait=wait)
    checkpoints.newest().verify()
    return checkpoints.newest()


@pytest.mark.parametrize("wait", [False, True])
def test_tensors_larger_than_a_block_round_trip(world, monkeypatch, wait):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 500)
    assert_holds_tensors(save_whole(world, wait))


def test_opening_unpickles_nothing(world, monkeypatch):
    path = save_whole(world).path
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.delattr(module, name)
    assert sorted(os.listdir(path)) == ["index.json", "rank_0.bin"]
    assert_holds_tensors(Checkpoint(path))


def test_a_tensor_with_a_hole_is_never_published(world):
    half = Shard(torch.ones(2), (4,), (0,), (4,))
    with pytest.raises(RunError, match="model/weight"):
        Checkpoints(Config().checkpoint, world, {}).save(1, [("model/weight", half)], {}, wait=True)
    assert not list(world.run_dir.glob("checkpoints/*"))


def round_trips(config, world):
    shards = {key: Shard.whole(value.to(world.device)) for key, value in tensors().items()}
    checkpoints, is_equal = Checkpoints(config.checkpoint, world, {}), []
    for step, wait in enumerate([False, True], 1):
        checkpoints.save(step, shards.items(), {}, wait=wait)
        for shard in shards.values():
            shard.data.zero_()
        checkpoints.newest().load(shards.items())
        is_equal += [torch.equal(shards[key].data.cpu(), value.view(-1)) for key, value in tensors().items()]
    return is_equal


@pytest.mark.parametrize("device", [pytest.param(("launch.device=cpu",), id="cpu"), on_gpu(name="gpu")])
def test_tensors_may_change_as_soon_as_a_save_has_begun(tmp_path, device):
    assert set(Scenario(TinyLM, tokens()).launch(tmp_path, "mesh.pp=1", *device, task=round_trips)) == {True}
