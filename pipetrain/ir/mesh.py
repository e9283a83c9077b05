"""The pp x dp x tp mesh, its sub-meshes, and how a tensor is placed on one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipetrain.utils.errors import RefusedError


class Coordinate(NamedTuple):
    pp: int
    dp: int
    tp: int


@dataclass(frozen=True)
class Mesh:
    """Ranks are numbered with tp fastest, so that a tensor-parallel group stays inside a node."""

    pp: int
    dp: int = 1
    tp: int = 1

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.tp

    def rank(self, pp: int, dp: int, tp: int) -> int:
        return (pp * self.dp + dp) * self.tp + tp

    def coordinate(self, rank: int) -> Coordinate:
        return Coordinate(rank // (self.dp * self.tp), rank // self.tp % self.dp, rank % self.tp)

    def sub_mesh(self, pp: int) -> "SubMesh":
        first = self.rank(pp, 0, 0)
        return SubMesh(("dp", "tp"), (self.dp, self.tp), tuple(range(first, first + self.dp * self.tp)))


@dataclass(frozen=True)
class SubMesh:
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]


def merge(sub_meshes: Sequence[SubMesh]) -> SubMesh:
    """The global mesh, over which the overflow flag and the gradient norm are reduced."""
    first = sub_meshes[0]
    for other in sub_meshes:
        if (other.axes, other.shape) != (first.axes, first.shape):
            raise RefusedError(f"Sub-meshes differ: {first.axes} {first.shape} and {other.axes} {other.shape}.")
    ranks = tuple(rank for sub_mesh in sub_meshes for rank in sub_mesh.ranks)
    return SubMesh(("pp", *first.axes), (len(sub_meshes), *first.shape), ranks)


@dataclass(frozen=True)
class Placement:
    """How a tensor lies along one mesh axis."""

    kind: Literal["replicate", "shard", "partial"] = "replicate"
    dim: int | None = None
    groups: int = 1  # the dimension is this many runs, each divided among the ranks, as batch x heads is

    def __str__(self) -> str:
        if self.groups > 1:
            return f"strided_shard:{self.dim}"
        return {"replicate": "replicate", "shard": f"shard:{self.dim}", "partial": "partial:sum"}[self.kind]


REPLICATE = Placement()
PARTIAL = Placement("partial")
