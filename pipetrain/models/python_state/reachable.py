"""The Python state that a model can reach, so that capture can see what a call changes, and undo it.

It is the attributes of the modules and the loss, and whatever they lead to: containers of any size, class attributes,
closures, default arguments, and the globals that the code names. The code of torch, NumPy and Python is not followed.
"""

import copy
import enum
import functools
import itertools
import random
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils.data import Dataset

from pipetrain.models.python_state import snapshots
from pipetrain.models.python_state.bytecode import ReachableCode
from pipetrain.models.python_state.snapshots import ABSENT, ORDER, Access, Change, Snapshot
from pipetrain.utils.torch_private import FunctionalTensor
from pipetrain.utils.user_code import is_users

_COPIED_BYTES = 1 << 24  # of NumPy arrays; the others are made read-only instead, which takes no time
LIBRARIES = {"transformers", "peft"}  # their globals are registries and lazy imports, which must not be undone
_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, types.CodeType, types.FrameType))
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_CACHE = type(functools.cache(len))
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    types.CellType: ("cell_contents",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: (),
    types.SimpleNamespace: (),
    _CACHE: (),
}


class Owner(enum.IntEnum):
    """Whose an object or a piece of code is."""

    USER = 0  # installed code counts too, if a part of the model comes from its package
    HELD = 1  # a library's object that the user's holds
    LIBRARY = 2  # all else in installed packages
    CORE = 3  # torch, NumPy and Python


