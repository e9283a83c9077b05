"""Computes a cross-entropy's gradient from the probabilities, without the one-hot tensor as large as the logits."""

import math
from typing import Any

import torch

from pipetrain.nodes import value
from pipetrain.planner.graph import StepGraph

aten = torch.ops.aten

_NONE, _MEAN = 0, 1


def fuse_cross_entropy(step: StepGraph) -> None:
    node: Any
    for node in list(step.find(aten._log_softmax_backward_data.default)):
        picking, log_probabilities, dim, dtype = node.args
        if picking.target is not aten.nll_loss_backward.default or len(picking.users) > 1:
            continue
        gradient, scores, target, class_weights, reduction, ignore_index, total_weight = picking.args
        is_plain = class_weights is None and value(scores).dim() == 2 and dim in (1, -1)
        if not is_plain or not dtype == value(scores).dtype == torch.float32 or value(target).dtype != torch.int64:
            continue
        with step.before(node):
            add = step.add
            target = add(aten.unsqueeze.default, target, 1)
            ignored = add(aten.eq.Scalar, target, ignore_index)
            if reduction == _MEAN:
                gradient = add(aten.div.Tensor, gradient, total_weight)
            elif reduction == _NONE:
                gradient = add(aten.unsqueeze.default, gradient, 1)
            rows = add(aten.expand.default, gradient, list(value(target).shape))
            rows = add(aten.masked_fill.Scalar, rows, ignored, 0)
            if step.device.type == "cpu":  # where exp2 is twice as fast as exp
                probabilities = add(aten.exp2.default, add(aten.mul.Scalar, log_probabilities, 1 / math.log(2)))
            else:
                probabilities = add(aten.exp.default, log_probabilities)
            spread = add(aten.mul.Tensor, probabilities, rows)
            target = add(aten.masked_fill.Scalar, target, ignored, 0)
            step.replace(node, add(aten.scatter_add.default, spread, 1, target, add(aten.neg.default, rows)))
