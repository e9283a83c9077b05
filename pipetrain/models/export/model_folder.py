"""Writing a run's model/ folder, again and again, without losing what its user put there or letting that win."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from pipetrain.models.weights import BLOCK_BYTES, INDEX_SUFFIX, WEIGHTS_FILE
from pipetrain.utils.errors import RunError
from pipetrain.utils.files import write_whole
from pipetrain.utils.run_folder import notice, place_aside, sync

_WEIGHTS = [WEIGHTS_FILE, WEIGHTS_FILE + INDEX_SUFFIX]
_CONFIGS = ["config.json", "adapter_config.json"]
_PROCESSORS = ["preprocessor_config.json", "processor_config.json"]
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"]
# Where a file of the first list is ours, another's file of the second would be loaded instead of it, or with it.
_RIVALS = (
    ([*_WEIGHTS, "adapter_model.safetensors"], [*_WEIGHTS, "model-*-of-*.safetensors"]),
    (_CONFIGS, [*_CONFIGS, "generation_config.json", "adapter_model.*"]),
    (["tokenizer_config.json"], [*_VOCABULARIES, "chat_template.j*", "additional_chat_templates/*"]),
    (_PROCESSORS, _PROCESSORS),
)


def rivals(folder: Path, ours: Collection[str]) -> list[str]:
    """The other files in `folder` that loading would mix with the files named in `ours`."""
    patterns = [pattern for names, patterns in _RIVALS if {*names} & {*ours} for pattern in patterns]
    return sorted({str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern)} - {*ours})


def replace_model(folder: Path, write: Callable[[Path], object], progress: Callable[[], None] = lambda: None) -> None:
    """Let `write` fill an empty folder, then move its files into `folder`, which may be a link or hold others' files.

    The folder itself is never moved or removed, and a file is replaced only by a whole one. A list of checksums
    beside the folder tells our earlier files from the user's, which are set aside if they are in the way.
    """
    real, record = folder.resolve(), folder.with_name(f".{folder.name}.json")
    beside, inside = (place / f".{folder.name}.partial" for place in (real.parent, real))
    try:
        _prepare(folder)
        new = inside if real.exists() else beside  # on the folder's own file system
        for leftover in (beside, inside):
            shutil.rmtree(leftover, ignore_errors=True)
        new.mkdir(parents=True)
        write(new)
        paths = sorted((path for path in new.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
        for path in paths:
            sync(path)
        written = {str(path.relative_to(new)): [_checksum(path, progress)] for path in paths}
        known = _read_record(record)
        # After a kill half way, either version of a file is ours.
        both = {name: known.get(name, []) + written.get(name, []) for name in known | written}
        write_whole(record, json.dumps(both))
        if new is beside:
            new.rename(real)
        else:
            _clear_way(folder, written, both, progress)
            indexes = [name for name in written if name.endswith(INDEX_SUFFIX)]
            for name in indexes:  # so that no kill leaves an index over the shards of two models
                (real / name).unlink(missing_ok=True)
            for name in sorted(written, key=indexes.__contains__):
                (real / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).replace(real / name)
        sync(real)
        write_whole(record, json.dumps(written))
    except OSError as error:
        raise RunError(f"The model could not be written to {folder}: {error}") from error
    finally:
        for leftover in (beside, inside):
            shutil.rmtree(leftover, ignore_errors=True)


def _prepare(folder: Path) -> None:
    moved = folder.with_name(f".{folder.name}.replaced")  # where an earlier release, if it was killed, left the folder
    if os.path.lexists(moved):
        moved.rename(place_aside(folder.parent, folder.name) if os.path.lexists(folder) else folder)
    if folder.exists() and not folder.is_dir():
        notice(f"{folder} is not a folder. Moved it to {folder.rename(place_aside(folder.parent, folder.name))}.")


def _clear_way(
    folder: Path, written: Collection[str], known: dict[str, list[str]], progress: Callable[[], None]
) -> None:
    """Remove our files that are not written again, and set aside the user's that would be replaced or would win."""
    # Nothing is written or removed through a link, which may lead to another model's files.
    parents = {str(parent) for name in known for parent in Path(name).parents[:-1]}
    blocked = {name for name in parents if (folder / name).is_symlink() or (folder / name).is_file()}
    in_the_way = {*written, *rivals(folder, written)}
    theirs = [name for name in blocked if any(each.startswith(f"{name}/") for each in written)]
    for name in sorted(in_the_way | known.keys()):
        path = folder / name
        if not os.path.lexists(path) or blocked & {str(parent) for parent in Path(name).parents}:
            continue
        if path.is_file() and not path.is_symlink() and _checksum(path, progress) in known.get(name, ()):
            if name not in written:
                path.unlink()
        elif name in in_the_way:
            theirs.append(name)
    for name in parents - blocked:
        with suppress(OSError):
            (folder / name).rmdir()
    if theirs:
        aside = place_aside(folder.parent, folder.name)
        for name in theirs:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / name, aside / name)
        notice(f"Moved {', '.join(theirs)} from {folder} to {aside}: the new model has its own, or would load these.")


def _checksum(path: Path, progress: Callable[[], None]) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
            progress()
        return f"{file.tell()}:{checksum:08x}"


def _read_record(record: Path) -> dict[str, list[str]]:
    """Without a usable record, every file that is there counts as the user's."""
    try:
        known = {name: list(checksums) for name, checksums in json.loads(record.read_bytes()).items()}
    except (FileNotFoundError, ValueError, AttributeError, TypeError):
        return {}
    return {name: each for name, each in known.items() if not Path(name).is_absolute() and ".." not in Path(name).parts}
