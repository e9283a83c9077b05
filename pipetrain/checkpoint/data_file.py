"""Getting a rank's bytes to disk with as little CPU as possible: on a CPU run, every core is busy training."""

import errno
import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from pipetrain.checkpoint.index import BLOCK_BYTES, DataFile, Progress

PAGE = mmap.PAGESIZE  # direct writes need their address, position and length to be multiples of it
UNSYNCED_BYTES = 64 << 20  # the most in the page cache: one sync of a whole file would show no progress


class Staging:
    """Page-aligned host memory that holds a snapshot. It is reused, so that only the first save faults it in."""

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
            memory = torch.empty(size + PAGE, dtype=torch.uint8, device="cpu", pin_memory=bool(devices))
            self._memory = memory[-memory.data_ptr() % PAGE :][:size]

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
    """Write and sync blocks from `Staging`.

    Whole pages bypass the page cache where the file system allows: filling the cache costs far more CPU than the copy
    and the checksum together, and evicts the training data.
    """
    size = checksum = unsynced = 0
    with open(path, "xb", buffering=0) as file:
        direct = _open_direct(path)
        try:
            for block in blocks:
                rest = block.numpy().data
                checksum = zlib.crc32(rest, checksum)
                while rest:
                    pages = len(rest) - len(rest) % PAGE
                    if direct is not None and pages and size % PAGE == 0:
                        try:
                            count = os.pwrite(direct, rest[:pages], size)
                        except OSError as error:
                            if error.errno not in (errno.EINVAL, errno.EFAULT):  # this file system or memory cannot
                                raise
                            os.close(direct)
                            direct, count = None, 0
                    else:
                        count = os.pwrite(file.fileno(), rest, size)
                        unsynced += count
                    rest, size = rest[count:], size + count
                if unsynced >= UNSYNCED_BYTES:
                    os.fsync(file.fileno())
                    unsynced = 0
                progress()
        finally:
            if direct is not None:
                os.close(direct)
        os.fsync(file.fileno())
    return DataFile(size, checksum)


def _open_direct(path: Path) -> int | None:
    try:
        return os.open(path, os.O_WRONLY | os.O_DIRECT)
    except (AttributeError, OSError):
        return None