class PythonState:
    """A snapshot of all that `roots` lead to. They are given by name. Longer containers than `longest` are skipped."""

    def __init__(self, roots: Mapping[str, Any], *, copy_arrays: bool = False, longest: int | None = None) -> None:
        kinds = {kind for item in roots.values() for kind in type(item).__mro__}
        self._packages = {str(kind.__module__).partition(".")[0] for kind in kinds} - LIBRARIES
        self._longest, self._array_bytes = longest, float("inf") if copy_arrays else _COPIED_BYTES
        self.code = ReachableCode()
        self.groups: dict[Snapshot, Owner] = {}
        self.generators: list[Any] = []
        self.torch_generators: list[torch.Generator] = []
        self.caches: list[Any] = []  # of the model's own functions
        self.tensors: list[torch.Tensor] = []
        self.traced: list[torch.Tensor] = []  # the stand-ins, and what calls have made of them
        self.large_arrays: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._names = {id(item): name for name, item in reversed([*roots.items()])}
        self._watched_keys: dict[int, set[str]] = {}  # of each module's globals
        self._unnamed: list[dict[str, Any]] = []  # the members of libraries' classes and modules that no code names
        self._empty_caches: list[Any] = []
        self._waiting: dict[Owner, list[Any]] = {owner: [] for owner in Owner}
        # Capture itself fills these with stand-ins, and follows what becomes of them.
        modules = [item for item in roots.values() if issubclass(type(item), nn.Module)]
        self._tables = {id(table) for member in modules for table in (member._parameters, member._buffers)}
        self.roots = roots
        self._follow(roots.values())

    @classmethod
    def of_model(cls, module: nn.Module, loss: Any, *, copy_arrays: bool = False) -> "PythonState":
        return cls({**dict(module.named_modules()), "the loss": loss}, copy_arrays=copy_arrays)

    def renewed(self) -> "PythonState":
        """A snapshot of the state as it is now, which shares all that has not changed with this one."""
        changed = {group: changes for group in self.groups if (changes := self._changes_in(group, tables=True))}
        if not changed:
            return self
        state = copy.copy(self)
        for name, item in vars(self).items():
            setattr(state, name, copy.copy(item))
        renewed = {at: Snapshot(at.holders, at.access) for at in self.groups if at in changed}
        state.groups = {renewed.get(at, at): owner for at, owner in self.groups.items()}
        for group, changes in changed.items():
            state._follow([change.new for change in changes], self.groups[group])
        return state

    def follow_attributes(self, tensors: Iterable[torch.Tensor]) -> None:
        """Also of the tensors that have none yet."""
        self._follow(map(vars, tensors))

    def __contains__(self, item: Any) -> bool:
        return id(item) in self._seen or id(item) in self._watched_keys

    def changes(self, groups: Iterable[Snapshot] | None = None, *, tables: bool = False) -> list[Change]:
        """With `tables`, those among the modules' parameters and buffers too."""
        chosen = self.groups if groups is None else groups
        return [change for group in chosen for change in self._changes_in(group, tables=tables)]

    def _changes_in(self, group: Snapshot, *, tables: bool = False) -> list[Change]:
        found = (changes for holder, _, changes in group.changed() if tables or id(holder) not in self._tables)
        changes = filter(self._is_watched, itertools.chain.from_iterable(found))
        # A library reorders its caches, and a module its tables, with no effect on a result.
        is_library = self.groups.get(group) is Owner.LIBRARY
        return [at for at in changes if at.key is not ORDER or not (is_library or id(at.holder) in self._tables)]

    def _is_watched(self, change: Change) -> bool:
        return change.key in self._watched_keys.get(id(change.holder), (change.key,))

    def is_undone(self, change: Change) -> bool:
        """A library keeps what it has imported or registered, and the flags that say so."""
        if self.groups[change.group] < Owner.LIBRARY:
            return True
        is_value = snapshots.number(change.new) is not None and type(change.new) is not bool
        return is_value or issubclass(type(change.new), torch.Tensor)

    def restore(self) -> None:
        for group in self.groups:
            for holder, saved, changes in list(group.changed()) if group.access.write else ():
                kept = [change for change in changes if not (self._is_watched(change) and self.is_undone(change))]
                if len(kept) < len(changes):
                    _write(group, holder, saved | {change.key: change.new for change in kept})
        for cache in self._empty_caches:
            cache.cache_clear()

    def name(self, change: Change) -> str:
        """Such as `block.calls`, from the first way that leads there."""
        holder, path, visited = change.holder, [change.key] * change.is_named, set()
        while id(holder) not in self._names and id(holder) not in visited:
            visited.add(id(holder))
            places = (place for group in self.groups for place in group.places(holder))
            holder, key = next(places, (holder, ABSENT))
            path += [] if key is ABSENT else [key]
        labels = (str(key) if type(key) in _PLAIN else type(key).__name__ for key in reversed(path))
        return ".".join(filter(None, (self._names.get(id(holder)), *labels))).replace(".cell_contents", "")

    @contextmanager
    def replaced(self, pairs: Iterable[tuple[Any, Any]]) -> Iterator[None]:
        """Puts each second object wherever the first was held."""
        with ExitStack() as stack:
            waiting = list(pairs)
            while waiting:
                old, new = waiting.pop()
                for group, (holder, key) in [(at, place) for at in self.groups for place in at.places(old)]:
                    if group.access.base is tuple:
                        items = [new if item is old else item for item in holder]
                        waiting.append((holder, tuple.__new__(type(holder), items)))
                    elif group.access.write and group.access.base is not set:
                        with suppress(AttributeError):  # a read-only attribute
                            write_items([(group, holder, key, new)])
                            stack.callback(write_items, [(group, holder, key, old)])
            yield

    @contextmanager
    def arrays_locked(self) -> Iterator[None]:
        for item in self.large_arrays:
            item.flags.writeable = False
        try:
            yield
        finally:
            for item in sorted(self.large_arrays, key=_depth):  # a view can follow only its base
                item.flags.writeable = True

    def _follow(self, items: Iterable[Any], owner: Owner = Owner.USER) -> None:
        self._waiting = {at: list(items) if at is owner else [] for at in Owner}
        while True:
            owner = next((owner for owner in Owner if self._waiting[owner]), Owner.LIBRARY)
            items, self._waiting[owner] = self._waiting[owner], []
            items = items or [table.pop(key) for table in self._unnamed for key in table.keys() & self.code.names]
            if not items:
                break
            if _PLAIN.issuperset(map(type, items)):
                continue
            fresh = {id(item): item for item in items if type(item) not in _PLAIN and id(item) not in self._seen}
            self._seen |= fresh
            by_kind: defaultdict[type, list[Any]] = defaultdict(list)
            for kind, run in itertools.groupby(fresh.values(), type):
                by_kind[kind] += run
            for kind, alike in by_kind.items():
                self._open(kind, alike, owner)
        if self.large_arrays and "at" in self.code.live_names():  # `numpy.add.at` writes even to read-only arrays
            self._watch(self.large_arrays, snapshots.ARRAY, Owner.USER)
            self.large_arrays = []

    def _owner(self, module_name: Any) -> Owner:
        package = str(module_name).partition(".")[0]
        file = getattr(sys.modules.get(str(module_name)), "__dict__", {}).get("__file__")
        if package in ("torch", "numpy") or (not file and package in sys.stdlib_module_names):
            return Owner.CORE
        if package in LIBRARIES:
            return Owner.LIBRARY
        if module_name == "__main__" or not file:
            return Owner.USER
        if not is_users(file):
            return Owner.CORE
        return Owner.USER if "-packages" not in file or package in self._packages else Owner.LIBRARY

    def _watch(self, alike: list[Any], access: Access, owner: Owner, *, follow: bool = True) -> None:
        if alike:
            group = Snapshot(alike, access)
            self.groups[group] = owner
            self._waiting[owner] += group.items if follow else ()

    def _open(self, kind: Any, alike: list[Any], owner: Owner) -> None:
        if kind is types.FunctionType:
            self._open_functions(alike, owner)
        elif issubclass(kind, type | types.ModuleType):
            for item in alike:
                self._open_namespace(item)
        elif issubclass(kind, numpy.ndarray):
            self._open_arrays(alike, owner)
        elif issubclass(kind, torch.Tensor):
            self.tensors += alike if kind is torch.Tensor else ()
            self.traced += alike if kind is FunctionalTensor else ()
            if kind is nn.Parameter:
                self._waiting[owner] += [part for item in alike for part in (item._backward_hooks, vars(item)) if part]
        elif issubclass(kind, _GENERATORS):
            self.generators += alike if kind is not random.SystemRandom else ()
        elif kind is torch.Generator:
            self.torch_generators += alike
        elif issubclass(kind, threading.Thread):  # it changes by itself, as the monitor of tqdm's bars does
            return
        elif snapshots.number(alike[0]) is None:
            self._open_objects(kind, alike, owner)

    def _open_objects(self, kind: Any, alike: list[Any], owner: Owner) -> None:
        if kind is _CACHE:
            own = [cache for cache in alike if self._owner(cache.__module__) is Owner.USER]
            self._empty_caches += [cache for cache in own if not cache.cache_info().currsize]
            self.caches += own + [cache for cache in alike if str(cache.__module__).startswith("transformers.models.")]
        elif kind is types.MethodType:
            self.code.entries |= {getattr(method.__func__, "__name__", "") for method in alike}
        for access in snapshots.accesses(kind):
            if owner is Owner.LIBRARY and kind is itertools.count:  # a logger numbers its records or styles so
                continue
            is_limited = self._longest and not access.view
            short = [item for item in alike if access.base.__len__(item) <= self._longest] if is_limited else alike
            self._watch(short, access, owner)
        parts = next((_PARTS[base] for base in kind.__mro__ if base in _PARTS), None)
        maker = self._owner(kind.__module__)
        if maker is Owner.USER or issubclass(kind, nn.Module | Dataset):
            owner = Owner.USER
        elif parts is None:
            if maker is Owner.CORE and owner is not Owner.USER:
                return
            owner = Owner(min(owner + 1, Owner.LIBRARY))
        for access in snapshots.attributes(kind, parts or ()):
            self._watch(alike, access, owner)
        self._waiting[owner].append(kind)

    def _open_arrays(self, alike: list[Any], owner: Owner) -> None:
        self._watch([item for item in alike if item.dtype == object], snapshots.OBJECT_ARRAY, owner)
        copied = []
        for item in (item for item in alike if item.flags.writeable and not item.dtype.hasobject):
            if item.nbytes > self._array_bytes:
                with suppress(ValueError):  # it could not be unlocked again
                    item.flags.writeable = True
                    self.large_arrays.append(item)
                    continue
            self._array_bytes -= item.nbytes
            copied.append(item)
        self._watch(copied, snapshots.ARRAY, owner, follow=False)

    def _open_namespace(self, item: Any) -> None:
        """Of a library's class or module, only the members that some code names are followed."""
        is_class = issubclass(type(item), type)
        members = snapshots.CLASS.contents(item) if is_class else dict(vars(item))
        home = vars(item).get("__module__" if is_class else "__name__")
        if (owner := self._owner(home)) is Owner.CORE:
            return
        if is_class:
            self._names.setdefault(id(item), item.__name__)
            self._watch([item], snapshots.CLASS, owner, follow=False)
            self._waiting[owner] += item.__bases__
        else:
            members = {key: member for key, member in members.items() if not str(key).startswith("__")}
            self._watch_globals(vars(item), owner)
            self._watched_keys[id(vars(item))] = self.code.names
        if owner is Owner.USER:
            self._waiting[owner] += members.values()
        else:
            self._unnamed.append({key: part for key, part in members.items() if not self._leaves(home, owner, part)})

    def _leaves(self, home: Any, owner: Owner, item: Any) -> bool:
        """Whether it leads from one library into another. That way lies all that the process has imported."""
        kind = type(item)
        if owner is not Owner.LIBRARY or not issubclass(kind, type | types.ModuleType | types.FunctionType):
            return False
        field = "__name__" if issubclass(kind, types.ModuleType) else "__module__"
        other = item.__module__ if kind is types.FunctionType else vars(item).get(field)
        return str(other).partition(".")[0] != str(home).partition(".")[0] and self._owner(other) is Owner.LIBRARY

    def _watch_globals(self, table: dict[str, Any], owner: Owner) -> None:
        if id(table) not in self._watched_keys:
            self._watched_keys[id(table)], self._names[id(table)] = set(), str(table.get("__name__"))
            self._seen[id(table)] = table
            self._watch([table], snapshots.NAMESPACE, owner, follow=False)

    def _open_functions(self, functions: list[Any], reached_by: Owner) -> None:
        by_owner = defaultdict(list)
        for function in functions:
            table = function.__globals__
            if (owner := self._owner(table.get("__name__"))) is Owner.CORE:  # it may be a decorator's wrapper
                self._waiting[reached_by].append(vars(function).get("__wrapped__"))
                continue
            by_owner[owner].append(function)
            named = self.code.add(function.__code__, is_own=owner is Owner.USER)
            self._watch_globals(table, owner)
            self._watched_keys[id(table)].update(named)
            # It may import a module inside its body.
            items = (table[key] if key in table else sys.modules.get(key) for key in named)
            self._waiting[owner] += [item for item in items if not self._leaves(table.get("__name__"), owner, item)]
            self._names.setdefault(id(function), function.__name__)
            for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                self._names.setdefault(id(cell), f"{function.__name__}.{variable}")
                self._waiting[owner].append(cell)
        for owner, alike in by_owner.items():
            for access in snapshots.attributes(types.FunctionType, ("__defaults__", "__kwdefaults__")):
                self._watch(alike, access, owner)


