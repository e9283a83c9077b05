"""Finds the linear layer that made a model's logits, so that they can be made again a few rows at a time.

Nothing then reads the whole logits, and the planner drops the ops that made them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain.utils import torch_private

_RESHAPES = {"view", "reshape", "flatten", "contiguous"}
_ELEMENTWISE = {"float", "to", "mul", "rmul", "div", "truediv", "add", "tanh"}  # casts, scales, biases and soft caps


@dataclass(frozen=True)
class Head:
    hidden: Callable[[], Tensor]  # with the logits' leading dimensions
    logits: Callable[[Tensor], Tensor]  # from any rows of it
    read: tuple[tuple[Tensor, int], ...] = ()  # the tensors on the way, which must not have been changed since


class HeadFinder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._heads: dict[int, Head] = {}  # by the id of each tensor that follows from the latest linear layer

    def head_of(self, logits: Tensor) -> Head | None:
        head = self._heads.get(id(logits))
        return head if head and all(torch_private.version(at) == version for at, version in head.read) else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        head = None
        if function is functional.linear and args:
            self._heads.clear()
            head = Head(lambda: args[0], _again(function, args, kwargs), ((args[0], torch_private.version(args[0])),))
        elif args and id(args[0]) in self._heads and isinstance(result, Tensor):
            head = _followed(self._heads[id(args[0])], function, args, kwargs, result)
        if head:
            self._heads[id(result)] = replace(head, read=(*head.read, (result, torch_private.version(result))))
        return result


def _followed(head: Head, function: Any, args: Any, kwargs: Any, result: Tensor) -> Head | None:
    """None unless the op treats all rows alike, or only picks or rearranges them."""
    name, others = getattr(function, "__name__", "").replace("__", ""), (*args[1:], *(kwargs or {}).values())
    if name not in (*_RESHAPES, *_ELEMENTWISE, "getitem") or result.shape[-1:] != args[0].shape[-1:]:
        return None
    if name in _RESHAPES and result.dtype == args[0].dtype:
        return replace(head, hidden=lambda: head.hidden().reshape(*result.shape[:-1], -1))
    if name == "getitem" and _picks_rows(args[1], result.dim()):
        return replace(head, hidden=lambda: head.hidden()[args[1]])
    tensors = [other for other in others if isinstance(other, Tensor)]
    if name in _ELEMENTWISE and all(other.dim() <= 2 and other.shape[:-1] in ((), (1,)) for other in tensors):
        again = _again(function, args, kwargs)
        return replace(head, logits=lambda rows: again(head.logits(rows)))
    return None


def _picks_rows(key: Any, dimensions: int) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    if not all(part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    last = parts[-1]
    is_whole = last is Ellipsis or (last.start is None and last.stop is None and last.step is None)
    return is_whole or (len(parts) < dimensions and not any(part is Ellipsis for part in parts))


def _again(function: Any, args: Any, kwargs: Any) -> Callable[[Tensor], Tensor]:
    """The same call on another first argument. A module in amp.keep_fp32 runs without autocast."""
    device = args[0].device.type
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def call(rows: Tensor) -> Tensor:
        with torch.autocast(device, dtype, enabled, cache_enabled=False):
            return function(rows, *args[1:], **(kwargs or {}))

    return call
