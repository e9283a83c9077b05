"""Linux calls that make large CPU buffers cheap: huge pages, and reading another rank's memory with a single copy."""

import ctypes
import errno
import mmap
import os
import secrets
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World

_LIBC = ctypes.CDLL(None, use_errno=True)
_HUGE_PAGE = 2 << 20
_CHUNK_BYTES = 1 << 18  # stays in a core's own cache between being read and being added


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On the CPU it asks for huge pages, since every step walks through all of it several times."""
    if device.type != "cpu" or size * dtype.itemsize < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    try:
        memory.madvise(mmap.MADV_HUGEPAGE)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a kernel without huge pages
            raise
    return torch.frombuffer(memory, dtype=dtype)


def readable_processes(world: World, group: Any, ranks: Sequence[int]) -> list[int] | None:
    """Each rank's process id, if they are CPU ranks that the system lets read one another. Collective.

    Each reads a random mark, as ids differ between containers.
    """
    if world.device.type != "cpu" or len({rank // world.local_size for rank in ranks}) > 1:
        return None
    mark = torch.tensor([secrets.randbits(63)])
    marks = all_gather_json((os.getpid(), mark.data_ptr(), int(mark)), group)

    def shows_mark(process: int, address: int, expected: int) -> bool:
        try:
            return int(read(process, address, torch.zeros_like(mark))) == expected
        except (dist.DistNetworkError, AttributeError):
            return False

    allowed = torch.tensor(int(all(shows_mark(*theirs) for theirs in marks)))
    dist.all_reduce(allowed, dist.ReduceOp.MIN, group=group)
    return [process for process, _, _ in marks] if allowed else None


def read(process: int, address: int, into: torch.Tensor) -> torch.Tensor:
    done = 0
    while done < into.nbytes:
        here, there = ((ctypes.c_size_t * 2)(at + done, into.nbytes - done) for at in (into.data_ptr(), address))
        one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        call = _LIBC.process_vm_readv
        call.restype = ctypes.c_ssize_t
        if (count := call(process, here, one, there, one, no_flags)) <= 0:
            raise dist.DistNetworkError(f"Cannot read from a peer: {os.strerror(ctypes.get_errno())}")
        done += count
    return into


def add(process: int, address: int, to: torch.Tensor) -> None:
    scratch = to.new_empty(_CHUNK_BYTES // to.element_size())
    for index, chunk in enumerate(to.split(len(scratch))):
        chunk.add_(read(process, address + index * _CHUNK_BYTES, scratch[: len(chunk)]))
