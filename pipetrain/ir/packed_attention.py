"""Attention over rows that lie end to end: the variable-length flash kernel on a GPU, and row by row on a CPU.

Tensors are [1, heads, tokens, width]. `starts` has each row's first token and then the total, and `offsets` is the
same on the device. A query sees `left` keys before it and `right` after it, where -1 is no limit.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SETTINGS = "Tensor offsets, int[] starts, int left, int right, float? scale"
_library = torch.library.Library("pipetrain", "FRAGMENT")
_library.define(f"packed_attention(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    "packed_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
FORWARD = torch.ops.pipetrain.packed_attention.default
BACKWARD = torch.ops.pipetrain.packed_attention_backward.default


def band(length: int, left: int, right: int) -> Tensor:
    """Which keys each query of one row sees."""
    visible = torch.ones(length, length, dtype=torch.bool)
    return visible.tril(length if right < 0 else right).triu(-length if left < 0 else -left)


def pairs(starts: Sequence[int], left: int, right: int) -> float:
    """About how many pairs of a query and a key see each other."""
    lengths = [stop - start for start, stop in itertools.pairwise(starts)]
    hidden = (max(0, length - 1 - side) ** 2 / 2 for length in lengths for side in (left, right) if side >= 0)
    return sum(length**2 for length in lengths) - sum(hidden)


def _empty(like: Tensor) -> Tensor:
    """With each token's heads side by side in memory, as the kernels give them and the next matmul reads them."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty(query), query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))


def _gradients(_: Tensor, *given: Any) -> tuple[Tensor, ...]:
    return tuple(map(_empty, given[:3]))


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _rows(starts: Sequence[int], left: int, right: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor | None]]:
    """Each with its mask, if being causal or not does not say all."""
    for start, stop in itertools.pairwise(starts):
        length = stop - start
        if 0 <= left < length - 1 or 0 < right < length - 1:
            bias = torch.zeros(length, length, dtype=dtype)
            yield slice(start, stop), bias.masked_fill_(~band(length, left, right), -math.inf)
        elif length:
            yield slice(start, stop), None


def by_rows(*arguments: Any) -> tuple[Tensor, ...]:
    return _each_row(aten._scaled_dot_product_flash_attention_for_cpu.default, _results(*arguments), *arguments)


def by_rows_backward(*arguments: Any) -> tuple[Tensor, ...]:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return _each_row(kernel, _gradients(*arguments), *arguments)


def _each_row(kernel: Any, results: tuple[Tensor, ...], *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, _, starts, left, right, scale = arguments
    tensors = list(map(_dense, tensors))
    for row, mask in _rows(starts, left, right, tensors[0].dtype):
        parts = kernel(*(tensor[:, :, row] for tensor in tensors), 0.0, right == 0, attn_mask=mask, scale=scale)
        for result, part in zip(results, parts):
            result[:, :, row] = part
    return results


# These call the two ops that torch.nn.attention.varlen calls. Its function leaves backward to autograd, and takes other
# arguments in each release.
def variable_length(*arguments: Any) -> tuple[Tensor, Tensor]:
    *tensors, offsets, starts, left, right, scale = arguments
    rows, window = _kernel_settings(offsets, starts, left, right)
    out, logsumexp, *_ = aten._flash_attention_forward(*map(_by_token, tensors), *rows, False, scale=scale, **window)
    return _by_head(out), logsumexp[None]


def variable_length_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, logsumexp, offsets, starts, left, right, scale = arguments
    rows, window = _kernel_settings(offsets, starts, left, right)
    unread = logsumexp.new_empty(2, dtype=torch.uint64), logsumexp.new_empty(0)  # dropout's state
    given = *map(_by_token, tensors), logsumexp[0].contiguous()
    return tuple(map(_by_head, aten._flash_attention_backward(*given, *rows, *unread, scale=scale, **window)))


def _kernel_settings(offsets: Tensor, starts: Sequence[int], left: int, right: int) -> tuple[Any, dict[str, int]]:
    longest = max(stop - start for start, stop in itertools.pairwise(starts))
    window = {"window_size_left": left, "window_size_right": right}
    return (offsets, offsets, longest, longest, 0.0, (left, right) == (-1, 0)), window


def _by_token(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1).contiguous()


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


for _op, _kernels in {
    FORWARD: (by_rows, variable_length, _results),
    BACKWARD: (by_rows_backward, variable_length_backward, _gradients),
}.items():
    for _device, _kernel in zip(("CPU", "CUDA", "Meta"), _kernels):
        _library.impl(_op, _kernel, _device)
