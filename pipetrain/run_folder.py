"""The run folder: who may write to it, what is in it, and moving things out of the way without losing them."""

import fcntl
import itertools
import os
import re
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError

CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
MODEL = "model"
SET_ASIDE = "set_aside"
LOCK = ".lock"

LOCK_PATIENCE_SECONDS = 0.5  # `is_live` holds the lock for an instant, which must not turn a run away


@contextmanager
def claim(run_dir: Path, config: Config) -> Iterator[None]:
    """Hold the folder for one run. The lock is the kernel's, so it ends with the process, however that ends."""
    if config.launch.node_rank != 0:  # node 0 holds it for all
        yield
        return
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
        _check_resume(run_dir, config.checkpoint.resume)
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


def results(run_dir: Path) -> list[Path]:
    """What earlier training has left in the folder. It is a used folder when there is any."""
    metrics, model = run_dir / METRICS, run_dir / MODEL
    found = checkpoint_paths(run_dir / CHECKPOINTS)
    if metrics.is_file() and metrics.stat().st_size:
        found.append(metrics)
    if model.is_dir() and any(model.iterdir()):
        found.append(model)
    return found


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
    stem, suffix = os.path.splitext(name)
    paths = (folder / (name if number == 1 else f"{stem}_{number}{suffix}") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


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
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                holder = os.pread(descriptor, 200, 0).decode(errors="replace").strip() or "process unknown"
                raise RefusedError(
                    f"The run folder {run_dir} is in use by another live run ({holder}). "
                    "Wait for it to end, or choose another folder with hydra.run.dir."
                ) from None
            time.sleep(0.05)
        except OSError as error:
            notice(f"{run_dir} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
            return
    with suppress(OSError):  # only a courtesy to whoever is turned away
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode(), 0)


def _check_resume(run_dir: Path, resume: str) -> None:
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")):  # what the folder holds is this same run's
        return
    if resume == "never" and (used := results(run_dir)):
        names = ", ".join(str(path.relative_to(run_dir)) for path in used)
        raise RefusedError(
            f"checkpoint.resume=never, but the run folder {run_dir} is already used: it holds {names}. "
            "Choose another folder with hydra.run.dir, or continue this run with checkpoint.resume=auto."
        )
    if resume not in ("auto", "never") and not Path(resume).expanduser().is_dir():
        raise RefusedError(
            f"checkpoint.resume={resume} is not a folder. Give auto, never, or a path such as RUN/checkpoints/step_500."
        )
