"""Tells the user's code from that of libraries, and finds the user's line for an error message."""

import functools
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy
import sympy
import torch

from pipetrain.utils.bundled import PACKAGE

_LIBRARIES = (*(f"{library.__path__[0]}/" for library in (torch, sympy, numpy)), f"{PACKAGE}/", "<")
_RECIPES = str(PACKAGE / "recipes")
NOWHERE = "The model"  # stands for a line that was not found


@functools.cache
def is_users(filename: str) -> bool:
    is_standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (is_standard or filename.startswith(_LIBRARIES)) or filename.startswith(_RECIPES)


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return is_users(file) if file else kind.__module__ not in sys.stdlib_module_names


def place(filename: str, line: int | None) -> str:
    return f"{filename}:{line} (`{linecache.getline(filename, line or 0).strip()}`)"


def place_of(line: str) -> str:
    """For what `current_line` gave."""
    filename, _, number = line.rpartition(":")
    return place(filename, int(number)) if filename else NOWHERE


def current_place() -> str:
    return place_of(current_line())


def current_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def current_constants() -> tuple[float, ...]:
    """The sizes of the floats that are written in the user's function that is running."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None) if is_users(frame.f_code.co_filename))
    return tuple(abs(at) for at in getattr(next(codes, None), "co_consts", ()) if type(at) is float)


def failing_line(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return place(frames[-1].filename, frames[-1].lineno) if frames else NOWHERE


def changing_line(call: Callable[[], Any], observe: Callable[[], Any]) -> str:
    """Runs `call` line by line, to find the user's line after which `observe` gives something new."""
    before = observe()
    last: list[Any] = []
    found: list[str] = []

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if found or not is_users(frame.f_code.co_filename):
            return None
        if last and observe() != before:
            found.append(place(*last))
        elif event == "line":
            last[:] = frame.f_code.co_filename, frame.f_lineno
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(Exception):  # only the place matters; the caller is about to refuse
            call()
    finally:
        sys.settrace(previous)
    return found[0] if found else NOWHERE
