"""One save, as a planner and a storage plug-in for torch.distributed.checkpoint.

Its own storage pickles the index, so this one writes the format of `index.py` instead.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from pipetrain.checkpoint import retention
from pipetrain.checkpoint.boxes import boxes_of
from pipetrain.checkpoint.data_file import write_data_file
from pipetrain.checkpoint.index import INDEX, Chunk, DataFile, Index, Progress, Run, StoredTensor
from pipetrain.ir.shard import Shard
from pipetrain.utils.errors import RunError
from pipetrain.utils.run_folder import METRICS, notice, place_aside, sync


class Save(dcp.StorageWriter):
    """Writes `path` from this rank's shards. The folder has another name until every rank's data is on disk."""

    def __init__(
        self,
        path: Path,
        rank: int,
        step: int,
        shards: Mapping[str, Shard],
        state: Any,
        settings: dict[str, Any],
        run: Run,
    ) -> None:
        self._path, self._rank, self._step, self._settings, self._run = path, rank, step, settings, run
        self._state = json.loads(json.dumps(state))  # a copy: the caller goes on changing its own
        self._unfinished = path.with_name(retention.UNFINISHED + path.name)
        self._file = f"rank_{rank}.bin"
        self._shards = dict(shards)
        self._chunks: dict[MetadataIndex, Chunk] = {}

    def run(self, blocks: Iterable[torch.Tensor], group: dist.ProcessGroup, progress: Progress) -> None:
        """Collective over `group`. `blocks` are the bytes of the shards' data, in order.

        No rank but 0 looks up a name before it exists: an NFS client would remember that it does not.
        """
        self._blocks, self._progress = blocks, progress
        try:
            dcp.save({}, storage_writer=self, planner=_Planner(self), process_group=group)
        except dcp.CheckpointException as failure:  # raised on every rank, after all have stopped writing
            if self._rank == 0:
                shutil.rmtree(self._unfinished, ignore_errors=True)
            rank, (error, _) = min(failure.failures.items())
            advice = " Make room or mend the disk, then run the same command again."
            raise RunError(
                f"Could not save the checkpoint {self._path}: rank {rank}: {error}. "
                f"Earlier checkpoints are unharmed.{advice if isinstance(error, OSError) else ''}"
            ) from None

    def items(self) -> list[WriteItem]:
        """Describe the shards as boxes, and note where in this rank's file each will lie."""
        items, position = [], 0
        for key, shard in self._shards.items():
            shape, properties = torch.Size(shard.shape), TensorProperties(shard.data.dtype)
            boxes = [(box.offsets, box.data.shape) for box in boxes_of(shard)]
            if shape.numel() == 0:  # it has no elements, but its name and shape must be listed
                boxes = [((0,) * len(shape), shape)]
            for offsets, sizes in boxes:
                index = MetadataIndex(key, offsets)
                data = TensorWriteData(ChunkStorageMetadata(torch.Size(offsets), sizes), properties, shape)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._chunks[index] = Chunk(self._file, position, offsets, tuple(sizes))
                position += sizes.numel() * properties.dtype.itemsize
        return items

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._path.parent.mkdir(exist_ok=True)  # but never the run folder, which may have been moved
        retention.remove(self._unfinished, self._progress)
        self._unfinished.mkdir()
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        has_data = any(shard.data.numel() for shard in self._shards.values())  # a plain replica has none
        path = self._unfinished / self._file
        file = write_data_file(path, self._blocks, self._progress) if has_data else DataFile(0, 0)
        tensors = [
            (item.index.fqn, tuple(data.size), data.properties.dtype, self._chunks[item.index])
            for item in plan.items
            if (data := item.tensor_data)
        ]
        written: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        written.set_result([WriteResult(MetadataIndex(self._file), file.size, (file, tensors))])
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files: dict[str, DataFile] = {}
        tensors: dict[str, StoredTensor] = {}
        for (result,) in results:
            file, written = result.storage_data
            if file.size:
                files[result.index.fqn] = file
            for key, shape, dtype, chunk in written:
                known = tensors.get(key, StoredTensor(shape, dtype, ()))
                if (known.shape, known.dtype) != (shape, dtype):
                    raise ValueError(f"{key} is {known.dtype} {known.shape} on one rank and {dtype} {shape} on another")
                tensors[key] = known._replace(chunks=known.chunks if 0 in shape else (*known.chunks, chunk))
        index = Index(self._step, self._state, self._settings, files, tensors, self._run)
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
            aside = self._path.rename(place_aside(folder.parent, self._path.name))
            notice(f"{self._path} was put there while the run went on. Moved it to {aside}.")
        self._unfinished.rename(self._path)
        sync(folder)
        retention.remove_old(folder, self._run, self._progress)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return False  # never chosen from a path


class _Planner(dcp.DefaultSavePlanner):
    """The default planner drops repeated boxes and refuses overlapping or missing ones."""

    def __init__(self, save: Save) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._save = save

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._save.items())
