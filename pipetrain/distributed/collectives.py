"""The ops by which a program changes a tensor's placement along tp.

The ranks of a tp group run the same jobs and programs, so they meet in the same order. Each collective is finished
before the next op, on a communicator of its own. It waits only for ranks that are at the same point of the same job
list, so a plan that is free of deadlock with every message blocking stays so.
"""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pipetrain.distributed.world import World
from pipetrain.ir.nodes import leaves
from pipetrain.utils.torch_private import schema_of

_library = torch.library.Library("pipetrain_tp", "DEF")
_mesh: DeviceMesh | None = None


def join(world: World) -> None:
    """Makes the tp groups. Every rank calls it, before any program runs."""
    global _mesh
    tp = world.mesh.tp
    for first in range(0, world.mesh.size, tp) if tp > 1 else ():
        group = world.new_group(range(first, first + tp))
        if first <= world.rank < first + tp:
            _mesh = DeviceMesh.from_group(group, world.device.type, mesh_dim_names=("tp",))


def _joined() -> DeviceMesh:
    if _mesh is None:
        raise RuntimeError("A collective ran before its tensor-parallel group was made.")
    return _mesh


def _index(tp: int) -> int:
    """Ranks are numbered with tp fastest. Without ranks there is only a plan, which is the same for all."""
    return dist.get_rank() % tp if dist.is_initialized() else 0


def _all_reduce(term: torch.Tensor) -> torch.Tensor:
    mesh = _joined()
    group = mesh.get_group()
    if term.is_cpu and mesh.size() == 2 and not term.is_complex():
        # One exchange in place of gloo's ring. Addition commutes, so both ranks get the same bits.
        term, peer = term.contiguous(), 1 - group.rank()
        total = torch.empty_like(term)
        for work in (group.recv([total], peer, 0), group.send([term], peer, 0)):
            work.wait()
        return total.add_(term)
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(part: torch.Tensor, dim: int, tp: int) -> torch.Tensor:
    parts = part.new_empty(tp, *part.shape)
    parts[_index(tp)] = part
    rows = parts.view(tp, -1).view(torch.uint8).unbind()  # as bytes, which every backend takes
    dist.all_gather(list(rows), rows[_index(tp)], group=_joined().get_group())
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _gathered(part: torch.Tensor, dim: int, tp: int) -> torch.Tensor:
    return part.new_empty([size * tp if at == dim else size for at, size in enumerate(part.shape)])


def _count_once(whole: torch.Tensor) -> torch.Tensor:
    """A replicated value as a partial one: the first rank has it and the others have zeros."""
    return torch.zeros_like(whole) if _joined().get_local_rank() else whole.clone()


def _define(signature: str, kernel: Any, fake: Any) -> Any:
    """As an operator it is opaque to compilers, which therefore see the same graph on every rank."""
    name = _library.define(signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::{name}", fake, lib=_library)
    return getattr(torch.ops.pipetrain_tp, name).default


all_reduce = _define("all_reduce(Tensor term) -> Tensor", _all_reduce, lambda term: term.new_empty(term.shape))
all_gather = _define("all_gather(Tensor part, int dim, int tp) -> Tensor", _all_gather, _gathered)
count_once = _define("count_once(Tensor whole) -> Tensor", _count_once, lambda whole: torch.empty_like(whole))


def own_part(whole: torch.Tensor, dim: int, tp: int) -> torch.Tensor:
    """A view, so that an expanded or padded attention mask keeps the strides that its kernel needs."""
    size = whole.shape[dim] // tp
    return whole.narrow(dim, _index(tp) * size, size)


own_part.is_view = True  # type: ignore[attr-defined]


class OwnRandomness:
    """A random op on divided tensors: each rank draws its own numbers, and all leave the shared generator alike.

    It reads and seeds the generator on the host, so it cannot be part of a CUDA graph or of compiled code.
    """

    def __init__(self, op: Any, tp: int) -> None:
        self._run, self._tp = op, tp
        self.overloadpacket, self.tags, self._schema = op.overloadpacket, op.tags, schema_of(op)
        self.__name__ = op.__name__

    def __repr__(self) -> str:
        return f"OwnRandomness({self._run})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = next(leaf.device for leaf in leaves(args) if isinstance(leaf, torch.Tensor))
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        shared = generator.get_state()
        digest = hashlib.blake2b(shared.numpy().tobytes(), digest_size=7).digest()
        generator.manual_seed(int.from_bytes(digest) + _index(self._tp))
        try:
            return self._run(*args, **kwargs)
        finally:
            generator.set_state(shared)
            torch.rand(1, device=device)  # so that the next such op draws other numbers
