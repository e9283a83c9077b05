"""What `checkpoint.resume` means for a run folder: the checkpoints to try, and the work that is in their way."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipetrain.checkpoint.best import BEST
from pipetrain.checkpoint.index import Index, Progress, read_index
from pipetrain.checkpoint.reader import Checkpoint, candidates
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import CHECKPOINTS, CURVES, METRICS, MODEL, SUMMARY, digest, notice

TRACKERS = "trackers"  # holds the ids of the run's records in W&B and MLflow


class Choice(NamedTuple):
    paths: list[Path]  # newest first
    named: Path | None = None  # the user's path, unless they are simply the folder's own


def choose(run_dir: Path, resume: str, *, restarted: bool) -> Choice:
    own = run_folder.checkpoint_paths(run_dir / CHECKPOINTS)
    if resume == "never" and own and not restarted:
        raise RefusedError(f"checkpoint.resume=never, but the run folder already holds {own[0]}.")
    named = run_folder.resume_path(resume)
    return Choice(own) if not named or _began_from(run_dir, own, named) else Choice(candidates(named), named)


def origin(named: Path, index: Index | None) -> set[str]:
    """What tells a path again once it is gone, leads elsewhere or is spelt otherwise.

    These are digests, as the path may come from the environment.
    """
    contents = {digest(index.step, list(index.files.values()))} if index else set()
    return {digest(str(named)), digest(os.path.realpath(named)), *contents}


def _began_from(run_dir: Path, own: list[Path], named: Path) -> bool:
    newest = next(_indexes(own), None)
    if newest is None:
        return False
    if newest.run.id is None:  # format 1
        return run_folder.last_run(run_dir).had_same_path
    source = None
    with suppress(RefusedError):
        source = next(_indexes(candidates(named)), None)
    return not origin(named, source).isdisjoint(newest.run.origin)


def _indexes(paths: list[Path]) -> Iterator[Index]:
    for path in paths:
        with suppress(RefusedError):
            yield read_index(path)


def is_own(run_dir: Path, checkpoint: Checkpoint, progress: Progress) -> bool:
    """Whether the folder holds this checkpoint, or an undamaged copy of it."""
    twin = run_dir / CHECKPOINTS / f"step_{checkpoint.step}"
    if twin.resolve() == checkpoint.path.resolve():
        return True
    try:
        copy = Checkpoint(twin, progress)
        if (copy.step, copy.index.files) != (checkpoint.step, checkpoint.index.files):
            return False
        copy.verify()
    except RefusedError:
        return False
    return True


def clear_way(run_dir: Path, start: Checkpoint, best: Checkpoint | None, *, own: bool) -> None:
    """Set aside the folder's results that do not lead up to `start`, a checkpoint that the user named.

    It and its `best` step get their new paths if they move.
    """
    later = (at for at in run_folder.checkpoint_paths(run_dir / CHECKPOINTS) if run_folder.step_of(at) > start.step)
    in_the_way = list(later) if own else run_folder.results(run_dir)
    if not in_the_way:
        return
    reports = [SUMMARY, CURVES, TRACKERS, MODEL if own else "tensorboard"]
    if not own or (run_dir / CHECKPOINTS / BEST).resolve() in map(Path.resolve, in_the_way):
        reports.append(f"{CHECKPOINTS}/{BEST}")
    in_the_way += [run_dir / name for name in reports if (run_dir / name).exists()]
    aside = run_folder.place_aside(run_dir, f"before_resuming_step_{start.step}")
    (aside / CHECKPOINTS).mkdir(parents=True)
    sources = [(checkpoint, checkpoint.path.resolve()) for checkpoint in (start, best) if checkpoint]
    for path in sorted(in_the_way, key=lambda path: path.name not in (METRICS, MODEL)):
        place = path.resolve()
        moved = path.rename(aside / path.relative_to(run_dir))
        for checkpoint, source in sources:
            if place == source:
                checkpoint.path = moved.resolve() if moved.exists() else source
    names = ", ".join(str(path.relative_to(run_dir)) for path in in_the_way)
    notice(f"The run folder holds {'later' if own else 'other'} work. Moved {names} to {aside}.")
