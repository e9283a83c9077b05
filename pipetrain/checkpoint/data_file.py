"""Copying a rank's tensors to host memory, and writing them as one file."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from pipetrain.checkpoint.index import DataFile, Progress
from pipetrain.models.weights import BLOCK_BYTES, UNSYNCED_BYTES


class Staging:
    """Host memory that holds a snapshot. It is reused, so that only the first save faults it in."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def snapshot(self, tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Copy all the tensors now. The result yields their bytes, and training may change them meanwhile."""
        size = max(1, sum(tensor.nbytes for tensor in tensors))
        return iter([block for whole in self._blocks(tensors, size) for block in whole.split(BLOCK_BYTES)])

    def stream(self, tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield the tensors' bytes through one small block, for a caller that leaves them alone until the end."""
        return self._blocks(tensors, BLOCK_BYTES)

    def _blocks(self, tensors: Sequence[torch.Tensor], size: int) -> Iterator[torch.Tensor]:
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        if len(self._memory) < size:
            self._memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=bool(devices))

        def arrived(count: int) -> torch.Tensor:
            for device in devices:
                torch.cuda.current_stream(device).synchronize()
            return self._memory[:count]

        filled = 0
        for tensor in tensors:
            rest = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            while count := min(len(rest), size - filled):
                self._memory[filled : filled + count].copy_(rest[:count], non_blocking=True)
                rest, filled = rest[count:], filled + count
                if filled == size:
                    yield arrived(filled)
                    filled = 0
        if filled:
            yield arrived(filled)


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
