"""Keeps torch from slowing or breaking the start of ranks."""

import os
from collections.abc import Callable
from functools import cache, partial

import torch


def count_gpus_without_cuda() -> None:
    """Keeps this process able to fork, whichever library asks it about GPUs.

    Where NVML cannot count them, as with MIG, torch asks CUDA and so initialises it. A child process now does that.
    """

    def count(by_library: Callable[[], int]) -> int:
        found = by_library()
        return found if found >= 0 else _count_in_child(os.environ.get("CUDA_VISIBLE_DEVICES"))

    for name in ("_device_count_nvml", "_device_count_amdsmi"):
        setattr(torch.cuda, name, partial(count, getattr(torch.cuda, name)))


@cache
def _count_in_child(_visible: str | None) -> int:
    if not (child := os.fork()):
        found = 0
        try:
            found = torch._C._cuda_getDeviceCount()
        finally:
            os._exit(found)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def skip_elastic_name_lookups() -> None:
    """Elastic asks DNS for this machine's name for each event that it then discards, and DNS may take seconds."""
    from torch.distributed.elastic.agent.server import api

    api._get_fq_hostname = str
