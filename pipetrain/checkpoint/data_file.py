"""Copying a rank's tensors to host memory, and writing them as one file."""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from pipetrain.checkpoint.index import DataFile, Progress
from pipetrain.models.weights import BLOCK_BYTES, UNSYNCED_BYTES


class Staging:
    """Host memory that holds a snapshot. It is reused, so that only the first save faults it in.

    It is in blocks whose size is a power of two, because torch rounds each pinned allocation up to one.
    """

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []

    def snapshot(self, tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Copy all the tensors now. The result yields their bytes, and training may change them meanwhile."""
        blocks = list(self._copy(tensors, itertools.count()))
        _wait_for_copies(tensors)
        return iter(blocks)

    def stream(self, tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield the tensors' bytes through one block, for a caller that leaves them alone until the end."""
        for block in self._copy(tensors, itertools.repeat(0)):
            _wait_for_copies(tensors)
            yield block

    def _copy(self, tensors: Sequence[torch.Tensor], places: Iterator[int]) -> Iterator[torch.Tensor]:
        """`places` are the blocks to fill, one after another."""
        is_pinned, filled = any(tensor.is_cuda for tensor in tensors), 0
        for tensor in tensors:
            rest = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            while count := min(len(rest), BLOCK_BYTES - filled):
                if not filled and (place := next(places)) == len(self._blocks):
                    self._blocks.append(torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned))
                self._blocks[place][filled : filled + count].copy_(rest[:count], non_blocking=True)
                rest, filled = rest[count:], (filled + count) % BLOCK_BYTES
                if not filled:
                    yield self._blocks[place]
        if filled:
            yield self._blocks[place][:filled]


def _wait_for_copies(tensors: Sequence[torch.Tensor]) -> None:
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def write_data_file(path: Path, blocks: Iterable[torch.Tensor], progress: Progress) -> DataFile:
    """Write and sync blocks from `Staging`."""
    checksum = synced = 0
    with open(path, "xb") as file:
        for block in blocks:
            checksum = zlib.crc32(block.numpy().data, checksum)
            file.write(block.numpy().data)
            if file.tell() - synced >= UNSYNCED_BYTES:
                os.fsync(file.fileno())
                synced = file.tell()
            progress()
        file.flush()
        os.fsync(file.fileno())
        return DataFile(file.tell(), checksum)
