"""The run folder: who may write to it, what is in it, and moving things out of the way without losing them."""

import fcntl
import hashlib
import itertools
import json
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from pipetrain.utils.errors import RefusedError

CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
MODEL = "model"
PLAN = "plan.json"
SUMMARY = "summary.json"
CURVES = "curves.svg"
EVAL = "eval.json"
LOG = "pipetrain.log"
VERSIONS = "versions.json"
CONFIG = ".hydra/config.yaml"
SET_ASIDE = "set_aside"
LOCK = ".lock"

LOCK_PATIENCE_SECONDS = 0.5  # `is_live` holds the lock for an instant, which must not turn a run away

# The keys by which a file of ours is told from a user's of the same name. In metrics.jsonl they are on each line.
_KEYS = {METRICS: {"step", "loss_scale"}, PLAN: {"format", "stages", "jobs"}, SUMMARY: {"steps"}}


class LastRun(NamedTuple):
    """What .hydra/ said when the live run claimed the folder. By the time that its ranks start, it may be replaced."""

    config: str | None = None  # its digest
    had_same_path: bool = False  # it gave the same checkpoint.resume, and went on to save a checkpoint


@contextmanager
def claim(run_dir: Path, resume: str = "auto") -> Iterator[None]:
    """Hold the folder for one run. The lock is the kernel's, so it ends with the process, however that ends."""
    run_dir = Path(run_dir)
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(run_dir / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise RefusedError(
            f"Cannot write to the run folder {run_dir}: {error.strerror}. Choose another with hydra.run.dir."
        ) from error
    try:
        _lock(descriptor, run_dir)
        _check_resume(run_dir, resume)
        _check_is_ours(run_dir)
        last = LastRun(config_digest(run_dir), _had_same_path(run_dir, resume))
        with suppress(OSError):  # the first line is for whoever is turned away, and the second for `last_run`
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n{json.dumps(last)}\n".encode(), 0)
        yield
    finally:
        with suppress(OSError):  # closing alone would leave it held by any forked child
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def is_live(run_dir: Path) -> bool:
    """Whether a run holds this folder now."""
    try:
        with open(Path(run_dir) / LOCK, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


def last_run(run_dir: Path) -> LastRun:
    try:
        return LastRun(*json.loads((run_dir / LOCK).read_bytes().splitlines()[1]))
    except (OSError, IndexError, ValueError):
        return LastRun()


def config_digest(run_dir: Path) -> str | None:
    try:
        return digest([path.read_bytes() for path in sorted((run_dir / CONFIG).parent.iterdir())])
    except OSError:
        return None


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def results(run_dir: Path) -> list[Path]:
    """What earlier training has left in the folder. It is a used folder when there is any."""
    metrics, model = run_dir / METRICS, run_dir / MODEL
    found = checkpoint_paths(run_dir / CHECKPOINTS)
    if metrics.is_file() and metrics.stat().st_size:
        found.append(metrics)
    if model.is_dir() and any(model.iterdir()):
        found.append(model)
    return found


def is_training_run(run_dir: Path) -> bool:
    """It may have ended before its first step."""
    return bool(results(run_dir)) or versions_path(run_dir).exists()


def versions_path(run_dir: Path) -> Path:
    return own_path(run_dir / VERSIONS, lambda path: _has_keys(path.read_bytes(), {"pipetrain", "python", "platform"}))


def own_path(path: Path, was_written: Callable[[Path], bool]) -> Path:
    """`path`, or `NAME_2` and so on where a user's file has the name."""

    def is_free(each: Path) -> bool:
        with suppress(OSError):
            return not os.path.lexists(each) or (each.is_file() and was_written(each))
        return False

    return next(filter(is_free, _numbered(path)))


def foreign_files(run_dir: Path) -> list[Path]:
    """The user's own files that have the name of one that a run writes."""
    return [path for name in _KEYS if _holds_anything(path := run_dir / name) and not is_ours(path)]


def checkpoint_paths(folder: Path) -> list[Path]:
    """The checkpoints directly inside `folder`, newest first."""
    paths = [path for path in folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
    return sorted(paths, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def place_aside(run_dir: Path, name: str) -> Path:
    """An unused path under `set_aside/`, which nothing ever deletes."""
    folder = run_dir / SET_ASIDE
    folder.mkdir(exist_ok=True)
    return next(each for each in _numbered(folder / name) if not os.path.lexists(each))


def set_aside(path: Path, run_dir: Path, why: str) -> None:
    """Move it under `set_aside/`, and tell the user. `why` goes on from its path, as in "is not a folder"."""
    notice(f"{path} {why}. Moved it to {path.rename(place_aside(run_dir, path.name))}.")


def _numbered(path: Path) -> Iterator[Path]:
    return itertools.chain([path], (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2)))


def leads_to(path: Path, descriptor: int) -> bool:
    """Whether `path` still names what was opened."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError:
        return False


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _lock(descriptor: int, run_dir: Path) -> None:
    deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                holder = os.pread(descriptor, 200, 0).decode(errors="replace").partition("\n")[0] or "process unknown"
                raise RefusedError(
                    f"The run folder {run_dir} is in use by another live run ({holder}). "
                    "Wait for it to end, or choose another folder with hydra.run.dir."
                ) from None
            time.sleep(0.05)
        except OSError as error:
            notice(f"{run_dir} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
            return


def _check_resume(run_dir: Path, resume: str) -> None:
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")):  # what the folder holds is this same run's
        return
    if resume == "never" and (used := results(run_dir)):
        names = ", ".join(str(path.relative_to(run_dir)) for path in used)
        raise RefusedError(
            f"checkpoint.resume=never, but the run folder {run_dir} is already used: it holds {names}. "
            "Choose another folder with hydra.run.dir, or continue this run with checkpoint.resume=auto."
        )
    may_have_begun = checkpoint_paths(run_dir / CHECKPOINTS)  # from that path, which it then needs no more
    if (named := resume_path(resume)) and not may_have_begun and not named.is_dir():
        raise RefusedError(
            f"checkpoint.resume={resume} is not a folder. Give auto, never, or a path such as RUN/checkpoints/step_500."
        )


def resume_path(resume: str) -> Path | None:
    """The path that `checkpoint.resume` names, if it names one."""
    return None if resume in ("auto", "never") else Path(os.path.expanduser(resume))


def _check_is_ours(run_dir: Path) -> None:
    """In a folder where pipetrain has never run, whatever has one of our names is the user's."""
    steps = checkpoint_paths(run_dir / CHECKPOINTS)
    if is_ours(run_dir / PLAN) or is_ours(run_dir / METRICS) or any(any(path.glob("rank_*.bin")) for path in steps):
        return
    paths = [*(run_dir / name for name in (*_KEYS, "plan.html", CURVES, MODEL)), *steps]
    if taken := [str(path.relative_to(run_dir)) for path in paths if _holds_anything(path)]:
        raise RefusedError(
            f"{run_dir} is not a pipetrain run folder, but holds {', '.join(taken)}, which a run would replace or take "
            "for its own. Choose another folder with hydra.run.dir, or move that away."
        )


def _holds_anything(path: Path) -> bool:
    try:
        return any(path.iterdir()) if path.is_dir() else path.stat().st_size > 0
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def is_ours(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            texts = list(itertools.islice(file, 10)) if path.name == METRICS else [file.read()]
    except OSError:
        return False
    if path.name == METRICS and re.fullmatch(rb'{"step": [0-9]+, "eval_loss": .*\n', b"".join(texts)):
        return (path.parent / CHECKPOINTS).is_dir()  # a run from a checkpoint's path, with no step left to take
    return any(_has_keys(text, _KEYS[path.name]) for text in texts)


def _has_keys(text: bytes, keys: set[str]) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(found := json.loads(text), dict) and found.keys() >= keys
    return False


def _had_same_path(run_dir: Path, resume: str) -> bool:
    if not resume_path(resume):
        return False
    try:
        has_saved = checkpoint_paths(run_dir / CHECKPOINTS)[0].stat().st_mtime >= (run_dir / CONFIG).stat().st_mtime
        has_saved |= last_run(run_dir).had_same_path  # a later start may have recorded its config, and saved nothing
        return has_saved and yaml.safe_load((run_dir / CONFIG).read_bytes())["checkpoint"]["resume"] == resume
    except (OSError, LookupError, TypeError, yaml.YAMLError):
        return False
