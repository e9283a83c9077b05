"""A model's repeated blocks, such as a transformer's layers. Recomputation and Inductor both work a block at a time."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.fx import Node

from pipetrain.ir.graph import StepGraph, ancestors, origin

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Block(NamedTuple):
    """Consecutive ops of one repeated module."""

    module: str  # such as `model.layers.3`; empty for ops between blocks
    nodes: list[Node]


def blocks(nodes: Iterable[Node], *, split_checkpoints: bool = False) -> Iterator[Block]:
    """With `split_checkpoints`, each of the model's own `torch.utils.checkpoint` calls also begins and ends a block."""

    def identity(node: Node) -> tuple[str, int]:
        return origin(node).block, origin(node).checkpoint if split_checkpoints else 0

    return (Block(module, list(run)) for (module, _), run in itertools.groupby(nodes, identity))


def label_blocks(step: StepGraph) -> None:
    """A block is the outermost module that is in a container, or has a sibling of its class.

    It gives way to a stack inside it, as an encoder or a ResNet's stage does to its layers, but not to modules that
    work side by side, such as experts.
    """
    members = dict(step.model.named_modules())
    alike: defaultdict[tuple[str, type], list[str]] = defaultdict(list)
    for name, member in members.items():
        alike[_parent(name), type(member)] += [name] if name else []
    inside: defaultdict[str, list[Node]] = defaultdict(list)
    for node in step.ops():
        name = "" if origin(node).backward else origin(node).module
        while name:
            inside[name].append(node)
            name = _parent(name)

    @functools.cache
    def is_stack(parent: str, kind: Any) -> bool:
        called = sorted(filter(None, map(inside.get, alike[parent, kind])), key=lambda ops: _position(ops[0]))
        return len(called) > 1 and _feeds(called[0], called[1])

    @functools.cache
    def block(name: str) -> tuple[str, int]:
        """The block that a module is part of, and how many like it there are."""
        if not name:
            return "", 0
        parent, member = _parent(name), members[name]
        kind: Any = type(member)
        (outer, outer_count), count = block(parent), len(alike[parent, kind])
        is_listed, has_parts = isinstance(members[parent], _CONTAINERS), any(True for _ in member.children())
        if not outer:
            return (name, count) if is_listed or count > 1 else ("", 0)
        is_finer = (is_listed and has_parts) or ((is_listed or has_parts) and count > outer_count)
        return (name, count) if is_finer and is_stack(parent, kind) else (outer, outer_count)

    labelled = functools.cache(lambda place: place._replace(block=block(place.module)[0]))
    for node in step.ops():
        node.meta["origin"] = labelled(origin(node))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _position(node: Node) -> float:
    return origin(node).position or 0


def _feeds(first: list[Node], second: list[Node]) -> bool:
    start = _position(first[0])
    behind = ancestors(second, lambda _, item: item.op == "call_function" and _position(item) >= start)
    return not behind.isdisjoint(first)
