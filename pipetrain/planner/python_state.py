"""The Python state that a model can reach, so that capture can see what a call changes, and undo it.

It is the attributes of the modules and the loss, and whatever the user's own code reaches from there: class
attributes, closures, default arguments, and the globals that it names.
"""

import enum
import functools
import itertools
import numbers
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from pipetrain.planner.hazards import is_users

_LONG = 256  # a longer container is taken for data: only the numbers directly in it are compared
_STATELESS = {"transformers", "peft"}  # their globals are registries and lazy imports, which must not be undone
_TORCHS_TABLES = frozenset(name for name, item in vars(nn.Module()).items() if isinstance(item, dict | set))
_PLAIN = (type(None), bool, int, float, str, bytes)
_CONTAINERS = (dict, list, tuple, deque, set)
_CACHE = type(functools.cache(len))
_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    _CACHE: ("__wrapped__",),
}
_ABSENT = object()


class _Slot(NamedTuple):
    holder: Any
    key: Any
    item: Any
    number: Any  # what `item` counted at the time, if anything
    parent: str | None


class PythonState:
    """A snapshot. Each value has a name, such as `block.calls`, from the first way that leads to it."""

    def __init__(self, module: nn.Module, loss: Any) -> None:
        members = dict(module.named_modules())
        kinds = {kind for item in (*members.values(), loss) for kind in type(item).__mro__}
        self._packages = {kind.__module__.partition(".")[0] for kind in kinds} - _STATELESS
        self._slots: dict[str, _Slot] = {}
        self._saved: list[tuple[Any, Collection[str] | None, dict[Any, Any]]] = []
        self._empty_caches: list[Any] = []
        self._seen: dict[Any, Any] = {id(member): member for member in members.values()}
        self._waiting: deque[tuple[Any, str, bool]] = deque()
        # Capture itself fills these with stand-ins, and follows what becomes of them.
        self._tables = {id(table) for member in members.values() for table in (member._parameters, member._buffers)}
        for name, member in members.items():
            self._open(member, name, deep=True)
        self._waiting.append((loss, "the loss", True))
        while self._waiting:
            item, name, deep = self._waiting.popleft()
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                self._open(item, name, deep)

    def values(self) -> list[Any]:
        return [slot.item for slot in self._slots.values()]

    def changed_since(self, before: "PythonState") -> list[str]:
        def differs(old: _Slot | None, new: _Slot | None) -> bool:
            return not (old and new) or old.number != new.number or (old.number is None and old.item is not new.item)

        return [at for at in self._slots | before._slots if differs(before._slots.get(at), self._slots.get(at))]

    def counters_since(self, before: "PythonState") -> list[str]:
        """The numbers, flags and strings that moved: a later call may branch on them."""
        both = (name for name in self.changed_since(before) if name in self._slots and name in before._slots)
        return [name for name in both if self._slots[name].number is not None]

    def observer(self, names: Iterable[str]) -> Callable[[], Any]:
        """A function whose result changes with these values, far cheaper than a new snapshot."""
        slots = []
        for name in names:
            slot = self._slots.get(name)
            while slot:
                slots.append(slot)
                slot = self._slots.get(slot.parent or "")

        def observe() -> Any:
            items = (_read(slot.holder, [slot.key]).get(slot.key, _ABSENT) for slot in slots)
            return [_number(item) or id(item) for item in items]

        return observe

    def restore(self) -> None:
        for holder, keys, saved in self._saved:
            now = _read(holder, keys)
            if now.keys() != saved.keys() or any(now[key] is not saved[key] for key in saved):
                _write(holder, now, saved)
        for cache in self._empty_caches:
            cache.cache_clear()

    def _is_own(self, module_name: str) -> bool:
        """Installed code counts as the user's if a part of the model comes from its package."""
        package, namespace = module_name.partition(".")[0], getattr(sys.modules.get(module_name), "__dict__", {})
        if module_name == "__main__" or not (file := namespace.get("__file__")):
            return package not in sys.stdlib_module_names and package not in ("torch", *_STATELESS)
        return is_users(file) and ("-packages" not in file or package in self._packages)

    def _open(self, item: Any, name: str, deep: bool) -> None:
        """A library's object is opened only if `deep`, and the library's objects inside it are not."""
        kind = type(item)  # `isinstance` would wake lazy proxies
        if issubclass(kind, _CONTAINERS):
            self._watch(item, name, deep=deep)
        elif kind is types.FunctionType:
            self._open_function(item, name)
        elif kind in _WRAPPED:
            self._waiting += [(getattr(item, part), name, deep) for part in _WRAPPED[kind]]
            if kind is _CACHE and self._is_own(str(item.__module__)) and not item.cache_info().currsize:
                self._empty_caches.append(item)
        elif issubclass(kind, type):
            if self._is_own(str(item.__module__)):
                self._watch(item, item.__name__)
                self._waiting += [(base, name, True) for base in item.__bases__]
        elif issubclass(kind, types.ModuleType):
            if self._is_own(item.__name__):
                self._watch(vars(item), item.__name__, [key for key in vars(item) if not key.startswith("__")])
        elif issubclass(kind, torch.Tensor):
            if kind is nn.Parameter:
                self._waiting += [(hook, name, True) for hook in (item._backward_hooks or {}).values()]
        elif (is_own := self._is_own(str(kind.__module__))) or deep or issubclass(kind, nn.Module):
            self._watch(item, name, deep=is_own or issubclass(kind, nn.Module | types.SimpleNamespace))
            self._waiting.append((kind, name, True))

    def _open_function(self, function: types.FunctionType, name: str) -> None:
        module_name = str(function.__globals__.get("__name__"))
        if not self._is_own(module_name):  # it may be a decorator's wrapper
            self._waiting.append((vars(function).get("__wrapped__"), name, True))
            return
        self._watch(function, name)
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._watch(cell, f"{function.__name__}.{variable}")
        self._waiting += [(function.__defaults__, name, True), (function.__kwdefaults__, name, True)]
        named = list(dict.fromkeys(_names(function.__code__)))
        self._watch(function.__globals__, module_name, named)
        # It may import a module inside its body.
        self._waiting += [(sys.modules.get(key), key, True) for key in named if key not in function.__globals__]

    def _watch(self, holder: Any, name: str, keys: Collection[str] | None = None, *, deep: bool = True) -> None:
        if keys is not None:
            keys = [key for key in keys if (id(holder), key) not in self._seen]
            self._seen |= {(id(holder), key): holder for key in keys}
        contents = _read(holder, keys)
        self._saved.append((holder, keys, contents))
        is_container = keys is None and issubclass(type(holder), _CONTAINERS)
        if id(holder) in self._tables:
            self._waiting += [(item, name, True) for item in contents.values()]
        elif not (is_container and len(contents) > _LONG):
            is_module = issubclass(type(holder), nn.Module)
            for key, item in contents.items():
                label = name if type(holder) is types.CellType else f"{name}.{_label(key)}".lstrip(".")
                while label in self._slots:
                    label += "'"
                if not (is_module and key in _TORCHS_TABLES):
                    self._slots[label] = _Slot(holder, key, item, _number(item), name if label != name else None)
                if type(item) not in _PLAIN:
                    self._waiting.append((item, label, deep))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _label(key: Any) -> str:
    return str(key) if type(key) in _PLAIN else type(key).__name__


