"""Collectives on plain values. They travel as JSON, because unpickling a peer's message would run the peer's code.

`kind` is the type to rebuild on arrival. Without it, tuples arrive as lists and the keys of a dictionary as text.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from pydantic import TypeAdapter
from safetensors.torch import load, save

_adapter: Callable[[Any], TypeAdapter] = functools.cache(TypeAdapter)


def all_gather_json(own: Any, group: dist.ProcessGroup | None, kind: Any = None) -> list[Any]:
    """Every rank's value, in the order of the ranks. `group` must take CPU tensors."""
    message, sizes = _padded(own, group)
    messages = [torch.empty_like(message) for _ in sizes]
    dist.all_gather(messages, message, group=group)
    return [_decode(each[:size], kind) for each, size in zip(messages, sizes)]


def gather_json(own: Any, group: dist.ProcessGroup, kind: Any = None) -> list[Any]:
    """Every rank's value on rank 0, and an empty list on the others."""
    message, sizes = _padded(own, group)
    messages = [torch.empty_like(message) for _ in sizes] if dist.get_rank() == 0 else []
    dist.gather(message, messages or None, dst=0, group=group)
    return [_decode(each[:size], kind) for each, size in zip(messages, sizes)]


def gather_tensors(own: dict[str, torch.Tensor], group: dist.ProcessGroup) -> dict[str, torch.Tensor]:
    """Every rank's CPU tensors on rank 0, and none on the others. Their names must differ."""
    message = save({name: at.contiguous() for name, at in own.items()}) if own and dist.get_rank() else b""
    sizes = _sizes(len(message), group)
    if dist.get_rank():
        if message:
            dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), 0, group)
        return {}
    for rank, size in enumerate(sizes):
        if size:
            dist.recv(buffer := torch.empty(size, dtype=torch.uint8, device="cpu"), rank, group)
            own = own | load(buffer.numpy().tobytes())
    return own


def rebuild(plain: Any, kind: Any) -> Any:
    return plain if kind is None else _adapter(kind).validate_python(plain)


def _padded(own: Any, group: dist.ProcessGroup | None) -> tuple[torch.Tensor, list[int]]:
    text = json.dumps(own, default=lambda item: _adapter(type(item)).dump_python(item, mode="json")).encode()
    sizes = _sizes(len(text), group)
    return torch.frombuffer(bytearray(text.ljust(max(sizes))), dtype=torch.uint8), sizes


def _sizes(own: int, group: dist.ProcessGroup | None) -> list[int]:
    sizes = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device="cpu")
    sizes[dist.get_rank(group)] = own
    dist.all_reduce(sizes, group=group)
    return sizes.tolist()


def _decode(message: torch.Tensor, kind: Any) -> Any:
    return rebuild(json.loads(message.numpy().tobytes()), kind)
