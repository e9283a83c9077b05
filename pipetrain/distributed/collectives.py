"""The ops by which a program changes a tensor's placement along a mesh axis.

The ranks of such a group run the same jobs and programs, so they meet in the same order. Each collective is finished
within its program, on a communicator of its own. It waits only for ranks that are at the same point of the same job
list, so a plan that is free of deadlock with every message blocking stays so.
"""

import hashlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from pipetrain.distributed.groups import Wait, all_gather_single, reduce_scatter_single, started
from pipetrain.distributed.world import World
from pipetrain.ir.nodes import leaves
from pipetrain.utils.torch_private import schema_of

_library = torch.library.Library("pipetrain", "DEF")
_groups: dict[str, dist.ProcessGroup] = {}
_unfinished: deque[Wait] = deque()  # the reductions that overlap the ops after them


def join(world: World, axis: str) -> None:
    """Makes the groups along an axis that shards tensors. Every rank calls it, before any program runs."""
    if world.mesh.size(axis) > 1:
        _groups[axis] = world.axis_group(axis)


def make_equal(flat: torch.Tensor, axis: str, *, is_partial: bool) -> None:
    """Gives all ranks the sum of their terms, or else the first rank's values."""
    if is_partial:
        dist.all_reduce(flat, group=_groups[axis])
    else:
        dist.broadcast(flat, group=_groups[axis], group_src=0)


def _index(axis: str) -> int:
    """Until the groups are made there is only a plan, which is the same for all ranks."""
    return _groups[axis].rank() if axis in _groups else 0


def _swap(outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], axis: str) -> list[dist.Work]:
    """With each other rank in turn. On a CPU, these messages are several times faster than gloo's collectives."""
    group = _groups[axis]
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    receives = [group.recv([part], peer, 0) for part, peer in zip(incoming, peers, strict=True)]
    return [*receives, *(group.send([part], peer, 0) for part, peer in zip(outgoing, peers, strict=True))]


def _others(parts: torch.Tensor, axis: str) -> list[torch.Tensor]:
    return [part for index, part in enumerate(parts) if index != _index(axis)]


def _end(result: torch.Tensor, overlap: bool, works: Sequence[dist.Work | None], then: Wait | None) -> torch.Tensor:
    finish = started(not overlap, *works, then=then)
    _unfinished.extend([finish] * overlap)
    return result


def _all_reduce(term: torch.Tensor, axis: str, overlap: bool = False) -> torch.Tensor:
    group = _groups[axis]
    if term.is_cpu and group.size() == 2 and not term.is_complex():
        # Addition commutes, so both ranks get the same bits.
        term = term.contiguous()
        total = torch.empty_like(term)
        return _end(total, overlap, _swap([term], [total], axis), lambda: total.add_(term))
    total = term.clone(memory_format=torch.contiguous_format)
    return _end(total, overlap, [dist.all_reduce(total, group=group, async_op=True)], None)


def _reduce_scatter(term: torch.Tensor, axis: str, ranks: int, overlap: bool = False) -> torch.Tensor:
    group, total = _groups[axis], _part_like(term, 0, axis, ranks)
    parts = _padded(term, 0, ranks * len(total)).contiguous().view(ranks, *total.shape)
    if dist.get_backend(group) == "nccl":
        work = reduce_scatter_single(total, parts.flatten(0, 1), group=group, async_op=True)
        return _end(total, overlap, [work], lambda: parts)
    if term.is_cpu:
        arrivals = [total, *(torch.empty_like(total) for _ in range(ranks - 2))]
        works = _swap(_others(parts, axis), arrivals, axis)
        return _end(total, overlap, works, lambda: [total.add_(at) for at in (parts[_index(axis)], *arrivals[1:])])
    parts = parts.clone()  # gloo can only all-reduce a GPU's tensors
    work = dist.all_reduce(parts, group=group, async_op=True)
    return _end(total, overlap, [work], lambda: total.copy_(parts[_index(axis)]))


def wait(result: torch.Tensor, _term: torch.Tensor) -> torch.Tensor:
    """Finishes a reduction that overlaps. Reading its term keeps that memory from being used again too soon."""
    if type(result) is torch.Tensor:  # and not being traced
        _unfinished.popleft()()
    return result


