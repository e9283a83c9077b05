"""Which old checkpoints a run may remove: only its own, and none that anybody has shown a wish to keep.

A checkpoint is marked as kept by making its index read-only. That changes no byte of it, and a copy has the mark too.
"""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from pipetrain.checkpoint.index import INDEX, Index, Progress, Run, read_index
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import checkpoint_paths, notice, step_of

UNFINISHED = ".unfinished_"  # the prefix of a folder that is being written or removed
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def mark_kept(checkpoint: Path) -> None:
    with suppress(OSError):  # another user's, or on a read-only disk
        (checkpoint / INDEX).chmod(stat.S_IMODE((checkpoint / INDEX).stat().st_mode) & ~_WRITABLE)


def spare_earlier(folder: Path, keep: int) -> None:
    """Mark the folder's checkpoints as kept, if they may have been kept under a larger `keep`."""
    indexes = {path: index for path in checkpoint_paths(folder) if (index := _index_unless_kept(path))}
    if any(index.run.keep is None or index.run.keep > keep for index in indexes.values()):
        for path in indexes:
            mark_kept(path)
        notice(
            f"The checkpoints up to {next(iter(indexes))} may have been kept under a larger checkpoint.keep than "
            f"{keep}, so they stay until you remove them."
        )


def remove_old(folder: Path, run: Run, progress: Progress) -> None:
    """Remove the run's checkpoints before the newest `run.keep`, but none that is the best step of one that stays."""
    older = checkpoint_paths(folder)[run.keep :]
    linked = {Path(os.path.realpath(at)) for at in (*folder.iterdir(), *folder.parent.iterdir()) if at.is_symlink()}
    for path in older:
        index = _index_unless_kept(path)
        if index is None or (index.run.id, index.step) != (run.id, step_of(path)) or path.resolve() in linked:
            continue
        if index.best_step == index.step and _is_best_of_later(path):
            continue
        if (index.run.keep or 0) <= (run.keep or 0) and {*os.listdir(path)} <= {INDEX, *index.files}:
            remove(path.rename(path.with_name(UNFINISHED + path.name)), progress)  # never a half-removed `step_N`


def remove(path: Path, progress: Progress) -> None:
    if path.is_dir() and not path.is_symlink():
        for file in path.iterdir():
            with suppress(OSError):
                file.unlink()
            progress()
        shutil.rmtree(path, ignore_errors=True)  # what remains is tried again at the next start
    else:
        path.unlink(missing_ok=True)


def _is_best_of_later(checkpoint: Path) -> bool:
    """A resume from that one needs it. A step stays the best until another is, so the next checkpoint tells."""
    for path in reversed(checkpoint_paths(checkpoint.parent)):
        with suppress(RefusedError):
            if step_of(path) > step_of(checkpoint):
                return read_index(path).best_step == step_of(checkpoint)
    return False


def _index_unless_kept(checkpoint: Path) -> Index | None:
    """None too for a link, and for what cannot be read."""
    try:
        is_marked = any(not path.stat().st_mode & stat.S_IWUSR for path in (checkpoint, checkpoint / INDEX))
        return None if is_marked or checkpoint.is_symlink() else read_index(checkpoint)
    except (OSError, RefusedError):
        return None
