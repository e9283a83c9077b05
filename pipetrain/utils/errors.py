"""The failures that users see as a message rather than a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RefusedError(Exception):
    """The user's config, model or data cannot be used. Exit status 2."""


class NoGraph(RefusedError):
    """No graph can hold the model, though eager stages may. `cause` is one clause, and begins with the user's line."""

    def __init__(self, cause: str, advice: str = "", *, message: str | None = None) -> None:
        super().__init__(message or f"{cause}. {advice}")
        self.cause = cause
        self.spent: list[object] = []  # what the attempt has changed for good, such as an iterator of the model's


class NoCut(NoGraph):
    """A graph holds the model, but cannot be cut as the settings ask."""


class RunError(Exception):
    """A run that was accepted could not go on. Exit status 1."""


class Interrupted(Exception):
    """A signal ended the run. Exit status 128 + the signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Turns a failure in the user's code or files into a refusal that states `problem` and then the cause."""
    try:
        yield
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError(f"{problem}: {type(error).__name__}: {error}") from error


def disk_problem(error: BaseException) -> str | None:
    """A plain message for a disk that takes no more, which is no fault of the code that met it."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
        return f"Could not write {error.filename or 'a file'}: {error.strerror}."
    return None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, naming the nearest valid name; empty when there are none."""
    spellings = {each.casefold(): each for each in known}  # or BF16 would be as near to fp16 as to bf16
    nearest = difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=0.0)
    return f" Did you mean '{spellings[nearest[0]]}'?" if nearest else ""
