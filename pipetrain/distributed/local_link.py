"""Messages between CPU ranks on one machine. A pipe carries the address, and the receiver copies from there.

Unlike gloo's messages they need no thread to wake on a core that is busy computing.
"""

import os
import select
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pipetrain.distributed import local_memory
from pipetrain.distributed.exchange import all_gather_json

_ADDRESS_BYTES = 8


class LocalLink:
    """To one other rank. Messages arrive in the order in which they are sent, and a send never waits."""

    def __init__(self, process: int, reading: Sequence[int], writing: Sequence[int]) -> None:
        self._process = process
        (self._addresses_in, self._receipts_in), (self._addresses_out, self._receipts_out) = reading, writing
        self._unread: deque[torch.Tensor] = deque()  # kept alive until the peer has copied them
        self._expected: deque[torch.Tensor] = deque()
        self._posted = self._filled = 0
        self._receipts = select.poll()
        self._receipts.register(self._receipts_in, select.POLLIN)

    def send(self, buffer: torch.Tensor) -> None:
        self._drop_copied()
        self._unread.append(buffer)
        _write(self._addresses_out, buffer.data_ptr().to_bytes(_ADDRESS_BYTES))

    def finish_sends(self) -> None:
        while self._unread:
            self._take_receipts()

    def _drop_copied(self) -> None:
        if self._unread and self._receipts.poll(0):
            self._take_receipts()

    def _take_receipts(self) -> None:
        for _ in _read(self._receipts_in, len(self._unread)):
            self._unread.popleft()

    def receive(self, buffer: torch.Tensor) -> Callable[[], None]:
        self._expected.append(buffer)
        self._posted = number = self._posted + 1

        def wait() -> None:
            while self._filled < number:
                address = int.from_bytes(_read(self._addresses_in, _ADDRESS_BYTES))
                local_memory.read(self._process, address, self._expected.popleft())
                self._filled += 1
                _write(self._receipts_out, b".")
            self._drop_copied()

        return wait

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for pipe in (self._addresses_in, self._receipts_in, self._addresses_out, self._receipts_out):
            close(pipe)


def connect(rank: int, processes: Sequence[int], peers: Sequence[int], group: Any) -> dict[int, LocalLink]:
    """A link to each of `peers`, which must name this rank in turn. Collective over all of `processes`."""
    pipes = {peer: (os.pipe(), os.pipe()) for peer in peers}
    ends = {peer: [end for _, end in pair] for peer, pair in pipes.items()}
    everyone = all_gather_json(ends, group, dict[int, list[int]])
    links = {}
    for peer, pair in pipes.items():
        writing = [os.open(f"/proc/{processes[peer]}/fd/{end}", os.O_WRONLY) for end in everyone[peer][rank]]
        links[peer] = LocalLink(processes[peer], [end for end, _ in pair], writing)
    dist.barrier(group)
    for pair in pipes.values():
        for _, end in pair:
            os.close(end)  # so that the pipe ends when the peer does
    return links


def _read(pipe: int, most: int) -> bytes:
    if not (data := os.read(pipe, most)):
        raise dist.DistNetworkError("A peer has closed its link.")
    return data


def _write(pipe: int, data: bytes) -> None:
    try:
        os.write(pipe, data)
    except BrokenPipeError as error:
        raise dist.DistNetworkError("A peer has closed its link.") from error
