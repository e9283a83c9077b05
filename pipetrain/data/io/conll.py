"""CoNLL's column files: a word on each line, and a blank line between sentences."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipetrain.data.context import SourceContext
from pipetrain.data.io.columns import Columns, MissingColumns
from pipetrain.data.io.files import suffix
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, is_records, read_records
from pipetrain.data.io.text_files import find_encoding, read_lines
from pipetrain.data.splits import is_split_name
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import counted

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".txt")
_LOOKED_AT = 500  # lines
_UNIVERSAL = 10, 1, 3  # CoNLL-U's number of columns, and those of the word and its part of speech
_COMMENT = re.compile(r"#\s*[\w. -]+\s*=\s")
_Line = tuple[int, list[str]]  # its number and its fields


def is_readable(path: Path) -> bool:
    return is_records(path) or suffix(path) in _SUFFIXES or is_split_name(suffix(path))


def read_any(path: Path, columns: Columns, context: SourceContext, stats: ReadStats) -> Iterator[Record]:
    """The sentences of a column file, or the records of any other."""
    is_tsv = suffix(path) in (".tsv", ".tab")
    if is_tsv or not is_records(path):
        head = list(itertools.islice(read_lines(path, find_encoding(path, context, ReadStats())), _LOOKED_AT))
        text, filled = "".join(head).strip(), [line.strip() for line in head if line.strip()]
        has_sentences = sum(" " in line and "\t" in line for line in filled) > len(filled) / 2
        has_gaps = len(filled) < len(text.splitlines())
        if not (has_sentences or text.startswith(('{"', "[{")) or (is_tsv and not has_gaps)):
            return _read(path, head, columns, context, stats)
    return read_records(path, columns, context, stats)


def _read(path: Path, head: list[str], columns: Columns, context: SourceContext, stats: ReadStats) -> Iterator[Record]:
    words = [line for line in head if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    has_tabs = sum("\t" in line.strip() for line in words) > len(words) / 2
    widths = Counter(len(_fields(line, has_tabs)) for line in words)
    width = max(widths, key=widths.__getitem__, default=1)
    if not (sample := list(_sentences(head, has_tabs, width))):
        stats.add("files without records skipped", path)
        return
    number, names = sample[0][0]
    header = columns.match(names, context, f"{path}, line {number}")
    if header and (len(header) > 1 or width == 1):  # "Word O" is no header
        word, tag = header["text"].column, header["label"].column if "label" in header else None
    else:
        header, (word, tag) = None, _places(path, sample, width, context)
    stats.tell(f"{path}: the words are in column {word + 1}" + ("" if tag is None else f", and the tags in {tag + 1}"))
    is_universal = (width, word) == _UNIVERSAL[:2]
    for lines in _sentences(read_lines(path, find_encoding(path, context, stats)), has_tabs, width):
        for at, fields in lines:
            if len(fields) != width:
                raise RefusedError(
                    f"{path}, line {at}: the line has {counted(len(fields), 'column')}, but most have {width}: "
                    f"{' '.join(fields)[:80]!r}. Give each word a line, with tabs between columns that hold a space."
                )
        # CoNLL-U has lines such as 1-2 for a contraction, before those of its words.
        rows = [at for _, at in lines if not (header and at == names) and (at[0].isdecimal() or not is_universal)]
        if rows:
            tags = None if tag is None else [row[tag] for row in rows]
            yield Record(f"{path}, line {lines[0][0]}", {"text": [row[word] for row in rows], "label": tags})


def _fields(line: str, has_tabs: bool) -> list[str]:
    return [field.strip() for field in re.split("\t" if has_tabs else "[ \t]+", line.strip(" \t\n"))]


def _sentences(lines: Iterable[str], has_tabs: bool, width: int) -> Iterator[list[_Line]]:
    sentence: list[_Line] = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        fields = _fields(line, has_tabs)
        if not line.strip() or line.startswith("-DOCSTART-"):
            yield from [sentence] if sentence else ()
            sentence = []
        # A sentence may begin with a hashtag, whose line has as many columns as the others.
        elif sentence or not line.startswith("#") or (len(fields) == width and not _COMMENT.match(line)):
            sentence.append((number, fields))


def _places(path: Path, sample: list[list[_Line]], width: int, context: SourceContext) -> tuple[int, int | None]:
    """The columns of the words and of the tags, from 0. `data.columns` counts from 1."""
    firsts = [[fields[0] for _, fields in lines if not re.fullmatch(r"\d+[-.]\d+", fields[0])] for lines in sample]
    is_numbered = all(at.isdecimal() for each in firsts for at in each) and width > 2
    usual: dict[str, int | None] = {"text": int(is_numbered), "label": width - 1 if width > 1 else None}
    if is_numbered and width > 3:  # the last column is then seldom the tag
        usual["label"] = _UNIVERSAL[2] if width == _UNIVERSAL[0] else None
    for role in usual.keys() & context.data.columns.keys() if width > 1 else ():
        if not ((given := str(context.data.columns[role])).isdecimal() and 1 <= int(given) <= width):
            raise RefusedError(
                f"data.columns.{role}={given}: {path} has no header, so give a column's number, from 1 to {width}."
            )
        usual[role] = int(given) - 1
    if usual["label"] is None and not context.keeps_all:
        raise MissingColumns(
            f"{path} has {counted(width, 'column')}, and none is known to hold the tags. Add them, or give the "
            "column's number in data.columns.label."
        )
    return usual["text"] or 0, usual["label"]
