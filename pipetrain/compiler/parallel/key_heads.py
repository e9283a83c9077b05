"""Lets attention be divided by its query heads where the ranks do not divide its key and value heads."""

import math
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.parallel.rules import ATTENTION, RESHAPES
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import argument, symbols, value

aten = torch.ops.aten


def is_repeat(node: Any) -> bool:
    """Whether it is the reshape that ends a `repeat_interleave`, or a model's own form of one."""
    if node.target not in RESHAPES:
        return False
    copied = node.args[0].args[0] if node.args[0].target is aten.clone.default else node.args[0]
    return copied.target is aten.expand.default


def repeat_key_heads(step: StepGraph, tp: int) -> None:
    """Repeats them just often enough, for a kernel that would share each among its query heads by itself."""
    node: Any
    for node in list(step.find(*ATTENTION)):
        given = [argument(node, name) for name in ("query", "key", "value")]
        heads = [value(item).shape[1] for item in given]
        if value(given[0]).dim() != 4 or symbols(heads) or heads[0] % tp or not 1 < heads[1] == heads[2]:
            continue
        if (times := math.lcm(heads[1], tp) // heads[1]) == 1:
            continue
        first = 2 if origin(node).backward else 1
        with step.before(node):
            for place in (first, first + 1):
                node.update_arg(place, _repeated(step, node.args[place], times))
        step.retrace(node)
        for gradient in [user for user in node.users if origin(node).backward and user.args[1] in (1, 2)]:
            readers = list(gradient.users)
            samples, _, *rest = value(step.retrace(gradient)).shape
            with step.before(gradient.next, like=gradient):
                grouped = step.add(aten.reshape.default, gradient, [samples, heads[1], times, *rest])
                total = step.add(aten.sum.dim_IntList, grouped, [2])
            for reader in readers:
                reader.replace_input_with(gradient, total)


def _repeated(step: StepGraph, item: Node, times: int) -> Node:
    samples, heads, *rest = value(item).shape
    expanded = step.add(aten.expand.default, step.add(aten.unsqueeze.default, item, 2), [samples, heads, times, *rest])
    copied = step.add(aten.clone.default, expanded, memory_format=torch.contiguous_format)
    return step.add(aten.reshape.default, copied, [samples, heads * times, *rest])
