"""Writing a report so that nobody reads half of it, and a failure leaves the earlier one whole."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipetrain.utils.errors import RunError


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    """Turns a full disk, or a folder that cannot be written, into a plain message."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.{advice}") from None


def select(value: object, *names: str) -> dict[str, Any]:
    """These attributes, for a file. Each is named, so that a new or renamed field cannot change a format unnoticed."""
    return {name: getattr(value, name) for name in names}
