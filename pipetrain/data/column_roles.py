"""Which columns a source uses, for `pipetrain data`. A run whose samples are in the cache reads no record."""

import dataclasses
import importlib
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pipetrain.data.context import SourceContext
from pipetrain.data.io.columns import Columns, MissingColumns, Roles, used
from pipetrain.data.io.files import find_files
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.record_template import with_template
from pipetrain.data.io.records import is_records, read_records
from pipetrain.data.mixture import source_contexts
from pipetrain.utils.errors import RefusedError

_MOST_FILES = 20  # that are opened, of each source


class ColumnRoles(NamedTuple):
    file: str
    used: list[tuple[str, str | None]]  # each column and its role, or None if `data.template` reads it
    unused: list[str]


@dataclasses.dataclass(frozen=True)
class _Noting(Columns):
    matches: list[tuple[Sequence[str], Roles]] = dataclasses.field(default_factory=list)

    def match(self, names: Sequence[str], context: SourceContext, where: str) -> Roles | None:
        if roles := super().match(names, context, where):
            self.matches.append((names, roles))
        return roles


def column_roles(context: SourceContext) -> list[ColumnRoles]:
    """Those of each training file's first record, unless an earlier file of its source has the same."""
    source = importlib.import_module(f"pipetrain.data.sources.{context.data.kind}")
    declared = [value for value in vars(source).values() if isinstance(value, Columns)]
    found: list[ColumnRoles] = []
    choose = getattr(source, "columns", lambda each: with_template(declared[0], each.data))
    for each in (source_contexts(context) or [context]) if declared or hasattr(source, "columns") else ():
        columns, start, files = choose(each), len(found), []
        with suppress(RefusedError):  # `data=text` may have no records
            files = find_files(each, is_records, "records", ReadStats()).train
        for path in filter(is_records, files[:_MOST_FILES]):
            noting = _Noting(**vars(columns))
            with suppress(MissingColumns):  # a CoNLL file may be named .tsv
                next(read_records(path, noting, each, ReadStats()), None)
            if noting.matches:
                names, roles = noting.matches[-1]
                taken = [
                    (".".join([names[at], *keys]), role if role in columns.aliases else None)
                    for role, (at, keys) in roles.items()
                ]
                unused = [name for index, name in enumerate(names) if index not in used(roles)]
                if (taken, unused) not in [earlier[1:] for earlier in found[start:]]:
                    found.append(ColumnRoles(each.source if path.suffix == ".arrow" else str(path), taken, unused))
    return found
