"""Where the ranks' output goes. A notebook replaces `sys.stdout`, and need not show what a child process writes."""

import codecs
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_PIPE_BYTES = 1 << 20  # more than a pipe holds


class Output:
    """The ranks write to this process's own descriptors, or to a pipe for each stream that was replaced."""

    def __init__(self) -> None:
        self.descriptors = [1, 2]
        self.pipes: dict[int, tuple[TextIO, codecs.IncrementalDecoder]] = {}
        for index, stream in enumerate((sys.stdout, sys.stderr)):
            if _descriptor(stream) != self.descriptors[index]:
                reader, self.descriptors[index] = os.pipe()
                os.set_blocking(reader, False)
                self.pipes[reader] = stream, codecs.getincrementaldecoder("utf-8")("replace")

    def relay(self) -> None:
        for reader, (stream, decoder) in self.pipes.items():
            with suppress(OSError, ValueError):  # nothing has come, or the stream was closed, which must not end a run
                text = decoder.decode(os.read(reader, _PIPE_BYTES))
                # Past this process's filters on the stream: the ranks have logged the text and hidden its secrets.
                getattr(type(stream), "write", lambda proxy, text: proxy.write(text))(stream, text)
                stream.flush()


@contextmanager
def relayed() -> Iterator[Output]:
    output = Output()
    try:
        yield output
    finally:
        output.relay()
        for descriptor in {*output.pipes, *output.descriptors} - {1, 2}:
            os.close(descriptor)


def _descriptor(stream: TextIO) -> int | None:
    try:
        return stream.fileno()
    except (OSError, ValueError, AttributeError):
        return None
