import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support import Result, Scenario
from tests.toys import TinyLM, tokens

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def train(direct, config, world):
    """Returns the bytes that rank 0 read from another rank's memory, less the marks that it read to try that out."""
    from pipetrain.distributed import local_memory
    from pipetrain.trainer import loop

    sizes, read = [], local_memory.read
    local_memory.read = lambda process, address, into: (sizes.append(into.nbytes), read(process, address, into))[1]
    if not direct:
        local_memory.readable_processes = lambda *_: None
    loop.train(config, world)
    return sum(size for size in sizes if size > 8)


@pytest.mark.skipif(
    sys.platform != "linux" or (SCOPE.exists() and int(SCOPE.read_text()) > 0), reason="ranks cannot read each other"
)
@pytest.mark.parametrize("mesh", [("mesh.pp=1", "mesh.dp=3"), ("mesh.pp=2",)])
def test_direct_reads_and_sockets_give_the_same_bits(tmp_path, mesh):
    job, weights = Scenario(partial(TinyLM, layers=2, width=384), tokens()), {}
    for direct in (True, False):
        read = job.launch(tmp_path / str(direct), *mesh, "launch.device=cpu", task=partial(train, direct))
        assert (read > 0) == direct
        weights[direct] = Result.read(tmp_path / str(direct)).weights
    assert all(torch.equal(weights[True][name], weights[False][name]) for name in weights[True])


def exchange(config, world):
    from pipetrain.distributed.exchange import all_gather_json, gather_json

    own = {world.rank: (Path(f"caf\udce9/{'x' * 50 * world.rank}"), float("inf"))}
    return all_gather_json(own, world.control, dict[int, tuple[Path, float]]), gather_json("\udce9", world.control)


def test_values_of_any_length_keep_their_types(tmp_path):
    typed, texts = Scenario(TinyLM, []).launch(tmp_path, task=exchange)
    assert typed == [{rank: (Path(f"caf\udce9/{'x' * 50 * rank}"), float("inf"))} for rank in range(2)]
    assert texts == ["\udce9"] * 2


def as_on_nccl(config, world):
    """gloo runs the calls that NCCL would get. The list forms, for which NCCL allocates a copy, are taken away."""
    from pipetrain.distributed.groups import Group

    group, flat = Group(world, [0, 1], blocking=False), torch.arange(6.0) + 10 * world.rank
    group._is_gloo = False
    torch.distributed.reduce_scatter = torch.distributed.all_gather = None
    group.reduce_scatter(flat)()
    group.all_gather(flat)()
    return flat.tolist()


def test_zero_s_collectives_work_in_place(tmp_path):
    assert Scenario(TinyLM, []).launch(tmp_path, task=as_on_nccl) == [10, 12, 14, 16, 18, 20]
