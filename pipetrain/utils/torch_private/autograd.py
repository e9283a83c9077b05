"""What autograd knows of a tensor, and of the pass that is running."""

import traceback
from typing import Any

import torch


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place, of the tensor or of a view of it."""
    return tensor._version


def version_if_any(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def has_post_accumulate_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def hooks_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(
        tuple((hooks or {}).values()) for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    )


def running_with_backward_hook() -> str | None:
    """The class of a module whose call is under way, and whose backward hook waits for its inputs' gradients."""
    for frame, _ in traceback.walk_stack(None):
        is_call = frame.f_globals is vars(torch.nn.modules.module)
        hook = frame.f_locals.get("bw_hook") if is_call else None
        if hook and hook.user_hooks and hook.input_tensors_index:
            return type(hook.module).__name__
    return None


def device_of_output(node: Any, number: int) -> torch.device:
    return node._input_metadata[number].device


def autograd_sequence(node: Any) -> int:
    return node._sequence_nr()


def running_autograd_sequence() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else autograd_sequence(node)


def is_storing_gradient() -> bool:
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def in_autograd_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running, which turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled()
