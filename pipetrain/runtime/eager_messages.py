"""Packs a message between eager stages into one buffer: the header's length, the header as JSON, and the tensors."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pipetrain.eager.stage_call import Message
from pipetrain.runtime.messages import ALIGNMENT, round_up
from pipetrain.utils import torch_private

_LENGTH_BYTES = 8


def pack(message: Message, device: torch.device) -> Tensor:
    forms = [(tensor.shape, str(tensor.dtype).removeprefix("torch.")) for tensor in message.tensors]
    text = json.dumps((forms, message.header), separators=(",", ":")).encode()
    head = bytearray(len(text).to_bytes(_LENGTH_BYTES) + text)
    size = sum(round_up(part, ALIGNMENT) for part in (len(head), *(tensor.nbytes for tensor in message.tensors)))
    buffer = torch.empty(size, dtype=torch.uint8, device=device)
    buffer[: len(head)].copy_(torch.frombuffer(head, dtype=torch.uint8))
    for view, tensor in zip(_views(buffer, len(head), forms), message.tensors):
        view.copy_(tensor)
    return buffer


def unpack(buffer: Tensor) -> Message:
    end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES].cpu().numpy().tobytes())
    forms, header = json.loads(buffer[_LENGTH_BYTES:end].cpu().numpy().tobytes())
    return Message(header, list(_views(buffer, end, forms)))


def device_of(edge: GradientEdge) -> torch.device:
    return torch_private.device_of_output(edge.node, edge.output_nr)


def _views(buffer: Tensor, end: int, forms: Sequence[Any]) -> Iterator[Tensor]:
    for shape, name in forms:
        dtype, start = getattr(torch, name), round_up(end, ALIGNMENT)
        end = start + math.prod(shape) * dtype.itemsize
        yield buffer[start:end].view(dtype).view(tuple(shape))
