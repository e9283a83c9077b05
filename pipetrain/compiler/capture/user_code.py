"""Finds what a graph would freeze silently: kept tensors and Python randomness. Names the user's line."""

import functools
import linecache
import random
import sys
import sysconfig
import traceback
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy
import sympy
import torch
from torch import nn
from torch.fx import Node

from pipetrain.ir.graph import ancestors
from pipetrain.ir.nodes import Source, is_random, op_name, source, storage_owner
from pipetrain.utils.bundled import PACKAGE
from pipetrain.utils.torch_private import DisableTorchFunction, FunctionalTensor, disable_current_modes

_LIBRARIES = (
    *(f"{library.__path__[0]}/" for library in (torch, sympy, numpy)),
    f"{PACKAGE}/",
    "<",
)
_RECIPES = str(PACKAGE / "recipes")
NOWHERE = "The model"  # stands for a line that was not found
GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)


@functools.cache
def is_users(filename: str) -> bool:
    is_standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (is_standard or filename.startswith(_LIBRARIES)) or filename.startswith(_RECIPES)


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return is_users(file) if file else kind.__module__ not in sys.stdlib_module_names


def place(filename: str, line: int | None) -> str:
    return f"{filename}:{line} (`{linecache.getline(filename, line or 0).strip()}`)"


def current_place() -> str:
    filename, _, line = current_line().rpartition(":")
    return place(filename, int(line)) if filename else NOWHERE


def current_line() -> str:
    for frame, line in traceback.walk_stack(None):
        if is_users(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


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


def random_state(own: Iterable[Any]) -> Callable[[], Any]:
    """An observer of every generator that a graph cannot hold. Fake tensors never advance torch's own."""

    def state(generator: Any) -> Any:
        if isinstance(generator, numpy.random.Generator):
            return repr(generator.bit_generator.state)
        if hasattr(generator, "getstate"):
            return generator.getstate()
        return [part.tobytes() if isinstance(part, numpy.ndarray) else part for part in generator.get_state()]

    def observe() -> Any:
        with disable_current_modes(), DisableTorchFunction():
            return [*map(state, (random, numpy.random, *own)), torch.get_rng_state().numpy().tobytes()]

    return observe


def traced_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers and plain attributes that hold a tensor of the trace."""
    return {
        f"{prefix}.{name}".lstrip("."): item
        for prefix, member in module.named_modules()
        for name, item in (vars(member) | member._buffers).items()
        if isinstance(item, FunctionalTensor)
    }


def reuses_changing_value(results: Iterable[Node], earlier: Container[Node], changing: Container[Node]) -> bool:
    """Whether a call reads what an `earlier` one worked out from random numbers or from `changing` inputs."""
    own = [node for node in ancestors(results) if node not in earlier]
    waiting = [item for node in own for item in node.all_input_nodes if item in earlier and not source(item)]
    # A view of a parameter or buffer follows it as it changes.
    waiting = [item for item in waiting if source(storage_owner(item)) not in (Source.PARAMETER, Source.BUFFER)]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if node in changing or is_random(node):
            return True
        if not (op_name(node).startswith("new_") or op_name(node).endswith("_like")):  # these read no values
            waiting += set(node.all_input_nodes) - seen
            seen.update(node.all_input_nodes)
    return False
