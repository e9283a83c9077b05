"""Finds attention masks that only say "causal". Libraries build them while being traced, and the fastest kernels
take no mask. This runs during capture, because torch chooses the kernel from the arguments."""

from typing import Any

import torch
from torch.fx import Node

from pipetrain.ir.graph import StepGraph, evaluate, is_literal
from pipetrain.utils.torch_private import disable_current_modes


def is_causal_mask(step: StepGraph, mask: Node, queries: Any, keys: Any) -> bool:
    shape = mask.meta["val"].shape
    if not all(isinstance(size, int) for size in (queries, keys, *shape)) or tuple(shape[-2:]) != (queries, keys):
        return False
    if "is_causal" not in mask.meta:
        mask.meta["is_causal"] = is_literal(mask) and _holds_triangle(step, mask)
    return mask.meta["is_causal"]


def _holds_triangle(step: StepGraph, mask: Node) -> bool:
    with disable_current_modes():
        real = evaluate(step, mask)
        visible = torch.ones(real.shape[-2:], dtype=torch.bool, device=real.device).tril()
        if real.dtype == torch.bool:
            return bool((real == visible).all())
        return bool(torch.where(visible, real == 0, real <= torch.finfo(real.dtype).min).all())
