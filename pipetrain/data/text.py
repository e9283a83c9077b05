"""`data=text`: documents, tokenised and packed end to end."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipetrain.config.paths import PYTHON_DOCS
from pipetrain.config.schema import Config, DataConfig
from pipetrain.data import records
from pipetrain.data.cache import Writer, cached
from pipetrain.data.columns import Columns
from pipetrain.data.dataset import Data
from pipetrain.data.decoding import find_encoding, is_text, open_text
from pipetrain.data.files import describe, find_files
from pipetrain.data.preparing import find_alphabet, in_groups, reading_settings
from pipetrain.data.progress import progress
from pipetrain.data.tally import Tally
from pipetrain.data.tokenizer import Tokenizer, choose_tokenizer
from pipetrain.data.windows import packed_data
from pipetrain.errors import RefusedError

_PIECE = 2**15  # characters; a tokenizer needs hundreds of bytes of memory for each
# Where to cut a long text, best first. Few tokenizers merge across these places.
_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S\n(?=\S)", r".*\S(?= \S)", r".*\n")]
_COLUMNS = Columns(forms=(("text",),), aliases={"text": ("content", "document", "body")})


def load(config: Config) -> Data:
    tally, notes = Tally(), list[str]()
    _COLUMNS.check(config.data)
    if config.data.path == PYTHON_DOCS:
        from pydoc_data import topics

        files = [Path(topics.__file__)]
    else:
        files = find_files(config.data, lambda path: records.is_records(path) or is_text(path), "text files", tally)

    def texts() -> Iterator[str]:
        return (piece for piece, _ in _pieces(_documents(config.data, files, Tally()), end_lines=True))

    tokenizer = choose_tokenizer(config, lambda: find_alphabet(config.data, files, texts()), notes)
    settings = [reading_settings(config.data), config.data.path == PYTHON_DOCS, tokenizer.fingerprint]
    entry = cached(files, settings, functools.partial(_tokenise, config.data, files, tokenizer))
    notes += tally.notes() + entry.facts["notes"]
    return packed_data(config, [entry.arrays["tokens"]], entry.facts["max_id"], tokenizer, notes)


def _tokenise(config: DataConfig, files: Sequence[Path], tokenizer: Tokenizer, writer: Writer) -> dict[str, Any]:
    tally, max_id, blank = Tally(), 0, True
    dtype = "uint8" if tokenizer.vocab_size <= 2**8 else "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    pieces = _pieces(_documents(config, files, tally), end_lines=not tokenizer.separator)
    with progress("Tokenising", files) as advance:
        for group in in_groups(pieces, lambda item: len(item[0])):
            for (piece, follows_another), ids in zip(group, tokenizer.encode([piece for piece, _ in group])):
                if follows_another and tokenizer.separator:
                    writer.append("tokens", tokenizer.separator, dtype)
                    max_id = max(max_id, *tokenizer.separator)
                writer.append("tokens", ids, dtype)
                max_id, blank = max(max_id, int(ids.max(initial=0))), blank and piece.isspace()
                advance(len(piece))
    if blank:
        raise RefusedError(f"{describe(config)} is empty: there is no text to train on.")
    return {"max_id": max_id, "notes": tally.notes()}


def _documents(config: DataConfig, files: Sequence[Path], tally: Tally) -> Iterator[Iterable[str]]:
    """Each document as blocks of text, so that none is held whole."""
    if config.path == PYTHON_DOCS:
        yield [_python_docs()]
        return
    for path in files:
        if records.is_records(path):
            for record in records.read_records(path, _COLUMNS, config, tally):
                if (text := record.text("text")).strip():
                    yield [text]
                else:
                    tally.add("records dropped because they have no text", record.where)
        else:
            with open_text(path, find_encoding(path, config.encoding, tally)) as stream:
                if first := stream.read(_PIECE):
                    yield itertools.chain([first], iter(functools.partial(stream.read, _PIECE), ""))
                else:
                    tally.add("empty files skipped", path)


def _python_docs() -> str:
    """The language reference behind help(). Its topics overlap, and a repeat would leak into evaluation."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))


def _pieces(documents: Iterable[Iterable[str]], *, end_lines: bool) -> Iterator[tuple[str, bool]]:
    """Text of bounded length, and whether another document ends before it. `end_lines` starts each on a new line."""
    last = ""
    for document in documents:
        for number, piece in enumerate(_cut(document)):
            follows_another = number == 0 and bool(last)
            if follows_another and end_lines and not last.endswith("\n"):
                piece = "\n" + piece
            yield piece, follows_another
            last = piece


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
