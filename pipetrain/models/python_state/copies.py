"""Several copies of a model's state in one process, of which one at a time is in the model."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipetrain.models.python_state import generators
from pipetrain.models.python_state.moment import Moment, redo, undo
from pipetrain.models.python_state.snapshots import Change
from pipetrain.utils import torch_private


@dataclass
class _Copy:
    generators: list[Any]
    tensors: list[Tensor]
    changes: list[Change] = field(default_factory=list)


class Copies:
    """A copy is what differs from `start`. An object that is made later is reached only through its maker's copy.

    The `first` copy keeps the memory that the `tensors` have now.
    """

    def __init__(self, start: Moment, tensors: Iterable[Tensor], first: Hashable, others: Iterable[Hashable]) -> None:
        self._start, self._tensors, self.current = start, list(tensors), first
        self._copies = {key: self._new_copy() for key in others}

    def _new_copy(self) -> _Copy:
        return _Copy([state for _, state, _ in self._start.generators], _with_own_memory(self._tensors))

    def switch(self, key: Hashable) -> list[Change]:
        """Returns the changes that cannot be undone, such as an iterator's."""
        if key == self.current:
            return []
        start, wanted = self._start, self._copies.pop(key)
        states = [generators.state_of(generator) for generator, _, _ in start.generators]
        self._copies[self.current] = left = _Copy(states, [tensor.data for tensor in self._tensors], start.changes())
        self.current = key
        undo(left.changes)
        redo(wanted.changes)
        for (generator, _, _), state in zip(start.generators, wanted.generators):
            generators.set_state(generator, state)
        for tensor, data in zip(self._tensors, wanted.tensors):
            tensor.data = data
        return [change for change in left.changes if not change.group.access.write and start.is_models(change)]

    def memory(self, key: Hashable) -> dict[int, Tensor]:
        """The values that a copy has for each tensor, by that tensor's id."""
        own = [tensor.data for tensor in self._tensors] if key == self.current else self._copies[key].tensors
        return dict(zip(map(id, self._tensors), own))


def _with_own_memory(tensors: list[Tensor]) -> list[Tensor]:
    """Views of one tensor stay views of one tensor."""
    storages = {torch_private.storage_id(tensor): tensor for tensor in tensors}
    copies = {key: tensor.untyped_storage().clone() for key, tensor in storages.items()}
    return [
        torch.empty(0, dtype=at.dtype, device=at.device).set_(
            copies[torch_private.storage_id(at)], at.storage_offset(), at.shape, at.stride()
        )
        for at in tensors
    ]
