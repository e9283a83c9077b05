"""Gives a CPU trace the attention kernels that a GPU would choose, for a plan that is made without one.

The CPU's flash kernel takes no dropout, no learned bias and no values of another width. In its place torch would trace
dense attention, whose time and memory grow with the square of the length.
"""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from pipetrain.utils.torch_private import traced_as

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default
_WIDEST_FLASH_HEAD = 256


def gpu_attention() -> AbstractContextManager[None]:
    """What is captured inside can be priced, but not run."""
    return traced_as(_ATTENTION, _attention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Flash if it can, then the memory-efficient kernel, then the dense one."""
    inputs, is_half = (query, key, value), query.element_size() == 2
    is_plain = all(tensor.dim() == 4 and tensor.shape[0] == query.shape[0] for tensor in inputs)
    if is_plain and (is_half or query.dtype == torch.float32):
        has_all_heads = query.shape[1] == key.shape[1] == value.shape[1]
        fits_flash = is_half and attn_mask is None and query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
        if fits_flash and (has_all_heads or enable_gqa) and (not is_causal or query.shape[2] == key.shape[2]):
            return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
        if has_all_heads and all(tensor.shape[-1] * tensor.element_size() % 16 == 0 for tensor in inputs):
            bias = (
                None
                if attn_mask is None
                else _aligned(_as_bias(attn_mask, query)).expand(*query.shape[:3], key.shape[2])
            )
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(*inputs, bias, torch.is_grad_enabled(), dropout_p, is_causal, scale=scale)[0]
    bias = None if attn_mask is None else _as_bias(attn_mask, query)
    dense = aten._scaled_dot_product_attention_math
    return dense(*inputs, bias, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _aligned(bias: Tensor) -> Tensor:
    """The memory-efficient kernel needs each row to begin at a multiple of 8 elements."""
    if bias.stride(-1) == 1 and all(stride % 8 == 0 for stride in bias.stride()[:-1]):
        return bias
    return torch.nn.functional.pad(bias, (0, 8 - bias.shape[-1] % 8))[..., : bias.shape[-1]]


def _as_bias(mask: Tensor, query: Tensor) -> Tensor:
    return torch.where(mask, 0.0, query.new_full((), -math.inf)) if mask.dtype == torch.bool else mask
