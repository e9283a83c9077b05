"""A digest of all the Python objects and code that a call of the objective can reach.

It is taken from the objects in memory and never from source files, so it covers notebooks and monkeypatches.
"""

import builtins
import dis
import enum
import functools
import gc
import hashlib
import importlib.util
import io
import logging
import os
import random
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy
import torch

from pipetrain.compiler.cache import NotCached
from pipetrain.compiler.cache.conditions import (
    core_namespaces,
    installed_files,
    is_users_module,
    library_of,
    patches,
    torch_flags,
)
from pipetrain.models.python_state import snapshots
from pipetrain.models.python_state.bytecode import ReachableCode, code_digest, code_parts, names_in
from pipetrain.models.python_state.reachable import LIBRARIES
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private

_MOST_OBJECTS, _MOST_BYTES = 1_000_000, 1 << 28  # beyond these, a digest would take longer than capture
_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)))
_PRINTED = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, numpy.dtype, numpy.ufunc),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, types.UnionType),
)
# No graph depends on these. Capture refuses a draw from a generator, and `outside.py` notes reads of the environment.
_INERT = (
    *(logging.Logger, logging.LoggerAdapter, type(os.environ), type(threading.Lock()), type(threading.RLock())),
    *(random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator),
)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    types.BuiltinFunctionType: ("__module__", "__qualname__", "__self__"),
    types.CellType: ("cell_contents",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    threading.local: (),
}
_CACHE = type(functools.cache(len))
# Python fills these in by itself, or they only describe the class.
_BOOKKEEPING = {"__doc__", "__dict__", "__weakref__", "__slotnames__", "__annotations__", "_abc_impl", "__builtins__"}
_BOOKKEEPING |= {"_torchdynamo_wrapper_id", "_original_object_hash"}  # an id and a hash, which differ in each process
_BOOKKEEPING |= {"__dynamo_disable"}  # which torch sets at a first call
_OF_IMPORTS = {"__spec__", "__loader__", "__file__", "__path__", "__cached__", "__warningregistry__"}
_DYNAMIC = {"globals", "eval", "exec", "__import__"}  # as built-in functions, they lead to what no code names
# What reads the process's or the machine's state in native code.
_OUTSIDE = {
    *("import_module", "initial_seed", "get_rng_state", "getstate", "get_state", "get_rank", "get_world_size"),
    *("getpid", "gethostname", "getcwd", "cpu_count", "localtime", "gmtime", "strftime", "socket", "sqlite3"),
    *("safe_open", "load_file", "from_file", "read_parquet", "read_table", "mem_get_info", "memory_allocated"),
    *("today", "now", "utcnow"),
}
# In a library, these lead to all that loads a model.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__", "__deepcopy__")
_SPECIAL = "__"  # stands for all the methods that Python calls by itself
_OWN_OPS = ("aten", "prims", "pipetrain")
_IMPORT = dis.opmap["IMPORT_NAME"]
_IMMUTABLE, _HEAP = 1 << 8, 1 << 9  # of a type's flags


