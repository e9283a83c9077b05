"""Adds the loss weight, and the sinks that sum the loss and other figures over a step."""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from pipetrain.nodes import Source, argument, source, symbols, value
from pipetrain.planner.graph import StepGraph, ancestors, origin, reads, same_sizes, unrepeatable
from pipetrain.planner.statistics import find_statistics
from pipetrain.program import Program

aten = torch.ops.aten

_MEAN = 1
_CROSS_ENTROPIES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)


def add_figures(
    step: StepGraph, figures: dict[str, Node], samples: int, *, weigh: bool, training: bool
) -> tuple[Program | None, bool]:
    """Returns the program that weighs a batch, if it needs one, and whether the true weight only comes later."""
    step.statistics = find_statistics(step)  # before the passes, while the ops are still torch's own
    behind_loss = ancestors([figures["loss"]])
    entropies = [node for node in step.find(*_CROSS_ENTROPIES) if node in behind_loss]
    means = [node for node in entropies if argument(node, "reduction") == _MEAN]
    program, late = None, None
    if weigh and len(means) == 1 and not (program := _weight_program(step, means[0])):
        program, late = _count_program(step, means[0]), _add_late_weight(step, figures["loss"], means[0])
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


def denominator(target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int) -> float:
    counted = target != ignore_index
    return float(counted.sum() if weight is None else weight[target[counted]].sum())


def _weight_program(step: StepGraph, entropy: Node) -> Program | None:
    """Every rank knows the weights before the step starts, if the labels follow from the batch alone."""
    arguments = [argument(entropy, name) for name in ("target", "weight", "ignore_index")]
    needed = ancestors(item for item in arguments if isinstance(item, Node))
    if not reads(needed) <= {Source.BATCH, Source.CONSTANT} or any(map(unrepeatable, needed)):
        return None
    graph = Graph()
    copies: dict[Any, Node] = {}
    for node in step.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if "device" in node.kwargs:
                copies[node].update_kwarg("device", torch.device("cpu"))
    result = graph.call_function(denominator, tuple(copies.get(item, item) for item in arguments))
    return Program(
        tuple(node for node in graph.nodes if not source(node)),
        resident=frozenset(node for node in graph.nodes if source(node) is Source.CONSTANT),
        sends=(result,),
    )


def _count_program(step: StepGraph, entropy: Node) -> Program | None:
    """The number of labels before any are dropped. It stands in for a late weight, so that the loss scale is near."""
    labels = argument(entropy, "target")
    while not symbols(value(labels).shape) <= set(step.sizes.values()):  # picked by values, as in labels[mask]
        labels = labels.all_input_nodes[0] if labels.all_input_nodes else None
        if labels is None or getattr(value(labels), "dtype", None) != torch.int64:
            return None
    count = Graph().call_function(math.prod, (tuple(value(labels).shape),))
    return Program((count,), frozenset(), sends=(count,))


def _add_late_weight(step: StepGraph, loss: Node, entropy: Node) -> Node:
    """Scales the backward pass by the weight as it comes; the update divides by the sum."""
    with step.before(entropy.next, like=entropy):
        weight = step.add(operator.getitem, entropy, 1)
    seed = step.inputs[Source.SCALAR.key("seed")]
    if seed.users:  # evaluation has no backward pass
        first = next(node for node in step.ops() if origin(node).backward)
        with step.before(first):
            weighted = step.add(aten.mul.Tensor, seed, weight)
        weighted.meta["origin"] = origin(loss)._replace(backward=True)
        seed.replace_all_uses_with(weighted, lambda user: user is not weighted)
    _add_total(step, "weight", weight)
    return weight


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
