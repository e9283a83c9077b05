"""Keeps Python's cycle collector from walking a large graph again and again while it is being built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 500_000  # between two collections; tens of megabytes


@contextmanager
def collected_seldom() -> Iterator[None]:
    youngest, *older = gc.get_threshold()
    gc.set_threshold(youngest and max(youngest, _ALLOCATIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)
