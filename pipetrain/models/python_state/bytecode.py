"""The names that the code of a model or a dataset mentions: all that it can read or set, short of making names up."""

import dis
import functools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType

from pipetrain.utils.user_code import place

# What torch or Python calls, without any code naming it.
_ENTRIES = ("forward", "backward", "setup_context", "train", "__call__", "__getitem__", "__getattr__", "__next__")


class ReachableCode:
    def __init__(self) -> None:
        self.names, self.entries = set(_ENTRIES), set(_ENTRIES)
        self._own: dict[CodeType, None] = {}

    def add(self, code: CodeType, *, is_own: bool) -> tuple[str, ...]:
        self.names.update(_names(code))
        if is_own:
            self._own[code] = None
        return _names(code)

    def live(self) -> list[CodeType]:
        """The user's functions, less the methods that a call cannot lead to, such as `__init__`."""
        named, live = set(self.entries), dict[CodeType, None]()
        while found := [at for at in self._own if at not in live and (at.co_name in named or not _is_method(at))]:
            live |= dict.fromkeys(found)
            named.update(*map(_names, found))
        return list(live)

    def live_names(self) -> set[str]:
        return set().union(*map(_names, self.live()))


def naming_line(codes: Iterable[CodeType], names: Collection[str]) -> str | None:
    """The first line that sets one of the names, or else the first that mentions one."""
    found = [
        (not instruction.opname.startswith("STORE"), part.co_filename, instruction.positions.lineno)
        for code in codes
        for part in _parts(code)
        for instruction in dis.get_instructions(part)
        if type(instruction.argval) is str and instruction.argval in names and "FAST" not in instruction.opname
        if instruction.positions
    ]
    return place(*min(found, key=lambda at: at[0])[1:]) if found else None


def _is_method(code: CodeType) -> bool:
    return "." in code.co_qualname.rpartition("<locals>.")[2] and code.co_name != "<lambda>"


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)


@functools.cache
def _names(code: CodeType) -> tuple[str, ...]:
    names = (name for part in _parts(code) for name in (*part.co_names, *part.co_consts) if type(name) is str)
    return tuple(dict.fromkeys(name for name in names if len(name) < 100 and not name.startswith("__")))
