"""Numbers the tensors of one call in the order in which ops meet them, which is the same on every stage."""

import weakref
import zlib
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from pipetrain.eager.ops import code_of, storage_of
from pipetrain.eager.weights import Weight
from pipetrain.utils import torch_private

_NAMED = (str, torch.dtype, torch.layout, torch.memory_format, complex, type(...))


class Checksums:
    """Of the tensors that a model keeps between calls. One that no op has written to is read only once."""

    def __init__(self, parameter_storages: Container[int]) -> None:
        self._parameter_storages = parameter_storages
        self._known: dict[int, tuple[weakref.ref[Tensor], tuple[int, int], int]] = {}

    def of(self, tensor: Tensor) -> int:
        storage = storage_of(tensor)
        if not storage or storage in self._parameter_storages:  # later stages have a placeholder for a weight's view
            return 0
        key, state = id(tensor), (storage, torch_private.version_if_any(tensor))
        if key not in self._known or self._known[key][1] != state:
            flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data) if flat.numel() else 0
            self._known[key] = weakref.ref(tensor, lambda _: self._known.pop(key, None)), state, checksum
        return self._known[key][2]

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """A write through `.data` leaves the version as it was."""
        for tensor in tensors:
            self._known.pop(id(tensor), None)


class TensorTable:
    """A tensor is made by an op of the call, or else `given`: a weight, the batch's, or one that the model keeps."""

    def __init__(self, weights: Mapping[int, Weight], batch: Iterable[Tensor], checksums: Checksums) -> None:
        self._weights, self._checksums = weights, checksums
        self._numbers: dict[int, int] = {}  # by id, which a later tensor may get again
        self.references: list[weakref.ref[Tensor]] = []
        self.given: dict[int, Tensor] = {}  # by number
        self.by_storage: dict[int, set[int]] = {}  # those of them that are not weights
        self.written: set[int] = set()  # those of them that an op has changed
        self.generators: list[torch.Generator] = []
        for tensor in batch:
            self.add_given(tensor)
        self.from_batch = len(self.references)

    def number(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        return number if number is not None and self.references[number]() is tensor else None

    def add(self, tensor: Tensor) -> int:
        self._numbers[id(tensor)] = number = len(self.references)
        self.references.append(weakref.ref(tensor))
        return number

    def add_given(self, tensor: Tensor) -> int:
        self.given[number := self.add(tensor)] = tensor
        if id(tensor) not in self._weights:
            self._note_storage(number)
        return number

    def kept_storages(self) -> set[int]:
        """Of the tensors without a gradient that an op has made, and that Python still holds."""
        made = (reference() for number, reference in enumerate(self.references) if number not in self.given)
        return {storage_of(tensor) for tensor in made if tensor is not None and not tensor.requires_grad}

    def _note_storage(self, number: int) -> None:
        if storage := storage_of(self.given[number]):
            self.by_storage.setdefault(storage, set()).add(number)

    def describe(self, items: Iterable[Any], parts: list[Any], tensors: list[Tensor]) -> None:
        """Adds an op's arguments to `parts` as numbers whose hash is the same in every process."""
        for item in items:
            kind = type(item)
            if kind is int or kind is bool:
                parts.append(item)
            elif isinstance(item, Tensor):
                tensors.append(item)
                if (number := self.number(item)) is None:
                    weight, number = self._weights.get(id(item)), self.add_given(item)
                    parts.append(weight.code if weight else self._checksums.of(item))
                parts.append(number)
            elif isinstance(item, list | tuple):
                self.describe(item, parts, tensors)
            elif isinstance(item, float | numpy.floating | numpy.integer | numpy.bool_):
                parts.append(float(item) if item == item else 0.5)  # each NaN has a hash of its own
            elif kind is slice:
                self.describe((item.start, item.stop, item.step), parts, tensors)
            elif isinstance(item, dict):
                if id(item) not in item:  # the memo of `deepcopy` holds more on the stage that makes the copy
                    self.describe(item.values(), parts, tensors)
            elif isinstance(item, _NAMED):
                parts.append(0 if str(item).startswith("cuda") else code_of(str(item)))
            elif kind is numpy.ndarray and not item.dtype.hasobject:
                parts.append(zlib.crc32(item.tobytes()))
            elif kind is torch.Generator and not any(item is known for known in self.generators):
                self.generators.append(item)
                parts.append(zlib.crc32(item.get_state().numpy().data))

    def note_write(self, tensor: Tensor) -> None:
        numbers = set(self.by_storage.get(storage_of(tensor), ()))
        if (number := self.number(tensor)) is not None and number in self.given and id(tensor) not in self._weights:
            self._note_storage(number)  # it may have got other memory
            numbers.add(number)
        self.written.update(numbers)
        self._checksums.forget(self.given[number] for number in numbers)
