"""The standard streams: outliving their reader, and seeing what is written to them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


def outlive_reader(stream: Any) -> None:
    """Discards the output once its pipe breaks. Ctrl-C ends `tee` at once, while the run still has to save."""
    raw = getattr(stream.buffer, "raw", stream.buffer)  # below the stream, which loggers and progress bars hold on to

    def write(data: bytes) -> int:
        try:
            return type(raw).write(raw, data)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), raw.fileno())
            return len(data)

    raw.write = write


@contextmanager
def filtering(stream: Any, change: Callable[[str], str]) -> Iterator[None]:
    """Inside, each text that is written to the stream goes through `change` first.

    The stream's own method is replaced, as logging handlers and progress bars hold on to the stream.
    """
    if not hasattr(stream, "__dict__"):
        yield
        return
    write = vars(stream).get("write")
    if not isinstance(write, _FilteredWrite):
        write = stream.write = _FilteredWrite(stream.write, "write" in vars(stream))
    write.changes.append(change)
    try:
        yield
    finally:
        write.changes.remove(change)
        if not write.changes and vars(stream).get("write") is write:  # runs in two threads may end in either order
            del stream.write
            vars(stream).update({"write": write.plain} if write.was_replaced else {})


@dataclass
class _FilteredWrite:
    plain: Callable[[str], int]
    was_replaced: bool  # by someone else, before us
    changes: list[Callable[[str], str]] = field(default_factory=list)

    def __call__(self, text: str) -> int:
        changed = text
        for change in dict.fromkeys(self.changes) if isinstance(text, str) else ():
            changed = change(changed)
        self.plain(changed)
        return len(text)
