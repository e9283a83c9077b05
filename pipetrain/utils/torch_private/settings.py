"""The global state of torch that changes what a call does."""

from typing import Any

import torch

_BACKEND_FLAGS = (
    *(torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled, torch._C._get_math_sdp_enabled),
    *(torch._C._get_cudnn_sdp_enabled, torch._C._get_cudnn_enabled),
    *(torch._C._get_mkldnn_enabled, torch._C._get_deterministic_algorithms),
    torch._C._get_math_sdp_allow_fp16_bf16_reduction,
)


def backend_flags() -> tuple[Any, ...]:
    """The settings by which torch chooses among kernels and decompositions."""
    return *(getter() for getter in _BACKEND_FLAGS), *torch._C._get_sdp_priority_order()


def pack_hook() -> Any:
    """The one of `saved_tensors_hooks` that is in force, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def global_hooks() -> tuple[Any, ...]:
    """What acts on every module or op: hooks, modes, and Python kernels in place of composite ops or their backward."""
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    tables = vars(torch.nn.modules.module).items()
    hooks = [tuple(at.values()) for name, at in tables if name.startswith(("_global_forward", "_global_backward"))]
    kernels = [name for name in torch.library._impls if name.startswith("aten/") and not name.endswith("/Meta")]
    attention = torch.ops.aten.scaled_dot_product_attention.default.py_kernels.get(torch._C.DispatchKey.AutogradCPU)
    saving = torch._C._autograd._top_saved_tensors_default_hooks(False)
    modes = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
    return *hooks, sorted(kernels), attention, saving, *modes
