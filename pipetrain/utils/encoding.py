"""Turning the bytes of a user's file into text."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TextIO

from pipetrain.utils.errors import RefusedError

HEAD_BYTES = 2**23  # the first accent may come late
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Each further code page is one more that short Western text can be mistaken for.
CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "gb18030", "cp932", "cp949", "big5")
_NOT_PLAIN = re.compile(rb"[^\t-\r\x1a\x1b -\x7f]")
_NOT_ASCII = re.compile(rb"[\x80-\xff]")


def detect_encoding(head: bytes, code_pages: Sequence[str] = CODE_PAGES) -> str | None:
    """The codec of a file that begins with `head`, or None if it is not text."""
    if not _NOT_PLAIN.search(head) and not head.startswith(b"%PDF-"):
        return "utf-8"  # loading chardet would add a tenth of a second to every start
    import chardet

    # chardet scores only the first 16 KB that it is given. An even offset keeps UTF-16's pairs of bytes.
    first = _NOT_ASCII.search(head)
    sample = head[max(first.start() // 2 * 2 - 256, 0) :] if first else head
    found = chardet.detect(sample, max_bytes=len(sample), include_encodings=[*UNICODE, *code_pages], compat_names=False)
    # chardet takes UTF-8 with one damaged byte for a code page, which would garble all the other accents.
    accents = re.sub(r"[\0-\x7f]+", "", sample.decode("utf-8", "replace")) if found["encoding"] in code_pages else ""
    is_damaged = bool(accents) and 2 * accents.count("\ufffd") <= len(accents)
    return "utf-8" if found["encoding"] == "ascii" or is_damaged else found["encoding"]


@contextmanager
def as_text(stream: IO[bytes], encoding: str, source: object, advice: str) -> Iterator[TextIO]:
    """`stream` with plain line ends. A byte that does not decode is refused with `source`, its line and `advice`."""
    with io.TextIOWrapper(stream, encoding=encoding) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            line = _line_at(stream, stream.tell() - len(error.object) + error.start, encoding)
            byte = error.object[error.start]
            raise RefusedError(f"{source}, line {line}: byte 0x{byte:02X} is not valid {encoding}. {advice}") from None
        except UnicodeError as error:  # UTF-16 or UTF-32 without the byte-order mark that the codec expects
            raise RefusedError(f"{source} is not valid {encoding}: {error}. {advice}") from None


def _line_at(stream: IO[bytes], offset: int, encoding: str) -> int:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("ignore"), translate=True)
    stream.seek(0)
    blocks = (stream.read(min(offset - start, 2**20)) for start in range(0, offset, 2**20))
    return 1 + sum(decoder.decode(block).count("\n") for block in blocks) + decoder.decode(b"", True).count("\n")


def decode(raw: bytes, source: object) -> str:
    """The whole of a config file, which must be Unicode: a guessed code page could alter a value unnoticed."""
    found = detect_encoding(raw)
    encoding = found if found in UNICODE else "utf-8"
    with as_text(io.BytesIO(raw), encoding, source, "Save the file as UTF-8.") as text:
        return text.read()
