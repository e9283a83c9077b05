"""From `data.path` to files."""

import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pipetrain.config.paths import missing
from pipetrain.config.schema import DataConfig
from pipetrain.data.tally import Tally
from pipetrain.errors import RefusedError

_SYSTEM_NAMES = {"__pycache__", "__macosx", "thumbs.db", "desktop.ini"}


def patterns(config: DataConfig) -> list[str]:
    if not config.path:
        raise RefusedError(f"data={config.kind} needs data.path: a file, a folder, a glob or a list of them.")
    return [config.path] if isinstance(config.path, str) else list(config.path)


def describe(config: DataConfig) -> str:
    return ", ".join(patterns(config))


def find_files(config: DataConfig, wanted: Callable[[Path], bool], noun: str, tally: Tally) -> list[Path]:
    """The files in the order given, and by name within a folder or glob. A file named outright is always taken."""
    found: dict[Path, Path] = {}
    for pattern in patterns(config):
        for path in _expand(pattern, wanted, noun, tally):
            if path.resolve() in found:
                tally.add("files named more than once, read once", path)
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _expand(pattern: str, wanted: Callable[[Path], bool], noun: str, tally: Tally) -> list[Path]:
    named = Path(pattern).expanduser()
    try:
        if named.is_file():
            return [named]
        matches = [named] if named.exists() else sorted(map(Path, glob.glob(str(named), recursive=True)))
        if not matches:
            raise missing("data.path", named)
        files = []
        for path in dict.fromkeys(path for match in matches for path in walk(match)):
            if path.is_file() and wanted(path):
                files.append(path)
            else:
                tally.add(f"files skipped because they are not {noun}", path)
    except OSError as error:
        raise unreadable(error.filename or named, error) from None
    if not files:
        raise RefusedError(f"data.path: found no {noun} in {pattern}. Name a regular file, or a folder that has some.")
    return files


def walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Everything but folders at or under `path`, by name. Links are followed, except in a circle."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in visible(path):
            yield from walk(entry, above | {real})


def visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_NAMES]


def unreadable(path: Path | str, error: Exception) -> RefusedError:
    return RefusedError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.")


def suffix(path: Path) -> str:
    """The lower-case suffix that tells the format, looking through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
