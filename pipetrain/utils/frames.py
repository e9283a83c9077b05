"""Gives Python's frames one large piece of memory.

CPython keeps them in chunks of 16 KiB. A loop whose calls straddle the end of a chunk maps and unmaps the next one each
time, which makes those calls many times slower. Capture's calls are deep enough to cross several ends.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def with_room(function: Callable[..., T], *args: Any) -> T:
    return function(*args)


# Its frame is just over half of a 1 MiB chunk, whose rest is left for the frames that follow.
with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 16)
