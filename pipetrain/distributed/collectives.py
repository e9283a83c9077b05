"""The ops by which a program changes a tensor's placement along a mesh axis.

The ranks of such a group run the same jobs and programs, so they meet in the same order. Each collective is finished
before the next op, on a communicator of its own. It waits only for ranks that are at the same point of the same job
list, so a plan that is free of deadlock with every message blocking stays so.
"""

import hashlib
from typing import Any

import torch
import torch.distributed as dist

from pipetrain.distributed.groups import all_gather_single
from pipetrain.distributed.world import World
from pipetrain.ir.nodes import leaves
from pipetrain.utils.torch_private import schema_of

_library = torch.library.Library("pipetrain", "DEF")
_groups: dict[str, dist.ProcessGroup] = {}


def join(world: World, axis: str) -> None:
    """Makes the groups along an axis that shards tensors. Every rank calls it, before any program runs."""
    if world.mesh.size(axis) > 1:
        _groups[axis] = world.axis_group(axis)


def _index(axis: str) -> int:
    """Until the groups are made there is only a plan, which is the same for all ranks."""
    return _groups[axis].rank() if axis in _groups else 0


def _all_reduce(term: torch.Tensor, axis: str) -> torch.Tensor:
    group = _groups[axis]
    if term.is_cpu and group.size() == 2 and not term.is_complex():
        # One exchange in place of gloo's ring. Addition commutes, so both ranks get the same bits.
        term, peer = term.contiguous(), 1 - group.rank()
        total = torch.empty_like(term)
        for work in (group.recv([total], peer, 0), group.send([term], peer, 0)):
            work.wait()
        return total.add_(term)
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(part: torch.Tensor, dim: int, axis: str, ranks: int) -> torch.Tensor:
    parts = part.new_empty(ranks, *part.shape)
    parts[_index(axis)] = part
    rows = parts.view(ranks, -1).view(torch.uint8)  # as bytes, which every backend takes
    all_gather_single(rows.view(-1), rows[_index(axis)], group=_groups[axis])
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _gathered(part: torch.Tensor, dim: int, axis: str, ranks: int) -> torch.Tensor:
    return part.new_empty([size * ranks if at == dim else size for at, size in enumerate(part.shape)])


def _count_once(whole: torch.Tensor, axis: str) -> torch.Tensor:
    """A replicated value as a partial one: the first rank has it and the others have zeros."""
    return torch.zeros_like(whole) if _groups[axis].rank() else whole.clone()


def _define(signature: str, kernel: Any, fake: Any) -> Any:
    """As an operator it is opaque to compilers, which therefore see the same graph on every rank."""
    name = _library.define(signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::{name}", fake, lib=_library)
    return getattr(torch.ops.pipetrain, name).default


all_reduce = _define("all_reduce(Tensor term, str axis) -> Tensor", _all_reduce, lambda at, _: at.new_empty(at.shape))
all_gather = _define("all_gather(Tensor part, int dim, str axis, int ranks) -> Tensor", _all_gather, _gathered)
count_once = _define("count_once(Tensor whole, str axis) -> Tensor", _count_once, lambda at, _: torch.empty_like(at))


def own_part(whole: torch.Tensor, dim: int, axis: str, ranks: int) -> torch.Tensor:
    """A view, so that an expanded or padded attention mask keeps the strides that its kernel needs."""
    size = whole.shape[dim] // ranks
    return whole.narrow(dim, _index(axis) * size, size)


own_part.is_view = True  # type: ignore[attr-defined]


class OwnRandomness:
    """A random op on divided tensors: each rank draws its own numbers, and all leave the shared generator alike.

    It reads and seeds the generator on the host, so it cannot be part of a CUDA graph or of compiled code.
    """

    def __init__(self, op: Any, axis: str) -> None:
        self._run, self._axis = op, axis
        self.overloadpacket, self.tags, self._schema = op.overloadpacket, op.tags, schema_of(op)
        self.__name__ = op.__name__

    def __repr__(self) -> str:
        return f"OwnRandomness({self._run})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = next(leaf.device for leaf in leaves(args) if isinstance(leaf, torch.Tensor))
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        shared = generator.get_state()
        digest = hashlib.blake2b(shared.numpy().tobytes(), digest_size=7).digest()
        generator.manual_seed(int.from_bytes(digest) + _index(self._axis))
        try:
            return self._run(*args, **kwargs)
        finally:
            generator.set_state(shared)
            torch.rand(1, device=device)  # so that the next such op draws other numbers
