"""Collectives over the ranks that hold copies of a tensor. Each call starts one and returns what waits for it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from pipetrain.distributed import local_memory
from pipetrain.distributed.world import World

Wait = Callable[[], object]

# They work in place, where NCCL's list forms allocate a copy. torch 2.13 gave them these names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def started(blocking: bool, *works: dist.Work | None, then: Wait | None = None) -> Wait:
    def wait() -> None:
        for work in works:
            assert work is not None
            work.wait()
        if then:
            then()

    if blocking:
        wait()
        return lambda: None
    return wait


class Group:
    """Every rank of the world makes each group, in the same order."""

    def __init__(self, world: World, ranks: Sequence[int], blocking: bool) -> None:
        self.ranks = tuple(ranks)
        self.index = self.ranks.index(world.rank) if world.rank in self.ranks else -1
        self._group = world.new_group(self.ranks) if len(self.ranks) > 1 else None
        self._started = partial(started, blocking)
        self._is_gloo = world.backend == "gloo"
        is_member = self._group is not None and self.index >= 0
        processes = local_memory.readable_processes(world, self._group, self.ranks) if is_member else None
        self._processes = processes and self._others(processes)  # if their memory can be read directly

    def broadcast(self, tensor: torch.Tensor) -> Wait:
        return self._started(dist.broadcast(tensor, self.ranks[0], self._group, async_op=True))

    def all_reduce(self, flat: torch.Tensor) -> Wait:
        if not flat.is_cpu:
            return self._started(dist.all_reduce(flat, group=self._group, async_op=True))
        summed = self.reduce_scatter(flat)
        return self._started(then=lambda: (summed(), self.all_gather(flat)()))

    def reduce_scatter(self, flat: torch.Tensor) -> Wait:
        """Leaves the sum of everyone's part `index` in this rank's. All must wait for it at one point."""
        parts = flat.chunk(len(self.ranks))
        own = parts[self.index]
        if not self._is_gloo:
            return self._started(reduce_scatter_single(own, flat, group=self._group, async_op=True))
        if self._processes:
            return self._read(self._others(parts), [own] * len(self._processes), local_memory.add)
        arrivals = [torch.empty_like(own, device="cpu") for _ in self.ranks[1:]]
        return self._swap(self._others(parts), arrivals, lambda: [own.add_(part.to(own.device)) for part in arrivals])

    def all_gather(self, flat: torch.Tensor) -> Wait:
        parts = flat.chunk(len(self.ranks))
        own, others = parts[self.index], self._others(parts)
        if not self._is_gloo:
            return self._started(all_gather_single(flat, own, group=self._group, async_op=True))
        if self._processes:
            return self._read([own] * len(others), others, local_memory.read)
        if flat.is_cpu:
            return self._swap([own] * len(others), others, None)
        arrivals = [torch.empty_like(own, device="cpu") for _ in others]
        return self._swap([own] * len(others), arrivals, lambda: list(map(torch.Tensor.copy_, others, arrivals)))

    def gather(self, part: torch.Tensor, whole: torch.Tensor) -> Wait:
        """Each rank may wait when it likes. `part` must stay as it is until all have met again after that."""
        if not self._is_gloo:
            return self._started(all_gather_single(whole, part, group=self._group, async_op=True))
        parts = whole.chunk(len(self.ranks))
        parts[self.index].copy_(part)
        if not self._processes:
            return self.all_gather(whole)
        return self._read([part] * len(self._processes), self._others(parts), local_memory.read, confirm=False)

    def _others(self, items: Sequence) -> list:
        return [item for index, item in enumerate(items) if index != self.index]

    def _read(
        self, outgoing: list[torch.Tensor], incoming: list[torch.Tensor], take: Callable, *, confirm: bool = True
    ) -> Wait:
        """Sends only where each part is. A last exchange keeps the parts unchanged until all have been read."""
        ours = [torch.tensor([part.data_ptr()]) for part in outgoing]
        theirs = [torch.empty_like(address) for address in ours]

        def read() -> None:
            for process, address, part in zip(self._processes or (), theirs, incoming):
                take(process, int(address), part)
            if confirm:
                self._swap(ours, theirs, None)()

        return self._swap(ours, theirs, read)

    def _swap(self, outgoing: list[torch.Tensor], incoming: list[torch.Tensor], then: Wait | None) -> Wait:
        """gloo's own reduce-scatter and all-gather are several times slower than these messages."""
        peers = self._others(self.ranks)
        receives = [dist.irecv(part, peer, self._group) for part, peer in zip(incoming, peers)]
        sends = [dist.isend(part.cpu(), peer, self._group) for part, peer in zip(outgoing, peers)]
        return self._started(*receives, *sends, then=then)


class Groups:
    """Makes each set of ranks into a group once."""

    def __init__(self, world: World, blocking: bool) -> None:
        self._world, self._blocking = world, blocking
        self._made: dict[tuple[int, ...], Group] = {}

    def copies(self, pp_ranks: Sequence[int]) -> Group:
        """The ranks that hold the same part of a tensor as this one, among all replicas of these pipeline ranks."""
        mesh = self._world.mesh
        for everyone in mesh.groups("pp", "dp"):
            ranks = tuple(rank for rank in everyone if mesh.coordinate(rank)["pp"] in pp_ranks)
            if ranks not in self._made:
                self._made[ranks] = Group(self._world, ranks, self._blocking)
            if self._world.rank in everyone:
                mine = self._made[ranks]
        return mine
