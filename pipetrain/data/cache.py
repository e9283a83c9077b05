"""Prepared data on disk: built once by whichever process comes first, then mapped by all."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pipetrain.data.files import unreadable
from pipetrain.errors import RefusedError

_FORMAT = 1  # raise it whenever the same files and settings would be prepared differently
_INDEX = "index.json"


@dataclass(frozen=True)
class Entry:
    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Writer:
    """Appends to flat arrays without holding them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._streams: dict[str, Any] = {}
        self.layout: dict[str, tuple[str, int]] = {}

    def append(self, name: str, values: Any, dtype: str) -> int:
        """Returns the array's new length."""
        if name not in self._streams:
            self._streams[name] = (self._folder / name).open("wb")
        self._streams[name].write(np.ascontiguousarray(values, dtype).data)
        self.layout[name] = dtype, self.length(name) + len(values)
        return self.length(name)

    def length(self, name: str) -> int:
        return self.layout[name][1] if name in self.layout else 0

    def close(self) -> None:
        for stream in self._streams.values():
            with stream:
                stream.flush()
                os.fsync(stream.fileno())


def cache_folder() -> Path:
    if chosen := os.environ.get("PIPETRAIN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pipetrain"


def cached(files: Sequence[Path], settings: Any, build: Callable[[Writer], dict[str, Any]]) -> Entry:
    """What `build` makes of `files`. It runs again, and replaces the entry, when a file has changed."""
    folder = cache_folder() / _digest([_FORMAT, [str(path.resolve()) for path in files], settings])
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            version = _version(files)
            entry = _open(folder, version)
            if entry is None:
                _build(folder, version, build)
                entry = _open(folder, version)
    except OSError as error:
        raise RefusedError(
            f"The data cache in {folder.parent} cannot be written: {error.strerror or error}. "
            "Set the environment variable PIPETRAIN_CACHE to a writable folder with room."
        ) from None
    assert entry is not None
    return entry


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()


def _version(files: Sequence[Path]) -> str:
    """The change time moves on every write, even when a tool restores the size and the modification time."""
    try:
        stats = [path.stat() for path in files]
    except OSError as error:
        raise unreadable(error.filename, error) from None
    return _digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])


def _build(folder: Path, version: str, build: Callable[[Writer], dict[str, Any]]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    writer = Writer(partial)
    try:
        try:
            facts = build(writer)
        finally:
            writer.close()
        (partial / _INDEX).write_text(json.dumps({"version": version, "facts": facts, "arrays": writer.layout}))
        shutil.rmtree(folder, ignore_errors=True)  # a run that has the old arrays mapped keeps them
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _open(folder: Path, version: str) -> Entry | None:
    """None when the entry is missing, out of date or cut short."""
    try:
        index = json.loads((folder / _INDEX).read_text())
        if index["version"] != version:
            return None
        arrays = {
            name: np.asarray(np.memmap(folder / name, dtype, "r", shape=(length,))) if length else np.empty(0, dtype)
            for name, (dtype, length) in index["arrays"].items()
        }
        return Entry(index["facts"], arrays)
    except (FileNotFoundError, ValueError, KeyError):
        return None
