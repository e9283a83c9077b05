"""The checkpoint format: a JSON index of raw data files. Nothing in it is ever unpickled or run."""

import json
import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pipetrain.checkpoint.boxes import intersection
from pipetrain.models.weights import BLOCK_BYTES
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.files import select

FORMAT = 3
INDEX = "index.json"
MAX_INDEX_BYTES = 1 << 30

Progress = Callable[[], None]  # called for each block, so that slow work is not taken for a stall


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class DamagedError(RefusedError):
    """The checkpoint is not as it was written."""

    def __init__(self, checkpoint: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {checkpoint} is damaged: {fault}.")


class DataFile(NamedTuple):
    size: int
    crc32: int


class Chunk(NamedTuple):
    """A box of a tensor, stored row-major from byte `position` of `file`."""

    file: str
    position: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]


class Run(NamedTuple):
    """The run that wrote a checkpoint. The defaults stand for format 1, which does not say."""

    id: str | None = None  # the same for all of one folder's checkpoints, however often it was resumed
    keep: int | None = None  # its checkpoint.keep
    origin: tuple[str, ...] = ()  # digests by which to know the checkpoint.resume path that it began from
    config: str | None = None  # a digest of its .hydra/


@dataclass(frozen=True)
class Index:
    step: int
    state: dict[str, Any]
    settings: dict[str, Any]  # dotted config key -> value, to tell the user what has changed at a resume
    files: dict[str, DataFile]
    tensors: dict[str, StoredTensor]
    run: Run

    @property
    def best_step(self) -> int | None:
        """The step that was `checkpoints/best` when this one was saved."""
        best = self.state.get("best") or {}
        return best["step"] if best.get("is_kept") else None

    def to_json(self) -> str:
        body = {
            "format": FORMAT,
            "step": self.step,
            "run": select(self.run, "id", "keep", "origin", "config"),
            "state": self.state,
            "settings": self.settings,
            "files": {name: select(file, "size", "crc32") for name, file in self.files.items()},
            "tensors": {
                key: {
                    "shape": tensor.shape,
                    "dtype": dtype_name(tensor.dtype),
                    "chunks": [select(chunk, "file", "position", "offsets", "sizes") for chunk in tensor.chunks],
                }
                for key, tensor in self.tensors.items()
            },
        }
        return json.dumps({**body, "crc32": _checksum(body)})

    def check(self) -> None:
        """Raise ValueError unless the chunks lie inside their tensors and files and cover each tensor once."""
        for name in self.files:
            if Path(name).name != name:
                raise ValueError(f"the file {name} is outside the checkpoint")
        for key, (shape, dtype, chunks) in self.tensors.items():
            for file, position, offsets, sizes in chunks:
                inside = all(0 <= a <= a + n <= size for a, n, size in zip(offsets, sizes, shape, strict=True))
                if not inside or not 0 <= position <= self.files[file].size - math.prod(sizes) * dtype.itemsize:
                    raise ValueError(f"a chunk of {key} is out of bounds")
            stored = sum(math.prod(chunk.sizes) for chunk in chunks)
            if stored != math.prod(shape):
                raise ValueError(f"{key} has {math.prod(shape)} elements, but its chunks hold {stored}")
            if _overlap(chunks):
                raise ValueError(f"two chunks of {key} overlap")


def read_index(checkpoint: Path) -> Index:
    path = checkpoint / INDEX
    try:
        if path.stat().st_size > MAX_INDEX_BYTES:
            raise DamagedError(checkpoint, f"{INDEX} is larger than {MAX_INDEX_BYTES >> 20} MiB")
        body = json.loads(path.read_bytes())
    except OSError as error:
        raise _unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise DamagedError(checkpoint, f"{INDEX} is truncated or altered ({error})") from error
    version = body.get("format") if isinstance(body, dict) else None
    if isinstance(version, int) and version > FORMAT:  # before the checksum, which a later format may change
        raise RefusedError(
            f"The checkpoint {checkpoint} has format {version}, newer than the format {FORMAT} that this version of "
            "pipetrain reads. Upgrade pipetrain."
        )
    if version not in range(1, FORMAT + 1) or body.pop("crc32", None) != _checksum(body):
        raise DamagedError(checkpoint, f"{INDEX} was altered (its checksum does not match)")
    try:
        files = {name: DataFile(**file) for name, file in body["files"].items()}
        tensors = {key: _stored_tensor(**tensor) for key, tensor in body["tensors"].items()}
        run = Run(**{name: item for name, item in body.get("run", {}).items() if name in Run._fields})
        index = Index(int(body["step"]), dict(body["state"]), dict(body["settings"]), files, tensors, run)
        index.check()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(checkpoint, f"{INDEX} is not valid ({type(error).__name__}: {error})") from error
    return index


def verify_size(path: Path, expected: DataFile) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise _unreadable(path, error) from error
    if size != expected.size:
        fault = "truncated" if size < expected.size else "altered"
        raise DamagedError(path.parent, f"{path.name} was {fault} ({size} bytes, not {expected.size})")


def verify_file(path: Path, expected: DataFile, progress: Progress) -> None:
    verify_size(path, expected)
    try:
        checksum, block = 0, memoryview(bytearray(min(expected.size, BLOCK_BYTES)))
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(block):
                checksum = zlib.crc32(block[:count], checksum)
                progress()
    except OSError as error:
        raise _unreadable(path, error) from error
    if checksum != expected.crc32:
        raise DamagedError(path.parent, f"{path.name} was altered (its checksum does not match)")


def _stored_tensor(shape: list[int], dtype: str, chunks: list[dict[str, Any]]) -> StoredTensor:
    stored = (Chunk(each["file"], each["position"], tuple(each["offsets"]), tuple(each["sizes"])) for each in chunks)
    return StoredTensor(tuple(shape), DTYPES[dtype], tuple(stored))


def _overlap(chunks: Iterable[Chunk]) -> bool:
    earlier: list[Chunk] = []  # those that reach as far along the first dimension as this one begins
    for chunk in sorted(chunks, key=lambda chunk: chunk.offsets):
        earlier = [at for at in earlier if not at.sizes or at.offsets[0] + at.sizes[0] > chunk.offsets[0]]
        if any(intersection(chunk.offsets, chunk.sizes, other.offsets, other.sizes) for other in earlier):
            return True
        earlier.append(chunk)
    return False


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body).encode())


def _unreadable(path: Path, error: OSError) -> RefusedError:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return DamagedError(path.parent, f"{path.name} is missing")
    # A permission or a network fault says nothing about the checkpoint, so it is no reason to go back to an older one.
    return RefusedError(f"Cannot read {path}: {error.strerror}.")
