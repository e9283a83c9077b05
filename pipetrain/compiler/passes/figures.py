"""Adds the loss weight, and the sinks that sum the loss and other figures over a step."""

import torch
from torch.fx import Node

from pipetrain.compiler.passes.loss_terms import CROSS_ENTROPIES
from pipetrain.compiler.passes.loss_weight import find_weight
from pipetrain.compiler.passes.norm_statistics import find_statistics
from pipetrain.ir.graph import StepGraph, ancestors, origin, same_sizes
from pipetrain.ir.nodes import Source, argument, source, value
from pipetrain.ir.program import Program

aten = torch.ops.aten


def add_figures(
    step: StepGraph, figures: dict[str, Node], samples: int, *, weigh: bool, training: bool
) -> tuple[Program | None, bool]:
    """Returns the program that weighs a batch, if it needs one, and whether the true weight only comes later."""
    step.statistics = find_statistics(step)  # before the passes, while the ops are still torch's own
    behind_loss = ancestors([figures["loss"]])
    entropies = [node for node in step.find(*CROSS_ENTROPIES) if node in behind_loss]
    program, late = find_weight(step, figures["loss"], samples) if weigh else (None, None)
    if late is not None:
        _apply_late_weight(step, figures["loss"], late)
    share = step.input(Source.SCALAR, "share", step.empty((), torch.float64))
    for name, figure in figures.items():
        place = origin(_last_forward(step) if source(figure) else figure)
        if late is None:
            amount = step.append(place, aten.mul.Tensor, figure, share)
        else:
            place = max(place, origin(late), key=lambda at: at.position or 0)
            product = step.append(place, aten.mul.Tensor, figure, late)
            amount = step.add(aten.masked_fill.Scalar, product, step.add(aten.eq.Scalar, late, 0), 0)
        _add_total(step, name, amount)
    if not training and len(entropies) == 1:
        _add_accuracy(step, entropies[0], samples, share)
    return program, late is not None


def _last_forward(step: StepGraph) -> Node:
    return [node for node in step.ops() if not origin(node).backward][-1]


def _add_total(step: StepGraph, name: str, amount: Node) -> None:
    total = step.input(Source.TOTAL, name, step.empty((), torch.float64))
    step.append(origin(amount), aten.add_.Tensor, total, amount)


def _apply_late_weight(step: StepGraph, loss: Node, weight: Node) -> None:
    """Scales the backward pass by the weight as it comes; the update divides by the sum."""
    seed = step.inputs[Source.SCALAR.key("seed")]
    if seed.users:  # evaluation has no backward pass
        first = next(node for node in step.ops() if origin(node).backward)
        with step.before(first):
            weighted = step.add(aten.mul.Tensor, seed, weight)
        weighted.meta["origin"] = origin(loss)._replace(backward=True)
        seed.replace_all_uses_with(weighted, lambda user: user is not weighted)
    _add_total(step, "weight", weight)


def _add_accuracy(step: StepGraph, entropy: Node, samples: int, share: Node) -> None:
    """A classifier is a model whose cross-entropy has one target for each sample."""
    scores, target = entropy.args[:2]
    if same_sizes(value(target).shape, [samples]):
        predicted = step.append(origin(entropy), aten.argmax.default, scores, 1)
        counted = step.add(aten.ne.Scalar, target, argument(entropy, "ignore_index"))
        correct = step.add(aten.logical_and.default, step.add(aten.eq.Tensor, predicted, target), counted)
        _add_total(step, "correct", step.add(aten.sum.default, correct))
        _add_total(step, "counted", step.add(aten.sum.default, counted))
        total = step.input(Source.TOTAL, "classified", step.empty((), torch.float64))
        step.append(origin(entropy), aten.add_.Tensor, total, share)
