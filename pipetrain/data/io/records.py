"""Reading records from JSON Lines, JSON, CSV, TSV, Parquet and Arrow."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipetrain.data.context import SourceContext
from pipetrain.data.io import arrow_files
from pipetrain.data.io.columns import Columns, MissingColumns, Roles, Row, by_role, plain
from pipetrain.data.io.files import find_files, suffix
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.tables import read_table
from pipetrain.data.io.text_files import MAX_RECORD, find_encoding, open_text, read_blocks, read_lines, too_long
from pipetrain.data.splits import Splits, is_split_name, split_named
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some

NOUN = "JSON, CSV, TSV, Parquet or Arrow files"
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")
_MAX_JSON = 2**29  # characters in a file that must be parsed whole
_LOOKED_AHEAD = 100  # records, to tell a broken first one from a file that lacks a column
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_SURROGATE = re.compile("[\ud800-\udfff]")
_Objects = Iterator[tuple[str, Any]]  # JSON values, each after its place


@dataclass(frozen=True)
class Record:
    where: str
    values: dict[str, Any]  # by role
    unused: dict[str, Any] = field(default_factory=dict)  # the columns that have no role, by name

    def text(self, role: str) -> str:
        return as_text(self.values.get(role), f"{self.where}: the {role}")


def as_text(value: Any, what: str) -> str:
    """A missing value is empty, and a number is written out."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float):
        raise RefusedError(f"{what} is a {type(value).__name__} ({str(value)[:60]}), but must be text.")
    text = str(value)
    if len(text) > MAX_RECORD:
        raise too_long(what)
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise RefusedError(f"{what} has half of a character ({half[0]!a}), as when text is cut in an emoji. Remove it.")
    return text


def is_records(path: Path) -> bool:
    return suffix(path) in (*_JSON, *_TABLES, *arrow_files.SUFFIXES)


def find_record_files(
    context: SourceContext,
    columns: Columns,
    stats: ReadStats,
    read: Callable[[Path, Columns, SourceContext, ReadStats], Iterator[Record]] | None = None,
    wanted: Callable[[Path], bool] = is_records,
) -> Splits:
    """`read` and `wanted` are for a source that has a format of its own."""
    columns.check(context.data)
    files = find_files(context, wanted, NOUN, stats)
    if context.eval_paths:
        return files
    evaluation = []
    for path in files.eval:
        try:
            next((read or read_records)(path, columns, context, ReadStats()), None)
            evaluation.append(path)
        except MissingColumns:  # a contest keeps the answers of its test file to itself
            stats.add("held-out files left unused because they lack a column", path)
    return Splits(files.train, evaluation)


def read_records(path: Path, columns: Columns, context: SourceContext, stats: ReadStats) -> Iterator[Record]:
    """A file with an unknown suffix is JSON if it begins like JSON, and otherwise a table."""
    if suffix(path) in arrow_files.SUFFIXES:
        rows = arrow_files.read_arrow(path, columns, context)
    else:
        encoding = find_encoding(path, context, stats)
        with open_text(path, encoding) as stream:
            head = stream.read(4096).lstrip()
        if suffix(path) in _JSON or (suffix(path) not in _TABLES and head.startswith(("{", "["))):
            rows = _by_role(_read_json(path, encoding, head, columns, context), columns, context)
        else:
            rows = read_table(path, encoding, columns, context, stats)
    count, seen, split_columns, splits = 0, set[str](), list[str](), set[str]()
    looks_for_splits = context.rules.version > 1 and not context.keeps_all
    for where, values, unused in rows:
        count += 1
        if names := [name for name in unused if name and name not in seen]:
            seen.update(names)
            stats.add(f"files with unused columns {some([repr(name[:40]) for name in names], 12)}", path)
            split_columns += [name for name in names if looks_for_splits and plain(name) in _SPLIT_COLUMNS]
        for name in split_columns:
            if isinstance(split := unused.get(name), str) and split not in splits and is_split_name(split):
                splits.add(split)
                if set(map(split_named, splits)) > {"train"}:
                    raise RefusedError(
                        f"{where}: the column {name!r} marks records as {some(sorted(splits))}, but all of a file is "
                        "trained on. Save each split in a file named for it, and name their folder in data.path. To "
                        "train on all the records, remove the column."
                    )
        if context.rules.version == 1:
            values |= {role: text.replace("\r\n", "\n") for role, text in values.items() if isinstance(text, str)}
        yield Record(where, columns.complete((where, values, unused), stats), unused)
    if not count:
        stats.add("files without records skipped", path)


