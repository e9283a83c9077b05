import gc
import os
import tempfile

import pytest

from tests import gpus

pytest.register_assert_rewrite("tests.support")
gpus.hide()

_CACHE = tempfile.TemporaryDirectory(prefix="pipetrain-tests-")
os.environ.setdefault("PIPETRAIN_CACHE", _CACHE.name)
# A test must run the code that it is about. Those of tests/compiler/cache turn it on again.
os.environ.setdefault("PIPETRAIN_PLAN_CACHE", "off")


def pytest_addoption(parser):
    parser.addoption("--on-gpu", choices=["gloo", "nccl"], help="train each Job that names no device on a GPU")


def pytest_configure(config):
    if backend := config.getoption("--on-gpu"):
        if not gpus.count():
            raise pytest.UsageError("--on-gpu: torch sees no GPU")
        gpus.DEFAULTS[:] = ["launch.device=cuda", f"launch.backend={backend}"]


def pytest_collection_finish():
    gc.freeze()  # searching the imported libraries for garbage took a sixth of the time of a test that plans


@pytest.fixture
def world(tmp_path):
    """A one-rank world in this process."""
    import torch
    import torch.distributed as dist

    from pipetrain.distributed.world import World
    from pipetrain.ir.mesh import Mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    (tmp_path / "run").mkdir()
    yield World(0, Mesh({"pp": 1}), torch.device("cpu"), "gloo", tmp_path / "run", 1, 0, dist.group.WORLD)
    dist.destroy_process_group()