class StateDigest:
    """`own` covers the objects, all of the user's code, and the libraries' code by its name and bytecode."""

    def __init__(self, objective: Objective, batch: Any) -> None:
        tensors = (*objective.module.named_parameters(), *objective.module.named_buffers())
        self._weights = {id(tensor): name for name, tensor in tensors}
        self._storages = {_storage(tensor): name for name, tensor in tensors}
        self._hash, self._code, self._bytes = hashlib.sha256(), ReachableCode(), 0
        self._numbers: dict[int, tuple[int, Any]] = {}  # each object is held, so that its id stays its own
        self._waiting: deque[tuple[Any, bool]] = deque()
        self._is_strict = True  # whether an object that cannot be read rules caching out
        self._functions: list[Any] = []  # of libraries, whose globals are not followed yet
        self._members: list[tuple[str, dict[str, Any]]] = []  # of libraries' classes and modules, likewise
        self._libraries: set[str] = set()  # that the objects and the user's code come from or name
        # As for capture, an installed package that a part of the model comes from counts as the user's code.
        kinds = {kind for part in (*objective.module.modules(), objective.loss) for kind in type(part).__mro__}
        self._packages = {library_of(kind.__module__) for kind in kinds} - {None, *LIBRARIES}
        self._follow([*tensors, objective, batch, torch_flags()])
        self._follow(patches({"torch", "pipetrain", *self._libraries}))
        self._refuse_unseen_reads()
        self.own = self._hash.hexdigest()

    def libraries(self) -> str:
        """Goes on into the libraries, as far as any code names their members. They hold much that cannot be read."""
        self._is_strict = False
        self._follow(core_namespaces())
        names = {*self._code.entries, _SPECIAL}
        while True:
            functions, self._functions = self._functions, []
            names.update(self._code.live_names(), *(names_in(function.__code__) for function in functions))
            found: list[Any] = [self._globals(function, is_users=False) for function in functions]
            for owner, members in self._members:
                found += [(owner, name, members.pop(name)) for name in sorted(members.keys() & names)]
            if not found:
                self._refuse_unseen_reads()
                self._hash.update(repr(list(map(installed_files, sorted(self._libraries)))).encode())
                return self._hash.hexdigest()
            self._follow(found)

    def _is_users(self, module_name: Any) -> bool:
        return is_users_module(module_name) or library_of(module_name) in self._packages

    def _enters(self, module_name: Any) -> bool:
        """Not from one library into another. That way lies all that the process has imported."""
        library = library_of(module_name)
        self._libraries |= {library} if library and self._is_strict else set()
        return library in self._libraries

    def _refuse_unseen_reads(self) -> None:
        for code in self._code.live():
            names = {name for part in code_parts(code) for name in part.co_names}
            found = (names & _OUTSIDE) | ({"sys.modules"} if {"sys", "modules"} <= names else set())
            if names & _DYNAMIC:
                steps = (step for part in code_parts(code) for step in dis.get_instructions(part))
                found |= {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & _DYNAMIC
            if found:
                raise NotCached(f"{code.co_qualname} uses {min(found)}, whose result no key covers")

    def _follow(self, items: Iterable[Any]) -> None:
        is_strict = self._is_strict
        self._hash.update(repr(self._all(items)).encode())
        while self._waiting:
            item, self._is_strict = self._waiting.popleft()
            self._hash.update(text := repr(self._all(self._contents(item))).encode())
            self._bytes += len(text)
            if len(self._numbers) > _MOST_OBJECTS or self._bytes > _MOST_BYTES:
                raise NotCached("the model can reach too much data to compare")
        self._is_strict = is_strict

    def _all(self, items: Iterable[Any]) -> list[Any]:
        return [item if type(item) in _PLAIN else self._label(item) for item in items]

    def _label(self, item: Any) -> Any:
        """A value as itself, and an object by its number, so that sharing shows."""
        kind = type(item)
        if kind is tuple:
            return tuple(self._all(item))
        if issubclass(kind, _PRINTED):
            return [repr(item)]
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(self._numbers), item
            self._waiting.append((item, self._is_strict))
        return [self._numbers[id(item)][0]]

    def _contents(self, item: Any) -> Iterable[Any]:
        kind: Any = type(item)  # `isinstance` would wake lazy proxies
        if kind is types.FunctionType:
            return self._function(item)
        if issubclass(kind, type):
            return self._class(item)
        if issubclass(kind, (*torch_private.OPS, types.ModuleType)):
            return self._op(item) if issubclass(kind, torch_private.OPS) else self._module(item)
        if kind is types.CodeType:
            return [code_digest(item)]
        if issubclass(kind, _INERT) or item is sys.modules or _is_log(item):
            return [kind.__name__]
        if kind is types.BuiltinFunctionType or kind.__name__ == "cython_function_or_method":
            self._refuse_compiled(item.__module__)
        self._is_strict = self._is_strict or self._is_users_object(item)  # as in a library's registry
        if library_of(kind.__module__) and not self._enters(kind.__module__):
            return [kind]
        attributes = [_named(access.contents(item)) for access in _attributes(kind)]
        return [kind, *attributes, *self._native(item)]

    def _is_users_object(self, item: Any) -> bool:
        while type(item) is functools.partial:
            item = item.func
        if type(item) is types.FunctionType:
            return self._is_users(item.__globals__.get("__name__"))
        kind = item if issubclass(type(item), type) else type(item)
        return kind.__module__ in sys.modules and self._is_users(kind.__module__)

    def _refuse_compiled(self, home: Any) -> None:
        """An extension may call torch's ops, and is built again with no new version."""
        if self._is_strict and isinstance(home, str) and is_users_module(home):
            raise NotCached(f"the model can reach {home}, which is compiled code of yours")

    def _native(self, item: Any) -> Iterable[Any]:
        """What it holds beside its attributes."""
        kind, base = type(item), _native_base(type(item))  # type: ignore[arg-type]
        if base is object or base in _PARTS:
            return ()
        if issubclass(kind, torch.Tensor):
            return self._tensor(item)
        if base in (set, frozenset):
            return sorted(base.__iter__(item), key=self._order)
        if issubclass(base, dict | types.MappingProxyType):
            pairs = list(base.items(item))
            if not self._is_strict:  # a library may have filled its table from a set
                pairs.sort(key=lambda pair: self._order(pair[0]))
            return [item.default_factory if base is defaultdict else None, *pairs]
        if base in (list, tuple):
            return base.__iter__(item)
        if issubclass(kind, numpy.ndarray) and not item.dtype.hasobject:
            return item.dtype, item.shape, item.strides, self._digest(item)
        if kind is _CACHE:  # the user's may hold what an earlier call has read
            is_filled = self._is_users(getattr(item, "__module__", None)) and item.cache_info().currsize
            return gc.get_referents(item) if is_filled else ()
        if kind is ContextVar:
            with suppress(LookupError):  # it has neither a value nor a default
                return [item.get()]
            return ()
        if issubclass(kind, weakref.ref):
            return [item()]
        try:
            reduced = [item.pattern, item.flags] if kind.__module__ == "re" else item.__reduce_ex__(4)
        except Exception:
            if self._is_strict:
                raise NotCached(f"the model can reach a {kind.__qualname__}, whose state cannot be read") from None
            return ()
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(tuple(items or ()) for items in reduced[3:5])]

    def _order(self, item: Any) -> str:
        """For a set, whose own order differs between processes."""
        if id(item) in self._weights:
            return self._weights[id(item)]
        if issubclass(type(item), torch_private.OPS):
            return torch_private.name_of_op(item)
        is_value = type(item) in _PLAIN or issubclass(type(item), (tuple, enum.Enum, type, *_PRINTED))
        return repr(item) if is_value else f"{getattr(item, '__qualname__', '')}{self._numbers.get(id(item), [0])[0]}"

    def _digest(self, array: Any) -> str:
        self._bytes += array.nbytes
        return hashlib.sha256(array.tobytes()).hexdigest() if self._bytes <= _MOST_BYTES else ""

    def _tensor(self, tensor: Any) -> Iterable[Any]:
        """Capture never sees the values of a parameter or buffer. Any other tensor may become a constant."""
        form = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, *torch_private.hooks_of(tensor)
        if id(tensor) in self._weights:
            return *form, self._weights[id(tensor)]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            raise NotCached(f"the model can reach a {type(tensor).__name__} whose values cannot be compared")
        self._bytes += tensor.nbytes
        if tensor.is_meta or self._bytes > _MOST_BYTES:
            return form
        return *form, tensor.is_leaf, tensor.stride(), self._storages.get(_storage(tensor)), tensor_digest(tensor)

    def _op(self, op: Any) -> Iterable[Any]:
        name = torch_private.name_of_op(op)
        if self._is_strict and name.partition(".")[0] not in _OWN_OPS:
            raise NotCached(f"the model uses torch.ops.{name}, whose kernels no key covers")
        return [name]

    def _function(self, function: Any) -> Iterator[Any]:
        home, code = function.__globals__.get("__name__"), function.__code__
        if is_users := self._is_users(home):
            self._is_strict = True
            self._code.add(code, is_own=True)
            yield self._globals(function, is_users=True)
        elif self._enters(home):
            self._functions += [function] * (code.co_name not in _CONSTRUCTORS)
        yield from (home, function.__qualname__, code_digest(code), function.__defaults__, function.__closure__)
        yield from (tuple((function.__kwdefaults__ or {}).items()), _named(vars(function)))
        yield code.co_filename if is_users else None  # messages quote it

    def _globals(self, function: Any, *, is_users: bool) -> tuple[Any, ...]:
        """Those that it names. For the user's, also what it imports, and what it names of torch's and Python's."""
        table = function.__globals__
        names = dict.fromkeys(name for part in code_parts(function.__code__) for name in part.co_names)
        found = [(name, table[name]) for name in names if name in table and name not in _BOOKKEEPING]
        if not is_users:
            return tuple(found)
        found += [(name, vars(builtins)[name]) for name in names if name in vars(builtins) and name not in table]
        found += _imported(function)
        opened = set()
        for _, item in found:  # it grows
            is_module = issubclass(type(item), types.ModuleType) and not issubclass(type(item), torch_private.OPS)
            if is_module and id(item) not in opened:
                opened.add(id(item))
                found += [(name, vars(item)[name]) for name in names if name in vars(item)]
        return tuple(found)

    def _class(self, kind: Any) -> Iterable[Any]:
        home, name = vars(kind).get("__module__", kind.__module__), kind.__qualname__
        if _is_native(kind):
            return str(home), name
        members = dict(_named(vars(kind)))
        is_made_on_demand = getattr(sys.modules.get(home), "__dict__", {}).get(name) is not kind
        if self._is_users(home):
            self._is_strict = True
        elif is_made_on_demand:
            self._is_strict = False
        else:
            special = {
                key: members.pop(key) for key in list(members) if key.startswith("__") and callable(members[key])
            }
            if self._enters(home):
                self._members.append((name, members | {_SPECIAL: tuple(special.items())}))
            elif str(home).partition(".")[0] == "torch":  # a patch may keep its settings there
                self._members.append(
                    (name, {key: at for key, at in members.items() if not hasattr(type(at), "__get__")})
                )
            members = {}
        return home, name, type(kind), kind.__bases__, *members.items()

    def _module(self, module: Any) -> Iterable[Any]:
        name = vars(module).get("__name__")
        members = {key: item for key, item in _named(vars(module)) if key not in _OF_IMPORTS}
        if self._is_users(name):
            self._is_strict = True
            if str(vars(module).get("__file__")).endswith(".so"):
                self._refuse_compiled(name)
            return name, *members.items()
        if self._enters(name):
            self._members.append((name, members))
        return [name]


