"""Messages between stages. A send or receive only starts one."""

from collections import defaultdict, deque
from collections.abc import Callable

import torch
import torch.distributed as dist

from pipetrain.distributed import local_link, local_memory
from pipetrain.distributed.groups import Wait, started
from pipetrain.distributed.world import World

_UNFINISHED_SENDS = 4  # for each peer; each holds its buffer


class P2P:
    """To the other ranks of this rank's pipeline, on a communicator that carries nothing else. Collective to make."""

    def __init__(self, world: World, blocking: bool) -> None:
        mesh, at = world.mesh, world.coordinate
        self._group = world.new_group(range(mesh.size())) if mesh.size() > 1 else None
        self._blocking = blocking
        self.device = torch.device("cpu") if world.backend == "gloo" else world.device  # gloo sends only from the CPU
        self._sends: dict[int, deque[Wait]] = defaultdict(deque)
        self._sized: deque[Callable[[], None]] = deque()  # each posts the receive of a message, once its size is here
        self._local: dict[int, local_link.LocalLink] = {}
        peers = [] if blocking else [world.peer(pp=pp) for pp in range(mesh.size("pp")) if pp != at["pp"]]
        if peers and (processes := local_memory.readable_processes(world, self._group, range(mesh.size()))):
            self._local = local_link.connect(world.rank, processes, peers, self._group)

    def send(self, buffer: torch.Tensor, peer: int) -> None:
        if self._local:
            self._local[peer].send(buffer)
            return
        sends = self._sends[peer]
        sends.append(started(self._blocking, dist.isend(buffer, peer, self._group), then=lambda: buffer))
        if len(sends) > _UNFINISHED_SENDS:
            sends.popleft()()

    def finish_sends(self) -> None:
        for link in self._local.values():
            link.finish_sends()
        for sends in self._sends.values():
            while sends:
                sends.popleft()()

    def receive(self, buffer: torch.Tensor, peer: int) -> Wait:
        if self._local:
            return self._local[peer].receive(buffer)
        return started(self._blocking, dist.irecv(buffer, peer, self._group))

    def send_sized(self, buffer: torch.Tensor, peer: int) -> None:
        """For bytes whose number the peer does not know."""
        self.post_sized()
        self.send(torch.tensor([len(buffer)], device=self.device), peer)
        self.send(buffer, peer)

    def receive_sized(self, peer: int) -> Callable[[], torch.Tensor]:
        """Waiting here for the size would hold up the next job, so the receive is posted as late as it can be."""
        posted: list[tuple[Wait, torch.Tensor]] = []

        @torch.inference_mode(False)  # autograd gets views of the buffer
        def post() -> None:
            self.receive(size := torch.empty(1, dtype=torch.int64, device=self.device), peer)()
            buffer = torch.empty(int(size), dtype=torch.uint8, device=self.device)
            posted.append((self.receive(buffer, peer), buffer))

        def wait() -> torch.Tensor:
            while not posted:
                self._sized.popleft()()
            arrival, buffer = posted.pop()
            arrival()
            return buffer

        self._sized.append(post)
        return wait

    def post_sized(self) -> None:
        """Call it before any other communication, which must not overtake a receive in the plan's order."""
        while self._sized and not self._local:  # on a local link no send waits
            self._sized.popleft()()
