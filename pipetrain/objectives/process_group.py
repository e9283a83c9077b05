"""Lets the model run as in a plain loop, where there is no process group."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def without_process_group() -> Iterator[None]:
    """Code written for DDP takes every rank for a replica, and would wait for other stages to join its collectives."""
    before, thread = dist.is_initialized, threading.get_ident()
    dist.is_initialized = lambda: threading.get_ident() != thread and before()
    try:
        yield
    finally:
        dist.is_initialized = before
