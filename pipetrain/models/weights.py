"""Reading and writing weight files one tensor at a time. Nothing in a file is ever run."""

import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipetrain.config.paths import missing
from pipetrain.ir.nf4 import Nf4, dequantize_nf4, quantize
from pipetrain.utils.errors import RefusedError

WEIGHTS_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
BLOCK_BYTES = 8 << 20  # of one read or write
UNSYNCED_BYTES = 64 << 20  # the most in the page cache: one sync of a whole file would show no progress
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # a new one each time, which the caller may change
    nf4: tuple[Nf4, Callable[[], Tensor]] | None = None  # if it is stored so: its form, and what reads its bytes
    base: str = ""  # the name or folder of the model whose files it is known to come from

    @classmethod
    def packed(cls, shape: tuple[int, ...], dtype: torch.dtype, form: Nf4, read: Callable[[], Tensor]) -> "Stored":
        return cls(shape, dtype, lambda: dequantize_nf4(read(), shape, *form, dtype, 0, shape[0]), (form, read))

    def in_nf4(self, form: Nf4, device: torch.device) -> Tensor:
        return self.nf4[1]() if self.nf4 and self.nf4[0] == form else quantize(self.read().to(device), form)

    def as_held(self, dtype: torch.dtype, form: Nf4 | None, device: torch.device) -> "Stored":
        """The values that a model computes with, if a rank on `device` holds the tensor so."""
        if form:
            return replace(self.packed(self.shape, dtype, form, partial(self.in_nf4, form, device)), base=self.base)
        return Stored(self.shape, dtype, lambda: self.read().to(dtype), base=self.base)

    def checksum(self) -> str:
        return checksum(self.nf4[1]() if self.nf4 else self.read())

    def outline(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


Load = Callable[[Stored], Tensor]  # reads it at once, or when its value is needed


def checksum(tensor: Tensor) -> str:
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{zlib.crc32(data.data)}"


@dataclass
class WeightFiles:
    """The files from which a model's starting weights were read."""

    setting: str  # that names them
    place: str  # a hub name or an absolute path
    tensors: Mapping[str, Stored]
    revision: str | None = None  # the hub's commit
    digest: str = ""  # of all the tensors, once they have been read


def open_weights(key: str, path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors file, an index of shards, or a folder with either. `key` is the setting."""
    if not path.exists():
        raise missing(key, path)
    if path.is_dir():
        preferred = [file for file in (path / WEIGHTS_FILE, path / (WEIGHTS_FILE + INDEX_SUFFIX)) if file.is_file()]
        files = preferred[:1] or sorted(path.glob("*.safetensors"))
        if not files:
            raise RefusedError(
                f"{key}: {path} holds no .safetensors file. Name a run's model/ folder, or convert a checkpoint "
                "with `pipetrain export`."
            )
    else:
        files = [path]
    if files[0].name.endswith(INDEX_SUFFIX):
        files = [files[0].parent / name for name in shard_names(key, files[0])]
    return open_files(key, files)


def shard_names(key: str, index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RefusedError(f"{key}: {index} is not an index of weight files with a weight_map ({error}).") from error
    if outside:
        raise RefusedError(f"{key}: {index} names {outside[0]}, which is outside its folder.")
    return names


def open_files(key: str, files: Iterable[Path], *, allow_pickle: bool = False) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        if not file.is_file():
            raise RefusedError(f"{key}: the weight file {file} is missing.")
        found = _open_pickle(key, file) if allow_pickle and file.suffix == ".bin" else _open_safetensors(key, file)
        if repeated := sorted(found.keys() & tensors.keys()):
            raise RefusedError(f"{key}: {repeated[0]} is in {file} and in another file beside it. Name one file.")
        tensors |= found
    return tensors


def _open_safetensors(key: str, file: Path) -> dict[str, Stored]:
    try:
        handle = safe_open(file, framework="pt", backend="pread")  # mapped pages would stay in the rank's memory
    except (SafetensorError, OSError) as error:
        raise RefusedError(
            f"{key}: {file} is not a whole safetensors file ({error}). Fetch it again if it was cut short; "
            "convert a torch.save file with safetensors.torch.save_file."
        ) from error
    tensors = {}
    for name in handle.offset_keys():
        part = handle.get_slice(name)
        if part.get_dtype() not in DTYPES:
            raise RefusedError(f"{key}: {name} in {file} has the dtype {part.get_dtype()}, which cannot be trained.")
        tensors[name] = Stored(tuple(part.get_shape()), DTYPES[part.get_dtype()], partial(handle.get_tensor, name))
    return tensors


def _open_pickle(key: str, file: Path) -> dict[str, Stored]:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return {name: Stored(tuple(value.shape), value.dtype, value.detach().clone) for name, value in state.items()}
    except Exception as error:
        raise RefusedError(
            f"{key}: {file} is damaged, or holds more than tensors and cannot be opened without running code from it "
            f"({type(error).__name__}). Use a safetensors copy of the model."
        ) from error


def write_safetensors(path: Path, tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    """Write the tensors, holding one at a time. The file appears only when whole.

    The safetensors library can only write tensors that are all in memory together.
    """
    codes = {dtype: code for code, dtype in DTYPES.items()}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # widest first keeps each one aligned
    header: dict[str, object] = {"__metadata__": {**metadata, "format": "pt"}}
    end = 0
    for name, stored in ordered:
        if stored.dtype not in codes:
            raise RefusedError(f"{name} has the dtype {stored.dtype}, which safetensors cannot store.")
        start, end = end, end + math.prod(stored.shape) * stored.dtype.itemsize
        header[name] = {"dtype": codes[stored.dtype], "shape": list(stored.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)

    unfinished = path.with_name(f".{path.name}.partial")
    try:
        with unfinished.open("wb") as file:
            file.write(struct.pack("<Q", len(encoded)) + encoded)
            synced = 0
            for name, stored in ordered:
                file.write(_bytes_of(name, stored))
                if file.tell() - synced >= UNSYNCED_BYTES:
                    file.flush()
                    os.fsync(file.fileno())
                    synced = file.tell()
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _bytes_of(name: str, stored: Stored) -> bytes | memoryview:
    tensor = stored.read().detach()
    if tensor.shape != stored.shape:
        raise ValueError(f"{name} was declared with shape {stored.shape} but has {tuple(tensor.shape)}")
    flat = tensor.to("cpu", stored.dtype).contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data if tensor.numel() else b""
