"""Reporting progress through some files."""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_LINE_SECONDS = 5


def progress(doing: str, files: Sequence[Path]) -> Callable[[int], None]:
    """Returns a function to call with each number of bytes read; an estimate will do."""
    total = max(sum(path.stat().st_size for path in files), 1)
    title = f"{doing} {files[0].name if len(files) == 1 else f'{len(files):,} files'} ({total / 1e6:,.1f} MB)"
    done, shown = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown > _LINE_SECONDS:
            shown = time.monotonic()
            print(f"{title}: {min(done / total, 0.99):.0%}", file=sys.stderr, flush=True)

    print(title, file=sys.stderr, flush=True)
    return advance
