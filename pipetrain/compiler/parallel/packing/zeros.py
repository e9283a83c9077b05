"""Which backward ops pass a gradient of zero on as zero. Only then may a token without a gradient be left out."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.ir.nodes import argument, op_name

aten = torch.ops.aten

_OF_ALL = {
    *rules.RESHAPES,
    *rules.PERMUTATIONS,
    *rules.ops("_to_copy alias clone neg expand sum sum.dim_IntList mean.dim sign tanh relu cat stack"),
    *rules.ops("slice.Tensor select.int split.Tensor split_with_sizes unbind.int"),
}
_PRODUCTS = rules.ops("mul.Tensor mul.Scalar mm bmm")


def keeps_zeros(node: Any, gradients: Container[Node]) -> bool:
    """Whether its results are zero wherever those of its operands are that are among `gradients`."""
    name, marks = op_name(node), [isinstance(item, Node) and item in gradients for item in node.args]
    if node.target in _OF_ALL:
        return all(item in gradients for item in rules.operands(node))
    if node.target in _PRODUCTS or rules.is_grouped(node):
        return any(marks)
    if name in ("add", "sub"):
        return all(marks[:2])
    if node.target is aten.where.self:
        return all(is_gradient or is_zero(item) for is_gradient, item in zip(marks[1:], node.args[1:]))
    if name == "masked_fill":
        return marks[0] and is_zero(node.args[2])
    if node.target is aten.clamp.default:
        return marks[0] and (argument(node, "min") or 0) <= 0 <= (argument(node, "max") or 0)
    # Each of autograd's own kernels is linear in the gradient, which comes first.
    return (name == "div" or name.endswith(("_backward", "_backward_data"))) and marks[0] and not any(marks[1:])


def is_zero(item: Any) -> bool:
    if not isinstance(item, Node):
        return bool(item == 0)
    is_scalar = item.target is aten.scalar_tensor.default and is_zero(item.args[0])
    return is_scalar or op_name(item) in ("zeros", "zeros_like", "new_zeros")
