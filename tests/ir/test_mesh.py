import pytest
import torch

from pipetrain.ir.bucket_policy import BucketPolicy, bucket_policy
from pipetrain.ir.mesh import Mesh, Placement
from pipetrain.ir.program import ParamSpec


def test_ranks_are_numbered_like_the_elements_of_an_array():
    mesh, ranks = Mesh({"tp": 2, "pp": 4, "dp": 3, "ep": 2}), torch.arange(48).view(4, 3, 2, 2)
    assert (mesh.size(), mesh.size("dp"), mesh.size("pp", "tp")) == (48, 3, 8)
    for rank in range(48):
        assert ranks[tuple(mesh.coordinate(rank).values())] == rank == mesh.rank(**mesh.coordinate(rank))
    assert mesh.groups("dp") == list(map(tuple, ranks.movedim(1, -1).reshape(-1, 3).tolist()))
    assert mesh.groups("dp", "tp", "ep") == list(map(tuple, ranks.view(4, -1).tolist()))
    with pytest.raises(KeyError):
        mesh.size("cp")


@pytest.mark.parametrize("dims", [(0, 1), (1, 1)])
def test_the_parts_along_two_axes_make_up_a_parameter_once(dims):
    mesh, held = Mesh({"dp": 2, "tp": 3}), torch.zeros(4, 12)
    spec = ParamSpec(
        (4, 12), held.dtype, (0,), True, {"dp": Placement("shard", dims[0]), "tp": Placement("shard", dims[1])}
    )
    for rank in range(6):
        (top, left), (height, width) = spec.local_box(mesh, rank)
        held[top : top + height, left : left + width] += 1
    assert held.eq(1).all() and spec.local_bytes(mesh) == held.nbytes // 6


@pytest.mark.parametrize(
    ("dp", "zero", "pp_ranks", "elementwise", "expected"),
    [
        (1, 2, [0], True, (1, False, False)),
        (1, 0, [0, 3], True, (2, True, False)),
        (1, 2, [0, 3], False, (2, False, False)),
        (1, 0, [0, 0], True, (1, False, False)),
        (4, 0, [0, 3], True, (8, False, False)),
        (4, 1, [0], False, (4, True, False)),
        (4, 2, [0], False, (4, True, True)),
        (4, 2, [0, 0], False, (4, True, True)),
        (4, 3, [0], False, (4, True, True, True)),
        (4, 3, [0, 3], False, (8, True, False, False)),
        (1, 3, [0], False, (1, False, False, False)),
    ],
)
def test_bucket_policies(dp, zero, pp_ranks, elementwise, expected):
    assert bucket_policy(Mesh({"pp": 4, "dp": dp}), zero, pp_ranks, elementwise=elementwise) == BucketPolicy(*expected)