def _by_role(objects: _Objects, columns: Columns, context: SourceContext) -> Iterator[Row]:
    names: list[str] = []
    roles: Roles = {}
    for where, value in objects:
        if not isinstance(value, dict):
            raise RefusedError(f"{where}: a record must be a JSON object, but this is {json.dumps(value)[:60]}.")
        if not roles and context.rules.version > 1 and not columns.match(list(value), context, where):
            later = (other for _, other in itertools.islice(objects, _LOOKED_AHEAD) if isinstance(other, dict))
            if any(columns.match(list(other), context, where) for other in later):
                # Not MissingColumns, for which a whole held-out file is left unused.
                raise RefusedError(str(columns.not_found(list(value), context.data, where)))
        if not roles or list(value) != names:
            names, roles = list(value), columns.require(list(value), context, where)
        yield by_role(where, names, list(value.values()), roles)


def _read_json(path: Path, encoding: str, head: str, columns: Columns, context: SourceContext) -> _Objects:
    """The content, not the suffix, tells JSON Lines from one JSON value: each is often saved under the other's name."""
    if head.startswith("[") or (head.startswith("{") and not _has_record_lines(path, encoding)):
        yield from _read_whole_json(path, encoding, columns, context)
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", _DECODER.decode(line.strip())
            except (ValueError, RecursionError) as error:
                raise _bad_json(path, number, error) from None


def _has_record_lines(path: Path, encoding: str) -> bool:
    """Whether there are several lines, of which the first or the second is a whole object."""
    with open_text(path, encoding) as stream:
        lines = filter(str.strip, iter(lambda: stream.readline(MAX_RECORD), ""))
        first, second = next(lines, ""), next(lines, "")
    if not first.endswith("\n") or not second:
        return False
    return first.rstrip().endswith("}") or (second.startswith("{") and not first.rstrip().endswith(("[", ":")))


def _read_whole_json(path: Path, encoding: str, columns: Columns, context: SourceContext) -> _Objects:
    """A list of records, an object that holds one such list, or records one after another."""
    blocks = read_blocks(path, encoding, 2**20)
    text = "".join(itertools.islice(blocks, _MAX_JSON // 2**20))
    if next(blocks, ""):
        raise RefusedError(f"{path} is too large to parse as one JSON value. Save it as JSON Lines.")
    position, count = 0, 0
    while start := re.compile(r"[^\s\x1a]").search(text, position):
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, getattr(error, "lineno", None), error) from None
        if isinstance(value, dict) and columns.match(list(value), context, str(path)) is None:
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            value = lists[0] if len(lists) == 1 else value
        for item in value if isinstance(value, list) else [value]:
            count += 1
            yield f"{path}, record {count}", item


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if item is not value[key] and item != value[key]:
                raise ValueError(f"the key {key!r} has two different values")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def _bad_json(path: Path, line: int | None, error: Exception) -> RefusedError:
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    else:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    return RefusedError(f"{path}{f', line {line}' if line else ''}: not valid JSON: {cause}. Repair or remove it.")


def declared_classes(path: Path, columns: Columns, context: SourceContext, role: str) -> tuple[str, ...]:
    """The names that Hugging Face's `datasets` stores in a Parquet or Arrow file for a column of class numbers."""
    return arrow_files.class_names(path, columns, context, role) if suffix(path) in arrow_files.SUFFIXES else ()
