"""Notes what a capture reads from outside the process's objects: environment variables, files and other programs."""

import builtins
import io
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

from pipetrain.compiler.cache.conditions import is_users_module
from pipetrain.data.io.cache import digest
from pipetrain.utils.user_code import is_users

_FILE_FUNCTIONS = ((builtins, "open"), (io, "open"), *((os, at) for at in ("open", "stat", "listdir", "scandir")))
_MACHINERY = ("importlib", "linecache", "inspect")  # they read source files and packages' metadata


def variable_digest(name: str) -> str:
    """An entry must not give a secret away."""
    return digest(os.environ.get(name))


class OutsideReads:
    def __init__(self) -> None:
        self.variables: set[str] = set()
        self.other: str | None = None  # the first read that a later start could not check

    @contextmanager
    def noted(self) -> Iterator[None]:
        modules, environment = set(sys.modules), type(os.environ)
        outer = {frame for frame, _ in traceback.walk_stack(sys._getframe())}  # the job may itself be part of an import
        with ExitStack() as stack:

            def watch(owner: Any, name: str, note: Callable[..., None]) -> None:
                stack.enter_context(patch.object(owner, name, _noting(getattr(owner, name), note, outer)))

            watch(environment, "__getitem__", lambda _, name: self.variables.add(os.fsdecode(name)))
            watch(environment, "__iter__", lambda _: self._note("reads all environment variables"))
            watch(subprocess.Popen, "__init__", lambda *_, **__: self._note("starts a program"))
            for owner, name in _FILE_FUNCTIONS:
                watch(owner, name, self._note_file)
            yield
        for name in sorted(sys.modules.keys() - modules):
            if is_users_module(name) and getattr(sys.modules[name], "__dict__", {}).get("__file__"):
                self._note(f"imports {name}")

    def _note(self, what: str) -> None:
        self.other = self.other or f"the model {what} while it runs"

    def _note_file(self, *args: Any, **kwargs: Any) -> None:
        path = args[0] if args else kwargs.get("file", kwargs.get("path", "."))
        name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else str(path)
        if is_users(name) and not (name.endswith(".py") and "-packages" in name):
            self._note(f"looks at the file {name}")


def _noting(function: Callable[..., Any], note: Callable[..., None], outer: set[FrameType]) -> Callable[..., Any]:
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame not in outer)
        homes = (str(frame.f_globals.get("__name__")) for frame in frames)
        if threading.get_ident() == thread and not any(home.partition(".")[0] in _MACHINERY for home in homes):
            note(*args, **kwargs)
        return function(*args, **kwargs)

    return call
