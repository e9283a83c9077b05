"""Tells whether a call looks at a growing container, at the clock, or at random numbers outside torch's ops."""

import datetime
import os
import random
import secrets
import sys
import threading
import time
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import numpy
import torch

from pipetrain.data.seeding import global_states, set_global_states
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.models.python_state.snapshots import CONTAINERS
from pipetrain.utils import user_code
from pipetrain.utils.torch_private import DisableTorchFunction, disable_current_modes

_READS = ("__len__", "__iter__", "__reversed__", "__eq__", "__ne__", "copy", "keys", "values", "items", "popitem")
_READS_BY_PLACE = ("__getitem__", "__contains__", "count", "index", "pop", "popleft")  # not of a dict's entry by key
_CLOCKS = [name + unit for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
_DATES = ("now", "utcnow", "today")


def reporting(container: Any, lines: list[str]) -> Any:
    """A copy that can be added to, and that notes each line that reads it."""
    kind: Any = type(container)
    base: Any = next(base for base in CONTAINERS if issubclass(kind, base))

    def noting(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            lines.append(user_code.current_place())
            return getattr(kind, name)(self, *args, **kwargs)

        return method

    def joined(self: Any, other: Any) -> Any:
        return reporting(base.__add__(self, other), lines)

    names = _READS + _READS_BY_PLACE * (base in (list, tuple, deque))
    methods = {name: noting(name) for name in names if hasattr(kind, name)} | {"__hash__": kind.__hash__}
    spy: Any = type(kind.__name__, (kind,), methods | ({"__add__": joined} if hasattr(base, "__add__") else {}))
    items = list(base.items(container) if issubclass(base, dict) else base.__iter__(container))
    if base in (tuple, frozenset):
        return base.__new__(spy, items)
    copy = base.__new__(spy)
    base.__init__(copy, items, *([container.maxlen] if base is deque else []))
    vars(copy).update(getattr(container, "__dict__", {}))
    if hasattr(kind, "default_factory"):
        copy.default_factory = container.default_factory
    lines.clear()  # of our own reading
    return copy


def may_read_clock(state: PythonState) -> bool:
    return any(getattr(time, name) in state for name in _CLOCKS) or bool({*_CLOCKS, *_DATES} & state.code.live_names())


@contextmanager
def clocks_ahead(state: PythonState, seconds: int, lines: list[str]) -> Iterator[None]:
    """For the user's code alone, whose lines that read a clock are noted."""
    thread = threading.get_ident()

    def read(clock: Callable[..., Any], shift: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or not user_code.is_users(sys._getframe(1).f_code.co_filename):
            return clock(*args, **kwargs)
        lines.append(user_code.current_place())
        return clock(*args, **kwargs) + shift

    clocks = {name: partial(read, getattr(time, name), seconds * 10 ** (9 * name.endswith("_ns"))) for name in _CLOCKS}
    dates, shift = {}, datetime.timedelta(seconds=seconds)
    for kind in (datetime.datetime, datetime.date):
        ahead = {at: partial(read, getattr(kind, at), shift) for at in _DATES if hasattr(kind, at)}
        dates[kind.__name__] = type(kind.__name__, (kind,), {at: staticmethod(call) for at, call in ahead.items()})
    pairs: list[tuple[Any, Any]] = [(getattr(time, name), clock) for name, clock in clocks.items()]
    pairs += [(getattr(datetime, name), kind) for name, kind in dates.items()]
    pairs += [(datetime, types.SimpleNamespace(**vars(datetime) | dates))]
    with state.replaced(pairs), patch.multiple(time, **cast(Any, clocks)):
        yield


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


def random_restorer(own: Iterable[Any]) -> Callable[[], None]:
    """What puts those generators back as they are now."""
    states, steps = global_states(), list[Callable[[], None]]()
    for generator in own:
        if isinstance(generator, numpy.random.Generator):
            steps.append(partial(setattr, generator.bit_generator, "state", generator.bit_generator.state))
        elif hasattr(generator, "getstate"):
            steps.append(partial(generator.setstate, generator.getstate()))
        else:
            steps.append(partial(generator.set_state, generator.get_state()))

    def restore() -> None:
        with disable_current_modes(), DisableTorchFunction():
            set_global_states(states)
            for step in steps:
                step()

    return restore


@contextmanager
def entropy_noted(lines: list[str]) -> Iterator[None]:
    """Notes the user's lines that seed a new generator from the system, or draw from it."""
    thread, urandom, seed = threading.get_ident(), os.urandom, random.Random.seed
    drawing = random.__file__, secrets.__file__  # not what only needs a unique name, such as `tempfile`

    def note() -> None:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))][1:]
        caller = next((file for file in files if file not in drawing and "/numpy/" not in file), "<")
        is_import = any(file.startswith("<frozen importlib") for file in files)
        if threading.get_ident() == thread and user_code.is_users(caller) and not is_import:
            lines.append(user_code.current_place())

    def draw(size: int) -> bytes:
        note()
        return urandom(size)

    def seed_noted(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            note()
        seed(self, a, version)

    with patch("os.urandom", draw), patch("random._urandom", draw), patch.object(random.Random, "seed", seed_noted):
        yield
