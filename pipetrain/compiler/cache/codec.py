"""Writes graphs and plans as JSON and safetensors, and reads them back without running anything that they name.

A value is a table. Each row is a tag and its parts, and a part is a JSON scalar or `[n]`, for an earlier row. Classes,
functions and ops are only looked up: in the tables here, and in `torch.ops`.
"""

import dataclasses
import enum
import functools
import json
import operator
import re
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import safetensors.torch
import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.immutable_collections import immutable_dict, immutable_list

from pipetrain.compiler.cache import NotCached
from pipetrain.compiler.cache.functions import FUNCTIONS
from pipetrain.compiler.capture.guards import Guard
from pipetrain.distributed.collectives import OwnRandomness
from pipetrain.ir.fake_cache import CachingFakeMode
from pipetrain.ir.graph import Origin
from pipetrain.ir.nodes import SYMBOLIC, leaves
from pipetrain.utils import torch_private
from pipetrain.utils.torch_private import FakeTensor, FakeTensorMode, LeanGraph, OpOverload

_PACKAGES = ("pipetrain.ir.", "pipetrain.compiler.")  # whose dataclasses, named tuples and enums can be stored
_SCALARS = frozenset((type(None), bool, int, float, str))
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, set, frozenset, torch.Size, immutable_list)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, immutable_dict)}
_FILE_OPS = ("from_file", "save")
_VALUES = (FakeTensor, *SYMBOLIC, int, float)  # that an op may give
_NO_KEYWORDS: Any = immutable_dict()  # one object, which is written once
_SYMBOL = re.compile(r"s\d+")


@functools.cache
def _constants() -> dict[str, Any]:
    kinds = torch.dtype, torch.layout, torch.memory_format
    found: list[Any] = [item for item in vars(torch).values() if isinstance(item, kinds)]
    found += [*FUNCTIONS, bool, int, float, sympy.true, sympy.false, *torch_private.INFINITIES]
    return {_name(item): item for item in found}


@functools.cache
def _size_functions() -> dict[str, Any]:
    """They are no constants, as nothing else may call them: sympy would evaluate an argument that is a text."""
    found = [sympy.Add, sympy.Mul, sympy.Pow, sympy.Mod, sympy.Max, sympy.Min, sympy.And, sympy.Or, sympy.Not]
    found += [sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge, sympy.floor, sympy.ceiling, sympy.Abs]
    return {_name(item): item for item in (*found, *torch_private.size_functions())}


def _classes() -> dict[str, Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES)]
    kinds = [at for module in modules for at in vars(module).values() if isinstance(at, type)]
    records = (at for at in kinds if dataclasses.is_dataclass(at) or issubclass(at, tuple | enum.Enum))
    return {_name(kind): kind for kind in records if kind.__module__.startswith(_PACKAGES)}


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _name(item: Any) -> str:
    return f"{item.__module__}.{item.__name__}" if callable(item) and hasattr(item, "__name__") else str(item)


def dumps(value: Any, given: Sequence[Any] = ()) -> tuple[bytes, bytes]:
    """The table and its tensors. What is `given`, such as the model, is left out, and `loads` must be given it too."""
    writer = _Writer(given)
    writer.row("tuple", value)
    try:
        tensors = safetensors.torch.save(writer.tensors)
    except (KeyError, ValueError) as error:
        raise NotCached(f"safetensors cannot hold one of its constants ({error})") from None
    return json.dumps(writer.rows, separators=(",", ":"), check_circular=False).encode(), tensors


def loads(table: bytes, tensors: bytes, given: Sequence[Any] = ()) -> Any:
    reader, made = _Reader(safetensors.torch.load(tensors)), list(given)
    for tag, *parts in json.loads(table):
        parts = [part if type(part) in _SCALARS else made[part[0]] for part in parts]
        made.append(reader.makers[tag](*parts))
    return made[-1][0]


