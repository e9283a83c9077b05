"""CSV and TSV as spreadsheets and people save them."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipetrain.data.context import SourceContext
from pipetrain.data.io.columns import Columns, Roles, Row, by_role, used
from pipetrain.data.io.files import suffix
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.text_files import MAX_RECORD, read_lines
from pipetrain.utils.errors import RefusedError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    roles: Roles
    padded: bool  # a space follows each delimiter

    @property
    def width(self) -> int:
        return max(index for index, name in enumerate(self.names) if name) + 1


def read_table(path: Path, encoding: str, columns: Columns, context: SourceContext, stats: ReadStats) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    header = _find_header(path, encoding, columns, context, stats)
    if header is None:
        return
    quoted = header.delimiter != "\t" or _uses_quotes(path, encoding, header)
    width = header.width
    fewest = width if context.rules.version > 1 else max(used(header.roles)) + 1  # version 1 took short rows
    for line, cells in _rows(path, encoding, header, quoted):
        where, stripped = f"{path}, line {line}", [cell.strip() for cell in cells]
        if not any(stripped) and not (context.keeps_all and cells == [""]):  # a lone column's empty text, quoted
            stats.add("blank rows skipped", where)
        elif stripped == header.names:
            stats.add("repeats of the header skipped", where)
        elif any(stripped[width:]) or len(cells) < fewest:
            raise RefusedError(
                f"{where}: the row has {len(cells)} fields, but the header on line {header.line} has {width}. Put "
                f"quotes around a value that holds {header.delimiter!r} or a line break, and remove rows that are "
                f"not data: {header.delimiter.join(cells)[:80]!r}"
            )
        else:
            yield by_role(where, header.names, cells, header.roles)


def _find_header(
    path: Path, encoding: str, columns: Columns, context: SourceContext, stats: ReadStats
) -> _Header | None:
    """The header is the first line that, split by some delimiter, names the columns. None for a blank file."""
    filled = ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip())
    lines = itertools.islice(filled, _HEADER_WITHIN)
    delimiters = "\t,;|" if suffix(path) in (".tsv", ".tab") else _DELIMITERS
    above: list[tuple[int, list[str]]] = []
    for number, line in lines:
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in delimiters}
        widest_first = sorted(splits.items(), key=lambda item: -len(item[1]))
        for delimiter, cells in widest_first:
            names = [cell.strip() for cell in cells]
            if roles := columns.match(names, context, f"{path}, line {number}"):
                for skipped, _ in above:
                    stats.add("lines above the header skipped", f"{path}, line {skipped}")
                return _Header(number, delimiter, names, roles, padded=f"{delimiter} " in line)
        above.append((number, widest_first[0][1]))
    if not above:
        return None
    named = [row for row in above if any(map(columns.knows, row[1]))]
    number, names = (named or [row for row in above if sum(map(bool, row[1])) > 1] or above)[0]
    raise columns.not_found(names, context.data, f"{path}, line {number}")


def _rows(path: Path, encoding: str, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it begins."""
    reader = csv.reader(
        itertools.islice(read_lines(path, encoding), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise _BadQuotes(
            f"{path}, line {line}: a quoted value does not end properly ({error}). Close the quote, and write "
            'a quote inside a value as "".'
        ) from None


class _BadQuotes(RefusedError):
    pass


def _uses_quotes(path: Path, encoding: str, header: _Header) -> bool:
    """Spreadsheets quote values in TSV, but most programs do not, and there a stray quote would swallow rows."""
    try:
        cells = (cell for _, row in _rows(path, encoding, header, quoted=True) for cell in row)
        if not any("\t" in cell and "\n" in cell for cell in cells):
            return True
    except _BadQuotes:
        return False
    # That value is swallowed rows only if every line is a whole row, and no value has its quotes doubled.
    for _, row in _rows(path, encoding, header, quoted=False):
        if any(map(str.strip, row)):
            is_whole = len(row) >= header.width and not any(row[header.width :])
            if not is_whole or any(map(_has_doubled_quotes, row)):
                return True
            if not all(row[index].strip() for index in used(header.roles)):
                return True
    return False


def _has_doubled_quotes(cell: str) -> bool:
    inner = cell[1:-1]
    return len(cell) > 2 and cell[0] == cell[-1] == '"' and '""' in inner and '"' not in inner.replace('""', "")
