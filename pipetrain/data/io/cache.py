"""Prepared data on disk: built once by whichever process comes first, then mapped by all.

An entry is named after the contents of its files, so it never changes, and nodes with copies of their own share it.
Graphs and plans have a folder of their own in the same cache, which is kept below a size.
"""

import hashlib
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from pipetrain.data.io.files import reading
from pipetrain.data.io.progress import progress
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.utils.errors import RefusedError

_FORMAT = 4  # raise it whenever the same files and settings would be prepared differently
_INDEX = "index.json"
_CLOCK_TICK_SECONDS = 2  # of the coarsest file system: a second write within it leaves the same times


@dataclass(frozen=True)
class Entry:
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]
    digest: str  # of the arrays

    def run(self, name: str, ends: str, index: int) -> np.ndarray:
        """One row's part of the array `name`. The array `ends` says where each row's stops."""
        stops = self.arrays[ends]
        return self.arrays[name][stops[index - 1] if index else 0 : stops[index]]


class Writer:
    """What a build works with. It appends to flat arrays without holding them."""

    def __init__(self, folder: Path, advance: Callable[[int], None]) -> None:
        self.advance = advance  # reports progress, by a number of bytes read
        self.stats = ReadStats()  # kept with the entry, so that every run that uses it tells the user
        self.max_id = self.width = 0  # of the runs of ids: the largest id, and the longest run
        self.layout: dict[str, tuple[str, int]] = {}
        self._folder = folder
        self._streams: dict[str, tuple[IO[bytes], Any]] = {}

    def append_ids(self, name: str, ids: Any, dtype: str) -> int:
        self.max_id, self.width = max(self.max_id, int(np.max(ids, initial=0))), max(self.width, len(ids))
        return self.append(name, ids, dtype)

    def append(self, name: str, values: Any, dtype: str) -> int:
        """Returns the array's new length."""
        if name not in self._streams:
            self._streams[name] = _create(self._folder / name), hashlib.sha256()
        (stream, checksum), content = self._streams[name], np.ascontiguousarray(values, dtype).data
        stream.write(content)
        checksum.update(content)
        self.layout[name] = dtype, self.layout.get(name, (dtype, 0))[1] + len(values)
        return self.layout[name][1]

    def digest(self) -> str:
        return digest({name: checksum.hexdigest() for name, (_, checksum) in self._streams.items()})

    def close(self) -> None:
        for stream, _ in self._streams.values():
            with stream:
                stream.flush()
                os.fsync(stream.fileno())


Build = Callable[[Writer], dict[str, Any] | None]  # returns any metadata beyond the writer's


def digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()


def cached(files: Sequence[Path], settings: Any, build: Build, doing: str = "Tokenising") -> Entry:
    """What `build` makes of `files`. Their names are in the key because its notes quote them."""
    stamps = _stamps(files)

    def write(folder: Path) -> dict[str, Any]:
        with closing(Writer(folder, progress(doing, files))) as writer:
            own = build(writer) or {}
        _refuse_changed(files, stamps)
        metadata = {"max_id": writer.max_id, "width": writer.width, "notes": writer.stats.notes(), **own}
        return {"metadata": metadata, "arrays": writer.layout, "digest": writer.digest()}

    return _entry([list(map(str, files)), contents(files), settings], write)


def contents(files: Sequence[Path]) -> list[str]:
    """A digest of each file. They are read again only when one has been written to."""
    stamps = _stamps(files)

    def read(_: object = None) -> dict[str, Any]:
        digests = list(map(_file_digest, files))
        _refuse_changed(files, stamps)
        return {"metadata": {"digests": digests}, "arrays": {}, "digest": ""}

    is_recent = any(abs(time.time() - changed / 1e9) < _CLOCK_TICK_SECONDS for *_, changed in stamps)
    return (read()["metadata"] if is_recent else _entry(stamps, read).metadata)["digests"]


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int, int, int]]:
    """The change time moves on every write, even when a tool restores the size and the modification time."""
    with reading(Path()):  # the error names the file
        stats = [(os.path.abspath(path), path.stat()) for path in files]
    return [(name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) for name, found in stats]


def _refuse_changed(files: Sequence[Path], stamps: Sequence[Any]) -> None:
    for path, before, now in zip(files, stamps, _stamps(files)):
        if before != now:
            raise RefusedError(f"{path} changed while it was being read. Start again once it is complete.")


