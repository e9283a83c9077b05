"""Refuses a dataset or collate function that changes Python state which the model reads."""

import itertools
from typing import Any

from pipetrain.data import Data
from pipetrain.models.python_state import snapshots
from pipetrain.models.python_state.bytecode import naming_line
from pipetrain.models.python_state.reachable import Owner, PythonState
from pipetrain.models.python_state.snapshots import ABSENT, Change, Snapshot
from pipetrain.objectives.objective import Objective
from pipetrain.utils.errors import RefusedError

_LONGEST = 256  # the samples themselves are not searched for ways to the model
_CHECKED = 10_000  # entries for each microbatch; longer containers are compared less often


def watch_loading(data: Data, objective: Objective, reader_kind: str = "A graph") -> None:
    """Call it before any loading, which may happen in a forked process whose changes the model would never see."""
    model = PythonState.of_model(objective.module, objective.loss)
    roots = {"data.train": data.train, "data.eval": data.eval, "data.collate": data.collate}
    loading = PythonState(roots, longest=_LONGEST)
    held = [(group.holders, group.access) for group, owner in model.groups.items() if owner < Owner.LIBRARY]
    held += [(model.tensors, snapshots.TENSOR)]
    groups = [Snapshot(shared, access) for some, access in held if (shared := [at for at in some if at in loading])]
    if not groups:
        return
    readers, writers = model.code.live(), loading.code.live()
    read, written = model.code.live_names(), loading.code.live_names()
    collate, calls = data.collate, itertools.count(1)

    def refuse_if_read(change: Change) -> None:
        name = model.name(change)
        labels = [change.key] if change.is_named else [label for label in name.split(".") if not label.isdigit()][-1:]
        if not (written.issuperset(labels) and (reader := naming_line(readers, labels)) and read.issuperset(labels)):
            return
        writer = naming_line([code for code in writers if code not in readers], labels)
        is_filling = (change.old is ABSENT or change.old is None) and snapshots.number(change.new) is None
        if writer or not is_filling:  # a function that both call may fill its cache
            raise RefusedError(
                f"{writer or naming_line(writers, labels)} changes {name} while data is loaded, and the model reads "
                f"it at {reader}. {reader_kind} would not see the change. Put the value in the batch."
            )

    def watched(samples: list[Any]) -> Any:
        batch, count = collate(samples), next(calls)
        for index, group in enumerate(groups):
            if count % (1 + len(group.items) // _CHECKED) == 0 and (changes := model.changes([group])):
                for change in changes:
                    refuse_if_read(change)
                groups[index] = Snapshot(group.holders, group.access)
        return batch

    data.collate = watched
