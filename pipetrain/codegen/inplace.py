"""Finds the ops that can write their result over an operand that nothing needs any more.

That saves an allocation, and the memory is still in the cache.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from pipetrain.codegen.op_calls import OpCall
from pipetrain.ir.nodes import expression, is_view, storage_owner, value
from pipetrain.ir.program import Program

aten = torch.ops.aten

_OVERWRITING = {
    operator.attrgetter(op)(aten): getattr(torch.Tensor, op.partition(".")[0] + "_")
    for op in [
        *("add.Tensor", "sub.Tensor", "mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar"),
        *("neg.default", "exp.default", "tanh.default", "rsqrt.default", "relu.default", "scatter_add.default"),
    ]
}
# Their results are always new memory.
_FRESH = {
    *_OVERWRITING,
    *(op.default for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.cat, aten._to_copy)),
}


def overwrites(program: Program) -> dict[Node, OpCall]:
    """For each such op, its in-place form."""
    if (found := vars(program).get("overwrites")) is None:  # the plan's memory asks several times, and then codegen
        vars(program)["overwrites"] = found = _overwrites(program)
    return found


def _overwrites(program: Program) -> dict[Node, OpCall]:
    last_use: dict[Node, Node | None] = {}
    for node in program.nodes:
        last_use.update({storage_owner(item): node for item in node.all_input_nodes})
    # Only ATen's ops declare whether their result is a view.
    foreign = (at for at in program.nodes if getattr(at.target, "namespace", None) != "aten" and not is_view(at))
    shared = [item for node in foreign if not getattr(node.target, "opaque", False) for item in node.all_input_nodes]
    last_use.update({storage_owner(item): None for item in (*program.keeps, *program.sends, *shared)})
    own, found = set(program.nodes), {}
    for node in program.nodes:
        if node.target not in _OVERWRITING:
            continue
        commutes = node.target in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs
        for arguments in (node.args, node.args[::-1]) if commutes else (node.args,):
            first = arguments[0]
            if not isinstance(first, Node) or not _are_alike(value(first), value(node)) or _may_overlap(first):
                continue
            owner = storage_owner(first)
            is_fresh = owner in own and owner.target in _FRESH and last_use[owner] is node
            if is_fresh and not any(isinstance(item, Node) and storage_owner(item) is owner for item in arguments[1:]):
                found[node] = OpCall(_OVERWRITING[node.target], arguments, node.kwargs)
                break
    return found


def _may_overlap(node: Node) -> bool:
    """A pass may have put an expanded tensor under a view that was traced as dense."""
    return is_view(node) and (node.target is aten.expand.default or _may_overlap(node.all_input_nodes[0]))


def _are_alike(first: Any, second: Any) -> bool:
    return first is second or _layout(first) == _layout(second)


def _layout(example: torch.Tensor) -> tuple[Any, ...]:
    return example.dtype, example.device, *map(expression, (*example.shape, *example.stride()))
