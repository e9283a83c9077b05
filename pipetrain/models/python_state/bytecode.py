"""The names that the code of a model or a dataset mentions: all that it can read or set, short of making names up."""

import dis
import enum
import functools
import hashlib
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from pipetrain.utils.user_code import place

# What torch or Python calls, without any code naming it.
_ENTRIES = ("forward", "backward", "setup_context", "train", "__call__", "__getitem__", "__getattr__", "__next__")
_ADDERS = frozenset(("append", "appendleft", "extend", "add"))
_TESTS = ("COMPARE_OP", "IS_OP", "CONTAINS_OP", "POP_JUMP")


class How(enum.Enum):
    """What a line does with a name."""

    WRITES = enum.auto()
    UPDATES = enum.auto()  # it computes the new value from the old one
    ADDS = enum.auto()  # to a container
    READS = enum.auto()


class Use(NamedTuple):
    how: How
    code: CodeType
    line: int

    @property
    def place(self) -> str:
        return place(self.code.co_filename, self.line)


class ReachableCode:
    def __init__(self) -> None:
        self.names, self.entries = set(_ENTRIES), set(_ENTRIES)
        self._own: dict[CodeType, None] = {}

    def add(self, code: CodeType, *, is_own: bool) -> tuple[str, ...]:
        self.names.update(names_in(code))
        if is_own:
            self._own[code] = None
        return names_in(code)

    def live(self) -> list[CodeType]:
        """The user's functions, less the methods that a call cannot lead to, such as `__init__`."""
        named, live = set(self.entries), dict[CodeType, None]()
        while found := [at for at in self._own if at not in live and (at.co_name in named or not _is_method(at))]:
            live |= dict.fromkeys(found)
            named.update(*map(names_in, found))
        return list(live)

    def live_names(self) -> set[str]:
        return set().union(*map(names_in, self.live()))


def naming_line(codes: Iterable[CodeType], names: Collection[str]) -> str | None:
    """The first line that sets one of the names, or else the first that mentions one."""
    found = [
        (not instruction.opname.startswith("STORE"), part.co_filename, instruction.positions.lineno)
        for code in codes
        for part in code_parts(code)
        for instruction in dis.get_instructions(part)
        if type(instruction.argval) is str and instruction.argval in names and "FAST" not in instruction.opname
        if instruction.positions
    ]
    return place(*min(found, key=lambda at: at[0])[1:]) if found else None


def uses_of(codes: Iterable[CodeType], name: str) -> list[Use]:
    """Each line that mentions an attribute, a variable or a key."""
    found = []
    for part in dict.fromkeys(part for code in codes for part in code_parts(code)):
        if name not in (*part.co_names, *part.co_freevars, *(at for at in part.co_consts if type(at) is str)):
            continue
        lines: dict[int, list[dis.Instruction]] = {}
        for instruction in dis.get_instructions(part):
            lines.setdefault((instruction.positions and instruction.positions.lineno) or 0, []).append(instruction)
        is_loaded = False  # by an earlier line, for more than a test
        for number, line in lines.items():
            if how := _how(line, name):
                found.append(Use(How.UPDATES if how is How.WRITES and is_loaded else how, part, number))
                is_loaded |= how is How.READS and not any(at.opname.startswith(_TESTS) for at in line)
    return found


def names_in_backward(live: list[CodeType], hooks: Iterable[CodeType]) -> set[str]:
    """What the `hooks` mention, and other hooks and autograd functions' `backward`, and all that these may call."""
    codes, names = {*hooks, *(code for code in live if code.co_name == "backward")}, set[str]()
    for use in uses_of(live, "register_hook"):
        line = [at.argval for at in dis.get_instructions(use.code) if at.positions and at.positions.lineno == use.line]
        codes |= {
            at for at in (*live, *code_parts(use.code)) if at is not use.code and (at in line or at.co_name in line)
        }
    while codes:
        new = {name for code in codes for name in (*names_in(code), *code.co_freevars)} - names
        names |= new
        codes = {code for code in live if code.co_name in new}
    return names


def stored_names(codes: Iterable[CodeType]) -> set[str]:
    """The attributes and globals that they assign."""
    instructions = (at for code in codes for part in code_parts(code) for at in dis.get_instructions(part))
    return {at.argval for at in instructions if at.opname in ("STORE_ATTR", "STORE_GLOBAL")}


def code_of_callable(item: Any) -> CodeType | None:
    while isinstance(item, functools.partial):
        item = item.func
    return getattr(item, "__code__", None) or getattr(type(item).__call__, "__code__", None)


def code_digest(code: CodeType) -> str:
    """The same in any process that has loaded the same source."""

    def constant(item: Any) -> Any:
        if type(item) is CodeType:
            return code_digest(item)
        return sorted(map(repr, item)) if type(item) is frozenset else item

    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags, code.co_firstlineno
    text = repr((names, signature, list(map(constant, code.co_consts)), len(code.co_code))).encode()
    return hashlib.sha256(text + code.co_code + code.co_exceptiontable + code.co_linetable).hexdigest()


def _how(line: list[dis.Instruction], name: str) -> How | None:
    named = [at for at in line if type(at.argval) is str and "FAST" not in at.opname and "CLOSURE" not in at.opname]
    mentions = [at for at in named if at.argval == name]
    if not mentions:
        return None
    targets = [at for at in line if at.opname == "STORE_SUBSCR"]
    stores = [
        at
        for at in mentions
        if at.opname.startswith(("STORE", "DELETE")) or any(_is_within(at, target) for target in targets)
    ]
    if stores:
        is_augmented = any(at.opname == "BINARY_OP" and at.argrepr.endswith("=") for at in line)
        return How.UPDATES if is_augmented or len(stores) < len(mentions) else How.WRITES
    adders = [at for at in named if at.argval in _ADDERS]
    return How.ADDS if all(any(_is_within(at, adder) for adder in adders) for at in mentions) else How.READS


def _is_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether the source of one is part of the other's, on their line."""
    if not (inner.positions and outer.positions):
        return False
    start, end = outer.positions.col_offset or 0, outer.positions.end_col_offset or 0
    return start <= (inner.positions.col_offset or 0) < end


def _is_method(code: CodeType) -> bool:
    return "." in code.co_qualname.rpartition("<locals>.")[2] and code.co_name != "<lambda>"


def code_parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_parts(constant)


@functools.cache
def names_in(code: CodeType) -> tuple[str, ...]:
    names = (name for part in code_parts(code) for name in (*part.co_names, *part.co_consts) if type(name) is str)
    return tuple(dict.fromkeys(name for name in names if len(name) < 100 and not name.startswith("__")))
