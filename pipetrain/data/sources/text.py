"""`data=text`: documents, tokenised and packed end to end."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Data
from pipetrain.data.io import records
from pipetrain.data.io.cache import Writer, cached
from pipetrain.data.io.columns import Columns
from pipetrain.data.io.files import find_files
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.text_files import find_encoding, is_text, read_blocks
from pipetrain.data.token_windows import Tokens, packed_data
from pipetrain.data.tokenizers.choice import choose_tokenizer
from pipetrain.data.tokenizers.tokenizer import Tokenizer, in_groups, shared_length
from pipetrain.utils.errors import RefusedError

TASKS = ("causal_lm", "masked_lm", "seq2seq")
NEEDS_PATH = True
KEYS = ("split", "subset")
PYTHON_DOCS = "python:docs"
_PIECE = 2**15  # characters; a tokenizer needs hundreds of bytes of memory for each
_OVERLAP = 2**9
# Where to cut a long text, best first. Few tokenizers merge across these places.
_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S\n(?=\S)", r".*\S(?= \S)", r".*\n")]
_COLUMNS = Columns(forms=(("text",),), aliases={"text": ("content", "document", "body")})


class _Marks(NamedTuple):
    """The special tokens of a stream of documents. Its repr is part of the cache key."""

    prefix: list[int]
    suffix: list[int]
    separator: list[int]


class _Piece(NamedTuple):
    text: str
    before: str  # the end of its document's previous piece; empty for the first


def load(context: SourceContext) -> Data:
    stats, notes = ReadStats(), list[str]()
    _COLUMNS.check(context.data)
    files = find_files(_with_docs_file(context), _is_readable, "text files", stats)
    texts = (piece.text for paths in files.parts for piece in _pieces(context, paths, ReadStats(), end_lines=True))
    tokenizer = choose_tokenizer(context, files.all, texts, notes, specials=context.model.task != "causal_lm")
    marks, parts = _choose_marks(context, tokenizer), []
    settings = [context.reading_settings(), bool(_docs_file(context)), tokenizer.fingerprint, repr(marks)]
    notes += stats.notes()
    for paths in files.parts:
        entry = cached(paths, settings, functools.partial(_write, context, tokenizer, marks, paths))
        if entry.metadata["blank"] and paths is files.train:
            use = "evaluate" if context.only_evaluates else "train"
            raise RefusedError(f"{context.source} is empty: there is no text to {use} on.")
        notes += entry.metadata["notes"]
        parts.append(Tokens([entry.arrays.get("tokens", np.empty(0))], entry.metadata["max_id"], entry.digest))
    return packed_data(context, parts, tokenizer, notes)


def _is_readable(path: Path) -> bool:
    return records.is_records(path) or is_text(path)


def _docs_file(context: SourceContext) -> Path | None:
    """The file that stands for python:docs, if that is named."""
    if PYTHON_DOCS not in (*context.paths, *context.eval_paths):
        return None
    from pydoc_data import topics

    return Path(topics.__file__)


def _with_docs_file(context: SourceContext) -> SourceContext:
    path, eval_path = (
        [str(_docs_file(context)) if name == PYTHON_DOCS else name for name in names]
        for names in (context.paths, context.eval_paths)
    )
    return dataclasses.replace(context, data=dataclasses.replace(context.data, path=path, eval_path=eval_path))


def _choose_marks(context: SourceContext, tokenizer: Tokenizer) -> _Marks:
    prefix, suffix, separator = list(tokenizer.prefix), list(tokenizer.suffix), list(tokenizer.separator)
    # These tasks put the prefix and the suffix around each sample.
    if context.rules.version == 1 or context.model.task in ("masked_lm", "seq2seq"):
        return _Marks([], [], separator)
    return _Marks(prefix, suffix, [] if separator in (suffix[-1:], prefix[:1]) else separator)


def _write(
    context: SourceContext, tokenizer: Tokenizer, marks: _Marks, files: Sequence[Path], writer: Writer
) -> dict[str, Any]:
    dtype = "uint8" if tokenizer.vocab_size <= 2**8 else "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    # With overlap, a piece is tokenised after the end of the one before, so that the cut leaves no trace.
    overlap, blank = context.rules.version > 1, True
    held: np.ndarray | None = None  # the last piece's ids, whose end the next piece may change

    def write(*runs: Sequence[int] | np.ndarray) -> None:
        for run in filter(len, runs):
            writer.append_ids("tokens", run, dtype)

    pieces = _pieces(context, files, writer.stats, end_lines=not tokenizer.separator)
    for group in in_groups(pieces, lambda piece: len(piece.text)):
        texts = [piece.before + piece.text if overlap else piece.text for piece in group]
        for piece, ids in zip(group, tokenizer.encode(texts)):
            if held is None:
                write(marks.prefix)
            elif not piece.before:
                write(held, marks.suffix, marks.separator, marks.prefix)
            else:
                held, ids = _join(held, ids, piece, tokenizer) if overlap else (held, ids)
                write(held)
            held, blank = ids, blank and piece.text.isspace()
            writer.advance(len(piece.text))
    if held is not None:
        write(held, marks.suffix)
    return {"blank": blank}


def _join(held: np.ndarray, both: np.ndarray, piece: _Piece, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The ids on either side of a cut. `both` are those of the overlap and the piece together."""
    (alone,) = tokenizer.encode([piece.before])
    shared = shared_length(alone, both)
    kept = len(held) - (len(alone) - shared)
    if kept >= 0 and np.array_equal(held[kept:], alone[shared:]):
        return held[:kept], both[shared:]
    return held, tokenizer.encode([piece.text])[0]  # one word fills the overlap, so it is cut in two


def _documents(context: SourceContext, files: Sequence[Path], stats: ReadStats) -> Iterator[Iterable[str]]:
    """Each document as blocks of text, so that none is held whole."""
    for path in files:
        if path == _docs_file(context):
            yield [_python_docs()]
        elif records.is_records(path):
            for record in records.read_records(path, _COLUMNS, context, stats):
                if (text := record.text("text")).strip():
                    yield [text]
                else:
                    stats.add("records dropped because they have no text", record.where)
        else:
            blocks = read_blocks(path, find_encoding(path, context, stats), _PIECE)
            if first := next(blocks, ""):
                yield itertools.chain([first], blocks)
            else:
                stats.add("empty files skipped", path)


def _python_docs() -> str:
    """The language reference behind help(). Its topics overlap, and a repeat would leak into evaluation."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))


def _pieces(context: SourceContext, files: Sequence[Path], stats: ReadStats, *, end_lines: bool) -> Iterator[_Piece]:
    """Text of bounded length. `end_lines` starts each document on a new line."""
    last = ""
    for document in _documents(context, files, stats):
        for number, text in enumerate(_cut(document)):
            if number == 0 and last and end_lines and not last.endswith("\n"):
                text = "\n" + text
            yield _Piece(text, last[-_OVERLAP:] if number else "")
            last = text


def _cut(blocks: Iterable[str]) -> Iterator[str]:
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _PIECE:
            matches = (cut.match(text, start, start + _PIECE) for cut in _CUTS)
            end = next((match.end() for match in matches if match), start + _PIECE)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
