"""`checkpoints/best`, a relative link to a `step_N`.

Each checkpoint's state says which step was the best so far, so the link can always be made again.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipetrain.checkpoint import retention
from pipetrain.checkpoint.index import INDEX, Index, Progress, Run, read_index
from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.models.weights import BLOCK_BYTES
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import notice, set_aside, sync

BEST = "best"


def places(folder: Path, checkpoint: Checkpoint) -> list[Path]:
    """Where the best step that `checkpoint` records is: in `folder`, itself, or beside it."""
    wanted = checkpoint.state["best"]

    def holds_it(path: Path) -> bool:
        index = _index(path)
        theirs = index.state.get("best", {}) if index and index.step == wanted["step"] else {}
        return all(theirs.get(key) == wanted[key] for key in ("metric", "step", "value"))

    name, beside = f"step_{wanted['step']}", checkpoint.path.resolve().parent
    return list(filter(holds_it, (folder / name, checkpoint.path, beside / name, beside / BEST)))


def bring(folder: Path, best: Checkpoint, run: Run, progress: Progress) -> None:
    """Make `best` a `step_N` of this run, unless it is one."""
    path = folder / f"step_{best.step}"
    if path.resolve() == best.path.resolve():
        return
    unfinished = folder / (retention.UNFINISHED + path.name)
    unfinished.mkdir(parents=True)
    for name in best.index.files:
        _copy(best.path / name, unfinished / name, progress)
    # Without an origin, so that a run which has saved nothing else begins from its path again.
    index = replace(best.index, run=best.index.run._replace(id=run.id, keep=run.keep, origin=()))
    (unfinished / INDEX).write_text(index.to_json())
    for each in (*unfinished.iterdir(), unfinished):
        sync(each)
    if os.path.lexists(path):
        set_aside(path, folder.parent, "is not the best checkpoint as it was saved")
    unfinished.rename(path)


def start(folder: Path, step: int | None, progress: Progress) -> None:
    """Make the link lead to the best step so far, if there is one. Whatever else had its name is kept."""
    path, target = folder / BEST, folder / f"step_{step}"
    remove_dangling(folder)
    if path.is_symlink() and path.resolve() != target.resolve():
        retention.mark_kept(path)
        notice(f"{path} no longer leads to {path.resolve()}, which stays until you remove it.")
        path.unlink()
    elif not path.is_symlink() and _is_copy(path, target):  # by a program that copied the folder and followed the link
        retention.remove(path.rename(folder / (retention.UNFINISHED + BEST)), progress)
    elif not path.is_symlink() and path.exists():
        set_aside(path, folder.parent, "is not this run's best checkpoint")
    if step is not None:
        link(folder, step)


def remove_dangling(folder: Path) -> None:
    """A later step of the same number would be taken for the best."""
    path = folder / BEST
    if path.is_symlink() and not path.exists() and os.readlink(path).startswith("step_"):
        path.unlink()


def link(folder: Path, step: int) -> None:
    """At every moment it leads to the earlier step or to this one."""
    path, new = folder / BEST, folder / (retention.UNFINISHED + BEST)
    if path.exists() and not path.is_symlink():
        set_aside(path, folder.parent, "was put there while the run went on")
    try:
        new.symlink_to(f"step_{step}")
        new.replace(path)
    except OSError as error:  # some file systems have no links
        notice(f"Could not make the link {path}: {error.strerror}. The best checkpoint is {folder / f'step_{step}'}.")
    sync(folder)


def _index(path: Path) -> Index | None:
    with suppress(RefusedError):
        return read_index(path)
    return None


def _is_copy(path: Path, original: Path) -> bool:
    one, other = _index(path), _index(original)
    return bool(one and other and one.files == other.files and {*os.listdir(path)} <= {INDEX, *one.files})


def _copy(source: Path, target: Path, progress: Progress) -> None:
    with open(source, "rb") as old, open(target, "xb") as new:
        while block := old.read(BLOCK_BYTES):
            new.write(block)
            progress()
