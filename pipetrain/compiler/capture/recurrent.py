"""Keeps each layer of an RNN, LSTM or GRU as one op.

torch would trace a run of ops for every time step, and so a graph for every length. Its fused kernels keep state for
backward in a form that differs by device and that has no known size, so backward runs the layer again instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def by_layers(
    function: Any,
    sequence: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """What `function` returns for the same arguments. It computes in the weights' dtype, also under autocast."""
    dtype, count, finals = weights[0].dtype, len(weights) // layers, []
    states = [part.to(dtype).chunk(layers) for part in ([state] if isinstance(state, Tensor) else state)]
    sequence = sequence.to(dtype).transpose(0, int(batch_first))
    for index, first in enumerate(zip(*states)):
        sequence = functional.dropout(sequence, dropout, training) if index else sequence
        tensors = [sequence, *first, *weights[index * count : (index + 1) * count]]
        sequence, *final = _layer(tensors, function.__name__, has_biases, bidirectional)
        finals.append(final)
    return sequence.transpose(0, int(batch_first)), *map(torch.cat, zip(*finals))


def _states(tensors: list[Tensor], kind: str) -> list[Tensor]:
    return tensors[1 : 3 if kind == "lstm" else 2]


def _call(tensors: list[Tensor], kind: str, has_biases: bool, bidirectional: bool) -> tuple[Tensor, ...]:
    states = [state.contiguous() for state in _states(tensors, kind)]
    settings = has_biases, 1, 0.0, torch.is_grad_enabled(), bidirectional, False
    weights = tensors[1 + len(states) :]
    return getattr(torch, kind)(tensors[0], states if kind == "lstm" else states[0], weights, *settings)


def _own(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An op's results may share no memory, and must lie as they did when traced."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


@torch.library.custom_op("pipetrain::recurrent", mutates_args=())
def _layer(tensors: list[Tensor], kind: str, has_biases: bool, bidirectional: bool) -> list[Tensor]:
    """`tensors` are the sequence, the first states and the weights."""
    with torch.no_grad():
        return _own(_call(tensors, kind, has_biases, bidirectional))


@torch.library.custom_op("pipetrain::recurrent_backward", mutates_args=())
def _layer_backward(
    tensors: list[Tensor], gradients: list[Tensor], kind: str, has_biases: bool, bidirectional: bool
) -> list[Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [tensor.clone().requires_grad_() for tensor in tensors]
        return _own(torch.autograd.grad(_call(inputs, kind, has_biases, bidirectional), inputs, _own(gradients)))


@_layer.register_fake
def _layer_shapes(tensors: list[Tensor], kind: str, *_: Any) -> list[Tensor]:
    states = _states(tensors, kind)
    shape = *tensors[0].shape[:2], states[0].shape[0] * states[0].shape[2]
    return [tensors[0].new_empty(shape), *(state.new_empty(state.shape) for state in states)]


@_layer_backward.register_fake
def _gradient_shapes(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, *ctx.settings = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    return _layer_backward(list(ctx.saved_tensors), gradients, *ctx.settings), None, None, None


_layer.register_autograd(_backward, setup_context=_save)
