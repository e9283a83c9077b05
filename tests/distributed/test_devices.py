import pytest

from pipetrain.distributed import devices
from pipetrain.ir.mesh import Mesh
from pipetrain.utils.errors import RefusedError
from tests.launch.program import make_config


def surround(monkeypatch, gpus=0, world_size=None, local_size=None):
    monkeypatch.setattr(devices, "_gpus", lambda: gpus)
    if world_size:
        values = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": local_size or world_size}
        for name, value in (values | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}).items():
            monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("machine", "settings", "mesh", "backend"),
    [
        ({}, {}, Mesh({"pp": 2}), "gloo"),
        ({}, {"dp": 2}, Mesh({"pp": 2, "dp": 2}), "gloo"),
        ({}, {"nodes": 3}, Mesh({"pp": 3}), "gloo"),
        ({}, {"nodes": 2, "dp": 2}, Mesh({"pp": 1, "dp": 2}), "gloo"),
        ({"gpus": 1}, {}, Mesh({"pp": 1}), "nccl"),
        ({"gpus": 8}, {"tp": 2, "nodes": 2}, Mesh({"pp": 8, "dp": 1, "tp": 2}), "nccl"),
        ({"gpus": 8}, {"device": "cpu"}, Mesh({"pp": 2}), "gloo"),
        ({"world_size": 6}, {"dp": 2}, Mesh({"pp": 3, "dp": 2}), "gloo"),
    ],
)
def test_auto(monkeypatch, machine, settings, mesh, backend):
    surround(monkeypatch, **machine)
    config = make_config(**{"pp": "auto", "device": "auto"} | settings)
    assert (devices.resolve_mesh(config), devices.resolve_backend(config)) == (mesh, backend)


@pytest.mark.parametrize(
    ("machine", "settings", "words"),
    [
        ({"world_size": 3}, {}, r"mesh\.pp=2 .* is 2 ranks, but the launcher started 3"),
        ({"world_size": 3}, {"pp": "auto", "dp": 2}, r"mesh\.dp=2 .* started 3"),
        ({"world_size": 6, "local_size": 3}, {"pp": 3, "tp": 2}, r"mesh\.tp=2 would span nodes"),
        ({}, {"pp": 1, "tp": 2, "nodes": 2, "address": "127.0.0.1:1"}, r"mesh\.tp=2 would span nodes"),
        ({}, {"pp": 3, "nodes": 2}, r"launch\.nodes=2 cannot share evenly"),
        ({}, {"nodes": 2}, r"needs launch\.address"),
        ({}, {"backend": "nccl"}, "needs GPUs"),
        ({}, {"device": "cuda"}, "sees no GPU"),
        ({"gpus": 1}, {"device": "auto"}, r"launch\.backend=gloo to let ranks share a GPU"),
    ],
)
def test_refusals(monkeypatch, machine, settings, words):
    surround(monkeypatch, **machine)
    config = make_config(**settings)
    with pytest.raises(RefusedError, match=words):
        devices.assign_ranks(config, devices.resolve_mesh(config))


def test_ranks_may_share_a_gpu_over_gloo(monkeypatch):
    surround(monkeypatch, gpus=1)
    assert devices.assign_ranks(make_config(pp=4, device="cuda", backend="gloo"), Mesh({"pp": 4})).ranks == range(4)


def test_only_the_first_launcher_owns_the_run_folder(monkeypatch):
    assert devices.owns_run_folder(make_config())
    assert not devices.owns_run_folder(make_config(nodes=2, node_rank=1))
    surround(monkeypatch, world_size=2)
    assert not devices.owns_run_folder(make_config())
