"""Reading a text file, compressed or not, in the encoding that it was saved in."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from pipetrain.data.context import SourceContext
from pipetrain.data.io.files import reading
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.utils.encoding import CODE_PAGES, HEAD_BYTES, as_text, detect_encoding
from pipetrain.utils.errors import RefusedError

MAX_RECORD = 2**24  # characters
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # chardet gives these only for a byte-order mark


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    is_packed = path.suffix.lower() == ".gz"
    with reading(path, EOFError, zlib.error), gzip.open(path) if is_packed else path.open("rb") as stream:
        yield cast(IO[bytes], stream)


def is_text(path: Path) -> bool:
    with _open_bytes(path) as stream:
        return detect_encoding(stream.read(8192)) is not None


def find_encoding(path: Path, context: SourceContext, stats: ReadStats) -> str:
    """That of a byte-order mark, else `data.encoding`, else the detected one. Any but Unicode is announced."""
    with _open_bytes(path) as stream:
        head = stream.read(HEAD_BYTES)
    found = detect_encoding(head, CODE_PAGES if context.rules.version > 1 else ["cp1252"])
    encoding = found if context.data.encoding == "auto" or found in _MARKED else context.data.encoding
    if encoding is None:
        raise RefusedError(
            f"{path} is not a text file. Save a document or a spreadsheet as text or CSV, unpack an archive, "
            "and read token ids with data=tokens. If it is text, name its encoding in data.encoding."
        )
    try:
        "".encode(encoding)
    except LookupError:
        raise RefusedError(f"data.encoding={encoding} is not an encoding. Try utf-8, cp1252 or cp1251.") from None
    if not codecs.lookup(encoding).name.startswith("utf"):
        example = _example(head.decode(encoding, "ignore"))
        stats.add(f"files read as {encoding} (if this line looks wrong, set data.encoding)", f"{path}, {example}")
    return encoding


def _example(text: str) -> str:
    """Part of the line with the most characters beyond ASCII, where a wrong encoding shows best."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    line = max(lines, key=lambda line: len(line.encode()) - len(line))
    start = max(next((index for index, character in enumerate(line) if not character.isascii()), 0) - 20, 0)
    return f"line {lines.index(line) + 1}: {line[start : start + 80]!r}"


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    advice = "Repair the file, or name its encoding in data.encoding."
    with _open_bytes(path) as stream, as_text(stream, encoding, path, advice) as text:
        yield text


def read_blocks(path: Path, encoding: str, size: int) -> Iterator[str]:
    with open_text(path, encoding) as text:
        while block := text.read(size):
            yield block


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise too_long(f"{path}, line {number}")
            # Files joined end to end keep their byte-order marks, and DOS ends a file with Ctrl-Z.
            yield "" if line == "\x1a" else line.lstrip("\ufeff")


def too_long(where: str) -> RefusedError:
    return RefusedError(f"{where}: a record is longer than the limit of {MAX_RECORD:,} characters. Split it.")
