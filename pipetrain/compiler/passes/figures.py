"""Adds the loss weight, and the sinks that sum the loss and other figures over a step."""

import torch
from torch.fx import Node

from pipetrain.compiler.passes.loss_weight import find_weight
from pipetrain.compiler.passes.metrics import add_metrics
from pipetrain.compiler.passes.norm_statistics import find_statistics
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import Source
from pipetrain.ir.program import Program

aten = torch.ops.aten


def add_figures(
    step: StepGraph, figures: dict[str, Node], samples: int, *, weigh: bool, training: bool
) -> tuple[Program | None, bool]:
    """Returns the program that weighs a batch, if it needs one, and whether the true weight only comes later."""
    step.statistics = find_statistics(step)  # before the passes, while the ops are still torch's own
    program, late = find_weight(step, figures["loss"], samples) if weigh else (None, None)
    if late is not None:
        _apply_late_weight(step, figures["loss"], late)
    add_metrics(step, figures, late, samples, training)
    return program, late is not None


def _apply_late_weight(step: StepGraph, loss: Node, weight: Node) -> None:
    """Scales the backward pass by the weight as it comes; the update divides by the sum."""
    seed = step.inputs[Source.SCALAR.key("seed")]
    if seed.users:  # evaluation has no backward pass
        first = next(node for node in step.ops() if origin(node).backward)
        with step.before(first):
            weighted = step.add(aten.mul.Tensor, seed, weight)
        weighted.meta["origin"] = origin(loss)._replace(backward=True)
        seed.replace_all_uses_with(weighted, lambda user: user is not weighted)
