"""Naming the long piece of work that this process is in, so that report/phase_view.py can show it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

listeners: list[Callable[[str], None]] = []  # each is told the innermost phase's text, or "" when there is none
_open: list["Phase"] = []


@dataclass(eq=False)
class Phase:
    name: str
    total: int | None
    done: int = 0

    def advance(self, count: int = 1) -> None:
        self.done += count
        _tell()

    def __str__(self) -> str:
        if self.total:
            return f"{self.name}, {self.done:,} of {self.total:,}"
        return f"{self.name}, {self.done:,} so far" if self.done else self.name


@contextmanager
def phase(name: str, total: int | None = None) -> Iterator[Phase]:
    """One that lasts is shown, as in "evaluating, 40 of 200". Only `world.activity` holds off `launch.timeout`."""
    _open.append(begun := Phase(name, total))
    _tell()
    try:
        yield begun
    finally:
        _open.remove(begun)
        _tell()


def current() -> str:
    return "".join(map(str, _open[-1:]))


def _tell() -> None:
    for listener in listeners:
        listener(current())