def _file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def read_files(area: str, key: str, names: Sequence[str]) -> list[bytes] | None:
    """What `write_files` has stored under these names, or None. Raises an error if the entry is damaged."""
    try:
        folder = _own_folder(_root()) / area / key
    except OSError:  # writing will report it
        return None
    if not os.path.exists(folder):
        return None
    with FileLock(folder.parent.with_suffix(".lock"), mode=0o600):
        if not folder.exists():
            return None
        files = [(folder / name).read_bytes() for name in names]
        if json.loads((folder / _INDEX).read_text())["digest"] != _checksum(key, files):
            raise ValueError(f"the checksum of {folder} is wrong")
        os.utime(folder)
    return files


def write_files(area: str, key: str, files: Mapping[str, bytes], most_bytes: int) -> None:
    """Replaces any such entry, and removes those that were used longest ago until the area has `most_bytes` or less."""

    def write(folder: Path) -> dict[str, Any]:
        for name, content in files.items():
            with _create(folder / name) as stream:
                stream.write(content)
        return {"metadata": {}, "arrays": {}, "digest": _checksum(key, [*files.values()])}

    parent = _own_folder(_root()) / area
    with FileLock(parent.with_suffix(".lock"), mode=0o600):
        parent.mkdir(0o700, exist_ok=True)
        _build(parent / key, write)
        folders = [Path(at) for at in os.scandir(parent) if at.is_dir(follow_symlinks=False)]
        for folder in sorted(folders, key=lambda at: -at.stat().st_mtime_ns):
            most_bytes -= sum(file.lstat().st_size for file in folder.iterdir())
            if most_bytes < 0:
                shutil.rmtree(folder)


def _checksum(key: str, files: Sequence[bytes]) -> str:
    return digest([key, *(hashlib.sha256(content).hexdigest() for content in files)])


def _root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pipetrain"
    return Path(os.environ.get("PIPETRAIN_CACHE") or default).expanduser()


def _entry(key: Any, write: Callable[[Path], dict[str, Any]]) -> Entry:
    """`write` fills a folder and returns its index."""
    root = _root()
    try:
        folder = _own_folder(root) / digest([_FORMAT, key])
        with FileLock(folder.with_suffix(".lock"), mode=0o600):
            entry = _open(folder) or _build(folder, write)
    except OSError as error:
        raise RefusedError(
            f"The data cache in {root} cannot be written: {error.strerror or error}. "
            "Set the environment variable PIPETRAIN_CACHE to a writable folder with room."
        ) from None
    assert entry is not None
    return entry


def _own_folder(root: Path) -> Path:
    """Token ids give the text away. The root may be a scratch folder that others use, so each user has one inside."""
    folder = root / f"user-{os.getuid()}"
    if not os.path.lexists(folder):
        root.mkdir(0o700, parents=True, exist_ok=True)
        for index in root.glob(f"{'[0-9a-f]' * 32}/{_INDEX}"):  # entries of format 1, which anyone could read
            with suppress(PermissionError):
                index.parent.chmod(0o700)
        folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or (found.st_uid != os.getuid() and not _is_owner_mapped(root, found.st_uid)):
        raise PermissionError(f"{folder.name} is not a folder of this user's")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _is_owner_mapped(root: Path, owner: int) -> bool:
    """Whether this user's new files belong to `owner`, as root's do to nobody on NFS."""
    with tempfile.TemporaryFile(dir=root) as file:
        return os.fstat(file.fileno()).st_uid == owner


def _create(path: Path) -> IO[bytes]:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def _build(folder: Path, write: Callable[[Path], dict[str, Any]]) -> Entry | None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(0o700)
    try:
        with _create(partial / _INDEX) as stream:
            stream.write(json.dumps(write(partial)).encode())
        shutil.rmtree(folder, ignore_errors=True)  # only a damaged or stale one can be there
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return _open(folder)


def _open(folder: Path) -> Entry | None:
    """None when the entry is missing or cut short."""
    try:
        index = json.loads((folder / _INDEX).read_text())
        arrays = {
            name: np.asarray(np.memmap(folder / name, dtype, "r", shape=(length,))) if length else np.empty(0, dtype)
            for name, (dtype, length) in index["arrays"].items()
        }
        return Entry(index["metadata"], arrays, index["digest"])
    except (FileNotFoundError, ValueError, KeyError):
        return None
