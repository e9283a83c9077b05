"""A slice of a flat buffer, described as rectangular boxes of the tensor that it is part of."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pipetrain.ir.shard import Shard

Point = tuple[int, ...]


class Box(NamedTuple):
    offsets: Point
    data: torch.Tensor  # a view of the shard's memory, in the box's shape


def boxes_of(shard: Shard) -> list[Box]:
    """The shard as at most `2 * dimensions - 1` boxes, in the order of its memory."""
    flat = shard.data.detach().view(-1)
    if shard.start + flat.numel() > math.prod(shard.sizes):
        raise ValueError(f"{flat.numel()} elements from {shard.start} do not fit a box of {shard.sizes}.")
    boxes, position = [], 0
    for offsets, sizes in split_range(tuple(shard.sizes), shard.start, shard.start + flat.numel()):
        end = position + math.prod(sizes)
        boxes.append(Box(tuple(a + b for a, b in zip(shard.offsets, offsets)), flat[position:end].view(sizes)))
        position = end
    return boxes


def intersection(offsets: Point, sizes: Point, other_offsets: Point, other_sizes: Point) -> tuple[Point, Point] | None:
    """The offsets and sizes of what two boxes have in common, if anything."""
    starts = tuple(map(max, offsets, other_offsets))
    ends = (min(a + n, b + m) for a, n, b, m in zip(offsets, sizes, other_offsets, other_sizes))
    common = tuple(end - start for start, end in zip(starts, ends))
    return (starts, common) if all(size > 0 for size in common) else None


def split_range(shape: Point, start: int, end: int) -> Iterator[tuple[Point, Point]]:
    """Offsets and sizes of the boxes that hold the row-major elements `start` to `end` of `shape`."""
    if start == end:
        return
    if not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < end:
        row, skipped = divmod(start, row_size)
        whole_rows = 0 if skipped else (end - start) // row_size
        if whole_rows:
            yield (row, *[0] * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_size
        else:
            count = min(end - start, row_size - skipped)
            for offsets, sizes in split_range(shape[1:], skipped, skipped + count):
                yield (row, *offsets), (1, *sizes)
            start += count
