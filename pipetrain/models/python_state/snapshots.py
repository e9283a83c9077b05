"""Reads, compares and writes back the contents of Python objects.

Objects of one type are handled together, in flat lists and with no Python loop, so a million records take moments.
"""

import array
import ctypes
import datetime
import enum
import gc
import io
import itertools
import numbers
import operator
import queue
import threading
import types
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy
import torch

from pipetrain.utils import torch_private

ABSENT = object()
ORDER = object()  # as a change's key, it stands for the order of a dict's keys
CONTAINERS = (OrderedDict, dict, list, tuple, deque, set, frozenset)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_VALUES = (numbers.Number, str, enum.Enum, numpy.generic, range, *_TIMES)
_BUFFERS = (bytearray, array.array, ctypes.Array, ctypes.c_int.__mro__[1])


class Access(NamedTuple):
    """How to get at one type of object."""

    base: Any  # the built-in type of what `view` gives; a subclass's own methods may load things
    view: Callable[[Any], Any] | None = None  # None for a container itself
    write: Callable[[Any, dict[Any, Any]], None] | None = None  # None if it cannot be put back

    def contents(self, holder: Any) -> dict[Any, Any]:
        view = self.view(holder) if self.view else holder
        return dict(self.base.items(view) if issubclass(self.base, dict) else enumerate(self.base.__iter__(view)))


class Change(NamedTuple):
    group: "Snapshot"
    holder: Any
    key: Any
    old: Any
    new: Any

    @property
    def is_named(self) -> bool:
        """Whether `key` is an attribute's, a variable's or an entry's name."""
        is_unnamed = self.group.access is ARRAY or self.group.access.base is set
        return type(self.key) is str and self.group.access.write is not None and not is_unnamed


class Snapshot:
    """What some objects of one type held when it was made."""

    def __init__(self, holders: list[Any], access: Access) -> None:
        self.holders, self.access = holders, access
        self.sizes, self.keys, self.items = self._read()

    def _read(self) -> tuple[list[int], list[Any], list[Any]]:
        base, view = self.access.base, self.access.view
        views = list(map(view, self.holders)) if view else self.holders
        keys, items = (base.keys, base.values) if issubclass(base, dict) else (None, base.__iter__)
        flat = [list(itertools.chain.from_iterable(map(part, views))) if part else [] for part in (keys, items)]
        return list(map(base.__len__, views)), flat[0], flat[1]

    def changed(self) -> Iterator[tuple[Any, dict[Any, Any], list[Change]]]:
        """Each object that differs now, with what it held."""
        sizes, keys, items = self._read()
        if sizes == self.sizes and _are_identical(keys, self.keys) and _are_identical(items, self.items):
            return
        starts = itertools.accumulate(self.sizes, initial=0), itertools.accumulate(sizes, initial=0)
        for holder, size, new_size, start, new_start in zip(self.holders, self.sizes, sizes, *starts):
            then, now = slice(start, start + size), slice(new_start, new_start + new_size)
            if size == new_size and _are_identical(self.items[then] + self.keys[then], items[now] + keys[now]):
                continue
            old, new = self._by_key(self.keys[then], self.items[then]), self._by_key(keys[now], items[now])
            changes = [Change(self, holder, key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new]
            changes = [change for change in changes if not is_same(change.old, change.new)]
            if self.keys and self.access.view is None and self.access is not NAMESPACE and _has_moved(old, new):
                changes.append(Change(self, holder, ORDER, tuple(old), tuple(new)))
            if changes:
                yield holder, old, changes

    def contents(self, holder: Any) -> dict[Any, Any]:
        """What it holds now, by the keys that its changes have."""
        contents = self.access.contents(holder)
        return self._by_key([*contents], [*contents.values()])

    def _by_key(self, keys: list[Any], items: list[Any]) -> dict[Any, Any]:
        return dict(zip(items if self.access.base is set else keys or itertools.count(), items))

    def places(self, item: Any) -> Iterator[tuple[Any, Any]]:
        """Each holder of `item`, and the key there."""
        for place in _true_at(map(operator.is_, self.items, itertools.repeat(item))):
            index = next(_true_at(end > place for end in itertools.accumulate(self.sizes)))
            yield self.holders[index], self.keys[place] if self.keys else place - sum(self.sizes[:index])


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return all(map(operator.is_, first, second))


def _has_moved(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    """Unless both begin with all the keys that they share, in one order, writing the entries loses the order."""
    places = dict(zip(old, itertools.count()))
    return any(places.get(key) != place for place, key in zip(range(len(old.keys() & new.keys())), new))


def _true_at(flags: Iterable[bool]) -> Iterator[int]:
    return itertools.compress(itertools.count(), flags)


def number(item: Any) -> Any:
    """A form that can be compared later, for values that Python code could count with. Otherwise None."""
    kind = type(item)  # `isinstance` would wake lazy proxies
    return item if kind in (str, bytes) else (kind, repr(item)) if issubclass(kind, _VALUES) else None


def is_same(old: Any, new: Any) -> bool:
    return old is new or (number(old) is not None and number(old) == number(new))


def accesses(kind: type) -> list[Access]:
    """The ways in which a type holds things, other than in attributes."""
    if base := next((base for base in CONTAINERS if issubclass(kind, base)), None):
        return [Access(base, None, None if base in (tuple, frozenset) else _write_container)]
    if issubclass(kind, _BUFFERS):
        return [Access(dict, lambda holder: {"contents": bytes(memoryview(holder))})]
    if kind is queue.SimpleQueue:
        return [Access(dict, lambda holder: {"length": holder.qsize()})]
    if kind is ContextVar:
        return [Access(dict, lambda holder: {"value": holder.get(None)})]
    if issubclass(kind, io.IOBase):
        return [Access(dict, _file_position)]
    if kind in weakref.ProxyTypes:  # they all have a `__next__`
        return []
    if any(type(vars(base).get("__next__")) is types.WrapperDescriptorType for base in kind.__mro__):
        return [Access(dict, _iterator_position)]
    return []


def attributes(kind: type, names: tuple[str, ...] = ()) -> list[Access]:
    """Those of its `__dict__` and `__slots__`, and the given ones."""
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values())
    names += tuple(item.__name__ for item in members if type(item) is types.MemberDescriptorType)

    def fields(holder: Any) -> dict[str, Any]:
        found = {}
        for name in names:
            with suppress(AttributeError, ValueError):  # not set
                found[name] = object.__getattribute__(holder, name)
        return found

    def write_fields(holder: Any, saved: dict[str, Any]) -> None:
        _write_keys(holder, fields(holder), saved, object.__setattr__, object.__delattr__)

    is_plain = issubclass(kind, threading.local) or kind.__getattribute__ is object.__getattribute__
    table: Any = vars if is_plain else lambda holder: object.__getattribute__(holder, "__dict__")
    is_proxy = any(isinstance(vars(base).get("__dict__"), property) for base in kind.__mro__)
    has_table = (kind.__dictoffset__ and not is_proxy) or issubclass(kind, threading.local)
    in_table = Access(dict, table, lambda holder, saved: _write_container(table(holder), saved))
    return [Access(dict, fields, write_fields)] * bool(names) + [in_table] * bool(has_table)


def _write_container(holder: Any, saved: dict[Any, Any]) -> None:
    base: Any = next(base for base in CONTAINERS if issubclass(type(holder), base))
    if not issubclass(base, dict):
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, saved.values())
        return
    _write_keys(holder, dict(base.items(holder)), saved, base.__setitem__, base.__delitem__)
    if list(base.keys(holder)) != list(saved):
        base.clear(holder)
        _write_keys(holder, {}, saved, base.__setitem__, base.__delitem__)