def _number(item: Any) -> Any:
    """A form that can be compared later, for values that Python code could count with."""
    kind = type(item)
    if issubclass(kind, numbers.Number | str | enum.Enum | numpy.bool_ | itertools.count):
        return repr(item)
    if kind is numpy.ndarray and item.size <= _LONG:
        return item.shape, item.tobytes()
    if kind.__name__ in ("list_iterator", "tuple_iterator", "range_iterator"):
        return str(operator.length_hint(item))
    if kind in (list, dict) and len(item) > _LONG:
        return repr([part for part in (item.values() if kind is dict else item) if type(part) in (bool, int, float)])
    return None


def _read(holder: Any, keys: Collection[Any] | None) -> dict[Any, Any]:
    kind = type(holder)
    if issubclass(kind, dict):
        if keys is None:
            return dict(dict.items(holder))  # a subclass's own `items` may load things
        return {key: holder[key] for key in keys if key in holder}
    if issubclass(kind, _CONTAINERS):
        return dict(enumerate(holder))
    if issubclass(kind, type):
        return {key: item for key, item in vars(holder).items() if not key.startswith("__") or callable(item)}
    contents: dict[Any, Any] = {}
    fields = ("__dict__", "cell_contents") if kind is types.CellType else ("__dict__", *_slot_names(kind))
    for field in fields:
        try:
            item = object.__getattribute__(holder, field)
        except (AttributeError, ValueError):  # not set
            continue
        contents.update(item if field == "__dict__" else {field: item})
    return contents


def _slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values())
    return [item.__name__ for item in members if type(item) is types.MemberDescriptorType]


def _write(holder: Any, now: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if isinstance(holder, list | deque | set):
        holder.clear()
        holder.update(saved.values()) if isinstance(holder, set) else holder.extend(saved.values())
        return
    base: Any = type if isinstance(holder, type) else object  # the holder's own `__setattr__` may do more
    put, drop = (
        (operator.setitem, operator.delitem) if isinstance(holder, dict) else (base.__setattr__, base.__delattr__)
    )
    for key in now.keys() - saved.keys():
        drop(holder, key)
    for key, item in saved.items():
        if now.get(key, _ABSENT) is not item:
            put(holder, key, item)
