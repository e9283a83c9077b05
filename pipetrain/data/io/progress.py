"""Progress through some files: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_LINE_SECONDS = 5


@contextmanager
def progress(doing: str, files: Sequence[Path]) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each number of bytes read; an estimate will do."""
    total = max(sum(path.stat().st_size for path in files), 1)
    title = f"{doing} {files[0].name if len(files) == 1 else f'{len(files):,} files'} ({total / 1e6:,.1f} MB)"
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(title), total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, shown = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown > _LINE_SECONDS:
            shown = time.monotonic()
            print(f"{title}: {min(done / total, 0.99):.0%}", file=sys.stderr, flush=True)

    print(title, file=sys.stderr, flush=True)
    yield advance
