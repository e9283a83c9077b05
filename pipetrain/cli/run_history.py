"""What each start of a training run adds to its folder: its output in the log, and the library versions."""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path

from pipetrain import __version__
from pipetrain.utils import run_folder, run_log
from pipetrain.utils.errors import Interrupted, RefusedError, RunError
from pipetrain.utils.files import write_whole, writing
from pipetrain.utils.tracebacks import format_traceback, message_of


@contextmanager
def keeping(folder: Path, printed: Sequence[str]) -> Iterator[None]:
    """`printed` came before the run had its folder. A run that is refused before its first step leaves no trace."""
    with ExitStack() as stack:
        log = stack.enter_context(closing(run_log.RunLog(run_log.find(folder))))
        versions, metrics = run_folder.versions_path(folder), metrics_size(folder)
        length = log.path.stat().st_size if log.path.exists() else 0
        earlier = versions.read_text(encoding="utf-8") if versions.exists() else None
        if run_log.is_wanted.get():
            log.begin()
            stack.enter_context(log.copying(all_threads=False))  # a program's other threads are not the run
            for line in printed:
                log.write(line)
        try:
            _write_versions(versions, earlier)
            yield
        except (Exception, KeyboardInterrupt) as error:
            run_log.add(_ending(error))
            if isinstance(error, RefusedError) and metrics_size(folder) == metrics:
                stack.close()
                with suppress(OSError):
                    versions.unlink() if earlier is None else write_whole(versions, earlier)
                    if run_log.is_wanted.get():
                        os.truncate(log.path, length) if length else log.path.unlink()
            raise


def metrics_size(folder: Path) -> int:
    path = folder / run_folder.METRICS
    return path.stat().st_size if path.exists() else 0


def _ending(error: BaseException) -> str:
    """The command prints it only once the folder is closed, and a program may never print it."""
    if isinstance(error, RefusedError | RunError):
        return f"Error: {message_of(error)}"
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return "Stopped by a signal."
    return f"Error: {type(error).__name__}: {error}\n\n{format_traceback(error)}"


def _write_versions(path: Path, earlier: str | None) -> None:
    """Of every package, as the user's own code may import any."""
    found = [each.metadata for each in metadata.distributions()]
    packages = {each["Name"].lower(): each["Version"] for each in reversed(found) if "Name" in each}  # the first wins
    packages.pop("pipetrain", None)
    versions = {"pipetrain": __version__, "python": platform.python_version(), "platform": platform.platform()}
    versions |= sorted(packages.items())
    before = json.loads(earlier or "{}")
    if versions == before:
        return
    with writing(path):
        write_whole(path, json.dumps(versions, indent=2) + "\n")
    changes = [f"{name} {before[name]} -> {now}" for name, now in versions.items() if before.get(name, now) != now]
    if changes:
        run_folder.notice(f"These versions differ from the last run's: {', '.join(changes)}")
