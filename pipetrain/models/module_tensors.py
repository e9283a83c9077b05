"""A module's tensors: their names, and which of them share memory."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.utils.torch_private import DisableTorchFunction


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, a tied one under its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def state_keys(module: nn.Module) -> dict[str, list[str]]:
    """For each of `named_tensors` that is saved, its `state_dict` keys; a tied tensor has several."""
    names = {id(tensor): name for name, tensor in named_tensors(module).items()}
    keys: dict[str, list[str]] = {}
    for key, value in module.state_dict(keep_vars=True).items():
        if id(value) in names:
            keys.setdefault(names[id(value)], []).append(key)
    # A state_dict hook may leave a parameter out, or put something computed in its place. It is still not lost.
    return keys | {name: [name] for name, _ in module.named_parameters() if name not in keys}


def overlapping(tensors: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """The names of two tensors that have a byte in common, at least one of which is trained."""
    with DisableTorchFunction():  # the recorder would take asking for an address as a wish to read the values
        dense = {name: t for name, t in tensors.items() if t.layout == torch.strided and t.numel() and t.data_ptr()}
        reaching: list[str] = []
        for name in sorted(dense, key=lambda name: dense[name].data_ptr()):
            tensor = dense[name]
            reaching = [other for other in reaching if _end(dense[other]) > tensor.data_ptr()]
            for other in reaching:
                if (tensor.requires_grad or dense[other].requires_grad) and _share_a_byte(dense[other], tensor):
                    return other, name
            reaching.append(name)
    return None


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _share_a_byte(first: Tensor, second: Tensor) -> bool:
    """Their ranges cross, but they may interleave, as two halves of a matrix's columns do."""
    marks = np.zeros(max(_end(first), _end(second)) - first.data_ptr(), dtype=bool)

    def bytes_of(tensor: Tensor) -> np.ndarray:
        shape, strides = (*tensor.shape, tensor.itemsize), (*(step * tensor.itemsize for step in tensor.stride()), 1)
        return np.lib.stride_tricks.as_strided(marks[tensor.data_ptr() - first.data_ptr() :], shape, strides)

    bytes_of(first)[...] = True
    return bool(bytes_of(second).any())
