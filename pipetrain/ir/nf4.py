"""A weight in NF4, as one tensor of bytes. bitsandbytes quantises and dequantises it.

The bytes are the 4-bit codes, then each block's scale. Nested scales are themselves quantised to 8 bits, and are
followed by their own fp32 scales and their mean.
"""

import functools
import logging
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.utils.errors import RefusedError

_NESTED_BLOCK = 256  # scales
_ALIGNMENT = 16  # bytes


class Nf4(NamedTuple):
    """The defaults are QLoRA's, and take 0.516 bytes for each element."""

    block: int = 64
    nested: bool = True
    transposed: bool = False  # the blocks run down the columns, which are this layer's inputs

    def sections(self, shape: Sequence[int]) -> list[slice]:
        elements = math.prod(shape)
        blocks = -(-elements // self.block)
        scales = [blocks, 4 * (-(-blocks // _NESTED_BLOCK) + 1)] if self.nested else [4 * blocks]
        sections, start = [], 0
        for size in (-(-elements // 2), *scales):
            sections.append(slice(start, start + size))
            start += size + -size % _ALIGNMENT
        return sections

    def size(self, shape: Sequence[int]) -> int:
        return self.sections(shape)[-1].stop


@functools.cache
def import_bitsandbytes() -> Any:
    """Hides `kernels` from it. On a CPU with bf16 it would download and run a hub kernel that only inference uses."""
    kernels, log = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], log.disabled = ModuleType("kernels"), True
    try:
        import bitsandbytes.functional
    except ImportError as error:
        raise RefusedError("NF4 weights need bitsandbytes: pip install 'pipetrain[nf4]'.") from error
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        log.disabled = False
    return bitsandbytes.functional


def quantize(weight: Tensor, form: Nf4) -> Tensor:
    settings = {"blocksize": form.block, "compress_statistics": form.nested, "quant_type": "nf4"}
    return pack(
        *import_bitsandbytes().quantize_4bit((weight.t() if form.transposed else weight).contiguous(), **settings)
    )


def pack(codes: Tensor, state: Any) -> Tensor:
    """`state` is bitsandbytes' `QuantState`."""
    parts, form = [codes, state.absmax if state.nested else state.absmax.float()], Nf4(state.blocksize, state.nested)
    if state.nested:
        is_usual = torch.allclose(state.state2.code, _scale_codes(codes.device), atol=0)  # each CPU rounds it its way
        if state.state2.blocksize != _NESTED_BLOCK or not is_usual:
            raise RefusedError("The model's NF4 scales are not quantised as bitsandbytes does it. Name another copy.")
        parts.append(torch.cat([state.state2.absmax.float(), state.offset.float().view(1)]))
    packed = codes.new_zeros(form.size(state.shape), dtype=torch.uint8)
    for section, part in zip(form.sections(state.shape), parts, strict=True):
        packed[section] = part.reshape(-1).view(torch.uint8)
    return packed


def dequantize_nf4(
    packed: Tensor,
    shape: Sequence[int],
    block: int,
    nested: bool,
    transposed: bool,
    dtype: torch.dtype,
    start: int,
    stop: int,
) -> Tensor:
    """The rows from `start` to `stop` of the weight."""
    if transposed:
        return dequantize_nf4(packed, shape[::-1], block, nested, False, dtype, 0, shape[1]).t()[start:stop]
    if type(packed) is not Tensor:  # being traced
        return packed.new_empty((stop - start, *shape[1:]), dtype=dtype)
    import_bitsandbytes()
    kernels, row = torch.ops.bitsandbytes, math.prod(shape[1:])
    codes, scales, *outer = (packed[section] for section in Nf4(block, nested).sections(shape))
    if nested:
        numbers, table = outer[0].view(torch.float32), _scale_codes(packed.device)
        scales = kernels.dequantize_blockwise(scales, numbers[:-1], table, _NESTED_BLOCK, torch.float32)
        scales += numbers[-1]
    # The kernel begins at a block, and is given rows of one block each, over which it spreads its threads.
    first, last = start * row // block, -(-stop * row // block)
    codes = codes[first * block // 2 : last * block // 2]
    if missing := (last - first) * block // 2 - len(codes):
        codes = torch.cat([codes, codes.new_zeros(missing)])
    scales = scales.view(torch.float32)[first:last]
    values = kernels.dequantize_4bit(codes, scales, block, "nf4", (last - first, block), dtype)
    return values.view(-1)[start * row - first * block :][: (stop - start) * row].view(stop - start, *shape[1:])


dequantize_nf4.opaque = True  # type: ignore[attr-defined]


@functools.cache
def _scale_codes(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return import_bitsandbytes().create_dynamic_map().to(device)
