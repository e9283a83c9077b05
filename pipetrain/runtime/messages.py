"""Packs the values that cross a cut into one buffer of bytes, keeping the layout that their readers were traced for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.codegen.codegen import shape_function
from pipetrain.ir.nodes import typical, value

ALIGNMENT = 64
_ROW_ALIGNMENT = 8  # elements, which the memory-efficient attention kernel demands of a mask


class MessageField(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    stored: list[int]  # the shape with 1 for each expanded dimension
    strides: list[int]
    start: int
    stop: int


class MessageFormat:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._examples = [value(node) for node in nodes]
        self._shapes = shape_function([example.shape for example in self._examples])
        self._last: tuple[Any, list[MessageField]] = None, []

    def _slots(self, sizes: dict[str, Any]) -> list[MessageField]:
        shapes = self._shapes(sizes)
        if shapes != self._last[0]:
            slots, end = [], 0
            for example, shape in zip(self._examples, shapes):
                traced = [typical(stride) for stride in example.stride()]
                stored = [size if stride else min(size, 1) for size, stride in zip(shape, traced)]
                strides, step = [0] * len(shape), 1
                for dimension in sorted(range(len(shape)), key=lambda at: (traced[at], -at)):
                    strides[dimension], step = step, step * max(stored[dimension], 1)
                    if dimension == len(shape) - 1 and _has_padded_rows(example):
                        step = round_up(step, _ROW_ALIGNMENT)
                start = round_up(end, ALIGNMENT)
                end = start + step * all(stored) * example.element_size()
                slots.append(MessageField(example.dtype, shape, stored, strides, start, end))
            self._last = shapes, slots
        return self._last[1]

    def size(self, sizes: dict[str, Any]) -> int:
        return self._slots(sizes)[-1].stop

    def pack(self, tensors: Sequence[torch.Tensor], sizes: dict[str, Any], device: torch.device) -> torch.Tensor:
        slots = self._slots(sizes)
        for tensor, slot in zip(tensors, slots):
            if (list(tensor.shape), tensor.dtype) != (slot.shape, slot.dtype):
                raise RuntimeError(f"An op gave {tensor.dtype}{list(tensor.shape)}, not {slot.dtype}{slot.shape}.")
        only, plain = tensors[0], not (tensors[0].is_conj() or tensors[0].is_neg())
        is_dense = len(slots) == 1 and slots[0].stop == math.prod(slots[0].stored) * only.element_size()
        if is_dense and plain and only.device == device and list(only.stride()) == slots[0].strides:
            return only.as_strided((math.prod(slots[0].stored),), (1,)).view(torch.uint8)
        buffer = torch.empty(slots[-1].stop, dtype=torch.uint8, device=device)
        for tensor, slot in zip(tensors, slots):
            _view(buffer, slot).copy_(tensor if slot.stored == slot.shape else tensor[tuple(map(slice, slot.stored))])
        return buffer

    def unpack(self, buffer: torch.Tensor, sizes: dict[str, Any]) -> list[torch.Tensor]:
        return [
            _view(buffer, slot).expand(slot.shape).to(example.device.type)
            for slot, example in zip(self._slots(sizes), self._examples)
        ]


def _has_padded_rows(example: torch.Tensor) -> bool:
    """As torch pads those of an attention mask, before it slices the padding off again."""
    *outer, inner = map(typical, example.stride())
    has_gaps = min(filter(None, outer), default=0) > typical(example.shape[-1])
    return inner == 1 and has_gaps and not any(stride % _ROW_ALIGNMENT for stride in outer)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _view(buffer: torch.Tensor, slot: MessageField) -> torch.Tensor:
    return buffer[slot.start : slot.stop].view(slot.dtype).as_strided(slot.stored, slot.strides)
