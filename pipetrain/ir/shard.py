"""The part of a named tensor that one rank holds."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Shard:
    """`data` is the row-major range of a box that begins at element `start`, as a view of live memory.

    Tensor parallelism chooses the box; ZeRO chooses the range. A whole tensor is the box with zero offsets.
    """

    data: torch.Tensor
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    start: int = 0

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Shard":
        shape = tuple(tensor.shape)
        return cls(tensor.view(-1), shape, (0,) * len(shape), shape)


Shards = list[tuple[str, Shard]]  # each with its tensor's name; a rank may hold several parts of one


def slices(offsets: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    """The index of a box in its tensor."""
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))
