"""What the probe's calls do to the model's state: when they change it, and how it is put back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy

from pipetrain.eager.draws import current_streams
from pipetrain.models.python_state import snapshots
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private


class StateWatch:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._start = PythonState.of_model(objective.module, objective.loss, copy_arrays=True)
        self._latest: Any = None

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Afterwards the model is as it was built."""
        buffers = set(map(id, self._objective.module.buffers()))
        kept = [(tensor, tensor.detach().clone()) for tensor in self._start.tensors if id(tensor) not in buffers]
        try:
            yield
        finally:
            self._start.restore()
            for tensor, before in kept:
                tensor.data = before

    def has_changed(self) -> bool:
        """Since this was last asked, in a way that a later call could depend on."""
        streams = current_streams()
        now = (
            streams[0],
            [part.tobytes() if isinstance(part, numpy.ndarray) else part for part in streams[1]],
            [(id(change.holder), snapshots.number(change.new)) for change in self._start.changes()],
            list(map(torch_private.version_if_any, self._start.tensors)),
        )
        has_changed, self._latest = self._latest is not None and now != self._latest, now
        return has_changed