class _Writer:
    def __init__(self, given: Sequence[Any]) -> None:
        self.rows: list[list[Any]] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self._start, self._records = len(given), {kind: name for name, kind in _classes().items()}
        self._constants = {id(item): name for name, item in _constants().items()}
        self._by_id: dict[int, tuple[Any, Any]] = {id(at): ((index,), at) for index, at in enumerate(given)}
        self._by_content: dict[str, tuple[int]] = {}

    def row(self, tag: str, *parts: Any, is_shared: bool = False) -> tuple[int]:
        """Equal rows that are `is_shared` become one, so a model's layers repeat no layout or size."""
        known = self._by_id
        row = [tag, *[at if type(at) in _SCALARS else (known.get(id(at)) or self._add(at))[0] for at in parts]]
        new = (self._start + len(self.rows),)
        found = self._by_content.setdefault(repr(row), new) if is_shared else new
        if found is new:
            self.rows.append(row)
        return found

    def part(self, item: Any) -> Any:
        return (self._by_id.get(id(item)) or self._add(item))[0]

    def _add(self, item: Any) -> tuple[Any, Any]:
        self._by_id[id(item)] = known = self._write(item), item  # held, so that its id stays its own
        return known

    def _write(self, item: Any) -> Any:
        kind: Any = type(item)
        tag = kind.__name__
        if kind is Node:
            return self._node(item)
        if _SEQUENCES.get(tag) is kind:
            is_unique = kind in (list, set) or Node in map(type, item)  # as a node's arguments nearly always are
            return self.row(tag, *item, is_shared=not is_unique)
        if kind in self._records:
            return self._record(kind, item)
        if _MAPPINGS.get(tag) is kind:
            return self.row(tag, *chain(*item.items()), is_shared=kind is not dict)
        if kind is FakeTensor:
            return self._fake(item)
        if kind is functools.partial and not item.keywords:
            return self.row("partial", item.func, *item.args)
        if kind is OwnRandomness:
            return self.row("randomness", item.op, item.axis)
        if kind is Guard:
            return self.row("guard", item.step)
        if kind in (Graph, LeanGraph):
            return self._graph(item)
        if id(item) in self._constants:
            return self.row("constant", self._constants[id(item)])
        if isinstance(item, OpOverload):
            return self.row("op", *str(item).split("."))
        if kind in SYMBOLIC:
            return self.row("number", *torch_private.parts_of_number(item), is_shared=True)
        if isinstance(item, sympy.Basic):
            return self._expression(item)
        if isinstance(item, tuple) and all(type(at) is FakeTensor for at in item):  # an op's named results
            return self.row("tuple", *item, is_shared=True)
        if isinstance(item, FakeTensorMode):
            return self.row("mode", item.shape_env, item.cache_enabled)
        if isinstance(item, ShapeEnv):
            if not (facts := torch_private.facts_of(item)):
                raise NotCached("it has a size or number that depends on a tensor's values")
            return self.row("sizes", facts)
        if kind is torch.Tensor and item.is_contiguous():
            self.tensors[name := str(len(self.tensors))] = item.to("cpu", copy=True)
            return self.row("tensor", name, item.device)
        if kind in (torch.device, complex, bytes, object):
            text = item.hex() if kind is bytes else str(item)
            return self.row(tag, *[text] * (kind is not object), is_shared=kind is not object)
        raise NotCached(f"it holds {getattr(item, '__qualname__', f'a {kind.__name__}')}, which is not data")

    def _record(self, kind: Any, item: Any) -> Any:
        if issubclass(kind, tuple):
            return self.row("named", self._records[kind], *item, is_shared=True)
        if issubclass(kind, enum.Enum):
            return self.row("member", self._records[kind], item.name)
        return self.row("record", self._records[kind], *[getattr(item, name) for name in _fields(kind)])

    def _fake(self, item: Any) -> Any:
        if item.layout != torch.strided or item.is_conj() or item.is_neg():
            raise NotCached("it has a sparse or conjugated tensor")
        layout = item.untyped_storage().nbytes(), item.storage_offset(), tuple(item.shape), item.stride()
        return self.row("fake", item.fake_mode, item.dtype, item.fake_device, *layout, is_shared=True)

    def _expression(self, item: Any) -> Any:
        if item.is_Symbol:
            return self.row("symbol", item.name, is_shared=True)
        if item.is_Rational or (item.is_Float and sympy.Float(float(item)) == item):
            parts = (item.p, item.q) if item.is_Rational else (float(item),)
            return self.row("rational" if item.is_Rational else "float", *parts, is_shared=True)
        if _name(item.func) not in _size_functions():
            raise NotCached(f"it has the size {item}")
        return self.row("expression", _name(item.func), *item.args, is_shared=True)

    def _graph(self, graph: Graph) -> Any:
        own = self.row("graph")
        self._by_id[id(graph)] = own, graph
        for node in graph.nodes:
            self.part(node)
        return own

    def _node(self, node: Node) -> Any:
        if id(node.graph) not in self._by_id:  # all its nodes are written, in order
            self.part(node.graph)
            return self.part(node)
        if node.op not in ("placeholder", "call_function") or torch_private.is_erased(node):
            raise NotCached(f"its node {node.name} is neither an input nor an op")
        parts = node.graph, node.name, node.target, node.args, node.kwargs or _NO_KEYWORDS
        return self.row("node", *parts, *chain(*node.meta.items()))


def _pairs(parts: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"it has an invalid {what}")


class _Reader:
    """Code is generated from what it makes, so it checks each text that would go into the code."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._classes = _classes()
        self.makers: dict[str, Callable[..., Any]] = {
            **{tag: lambda *parts, kind=kind: kind(parts) for tag, kind in _SEQUENCES.items()},
            **{tag: lambda *parts, kind=kind: kind(_pairs(parts)) for tag, kind in _MAPPINGS.items()},
            **{"device": torch.device, "complex": complex, "bytes": bytes.fromhex, "object": object},
            **{"op": _op, "node": _node, "symbol": _symbol, "expression": _expression, "mode": _mode},
            "constant": _constants().__getitem__,
            "rational": lambda above, below: sympy.Rational(int(above), int(below)),
            "float": lambda number: sympy.Float(float(number)),
            "number": torch_private.symbolic_number,
            "sizes": torch_private.shape_env_of,
            "fake": torch_private.fake_tensor,
            "tensor": lambda name, device: tensors[name].to(device, copy=True),
            "guard": Guard,
            "randomness": OwnRandomness,
            "partial": functools.partial,
            "graph": lambda: LeanGraph(),
            "member": lambda kind, name: self._classes[kind].__members__[name],
            "named": lambda kind, *parts: self._classes[kind]._make(parts),
            "record": self._record,
        }

    def _record(self, name: str, *parts: Any) -> Any:
        record = object.__new__(self._classes[name])
        for field, part in zip(_fields(self._classes[name]), parts, strict=True):
            object.__setattr__(record, field, part)
        return record


def _op(namespace: str, name: str, overload: str) -> Any:
    _require(not any(at.startswith("__") for at in (namespace, overload)) and name not in _FILE_OPS, "op")
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    _require(isinstance(op, OpOverload), "op")
    return op


def _mode(sizes: Any, caches: bool) -> FakeTensorMode:
    mode = CachingFakeMode(sizes)
    mode.cache_enabled = caches
    return mode


def _symbol(name: str) -> sympy.Symbol:
    _require(_SYMBOL.fullmatch(name), "symbol")
    return sympy.Symbol(name, integer=True, positive=True)


def _expression(function: str, *args: Any) -> Any:
    _require(all(isinstance(at, sympy.Basic) for at in args), "size")
    return _size_functions()[function](*args)


def _node(graph: Graph, name: str, target: Any, args: Any, kwargs: Any, *parts: Any) -> Node:
    meta, is_input = _pairs(parts), type(target) is str
    place = meta.get("origin") or Origin(None, "", False)
    _require(name.isidentifier() and all(map(str.isidentifier, kwargs)) and "binds" not in meta, "name")
    _require(type(meta.get("key", "")) is str and f"{place.module}{place.line}".isprintable(), "label")
    _require(all(at is None or isinstance(at, _VALUES) for at in leaves(meta.get("val"))), "result")
    if isinstance(target, OpOverload | OwnRandomness):
        _require(_has_no_stray_text(target, args, kwargs), "argument")
    else:
        _require(is_input or target in FUNCTIONS, "function")
        _require(target is not operator.getitem or type(args[1]) is int, "index")
    node = graph.create_node("placeholder" if is_input else "call_function", target, name=name)
    node.args, node.kwargs, node.meta = args, kwargs, meta
    return node


def _has_no_stray_text(op: Any, args: Any, kwargs: Any) -> bool:
    """A pass may hand a size to sympy."""
    if not any(type(at) is str for at in leaves((args, kwargs))):
        return True
    declared = {at.name: str(at.type) for at in torch_private.schema_of(op).arguments}
    given = dict(zip(declared, args)) | kwargs
    return all("str" in declared[name] for name, item in given.items() if any(type(at) is str for at in leaves(item)))