def observer(changes: Iterable[Change]) -> Callable[[], Any]:
    """A function whose result changes with these values, far cheaper than a comparison of all the state."""
    some = list(itertools.islice(changes, 8))
    alive: deque[Any] = deque(maxlen=64)  # so that no id is used again

    def observe() -> Any:
        found = []
        for change in some:
            contents = change.group.contents(change.holder)
            alive.append(item := contents.get(change.key, ABSENT))
            is_resized = change.old is ABSENT or change.new is ABSENT
            found.append((len(contents) * is_resized, snapshots.number(item) or id(item)))
        return found

    return observe


def write_items(places: Iterable[tuple[Snapshot, Any, Any, Any]]) -> None:
    """Each is a holder's group, the holder, a key, and the item to put there or ABSENT."""
    wanted: dict[tuple[Snapshot, int], tuple[Any, dict[Any, Any]]] = {}
    for group, holder, key, item in places:
        wanted.setdefault((group, id(holder)), (holder, {}))[1][key] = item
    for (group, _), (holder, items) in wanted.items():
        _write(group, holder, group.contents(holder) | items)


def _write(group: Snapshot, holder: Any, contents: dict[Any, Any]) -> None:
    assert group.access.write
    contents = dict.fromkeys(contents.pop(ORDER, ()), ABSENT) | contents
    group.access.write(holder, {key: item for key, item in contents.items() if item is not ABSENT})


def _depth(item: Any) -> int:
    return 1 + _depth(item.base) if isinstance(item, numpy.ndarray) else 0
