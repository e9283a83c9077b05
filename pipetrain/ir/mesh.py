"""A mesh of ranks with named axes, and how a tensor is placed along one."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

AXES = ("pp", "dp", "tp")  # the last changes fastest with the rank, so a tensor-parallel group stays inside a node


@dataclass(frozen=True)
class Mesh:
    """As in `Mesh({"pp": 4, "dp": 2})`. An axis that is left out has size 1."""

    axes: Mapping[str, int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", {**dict.fromkeys(AXES, 1), **self.axes})

    def __str__(self) -> str:
        return " ".join(f"{axis}={size}" for axis, size in self.axes.items())

    def size(self, *axes: str) -> int:
        """The number of ranks along these axes, or in the whole mesh."""
        return math.prod(self.axes[axis] for axis in axes or self.axes)

    def rank(self, **coordinate: int) -> int:
        rank = 0
        for axis, size in self.axes.items():
            rank = rank * size + coordinate[axis]
        return rank

    def coordinate(self, rank: int) -> dict[str, int]:
        coordinate = {}
        for axis, size in reversed(list(self.axes.items())):
            rank, coordinate[axis] = divmod(rank, size)
        return dict(reversed(coordinate.items()))

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        """The sets of ranks that differ only along these axes. `groups("dp", "tp")` are the stages' sub-meshes."""
        found: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.size()):
            others = self.coordinate(rank) | dict.fromkeys(axes, 0)
            found.setdefault(tuple(others.values()), []).append(rank)
        return list(map(tuple, found.values()))


@dataclass(frozen=True)
class Placement:
    """How a tensor lies along one mesh axis.

    A `routed` one has a row for each token and expert. A rank's begins with the rows of its own experts, and its other
    rows mean nothing.
    """

    kind: Literal["replicate", "shard", "partial", "routed"] = "replicate"
    dim: int | None = None
    groups: int = 1  # the dimension is this many runs, each divided among the ranks, as batch x heads is
    padded: bool = False  # the ranks do not divide the dimension, so the last parts end in padding
    routing: Hashable = None  # for `routed`, what says which rows go to which expert

    def __str__(self) -> str:
        if self.groups > 1:
            return f"strided_shard:{self.dim}"
        return {"replicate": "replicate", "partial": "partial:sum"}.get(self.kind, f"{self.kind}:{self.dim}")


REPLICATE = Placement()
PARTIAL = Placement("partial")
