"""One save: each rank writes a data file, and rank 0 then writes the index and gives the folder its name."""

import dataclasses
import math
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pipetrain.checkpoint import best, retention
from pipetrain.checkpoint.boxes import boxes_of
from pipetrain.checkpoint.data_file import write_data_file
from pipetrain.checkpoint.index import (
    DTYPES,
    INDEX,
    Chunk,
    DataFile,
    Index,
    Progress,
    Run,
    StoredTensor,
    dtype_name,
    read_index,
)
from pipetrain.distributed.exchange import all_gather_json, gather_json
from pipetrain.ir.shard import Shards
from pipetrain.utils.errors import RunError
from pipetrain.utils.files import writing
from pipetrain.utils.run_folder import METRICS, set_aside, sync


class _Written(NamedTuple):
    """A rank's data file, and the shape, dtype and chunks of each tensor that has a part in it."""

    file: DataFile
    tensors: dict[str, tuple[tuple[int, ...], str, list[Chunk]]]


class Save:
    """Writes `path` from this rank's shards. The folder has another name until every rank's data is on disk."""

    def __init__(self, path: Path, rank: int, shards: Shards, index: Index) -> None:
        """`index` lacks only the files and the tensors."""
        self._path, self._rank, self._index = path, rank, index
        self._unfinished = path.with_name(retention.UNFINISHED + path.name)
        self._shards = list(shards)

    def run(self, blocks: Iterable[torch.Tensor], group: dist.ProcessGroup, progress: Progress) -> None:
        """Collective over `group`. `blocks` are the bytes of the shards' data, in order.

        No rank but 0 looks up a name before it exists: an NFS client would remember that it does not.
        """
        self._group, self._progress = group, progress
        self._together(lambda: self._make_folder() if self._rank == 0 else None)
        everyone = gather_json(self._together(lambda: self._write(blocks)), group, _Written)
        self._together(lambda: self._finish(everyone) if self._rank == 0 else None)

    def _together(self, work: Callable[[], Any]) -> Any:
        """This rank's result. If any rank fails, all raise, and only once all have stopped writing."""
        result = fault = None
        try:
            result = work()
        except Exception as error:
            advice = " Make room or mend the disk, then run the same command again." * isinstance(error, OSError)
            fault = f"rank {self._rank}: {error}. Earlier checkpoints are unharmed.{advice}"
        if fault := next(filter(None, all_gather_json(fault, self._group)), None):
            if self._rank == 0:
                shutil.rmtree(self._unfinished, ignore_errors=True)
            raise RunError(f"Could not save the checkpoint {self._path}: {fault}")
        return result

    def _make_folder(self) -> None:
        self._path.parent.mkdir(exist_ok=True)  # but never the run folder, which may have been moved
        retention.remove(self._unfinished, self._progress)
        self._unfinished.mkdir()

    def _write(self, blocks: Iterable[torch.Tensor]) -> _Written:
        name, position = _file_name(self._rank), 0
        tensors: dict[str, tuple[tuple[int, ...], str, list[Chunk]]] = {}
        for key, shard in self._shards:
            chunks = tensors[key][2] if key in tensors else []
            for box in boxes_of(shard):
                chunks.append(Chunk(name, position, box.offsets, tuple(box.data.shape)))
                position += box.data.nbytes
            if chunks or not math.prod(shard.shape):  # a tensor without elements still has its name and shape listed
                tensors[key] = tuple(shard.shape), dtype_name(shard.data.dtype), chunks
        # A plain replica has nothing to write.
        file = write_data_file(self._unfinished / name, blocks, self._progress) if position else DataFile(0, 0)
        return _Written(file, tensors)

    def _finish(self, everyone: list[_Written]) -> None:
        files = {_file_name(rank): written.file for rank, written in enumerate(everyone) if written.file.size}
        tensors: dict[str, StoredTensor] = {}
        for key, (shape, dtype, chunks) in (item for written in everyone for item in written.tensors.items()):
            known = tensors.get(key, StoredTensor(shape, DTYPES[dtype], ()))
            if (known.shape, known.dtype) != (shape, DTYPES[dtype]):
                raise ValueError(f"{key} is {known.dtype} {known.shape} on one rank and {dtype} {shape} on another")
            tensors[key] = known._replace(chunks=(*known.chunks, *chunks))
        index = dataclasses.replace(self._index, files=files, tensors=tensors)
        index.check()
        (self._unfinished / INDEX).write_text(index.to_json())
        self._publish()

    def _publish(self) -> None:
        folder = self._path.parent
        # The metrics too: after a power cut they must reach as far as the checkpoint does.
        for path in (self._unfinished / INDEX, self._unfinished, folder.parent / METRICS, folder.parent):
            if path.exists():
                sync(path)
        if os.path.lexists(self._path):
            set_aside(self._path, folder.parent, "was put there while the run went on")
        self._unfinished.rename(self._path)
        sync(folder)
        _tidy(folder, self._index, self._progress)


def amend(path: Path, values: dict[str, Any], run: Run, progress: Progress) -> None:
    """Change values in the state of the run's newest checkpoint. A crash leaves the old index or the new one."""
    index, new = read_index(path), path / (retention.UNFINISHED + INDEX)
    index = dataclasses.replace(index, state=index.state | values)
    with writing(path / INDEX):
        new.unlink(missing_ok=True)
        new.write_text(index.to_json())
        shutil.copymode(path / INDEX, new)  # which may mark it as kept
        sync(new)
        new.replace(path / INDEX)
        sync(path)
        _tidy(path.parent, dataclasses.replace(index, run=run), progress)


def _tidy(folder: Path, newest: Index, progress: Progress) -> None:
    if newest.best_step == newest.step:
        best.link(folder, newest.step)
    retention.remove_old(folder, newest.run, progress)


def _file_name(rank: int) -> str:
    return f"rank_{rank}.bin"
