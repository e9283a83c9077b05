"""From `data.path` to files."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from pipetrain.config.paths import missing
from pipetrain.data.context import SourceContext
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.splits import Splits, is_split_name, sort_files
from pipetrain.utils.errors import RefusedError

_SYSTEM_NAMES = {"__pycache__", "__macosx", "thumbs.db", "desktop.ini"}


def find_files(context: SourceContext, wanted: Callable[[Path], bool], noun: str, stats: ReadStats) -> Splits:
    """The files in the order given, and by name within a folder or glob. A file named outright is always trained on."""
    found: dict[Path, tuple[Path, PurePath | None]] = {}
    for pattern in context.paths:
        named, paths = Path(pattern).expanduser(), _expand(pattern, wanted, noun, stats)
        root = next(folder for folder in (named, *named.parents) if folder.exists())
        # `test-*` alone is as plain a wish to train on those files as their names would be.
        is_outright = root.is_file() or (root != named and len(context.paths) == 1 and is_split_name(named.stem))
        for path in paths:
            if path.resolve() in found:
                stats.add("files named more than once, read once", path)
            found.setdefault(path.resolve(), (path, None if is_outright else path.relative_to(root)))
    names = dict(found.values())
    return Splits(list(names), []) if context.rules.version == 1 else sort_files(names, stats)


def _expand(pattern: str, wanted: Callable[[Path], bool], noun: str, stats: ReadStats) -> list[Path]:
    named = Path(pattern).expanduser()
    with reading(named):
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
                stats.add(f"files skipped because they are not {noun}", path)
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


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns an `OSError`, or one of a format's own `errors`, into a refusal."""
    errors += (OSError,)
    try:
        yield
    except errors as error:
        cause = getattr(error, "strerror", None) or error
        raise RefusedError(f"{getattr(error, 'filename', None) or path} cannot be read: {cause}.") from None


def suffix(path: Path) -> str:
    """The lower-case suffix that tells the format, looking through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
