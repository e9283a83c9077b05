"""The module calls and Python loops that surround each use of a weight. They tell what else a call might have done."""

import dis
import functools
import inspect
from types import CodeType, FrameType
from typing import NamedTuple

Loop = tuple[str, str, int]  # the module whose call runs it, its function, and its first line


class Scope(NamedTuple):
    """Each from the outermost on."""

    modules: tuple[str, ...] = ("",)
    loops: tuple[Loop, ...] = ()


class Scopes:
    """For one call of the model, which the function that makes this object runs."""

    def __init__(self) -> None:
        self._open: list[tuple[Scope, FrameType | None]] = [(Scope(), _caller(2))]
        self._sites: set[object] = set()
        self.turned: set[Loop] = set()  # those that were seen to go round more than once

    @property
    def modules(self) -> tuple[str, ...]:
        return self._open[-1][0].modules

    def enter(self, name: str | None) -> None:
        """For a pre-hook to call. The hook's caller goes on to run `forward`."""
        modules, loops = self._from(_caller(4), "module")
        self._open.append((Scope((*modules, name) if name else modules, loops), _caller(3)))

    def leave(self) -> None:
        del self._open[max(1, len(self._open) - 1) :]

    def here(self, event: str) -> Scope:
        """Without its caller's own loops. An `event` that comes twice from one place shows that a loop has turned."""
        return self._from(_caller(3), event)

    def _from(self, frame: FrameType | None, event: str) -> Scope:
        scope, last = self._open[-1]
        loops, site = list[Loop](), list[object]()
        while frame and frame is not last:
            code, line = frame.f_code, frame.f_lineno or 0
            loops += [(scope.modules[-1], code.co_qualname, low) for low, high in _loops(code) if low <= line <= high]
            site.append((code, frame.f_lasti))
            frame = frame.f_back
        if event and (key := (event, scope.modules[-1], *site)) in self._sites:
            self.turned.update(loops)
        elif event:
            self._sites.add(key)
        return Scope(scope.modules, scope.loops + tuple(reversed(loops)))


def _caller(depth: int) -> FrameType | None:
    frame = inspect.currentframe()
    for _ in range(depth):
        frame = frame.f_back if frame else None
    return frame


@functools.lru_cache(maxsize=1024)
def _loops(code: CodeType) -> list[tuple[int, int]]:
    """The first and last line of each, from the innermost on. It reads bytecode, as the source may be missing."""
    instructions, found = list(dis.get_instructions(code)), dict[int, int]()
    for index, jump in enumerate(instructions):
        # A handler that lies at the end of its function also jumps back.
        is_handler = any(at.opname == "POP_EXCEPT" for at in instructions[max(0, index - 4) : index])
        if jump.opname == "FOR_ITER" or ("BACKWARD" in jump.opname and not is_handler):
            low, high = sorted((jump.offset, jump.argval - 2 * (jump.opname == "FOR_ITER")))
            inside = (at.positions for at in instructions if low <= at.offset <= high)
            if lines := [at.lineno for at in inside if at and at.lineno]:
                found[min(lines)] = max(found.get(min(lines), 0), *lines)
    return sorted(found.items(), reverse=True)