def _write_keys(holder: Any, now: dict[Any, Any], saved: dict[Any, Any], put: Any, drop: Any) -> None:
    for key in now.keys() - saved.keys():
        drop(holder, key)
    for key, item in saved.items():
        if now.get(key, ABSENT) is not item:
            put(holder, key, item)


def _class_attributes(kind: type) -> dict[str, Any]:
    return {key: item for key, item in vars(kind).items() if not str(key).startswith("__") or callable(item)}


def _write_class(kind: type, saved: dict[str, Any]) -> None:
    _write_keys(kind, _class_attributes(kind), saved, type.__setattr__, type.__delattr__)


def _write_array(holder: Any, saved: dict[Any, Any]) -> None:
    if holder.dtype == object:
        for index, item in saved.items():
            holder.flat[index] = item
    else:
        holder[...] = numpy.frombuffer(saved["contents"], holder.dtype).reshape(holder.shape)


def _iterator_position(iterator: Any) -> dict[Any, Any]:
    """A generator's variables and stack, or the iterators that a built-in one draws from, and how far it is."""
    marks: list[Any] = [getattr(getattr(iterator, "gi_frame", None), "f_lasti", None)]
    with suppress(Exception):
        marks.append(operator.length_hint(iterator))
    if type(iterator) is itertools.count:
        marks.append(repr(iterator))
    elif type(iterator).__module__ == "itertools":  # some keep an index that nothing else shows
        with suppress(TypeError), warnings.catch_warnings(action="ignore"):
            parts = torch_private.tree_leaves(iterator.__reduce__()[1:])
            marks += [part if type(part) is int else operator.length_hint(part) for part in parts]
    return {"position": repr(marks)} | dict(enumerate(gc.get_referents(iterator)))


def _file_position(file: Any) -> dict[str, Any]:
    """A file that is written to is a log."""
    try:
        if isinstance(file, io.StringIO | io.BytesIO):
            return {"unread": len(file.getvalue()) - file.tell()}
        return {"position": file.tell()} if file.readable() and not file.writable() else {}
    except (OSError, ValueError, AttributeError):  # a text file does not tell once `next` has been called on it
        return {"position": "unknown"} if str(getattr(file, "mode", "")).startswith("r") else {}


def _tensor_version(tensor: torch.Tensor) -> dict[str, Any]:
    with torch_private.DisableTorchFunction():
        return {} if tensor.is_inference() else {"version": torch_private.version(tensor)}


CLASS = Access(dict, _class_attributes, _write_class)
NAMESPACE = Access(dict, None, _write_container)
ARRAY = Access(dict, lambda holder: {"contents": numpy.ndarray.tobytes(holder)}, _write_array)
OBJECT_ARRAY = Access(list, lambda holder: holder.ravel().tolist(), _write_array)
TENSOR = Access(dict, _tensor_version)
