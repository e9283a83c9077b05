"""Finds the buffers that torch's batch and instance norms update, and how, so that replicas can merge them."""

import operator
from typing import Any

import torch
from torch.fx import Node

from pipetrain.ir.graph import StepGraph, ancestors, changed_buffers
from pipetrain.ir.nodes import argument, input_name, op_name
from pipetrain.ir.program import Statistic

aten = torch.ops.aten

_COUNTER = "num_batches_tracked"
_NORMS = ("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional")
# Instance norm repeats its statistics for each sample, updates them, and takes their mean.
_CARRYING = ("clone", "alias", "detach", "view", "_to_copy", "repeat", "mean")


def find_statistics(step: StepGraph) -> dict[str, Statistic]:
    found = {}
    for buffer in changed_buffers(step):
        (store,) = (user for user in buffer.users if user.target is aten.copy_.default)
        if statistic := _follow(store.args[1], buffer):
            found[input_name(buffer)] = statistic
    return found


def _follow(node: Any, buffer: Node) -> Statistic | None:
    """From a buffer's new value back to its old one. None if the model's own code changes it on the way."""
    decay, counter, is_updated = 1.0, None, False
    while node is not buffer:
        if node.target is aten.copy.default:
            node = node.args[1]
            continue
        if op_name(node) in _CARRYING:
            node = node.args[0]
            continue
        if node.target is aten.add.Tensor and node.args[1] == 1 and input_name(buffer).endswith(_COUNTER):
            node = node.args[0]
        elif updated := _updated(node):
            momentum, node = updated
            decay *= 1 - momentum
        elif node.target is aten.lerp.Tensor and _updated(node.args[1]) and (counter := _counter(node.args[2])):
            node = node.args[0]  # as `models.cumulative_norms` writes it
        else:
            return None
        is_updated = True
    return Statistic(decay, counter) if is_updated else None


def _updated(node: Any) -> tuple[float, Node] | None:
    """The momentum and the old value, if it is a norm's new running mean or variance: the last two results."""
    if node.target is not operator.getitem or op_name(norm := node.args[0]) not in _NORMS:
        return None
    name = {2: "running_mean", 1: "running_var"}.get(len(norm.meta["val"]) - node.args[1])
    momentum = argument(norm, "momentum")
    return (momentum, argument(norm, name)) if name and isinstance(momentum, int | float) else None


def _counter(share: Node) -> str | None:
    return next((name for name in map(input_name, ancestors([share])) if name.endswith(_COUNTER)), None)
