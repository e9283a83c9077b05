"""Splits a convolution's backward op in two, so that its weight's gradient can wait for a `backward_weight` job."""

import torch

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import argument

aten = torch.ops.aten


@register_pass("split_convolutions", order=400, required=True)
def split_convolutions(step: StepGraph, context: PlanContext) -> None:
    for node in list(step.find(aten.convolution_backward.default)):
        if {user.args[1] == 0 for user in node.users} != {True, False}:
            continue
        _, weight, bias = argument(node, "output_mask")
        with step.before(node):
            for_input = step.add(node.target, *node.args[:-1], [True, False, False])
            for_weights = step.add(node.target, *node.args[:-1], [False, weight, bias])
        for user in list(node.users):
            user.update_arg(0, for_input if user.args[1] == 0 else for_weights)