def _all_gather(part: torch.Tensor, dim: int, size: int, axis: str, ranks: int) -> torch.Tensor:
    if not part.numel():
        return _resized(part, dim, size)
    parts = part.new_empty(ranks, *part.shape)
    parts[_index(axis)] = part
    rows = parts.view(ranks, -1).view(torch.uint8)  # as bytes, which every backend takes
    if part.is_cpu:
        started(True, *_swap([rows[_index(axis)]] * (ranks - 1), _others(rows, axis), axis))
    else:
        all_gather_single(rows.view(-1), rows[_index(axis)], group=_groups[axis])
    return parts.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, size).contiguous()


def _resized(tensor: torch.Tensor, dim: int, size: int, *_: object) -> torch.Tensor:
    return tensor.new_empty([size if at == dim else each for at, each in enumerate(tensor.shape)])


def _part_like(whole: torch.Tensor, dim: int, _axis: str, ranks: int) -> torch.Tensor:
    return _resized(whole, dim, (whole.shape[dim] + ranks - 1) // ranks)


def _padded(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    missing = size - tensor.shape[dim]
    return torch.cat([tensor, _resized(tensor, dim, missing).zero_()], dim) if missing else tensor


def _own_padded_part(whole: torch.Tensor, dim: int, axis: str, ranks: int) -> torch.Tensor:
    part = _part_like(whole, dim, axis, ranks)
    size, start = part.shape[dim], min(whole.shape[dim], _index(axis) * part.shape[dim])
    return part.copy_(_padded(whole.narrow(dim, start, min(size, whole.shape[dim] - start)), dim, size))


def _count_once(whole: torch.Tensor, axis: str) -> torch.Tensor:
    """A replicated value as a partial one: the first rank has it and the others have zeros."""
    return torch.zeros_like(whole) if _index(axis) else whole.clone()


def _define(signature: str, kernel: Any, fake: Any) -> Any:
    """As an operator it is opaque to compilers, which therefore see the same graph on every rank."""
    name = _library.define(signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::{name}", fake, lib=_library)
    return getattr(torch.ops.pipetrain, name).default


all_reduce = _define(
    "all_reduce(Tensor term, str axis, bool overlap=False) -> Tensor",
    _all_reduce,
    lambda term, *_, **__: term.new_empty(term.shape),
)
reduce_scatter = _define(  # along the first dimension
    "reduce_scatter(Tensor term, str axis, int ranks, bool overlap=False) -> Tensor",
    _reduce_scatter,
    lambda term, axis, ranks, *_, **__: _part_like(term, 0, axis, ranks),
)
all_gather = _define(
    "all_gather(Tensor part, int dim, SymInt size, str axis, int ranks) -> Tensor", _all_gather, _resized
)
own_padded_part = _define(
    "own_padded_part(Tensor whole, int dim, str axis, int ranks) -> Tensor", _own_padded_part, _part_like
)
count_once = _define("count_once(Tensor whole, str axis) -> Tensor", _count_once, lambda at, _: torch.empty_like(at))
own_index = _define(
    "own_index(str axis, Device on) -> Tensor",
    lambda axis, on: torch.full((), _index(axis), device=on),
    lambda _, on: torch.empty((), dtype=torch.int64, device=on),
)


def own_part(whole: torch.Tensor, dim: int, axis: str, ranks: int) -> torch.Tensor:
    """A view, so that an expanded or padded attention mask keeps the strides that its kernel needs."""
    size = whole.shape[dim] // ranks
    return whole.narrow(dim, _index(axis) * size, size)


own_part.is_view = wait.is_view = True  # type: ignore[attr-defined]


class OwnRandomness:
    """A random op on divided tensors: each rank draws its own numbers, and all leave the shared generator alike.

    It reads and seeds the generator on the host, so it cannot be part of a CUDA graph or of compiled code.
    """

    def __init__(self, op: Any, axis: str) -> None:
        self.op, self.axis = op, axis
        self.overloadpacket, self.tags, self._schema = op.overloadpacket, op.tags, schema_of(op)
        self.__name__ = op.__name__

    def __repr__(self) -> str:
        return f"OwnRandomness({self.op})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = next(leaf.device for leaf in leaves(args) if isinstance(leaf, torch.Tensor))
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        shared = generator.get_state()
        digest = hashlib.blake2b(shared.numpy().tobytes(), digest_size=7).digest()
        generator.manual_seed(int.from_bytes(digest) + _index(self.axis))
        try:
            return self.op(*args, **kwargs)
        finally:
            generator.set_state(shared)
            torch.rand(1, device=device)  # so that the next such op draws other numbers
