"""The outputs of a reentrant `torch.utils.checkpoint` call, for a function that has run once, with autograd."""

from typing import Any

import torch


def with_own_outputs(result: Any) -> Any:
    """Only a tensor, or one directly in a tuple, is an output that has a gradient."""
    outputs = list(result) if isinstance(result, tuple) else [result]
    places = [at for at, item in enumerate(outputs) if isinstance(item, torch.Tensor) and item.requires_grad]
    for place, output in zip(places, _Outputs.apply(*(outputs[at] for at in places)) if places else ()):
        outputs[place] = output
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


class _Outputs(torch.autograd.Function):
    """An output that nothing uses gets a gradient of zeros."""

    @staticmethod
    def forward(_: Any, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients
