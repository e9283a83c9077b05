"""Python values as JSON and raw bytes. Reading them back imports nothing and calls none of the saved classes' code."""

import array
import enum
import math
import random
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from fractions import Fraction
from typing import Any

import numpy
import torch
from torch import Tensor

from pipetrain.models.python_state import generators, snapshots
from pipetrain.utils import torch_private
from pipetrain.utils.user_code import is_users_class

_PLAIN = (type(None), bool, int, str)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # flags of a class
_BASES = {base.__name__: base for base in (defaultdict, *snapshots.CONTAINERS, object)}
_DATA = (*_BASES.values(), Counter, types.SimpleNamespace, int, float, str, bool)


class Encoder:
    """`address` names an object that the reader has too. What cannot be written becomes None, and is `unknown`.

    So does a view of one of the `weights`, which are storages: a copy would not follow its weight.
    """

    def __init__(self, address: Callable[[Any], str | None], weights: Container[int] = ()) -> None:
        self._address, self._weights = address, weights
        self._numbers: dict[int, tuple[int, Any]] = {}  # of the objects so far, which may be met again
        self.data = bytearray()
        self.unknown: list[Any] = []

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if kind in _PLAIN or (kind is float and math.isfinite(item)):
            return item
        if (value := self._value(item)) is not None:
            return value
        if issubclass(kind, _NAMED) and (name := _name(item)):
            return ["named", name]
        if (address := self._address(item)) is not None:
            return ["built", address]
        if id(item) in self._numbers:
            return ["again", self._numbers[id(item)][0]]
        number = len(self._numbers)
        self._numbers[id(item)] = number, item
        if (made := self._object(item)) is None:
            self.unknown.append(item)
        return ["new", number, made]

    def _bytes(self, data: Any) -> list[int]:
        self.data += data
        return [len(self.data) - len(data), len(self.data)]

    def _value(self, item: Any) -> Any:
        kind = type(item)
        if item is snapshots.ORDER:
            return ["order"]
        if kind in (float, complex, Fraction):
            return [kind.__name__, str(item)]
        if kind is bytes:
            return ["bytes", self._bytes(item)]
        if kind in _CONSTANTS:
            return ["constant", str(item).removeprefix("torch.")]
        if kind is torch.device:
            return ["device", item.type]
        if kind is torch.Size:
            return ["size", list(item)]
        if kind in (range, slice):
            return [kind.__name__, [self(part) for part in (item.start, item.stop, item.step)]]
        if issubclass(kind, numpy.generic):
            return ["scalar", self(numpy.asarray(item))]
        if issubclass(kind, float) and not is_users_class(kind):  # the probe follows some numbers in a class of its own
            return ["float", float.__repr__(item)]
        if issubclass(kind, enum.Enum) and item.name in kind.__members__:
            return ["member", self(kind), item.name]
        return None

    def tensor(self, tensor: Tensor) -> Any:
        flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense()).view(-1)
        data = self._bytes(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
        layout, is_leaf = self(tensor.layout), tensor.requires_grad and tensor.is_leaf
        return ["tensor", data, list(tensor.shape), self(tensor.dtype), layout, tensor.device.type, is_leaf]

    def _object(self, item: Any) -> Any:
        kind = type(item)
        if kind is Tensor and not (item.is_meta or item.is_nested or item.is_quantized):
            is_weight = torch_private.has_storage(item) and torch_private.storage_id(item) in self._weights
            return None if is_weight else self.tensor(item)
        if kind is numpy.ndarray and not (item.dtype.hasobject or item.dtype.names):
            return ["array", self._bytes(item.tobytes()), list(item.shape), item.dtype.str]
        if kind in (bytearray, array.array):
            return [kind.__name__, self._bytes(bytes(item)), getattr(item, "typecode", None)]
        if kind in generators.KINDS:
            device = item.device.type if kind is torch.Generator else None
            return ["generator", generators.KINDS.index(kind), device, self(generators.state_of(item))]
        if kind is types.MethodType:
            return ["method", self(item.__func__), self(item.__self__)]
        if (base := _base(kind)) is None:
            return None
        contents = [access.contents(item) for access in snapshots.accesses(kind)]
        items = [*(contents[0].items() if issubclass(base, dict) else contents[0].values())] if contents else []
        extra = item.maxlen if base is deque else item.default_factory if base is defaultdict else None
        head = ["object", self(kind), base.__name__, self(extra)]
        parts = [list(map(self, pair)) for pair in items] if issubclass(base, dict) else list(map(self, items))
        fields = [access.contents(item) for access in snapshots.attributes(kind)]
        return [*head, parts, [{key: self(part) for key, part in table.items()} for table in fields]]


def _base(kind: type) -> Any:
    """The built-in type that a class adds only attributes to, if it is one that can be filled from outside."""
    native = next(at for at in kind.__mro__ if not at.__flags__ & _HEAP_TYPE or at.__flags__ & _IMMUTABLE_TYPE)
    if native is types.SimpleNamespace:
        return object
    has_finalizer = hasattr(kind, "__del__")  # it would run on whatever a file gives
    return native if native in _BASES.values() and not has_finalizer else None


def _name(item: Any) -> str | None:
    name = f"{getattr(item, '__module__', '')}:{getattr(item, '__qualname__', '')}"
    return name if _loaded(name) is item else None


def _loaded(name: str) -> Any:
    """A file must not hand the model a function or class that acts outside it, such as `os.system`."""
    module, _, path = name.partition(":")
    found = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        return found if isinstance(found, _NAMED) and found.__module__ == "torch.nn.functional" else None
    is_torch = found.__module__.startswith(("torch.nn.", "torch.distributions."))
    return found if found in _DATA or is_torch or is_users_class(found) else None


class Decoder:
    """It must meet the values in the order in which they were encoded. It raises LookupError for a missing part."""

    def __init__(self, built: Mapping[str, Any], data: bytes, device: torch.device) -> None:
        self._built, self._data, self._device = built, data, device
        self._objects: dict[int, Any] = {}

    def __call__(self, form: Any) -> Any:
        match form:
            case "built", address:
                return self._built[address]
            case "again", number:
                return self._objects[number]
            case "new", number, made:
                self._objects[number] = item = self._object(number, made)
                return item
            case "named", name:
                if (item := _loaded(name)) is None:
                    raise LookupError(name)
                return item
            case (("float" | "complex" | "Fraction") as name, text):
                return {"float": float, "complex": complex, "Fraction": Fraction}[name](text)
            case (("range" | "slice") as name, parts):
                return (range if name == "range" else slice)(*map(self, parts))
            case ["order"]:
                return snapshots.ORDER
            case "bytes", (start, stop):
                return self._data[start:stop]
            case "constant", name:
                return {key: at for key, at in vars(torch).items() if type(at) in _CONSTANTS}[name]
            case "device", name:
                return self._place(name)
            case "size", sizes:
                return torch.Size(sizes)
            case "scalar", values:
                return self(values)[()]
            case "member", kind, name:
                return self(kind).__members__[name]
        return form

    def _place(self, device: str) -> torch.device:
        return torch.device(device) if device in ("cpu", "meta") else self._device

    def tensor(self, made: Any) -> Tensor:
        _, (start, stop), shape, dtype, layout, device, is_leaf = made
        tensor = torch.empty(shape, dtype=self(dtype))
        if tensor.numel():
            data = torch.frombuffer(bytearray(self._data[start:stop]), dtype=torch.uint8)
            tensor.view(-1).view(torch.uint8).copy_(data)
        tensor = tensor if self(layout) is torch.strided else tensor.to_sparse(layout=self(layout))
        return tensor.to(self._place(device)).requires_grad_(is_leaf)

    def _object(self, number: int, made: Any) -> Any:
        match made:
            case "tensor", *_:
                return self.tensor(made)
            case "array", (start, stop), shape, dtype:
                return numpy.frombuffer(self._data[start:stop], dtype).reshape(shape).copy()
            case (("bytearray" | "array") as name, (start, stop), code):
                data = self._data[start:stop]
                return array.array(code, data) if name == "array" else bytearray(data)
            case "generator", index, device, state:
                return self._generator(generators.KINDS[index], device, self(state))
            case "method", function, owner:
                return types.MethodType(self(function), self(owner))
            case "object", kind, base, extra, parts, fields:
                return self._filled(number, self(kind), _BASES[base], self(extra), parts, fields)
        return None

    def _generator(self, kind: Any, device: str | None, state: Any) -> Any:
        if device:
            generator = kind(self._place(device))
        elif kind is random.Random:
            generator = kind(0)
        else:
            bits = {at.__name__: at for at in numpy.random.BitGenerator.__subclasses__()}[state["bit_generator"]]
            generator = kind(bits(0))
        generators.set_state(generator, state)
        return generator

    def _filled(self, number: int, kind: Any, base: Any, extra: Any, parts: Any, fields: Any) -> Any:
        if not isinstance(kind, type) or _base(kind) is not base:
            raise LookupError(kind)
        if base in (tuple, frozenset):
            item = base.__new__(kind, list(map(self, parts)))
        else:
            maker = types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else base
            self._objects[number] = item = maker.__new__(kind)
            if base in (deque, defaultdict):
                base.__init__(item, *(((), extra) if base is deque else (extra,)))
            pairs = (map(self, pair) for pair in parts) if issubclass(base, dict) else enumerate(map(self, parts))
            for access in snapshots.accesses(kind):
                assert access.write
                access.write(item, dict(map(tuple, pairs)))
        for access, table in zip(snapshots.attributes(kind), fields):
            assert access.write
            access.write(item, {key: self(part) for key, part in table.items()})
        return item


class _Outline(Encoder):
    """Keeps the floating-point numbers apart."""

    def __init__(self, address: Callable[[Any], str | None]) -> None:
        super().__init__(address)
        self.floats: list[Tensor] = []

    def __call__(self, item: Any) -> Any:
        return (
            self.tensor(torch.tensor(item, dtype=torch.float64))
            if issubclass(type(item), float)
            else super().__call__(item)
        )

    def tensor(self, tensor: Tensor) -> Any:
        if not tensor.is_floating_point():
            return super().tensor(tensor)
        self.floats.append(tensor.detach().to_dense().to("cpu", torch.float64))
        return list(tensor.shape)


def are_alike(first: Any, second: Any, state: Container[Any]) -> bool:
    """Whether two values are equal in all that could be saved. An object of `state` is like only itself."""
    one, other = (_Outline(lambda item: str(id(item)) if item in state else None) for _ in range(2))
    if one(first) != other(second) or one.data != other.data:
        return False
    jitter = 1e-4 if torch.cuda.is_initialized() else 0.0  # a GPU's kernels sum in no fixed order
    errors = ((at - theirs).nan_to_num().norm() for at, theirs in zip(one.floats, other.floats))
    return all(error <= jitter * at.nan_to_num(0, 0, 0).norm() for error, at in zip(errors, one.floats))
