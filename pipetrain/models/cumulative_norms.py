"""Lets a batch norm with `momentum=None` be captured. torch reads its counter as a Python number."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from pipetrain.utils import torch_private

_STATISTICS = ("running_mean", "running_var")


@contextmanager
def averaged_by_ops(module: nn.Module) -> Iterator[None]:
    """Within it such a layer yields only the microbatch's own statistics, and ops add them to the averages."""
    averages: dict[nn.Module, list[torch.Tensor]] = {}

    def before(norm: Any, _: Any) -> None:
        if norm.training:
            averages[norm], norm.momentum = [getattr(norm, name) for name in _STATISTICS], 1.0
            for name, average in zip(_STATISTICS, averages[norm]):
                setattr(norm, name, average.clone())

    def after(norm: Any, *_: Any) -> None:
        for name, average in zip(_STATISTICS, averages.pop(norm, ())):
            share = norm.num_batches_tracked.clamp(min=1).to(average.dtype).reciprocal()
            setattr(norm, name, average.copy_(average.lerp(getattr(norm, name), share)))
        norm.momentum = None

    with ExitStack() as stack:
        for member in module.modules():
            is_norm = isinstance(member, torch_private.BatchNorm)
            if is_norm and member.momentum is None and member.track_running_stats:
                stack.enter_context(member.register_forward_pre_hook(before))
                stack.enter_context(member.register_forward_hook(after, prepend=True, always_call=True))
        yield
