"""Reading a checkpoint into any layout."""

import itertools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from pipetrain.checkpoint.boxes import boxes_of, intersection
from pipetrain.checkpoint.index import INDEX, Chunk, DamagedError, Progress, StoredTensor, read_index, verify_file
from pipetrain.ir.shard import Shard, slices
from pipetrain.models.weights import BLOCK_BYTES
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.run_folder import CHECKPOINTS, checkpoint_paths, step_of

MODEL_PREFIX = "model/"
NF4_PREFIX = "nf4/"  # the bytes of a quantised weight
EVALUATION_PREFIX = "evaluation/"  # a weight in the optimizer's eval mode, if it has one
STATE_JSON, STATE_BYTES = "state/:json", "state/:bytes"  # the Python state of a model in eager stages


class Checkpoint:
    """One `step_N` folder. Opening it checks the index; `verify` checks the data."""

    def __init__(self, path: Path, progress: Progress = lambda: None) -> None:
        # A link is followed once: a live run may point `best` at another step while this one is being read.
        self.path, self._progress = Path(os.path.realpath(path) if os.path.islink(path) else path), progress
        self.index = read_index(self.path)
        self.step: int = self.index.step
        self.state: dict[str, Any] = self.index.state
        self.tensors: dict[str, StoredTensor] = self.index.tensors

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Raise DamagedError if a data file is not as written. Ranks share the work by `part`."""
        for name, expected in list(self.index.files.items())[part::parts]:
            verify_file(self.path / name, expected, self._progress)

    def model_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all the parameters and buffers, under the model's own names, wherever their values are."""
        keys = (key for key in self.tensors if key.startswith(MODEL_PREFIX))
        frozen = {name: tuple(form["shape"]) for name, form in self.state.get("frozen", {}).items()}
        return {key.removeprefix(MODEL_PREFIX): self.tensors[key].shape for key in keys} | frozen

    def read(self, key: str) -> torch.Tensor:
        """One whole tensor, on the CPU."""
        stored = self._stored(key)
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.load([(key, Shard.whole(tensor))])
        return tensor

    def load(self, shards: Iterable[tuple[str, Shard]]) -> None:
        """Fill the shards in place, whatever the layout that saved them. Not collective."""
        for key, shard in shards:
            stored = self._stored(key)
            if stored.shape != tuple(shard.shape):
                raise RefusedError(f"{key} has shape {stored.shape} in {self.path}, but {tuple(shard.shape)} here.")
            for box, chunk in itertools.product(boxes_of(shard), stored.chunks):
                if common := intersection(box.offsets, box.data.shape, chunk.offsets, chunk.sizes):
                    corner, sizes = common
                    in_box, in_chunk = ([a - b for a, b in zip(corner, at.offsets)] for at in (box, chunk))
                    self._copy(chunk, stored.dtype, in_chunk, box.data[slices(in_box, sizes)])

    def _stored(self, key: str) -> StoredTensor:
        if key not in self.tensors:
            raise RefusedError(f"The checkpoint {self.path} has no {key}.{suggest(key, self.tensors)}")
        return self.tensors[key]

    def _copy(self, chunk: Chunk, dtype: torch.dtype, offsets: list[int], target: torch.Tensor) -> None:
        """Fill `target` from the region of `chunk` at `offsets`, a bounded block of rows at a time."""
        first_row, *inner_offsets = offsets or (0,)
        row_shape = chunk.sizes[1:]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        with open(self.path / chunk.file, "rb") as file:
            file.seek(chunk.position + first_row * row_bytes)
            for rows in torch.atleast_1d(target).split(max(1, BLOCK_BYTES // row_bytes)):
                block = torch.empty(len(rows) * row_bytes, dtype=torch.uint8, device="cpu")
                if file.readinto(block.numpy().data) != len(block):
                    raise DamagedError(self.path, f"{chunk.file} was truncated")
                source = block.view(dtype).view(len(rows), *row_shape)
                rows.copy_(source[slices((0, *inner_offsets), rows.shape)])
                self._progress()


def candidates(path: Path) -> list[Path]:
    """The checkpoints that a user's path may mean, newest first: it is one, or a run folder, or its `checkpoints/`."""
    if (path / INDEX).exists():
        return [path]
    if found := checkpoint_paths(path / CHECKPOINTS) or checkpoint_paths(path):
        return found
    fault = f"it holds neither {INDEX} nor {CHECKPOINTS}/step_N" if path.is_dir() else "there is no such folder"
    raise RefusedError(f"{path} is not a checkpoint: {fault}. Give a path such as RUN/{CHECKPOINTS}/step_500.")


def open_numbered(path: Path) -> Checkpoint:
    """Open a checkpoint that was chosen by the number in its name."""
    checkpoint = Checkpoint(path)
    if checkpoint.step != step_of(path):
        raise DamagedError(path, f"it holds step {checkpoint.step}")
    return checkpoint
