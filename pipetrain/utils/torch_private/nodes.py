"""Makes and inspects the nodes of an FX graph."""

import re
from collections import Counter
from functools import cache
from typing import Any

import torch


class LeanGraph(torch.fx.Graph):
    """Makes nodes several times as fast. torch prints each symbolic argument for a warning, and parses each name."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()
        self._counts: Counter[str] = Counter()

    def create_node(
        self, op: str, target: Any, args: Any = None, kwargs: Any = None, name: str | None = None, type_expr: Any = None
    ) -> torch.fx.Node:
        name = stem = name or _identifier(target if isinstance(target, str) else target.__name__)
        while name in self._names:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._names.add(name)
        node = torch.fx.Node(self, name, op, target, args or (), kwargs or {}, type_expr)
        self._insert(node)
        self._find_nodes_lookup_table.insert(node)
        self._len += 1
        return node

    def node_copy(self, node: Any, arg_transform: Any = lambda node: node) -> torch.fx.Node:
        args, kwargs = torch.fx.map_arg((node._args, node._kwargs), arg_transform)
        copy = self.create_node(node.op, node.target, args, kwargs, node.name)
        copy.meta.update(node.meta)
        return copy


@cache
def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name).lower()


def is_erased(node: Any) -> bool:
    return node._erased
