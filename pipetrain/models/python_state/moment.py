"""A model's state at one moment: its Python values, its own generators, and the values of some of its tensors."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipetrain.models.python_state import generators
from pipetrain.models.python_state.reachable import Owner, PythonState, write_items
from pipetrain.models.python_state.snapshots import ABSENT, CONTAINERS, ORDER, Change
from pipetrain.utils import torch_private


class Moment:
    def __init__(self, python: PythonState, tensors: Iterable[Tensor]) -> None:
        self.python = python
        self.generators = [
            (generator, generators.state_of(generator), generators.position(generator))
            for generator in generators.own_generators(python)
        ]
        self.tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def changes(self) -> list[Change]:
        """Those that are the model's own. A library's imports and registries are the same for everyone."""
        return list(filter(self.python.is_undone, self.python.changes(tables=True)))

    def is_models(self, change: Change) -> bool:
        return self.python.groups[change.group] < Owner.LIBRARY

    def drawn_from(self) -> list[Any]:
        return [generator for generator, _, before in self.generators if generators.position(generator) != before]

    def written(self) -> list[Tensor]:
        """By their values, as a write through `.data` leaves no other trace."""
        return [tensor for tensor, before in self.tensors if not are_equal(tensor, before)]

    def restore_generators(self) -> None:
        for generator, state, _ in self.generators:
            generators.set_state(generator, state)

    def restore(self) -> None:
        self.python.restore()
        self.restore_generators()
        for tensor, before in self.tensors:
            if not are_equal(tensor, before):
                overwrite(tensor, before)


def place_of(change: Change) -> Hashable:
    """An attribute or an entry with a name is a place of its own, as is a dict's order. A list or a set is one."""
    return id(change.holder), change.key if change.is_named or change.key is ORDER else None


def by_place(changes: Iterable[Change]) -> dict[Hashable, list[Change]]:
    places: dict[Hashable, list[Change]] = {}
    for change in changes:
        places.setdefault(place_of(change), []).append(change)
    return places


def has_grown(changes: Sequence[Change]) -> bool:
    """Whether a container has kept what it held, which was not nothing, and holds more."""
    first = changes[0]
    if first.is_named:
        old, new = first.old, first.new
        return type(old) is type(new) and issubclass(type(new), CONTAINERS) and 0 < len(old) < len(new)
    is_added_to = all(change.old is ABSENT for change in changes)
    return is_added_to and len(first.group.access.contents(first.holder)) > len(changes)


def undo(changes: Iterable[Change]) -> None:
    write_items((at.group, at.holder, at.key, at.old) for at in changes if at.group.access.write)


def redo(changes: Iterable[Change]) -> None:
    write_items((at.group, at.holder, at.key, at.new) for at in changes if at.group.access.write)


def dense(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [at for at in tensors if type(at) is Tensor and torch_private.has_storage(at) and not at.is_meta]


def are_equal(first: Tensor, second: Tensor) -> bool:
    if type(first) is not Tensor or _form(first) != _form(second):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """In place where it can, so that its views follow."""
    if tensor.grad_fn and torch_private.base_of(tensor) is None:
        tensor.detach_()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if _form(tensor) == _form(values) and 0 not in tensor.stride():
            tensor.data.copy_(values)
        else:
            tensor.data = values.clone()


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
