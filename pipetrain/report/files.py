"""Writing a report so that nobody reads half of it, and a failure leaves the earlier one whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipetrain.errors import RunError
from pipetrain.run_folder import notice, place_aside


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk, or a folder that cannot be written, into a plain message."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from None


def is_users(path: Path, is_ours: Callable[[str], object]) -> bool:
    """Whether something that we did not write has the name of one of our reports."""
    try:
        return os.path.lexists(path) and not is_ours(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return True


def write_report(path: Path, text: str, is_ours: Callable[[str], object]) -> None:
    """Replaces an earlier report, but sets aside a file of the user's."""
    with writing(path):
        if is_users(path, is_ours):
            aside = path.rename(place_aside(path.parent, path.name))
            notice(f"{path} was not written by pipetrain. Moved it to {aside}.")
        write_whole(path, text)
