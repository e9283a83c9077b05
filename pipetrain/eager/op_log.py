"""What each op of a call returned, in a form from which a later stage can replay the op without computing it.

The log is JSON. An entry has a hash of the op and its arguments, the result, and the new shape of each tensor that the
op wrote to. A new tensor is only a shape. Any other result, such as that of `.item()`, is there in full.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.autograd.graph import Node

from pipetrain.eager.placeholder import Placeholder, become
from pipetrain.eager.tensor_table import TensorTable

RUN = "run"  # the result of an op that has nothing to do with tensors, such as `set_grad_enabled`
_PLAIN = (type(None), bool, int, float, str)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_FOREIGN = 1 << 62  # makes another process's address invalid here, so that no kernel can write to it
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}


class OpLog:
    """`opaque` makes what stands for a result that cannot be sent, such as the handle of a hook."""

    def __init__(self, table: TensorTable, device: torch.device, opaque: Callable[[], Any]) -> None:
        self._table, self._opaque = table, opaque
        self._devices = {name: torch.device(name) for name in ("cpu", "meta")} | {device.type: device}
        self.entries: list[Sequence[Any]] = []
        self.arrays: list[Tensor] = []  # what `.numpy()` gave
        self.placeholders: list[Tensor] = []  # all that a replay has made
        self._forms: list[tuple[Any, ...]] = []  # shape, dtype and device
        self._form_numbers: dict[tuple[Any, ...], int] = {}

    def to_json(self) -> dict[str, Any]:
        forms = [(shape, str(dtype), device.type) for shape, dtype, device in self._forms]
        return {"entries": self.entries, "forms": forms}

    def load(self, document: dict[str, Any], arrays: Sequence[Tensor]) -> None:
        self.entries, self.arrays = list(document["entries"]), [array.cpu() for array in arrays]
        self._forms = [
            (torch.Size(shape), _constant(dtype), self._devices[at]) for shape, dtype, at in document["forms"]
        ]
        self._form_numbers = {form: number for number, form in enumerate(self._forms)}

    def _form(self, tensor: Tensor) -> int:
        form = tensor.shape, tensor.dtype, tensor.device
        if (number := self._form_numbers.get(form)) is None:
            number = self._form_numbers[form] = len(self._forms)
            self._forms.append(form)
        return number

    def record(self, signature: int, result: Any, written: Sequence[Tensor], *, has_tensors: bool) -> None:
        if not has_tensors and not isinstance(result, Tensor | tuple | list):
            self.entries.append((signature, RUN))
        elif written:
            changed = [(self._table.number(tensor), self._form(tensor)) for tensor in written]
            self.entries.append((signature, self._encode(result), changed))
        else:
            self.entries.append((signature, self._encode(result)))

    def record_address(self, signature: int, address: int) -> None:
        self.entries.append((signature, ("address", address)))

    def record_error(self, signature: int, error: Exception) -> None:
        """The model may catch it and go on."""
        self.entries.append((signature, ("raise", type(error).__module__, type(error).__name__, str(error))))

    def replay(self, entry: Sequence[Any]) -> Any:
        for number, form in entry[2] if len(entry) > 2 else ():
            tensor = self._table.references[number]()
            assert tensor is not None
            if (tensor.shape, tensor.dtype, tensor.device) != self._forms[form]:
                become(tensor, Placeholder(*self._forms[form]))
        return self._decode(entry[1])

    def _encode(self, result: Any) -> Any:
        kind = type(result)
        if isinstance(result, Tensor):
            if (number := self._table.number(result)) is not None:
                return "known", number
            self._table.add(result)
            return self._form(result)
        if kind in _PLAIN or (kind is list and all(type(item) in _PLAIN for item in result)):
            return "plain", result[:] if kind is list else result
        if kind in _SEQUENCES.values() or kind.__module__ == torch.return_types.__name__:
            return kind.__name__, [self._encode(item) for item in result]
        if kind is dict and all(type(key) is str for key in result):
            return "dict", {key: self._encode(item) for key, item in result.items()}
        if kind in _CONSTANTS:
            return "constant", str(result)
        if kind is complex:
            return "complex", result.real, result.imag
        if kind is numpy.ndarray and result.dtype.kind in "biufc":
            self.arrays.append(torch.from_numpy(result.copy()))
            return "array", len(self.arrays) - 1
        return ("node", result.name()) if isinstance(result, Node) else ("opaque",)

    def _decode(self, result: Any) -> Any:
        if type(result) is int:
            self.placeholders.append(tensor := Placeholder(*self._forms[result]))
            self._table.add(tensor)
            return tensor
        match result:
            case "known", number:
                return self._table.references[number]()
            case "address", address:
                return address | _FOREIGN
            case "plain", plain:
                return plain[:] if type(plain) is list else plain
            case "dict", items:
                return {key: self._decode(item) for key, item in items.items()}
            case "constant", name:
                return _constant(name)
            case "complex", real, imaginary:
                return complex(real, imaginary)
            case "array", number:
                return self.arrays[number].numpy().copy()
            case "node", name:  # a module's backward hooks look for their node by its name
                node = self._opaque()
                node.name = lambda: name
                return node
            case "raise", module, name, message:
                kind = getattr(sys.modules.get(module), name, None)
                raise (kind if isinstance(kind, type) and issubclass(kind, Exception) else RuntimeError)(message)
            case name, items:
                return (_SEQUENCES.get(name) or getattr(torch.return_types, name))(list(map(self._decode, items)))
        return self._opaque()


def _constant(name: str) -> Any:
    return getattr(torch, name.removeprefix("torch."))
