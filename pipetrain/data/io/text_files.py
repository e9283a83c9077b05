"""Opening a text file, however it was saved, as Unicode with plain line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from pipetrain.config.files import BYTE_ORDER_MARKS
from pipetrain.data.io.files import unreadable
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.utils.errors import RefusedError

MAX_RECORD = 2**24  # characters
_BLOCK = 2**20
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield cast(IO[bytes], stream)
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from None


def is_text(path: Path) -> bool:
    with _open_bytes(path) as stream:
        head = stream.read(8192)
    if head.startswith((b"%PDF-", b"PK\x03\x04")):
        return False
    return _declared(head) is not None or len(_CONTROL.findall(head)) <= max(len(head) // 50, 2)


def _declared(head: bytes) -> str | None:
    """The encoding that a byte-order mark gives, or that UTF-16's zero bytes give away."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if 0 not in head:
        return None
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        latin = bytes(byte for byte, upper in zip(low, high) if not upper)
        if len(latin) > len(high) / 2 and len(_CONTROL.findall(latin)) <= len(latin) // 50:
            return encoding
    return None


def find_encoding(path: Path, setting: str, stats: ReadStats) -> str:
    """An encoding in which the whole file is valid. `setting` is `data.encoding`."""
    if setting == "auto" and not is_text(path):
        raise RefusedError(
            f"{path} is not a text file. Save a document or a spreadsheet as text or CSV, unpack an archive, "
            "and read token ids with data=tokens. If it is text, name its encoding in data.encoding."
        )
    with _open_bytes(path) as stream:
        head = stream.read(8192)
    declared = _declared(head) if setting == "auto" or head.startswith(tuple(BYTE_ORDER_MARKS)) else None
    encoding = declared or ("utf-8" if setting == "auto" else setting)
    try:
        "".encode(encoding)
    except LookupError:
        raise RefusedError(f"data.encoding={setting} is not an encoding. Try utf-8, cp1252 or cp1251.") from None
    fault = _first_fault(path, encoding)
    if fault is None:
        return encoding
    if declared or setting != "auto":
        raise RefusedError(f"{fault} is not valid {encoding}. Repair the file, or correct data.encoding.")
    if _looks_western(path) and _first_fault(path, "cp1252") is None:
        stats.add("files read as Windows-1252 because they are not UTF-8; data.encoding names another", path)
        return "cp1252"
    raise RefusedError(
        f"{fault} is not valid UTF-8, and the file does not look like Windows-1252 either. Repair it or save it as "
        "UTF-8, or name its encoding, as in data.encoding=cp1251."
    )


def _first_fault(path: Path, encoding: str) -> str | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with _open_bytes(path) as stream:
        while True:
            block, state = stream.read(_BLOCK), decoder.getstate()
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeDecodeError as error:
                decoder.setstate(state)
                decoder.errors = "ignore"
                line += decoder.decode(block[: max(len(block) - len(error.object) + error.start, 0)]).count("\n")
                return f"{path}, line {line}: byte 0x{error.object[error.start]:02X}"
            except UnicodeError:
                return f"{path}, line {line}: the text"
            if not block:
                return None


def _looks_western(path: Path) -> bool:
    """Western text has its accents one or two at a time. Other scripts have runs, and damaged UTF-8 has sequences."""
    high = in_runs = in_sequences = 0
    with _open_bytes(path) as stream:
        while block := stream.read(_BLOCK):
            runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
            high += sum(runs)
            in_runs += sum(run for run in runs if run > 3)
            in_sequences += sum(map(len, _UTF8_SEQUENCE.findall(block)))
    return in_runs <= high * 0.3 and in_sequences <= high * 0.1


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with _open_bytes(path) as stream, io.TextIOWrapper(stream, encoding=encoding) as text:
        yield text


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise too_long(f"{path}, line {number}")
            # Files joined end to end keep their byte-order marks, and DOS ends a file with Ctrl-Z.
            yield "" if line == "\x1a" else line.lstrip("\ufeff")


def too_long(where: str) -> RefusedError:
    return RefusedError(f"{where}: a record is longer than the limit of {MAX_RECORD:,} characters. Split it.")
