"""What differs from a model as it was built, as JSON and bytes, and how another process takes it over."""

import json
from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

import torch

from pipetrain.models.python_state import generators
from pipetrain.models.python_state.addresses import Addresses
from pipetrain.models.python_state.encoding import Decoder, Encoder
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, by_place, overwrite
from pipetrain.models.python_state.reachable import write_items
from pipetrain.models.python_state.snapshots import ABSENT, Change
from pipetrain.utils import torch_private

_FAULTS = (LookupError, TypeError, ValueError, AttributeError, RuntimeError)  # of state that fits another model


def saved_names(text: bytes) -> list[str]:
    """Of the values in the JSON that `save` gave."""
    return [name for name, *_ in json.loads(text)["entries"]]


class SavedState:
    def __init__(self, built: Moment, labels: Labels) -> None:
        self._built, self._labels = built, labels

    @cached_property
    def _addresses(self) -> Addresses:
        return Addresses(self._built.python)

    def address(self, item: Any) -> str | None:
        """None for an object that a call has made."""
        return self._addresses.of(item) if item in self._built.python else None

    def _weights(self) -> set[int]:
        modules = (root for root in self._built.python.roots.values() if isinstance(root, torch.nn.Module))
        tensors = (at for root in modules for at in root._parameters.values() if at is not None)
        return {torch_private.storage_id(tensor) for tensor in tensors if torch_private.has_storage(tensor)}

    def unsaveable(self) -> list[str]:
        return [name for name, _, is_saveable in self._places() if not is_saveable]

    def _places(self) -> list[tuple[str, list[Change], bool]]:
        built, weights = self._built, self._weights()
        return [
            (self._labels.name(built.python, some[0]), some, self.is_saveable(some, weights))
            for some in by_place(filter(built.is_models, built.changes())).values()
        ]

    def is_saveable(self, changes: list[Change], weights: Container[int] = ()) -> bool:
        if not changes[0].group.access.write or self.address(changes[0].holder) is None:
            return False
        encode = Encoder(self.address, weights)
        try:
            encode([(change.key, change.new) for change in changes if change.new is not ABSENT])
        except RecursionError:
            return False
        return not encode.unknown

    def save(self, extra: Any, set_up: Container[str]) -> tuple[bytes, bytes, list[str]]:
        """The JSON, the bytes that it refers to, and the names of the values that it had to leave out.

        `extra` is JSON. The flags that are `set_up` stay out with those, so that the first call makes them again.
        """
        built, places = self._built, self._places()
        lost = [name for name, _, is_saveable in places if not is_saveable]
        kept = [(name, some) for name, some, is_saveable in places if is_saveable and not (lost and name in set_up)]
        changed = [(self._labels.name_of(built.python, at), at) for at in (*built.drawn_from(), *built.written())]
        lost += [name for name, item in changed if not self._is_saveable_in_place(item)]
        return *self.encode(kept, changed, extra), lost

    def _is_saveable_in_place(self, item: Any) -> bool:
        return (type(item) is torch.Tensor or isinstance(item, generators.KINDS)) and self.address(item) is not None

    def encode(
        self, places: Iterable[tuple[str, list[Change]]], whole: Iterable[tuple[str, Any]], extra: Any
    ) -> tuple[bytes, bytes]:
        """Saveable `places`, and `whole` tensors and generators, each with its name."""
        encode, entries = Encoder(self.address), list[Any]()
        for name, some in places:
            way = self._addresses.groups(holder := some[0].holder).index(some[0].group)
            items = [[encode(at.key)] + ([] if at.new is ABSENT else [encode(at.new)]) for at in some]
            entries.append([name, self.address(holder), "items", way, items])
        for name, item in whole:
            if self._is_saveable_in_place(item):
                is_tensor = type(item) is torch.Tensor
                parts = (
                    ["tensor", encode.tensor(item)] if is_tensor else ["generator", encode(generators.state_of(item))]
                )
                entries.append([name, self.address(item), *parts])
        return json.dumps({"entries": entries, "extra": extra}).encode(), bytes(encode.data)

    def load(
        self, text: bytes, data: bytes, device: torch.device, without: Container[str] = ()
    ) -> tuple[Any, list[str]]:
        """What was `extra`, and the names of the values that this model has no place for."""
        document, missed = json.loads(text), list[str]()
        objects = self._addresses.objects if document["entries"] else {}
        decode = Decoder(objects, data, device)
        for name, address, kind, *parts in document["entries"]:
            try:
                holder = objects[address]
                if name in without:
                    for item in parts[1]:
                        list(map(decode, item))  # a later value may refer to it
                elif kind == "tensor":
                    overwrite(holder, decode.tensor(parts[0]))
                elif kind == "generator":
                    generators.set_state(holder, decode(parts[0]))
                else:
                    group = self._addresses.groups(holder)[parts[0]]
                    items = [[*map(decode, item), ABSENT] for item in parts[1]]
                    write_items((group, holder, key, item) for key, item, *_ in items)
            except _FAULTS:
                missed.append(name)
        return document["extra"], missed


def as_tensors(parts: Iterable[bytes]) -> list[torch.Tensor]:
    return [torch.frombuffer(bytearray(part or b"\0"), dtype=torch.uint8) for part in parts]
