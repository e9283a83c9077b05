"""The quickest way to call an op from Python. Tensor's own methods save microseconds, which count in small models."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.ir.nodes import value
from pipetrain.utils.torch_private import fast_call

aten = torch.ops.aten

_SAME_CALL = (
    "reshape.default t.default transpose.int permute.default unsqueeze.default expand.default clone.default "
    "mm.default bmm.default addmm.default addmm_.default baddbmm.default sum.dim_IntList mean.dim amax.default "
    "neg.default rsqrt.default tanh.default pow.Tensor_Scalar "
    "add.Tensor add_.Tensor sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar"
)
_METHODS = {operator.attrgetter(op)(aten): getattr(torch.Tensor, op.partition(".")[0]) for op in _SAME_CALL.split()}
_CASTS = {torch.float32: torch.Tensor.float, torch.bfloat16: torch.Tensor.bfloat16, torch.float16: torch.Tensor.half}


class OpCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def quickest_call(node: Any) -> OpCall:
    target, args, kwargs = node.target, node.args, node.kwargs
    if target is aten.cat.default:
        return OpCall(torch.cat, args, kwargs)
    if target is aten.reshape.default and args[1]:
        return OpCall(torch.Tensor.reshape, (args[0], *args[1]), {})
    if target is aten._to_copy.default and _only_casts(node):
        return OpCall(_CASTS[value(node).dtype], args, {})
    if target in _METHODS and isinstance(args[0], Node):
        return OpCall(_METHODS[target], args, kwargs)
    return OpCall(fast_call(target), args, kwargs)


def _only_casts(node: Node) -> bool:
    """To another dtype, so that the method too returns new memory."""
    before, after = value(node.args[0]), value(node)
    stays = (before.device, before.layout) == (after.device, after.layout)
    is_plain = node.kwargs.keys() <= {"dtype", "layout", "device"}
    return stays and is_plain and after.dtype in _CASTS and after.dtype != before.dtype
