"""Tracebacks that begin in the user's code."""

import re
import sysconfig
from itertools import dropwhile
from pathlib import Path
from traceback import FrameSummary, StackSummary, TracebackException, extract_tb

from pipetrain.utils import bundled
from pipetrain.utils.errors import RunError

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OP_ORIGIN = re.compile(r"  # (?P<module>[^,]+), (?P<file>.+):(?P<line>\d+)$")  # as codegen/codegen.py writes it


class LoadingError(RunError):
    """A dataset or collate function raised, or its process died. The message holds any traceback, as text."""


def format_traceback(error: BaseException) -> str:
    """From the line that made the failing op, else from the first frame in the user's code, else whole."""
    report = TracebackException.from_exception(error)
    from_users = list(dropwhile(lambda at: not _is_users(at), report.stack))
    report.stack[:] = _from_op(report.stack) or from_users or report.stack
    return "".join(report.format()).rstrip()


def message_of(error: Exception) -> str:
    """A refusal's text and, if an exception in the user's code caused it, their frames."""
    raised = error.__cause__.__traceback__ if error.__cause__ else None
    frames = [frame for frame in extract_tb(raised) if _is_users(frame)]
    if not frames or frames[-1].filename in str(error):
        return str(error)
    return f"{error}\n\nIn your code:\n{''.join(StackSummary.from_list(frames).format()).rstrip()}"


def _from_op(frames: StackSummary) -> list[FrameSummary]:
    """A job runs a generated program, so the model's line is not on the stack, but in a comment on the op."""
    for index, frame in enumerate(frames):
        if frame.filename.startswith("<") and (origin := _OP_ORIGIN.search(frame.line or "")):
            return [FrameSummary(origin["file"], int(origin["line"]), origin["module"]), *frames[index:]]
    return []


def _is_users(frame: FrameSummary) -> bool:
    path = Path(frame.filename)
    if path.is_relative_to(bundled.RECIPES):
        return True
    is_installed = path.is_relative_to(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or path.is_relative_to(bundled.PACKAGE) or frame.filename.startswith("<"))