def tensor_digest(tensor: torch.Tensor) -> str:
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(dense.reshape(-1).view(torch.uint8).numpy().data).hexdigest()


def _imported(function: Any) -> list[tuple[str, Any]]:
    """The loaded modules that its body imports, and which are missing. `outside.py` notes those that a call loads."""
    found, wanted, package = [], [], str(function.__globals__.get("__package__") or "").split(".")
    for part in (part for part in code_parts(function.__code__) if _IMPORT in part.co_code[::2]):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:]):
            if step.opcode == _IMPORT:
                path = package[: len(package) + 1 - level.argval] if level.argval else []
                path += filter(None, step.argval.split("."))
                found += [".".join(path if members.argval else path[:1])]  # as `import a.b` gives `a`
                wanted += [".".join(path[:end]) for end in range(1, len(path) + 1)]
                wanted += [".".join((*path, member)) for member in members.argval or ()]
    missing = [(name, None) for name in wanted if _is_missing(name)]
    return [(name, sys.modules[name]) for name in found if name in sys.modules] + missing


def _is_missing(name: str) -> bool:
    """For a module at the top or in a loaded package of the user's, since looking further would import something."""
    parent = name.rpartition(".")[0]
    is_package = "__path__" in getattr(sys.modules.get(parent), "__dict__", {}) and is_users_module(parent)
    return bool(name) and name not in sys.modules and (is_package or not parent) and not importlib.util.find_spec(name)


def _named(attributes: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple(pair for pair in attributes.items() if pair[0] not in _BOOKKEEPING)


def _is_log(item: Any) -> bool:
    is_file = issubclass(type(item), io.IOBase)
    return item is sys.stdout or item is sys.stderr or (is_file and (item.closed or not item.readable()))


def _storage(tensor: torch.Tensor) -> int | None:
    return torch_private.storage_id(tensor) if torch_private.has_storage(tensor) else None


def _is_native(kind: type) -> bool:
    is_made_in_c = type(vars(kind).get("__new__")) is types.BuiltinFunctionType
    return is_made_in_c or bool(kind.__flags__ & _IMMUTABLE) or not kind.__flags__ & _HEAP


@functools.lru_cache(4096)
def _native_base(kind: type) -> Any:
    return next(filter(_is_native, kind.__mro__))


@functools.lru_cache(4096)
def _attributes(kind: type) -> list[snapshots.Access]:
    return snapshots.attributes(kind, _PARTS.get(_native_base(kind), ()))
