"""What an op's name and arguments tell before it runs: what it may write to, and whether it can run a second time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from pipetrain.eager.ops import Function, WholeCall, storage_of, tensors_in

_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
_IN_PLACE |= {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__setitem__"}
_OF_AUTOGRAD = {"grad", "backward", "requires_grad_", "detach_", "grad.__get__", "_grad.__get__", "_base.__get__"}
# Each hands out a tensor's memory, or writes to it without saying so.
_UNSEEN_WRITES = {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__.__get__", "data_ptr", "storage"}
_UNSEEN_WRITES |= {"untyped_storage", "data.__set__", "real.__set__", "imag.__set__", "fused_moving_avg_obs_fake_quant"}
_RNNS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # cuDNN has a dropout state of its own
_CONSTANTS = (type(None), type(...), int, float, complex, str, range, numpy.generic)
_CONSTANTS_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)


def written_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that the op says it changes."""
    name = name.partition(".")[0]  # without an ATen op's overload
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE or kwargs.get("inplace")
    if is_in_place and name not in _OF_AUTOGRAD:
        return tensors_in(args[:1] or kwargs.values())
    return tensors_in((kwargs["out"],)) if "out" in kwargs else []


def may_write_to_all(name: str, function: Function) -> bool:
    """True of any code but torch's own, such as a custom autograd function."""
    module = getattr(function, "__module__", None) or "torch"
    is_foreign = module.startswith(("torch._ops", "torch.ops", "torch.distributed")) and not module.endswith(".aten")
    return type(function) is WholeCall or is_foreign or module.partition(".")[0] != "torch" or name in _UNSEEN_WRITES


def is_norm(name: str) -> bool:
    """Such an op updates its statistics without raising their version."""
    return "batch_norm" in name or "instance_norm" in name


def is_repeatable(name: str, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether one of torch's own ops depends only on its tensors' values and on the global generators."""
    if name in _OF_AUTOGRAD or torch.is_inference_mode_enabled() or (name in _RNNS and tensors[0].is_cuda):
        return False
    return _are_plain(args) and _are_plain(kwargs.values())


def _are_plain(items: Iterable[Any]) -> bool:
    for item in items:
        if isinstance(item, Tensor):
            is_plain = storage_of(item) and item.layout is torch.strided and not (item.is_nested or item.is_quantized)
        elif isinstance(item, list | tuple):
            is_plain = _are_plain(item)
        elif type(item) is slice:
            is_plain = not tensors_in((item,))
        else:
            is_plain = isinstance(item, _CONSTANTS + _CONSTANTS_OF_TORCH)
        if not is_plain:
            return False
    return True
