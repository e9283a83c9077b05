"""A result such as eval.json, which appears whole and replaces nothing."""

import filecmp
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipetrain.utils.files import writing
from pipetrain.utils.run_folder import notice, place_aside


@contextmanager
def result_file(path: Path) -> Iterator[Callable[[str], None]]:
    """Gives a function that adds a line. Another file of that name is set aside once this one is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")

    def write(line: str) -> None:
        with writing(path):
            print(line, file=file, flush=True)

    try:
        with writing(path):
            file = partial.open("w", encoding="utf-8")
        with file:
            yield write
        with writing(path):
            if os.path.lexists(path) and not (path.is_file() and filecmp.cmp(path, partial, shallow=False)):
                notice(f"The earlier {path.name} is now {path.rename(place_aside(path.parent, path.name))}.")
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
