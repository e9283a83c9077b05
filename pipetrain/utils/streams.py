"""Standard streams whose reader may go away."""

import os
from typing import Any


def outlive_reader(stream: Any) -> None:
    """Discards the output once its pipe breaks. Ctrl-C ends `tee` at once, while the run still has to save."""
    raw = getattr(stream.buffer, "raw", stream.buffer)  # below the stream, which loggers and progress bars hold on to

    def write(data: bytes) -> int:
        try:
            return type(raw).write(raw, data)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), raw.fileno())
            return len(data)

    raw.write = write
