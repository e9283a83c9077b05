"""Sending a program's objects to its ranks, in one private temporary file that never enters a run folder.

cloudpickle takes the classes and functions that no rank could import. `torch.save` stores each tensor's memory once,
and ranks map it, so they share the pages and read only those that they use.
"""

import linecache
import mmap
import os
import tempfile
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import cloudpickle
import torch

from pipetrain.distributed.tuning import LINUX
from pipetrain.launch.pickling import Reducer, cell_sources
from pipetrain.utils.errors import RefusedError, disk_problem, refusing
from pipetrain.utils.torch_private import DisableTorchFunction, disable_current_modes


@contextmanager
def written(objects: Mapping[str, Any]) -> Iterator[str]:
    """Yields the file's path. On Linux the file has no name, so not even a killed program leaves it behind."""
    with tempfile.TemporaryFile() if LINUX else tempfile.NamedTemporaryFile() as file:
        _save(objects, file)
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if LINUX else file.name


def read(path: str, *, writes_through: bool = False) -> dict[str, Any]:
    """New copies of the objects. Only with `writes_through` does a change to their tensors reach the file.

    Not for the program's own process, where cloudpickle would replace the methods of the program's classes.
    """
    with (
        refusing("The ranks could not rebuild the objects. A class that is not in the script must be importable"),
        torch.serialization.set_default_mmap_options(mmap.MAP_SHARED if writes_through else mmap.MAP_PRIVATE),
        disable_current_modes(),  # a model may be being recorded
        DisableTorchFunction(),
    ):
        objects, cells = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
    linecache.cache.update(cells)
    return objects


class ObjectFile:
    """A rank's view. The objects of one reading refer to each other as the program's did."""

    def __init__(self, path: str) -> None:
        self._path, self._objects, self._taken = path, read(path), set[str]()

    def take(self, name: str) -> Any:
        """As a `_target_` would, it gives a new model or an unread stream each time."""
        if name in self._taken and name in ("train_data", "eval_data"):
            return read(self._path)[name]
        if name in self._taken and name == "model":
            self._objects = read(self._path)
        self._taken.add(name)
        return self._objects[name]


def _save(objects: Mapping[str, Any], file: IO[bytes]) -> None:
    reducer = Reducer(objects)

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            return reducer(item) or super().reducer_override(item)

    module = types.SimpleNamespace(__name__=__name__, Pickler=Pickler)
    try:
        torch.save((dict(objects), cell_sources()), file, pickle_module=module, pickle_protocol=5)
        file.flush()
    except Exception as error:
        if isinstance(disk := error.__context__ or error, OSError) and disk_problem(disk):
            raise RefusedError(
                f"The objects could not be written to {tempfile.gettempdir()}: {disk.strerror}. "
                "Set TMPDIR to a folder with room for the model and the data."
            ) from None
        raise RefusedError(reducer.explain(error)) from None
