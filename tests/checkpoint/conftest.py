import pytest
import torch
import torch.distributed as dist

from pipetrain.distributed.world import World
from pipetrain.ir.mesh import Mesh


@pytest.fixture
def world(tmp_path):
    """A one-rank world in this process."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    (tmp_path / "run").mkdir()
    yield World(0, Mesh({"pp": 1}), torch.device("cpu"), "gloo", tmp_path / "run", 1, 0, dist.group.WORLD)
    dist.destroy_process_group()
