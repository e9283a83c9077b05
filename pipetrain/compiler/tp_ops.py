"""Adds to a graph the ops by which a tp rank finds its own part of a dimension, or meets the other ranks.

All ranks run one program, so a part's start is a tensor, and every part has the size of the first.
"""

from typing import Any

import torch
from torch.fx import Node

from pipetrain.distributed import collectives
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.mesh import REPLICATE
from pipetrain.ir.nodes import is_random, op_name, value

aten = torch.ops.aten

AXIS = "tp"
# In the `meta` of a log-softmax or its loss that is given only this rank's classes: how many there are in all.
DIVIDED_CLASSES = "divided_classes"
LOWEST_LOGIT = torch.finfo(torch.float32).min / 4  # a part of nothing but -inf would have no softmax


def labelled(node: Node, placement: object) -> Node:
    node.meta["placement"] = str(placement)
    return node


def collective(step: StepGraph, placement: object, target: Any, *args: Any) -> Node:
    node = labelled(step.add(target, *args), placement)
    node.meta["collective"] = op_name(node).replace("_", "-")
    return node


def all_reduce(step: StepGraph, term: Node) -> Node:
    return collective(step, REPLICATE, collectives.all_reduce, term, AXIS)


def all_gather(step: StepGraph, part: Node, dim: int, size: Any, tp: int) -> Node:
    """`size` is that of the whole dimension."""
    return collective(step, REPLICATE, collectives.all_gather, part, dim, size, AXIS, tp)


def log_sum(step: StepGraph, logs: Node, dim: int) -> Node:
    """As `logsumexp`, which cannot be traced where the number of rows depends on values."""
    largest = step.add(aten.amax.default, logs, [dim], True)
    shares = step.add(aten.exp.default, step.add(aten.sub.Tensor, logs, largest))
    return step.add(
        aten.add.Tensor, step.add(aten.log.default, step.add(aten.sum.dim_IntList, shares, [dim], True)), largest
    )


def own_start(step: StepGraph, part: Any) -> Node:
    return step.add(aten.mul.Tensor, labelled(step.add(collectives.own_index, AXIS, step.device), "local"), part)


def within_own(step: StepGraph, indices: Node, part: int) -> tuple[Node, Node]:
    """The indices as counted from this rank's first, and which of them lie outside its part."""
    own = step.add(aten.sub.Tensor, step.cast(indices, torch.int64), own_start(step, part))
    return own, outside(step, own, part)


def outside(step: StepGraph, indices: Node, size: int) -> Node:
    return step.add(aten.ne.Tensor, step.add(aten.clamp.default, indices, 0, size - 1), indices)


def is_padding(step: StepGraph, part: Any, whole: Any) -> Node:
    places = step.add(aten.add.Tensor, step.add(aten.arange.default, part, device=step.device), own_start(step, part))
    return step.add(aten.ge.Scalar, places, whole)


def fill_padding(step: StepGraph, item: Node, dim: int, whole: Any, filler: float = 0) -> Node:
    return fill_along(step, item, dim, is_padding(step, value(item).shape[dim], whole), filler)


def fill_along(step: StepGraph, item: Node, dim: int, mask: Node, filler: float = 0) -> Node:
    shape = [value(item).shape[dim], *[1] * (value(item).dim() - dim - 1)]
    return step.add(aten.masked_fill.Scalar, item, step.add(aten.reshape.default, mask, shape), filler)


def draw_own_numbers(node: Node) -> None:
    """For an op that now runs on a part."""
    if is_random(node) and not origin(node).backward:
        node.target, node.meta["own_randomness"] = collectives.OwnRandomness(node.target, AXIS), True
