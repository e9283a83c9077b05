"""A name for each object of a model as it was built, which is the same in every process that builds it."""

import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch

from pipetrain.models.python_state.reachable import PythonState
from pipetrain.models.python_state.snapshots import CLASS, Snapshot, number


class Addresses:
    """An address is the shortest way from a module. It is only ever compared, never followed."""

    def __init__(self, state: PythonState) -> None:
        self._state = state
        self._held: dict[int, list[tuple[Snapshot, slice]]] = {}
        for group in state.groups:
            start = 0
            for holder, size in zip(group.holders, group.sizes):
                self._held.setdefault(id(holder), []).append((group, slice(start, start + size)))
                start += size
        self.objects: dict[str, Any] = {}
        self._addresses: dict[int, str] = {}
        waiting = deque(state.roots.items())
        while waiting:
            address, item = waiting.popleft()
            if id(item) not in self._addresses and address not in self.objects:
                self._addresses[id(item)], self.objects[address] = address, item
                waiting += ((f"{address}/{step}", part) for step, part in self._parts(item) if part in state)

    def of(self, item: Any) -> str | None:
        return self._addresses.get(id(item))

    def groups(self, holder: Any) -> list[Snapshot]:
        """One for each way in which it holds things."""
        return [group for group, _ in self._held.get(id(holder), ())]

    def _parts(self, item: Any) -> Iterator[tuple[str, Any]]:
        kind = type(item)
        for group, span in self._held.get(id(item), ()):
            items = group.items[span]
            keys = group.keys[span] or range(len(items))
            if kind is OrderedDict and all(type(key) is int for key in keys):
                keys = range(-len(items), 0)  # hooks, whose keys and whose first ones depend on the run
            if group.access.base not in (set, frozenset):
                mark = "#" * (group.access.view is None)
                for index, (key, part) in enumerate(zip(keys, items)):
                    yield f"{mark}{key if number(key) is not None else index}", part
        if kind is types.FunctionType:
            yield from zip((f"({name})" for name in item.__code__.co_freevars), item.__closure__ or ())
            yield "(globals)", item.__globals__
            yield from self._imported(item)
        elif issubclass(kind, types.ModuleType):
            yield "(globals)", vars(item)
        elif issubclass(kind, type):
            is_watched = any(group.access is CLASS for group in self.groups(item))
            yield from ((f"({base.__name__})", base) for base in item.__bases__ if is_watched)
        elif kind is torch.nn.Parameter:
            yield from (("(hooks)", item._backward_hooks), ("(attributes)", vars(item)))
        else:
            yield "(class)", kind

    def _imported(self, function: Any) -> Iterator[tuple[str, Any]]:
        """The modules that it may import inside its body."""
        return ((f"(import {name})", sys.modules[name]) for name in function.__code__.co_names if name in sys.modules)
