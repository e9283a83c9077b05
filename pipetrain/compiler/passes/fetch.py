"""Finds the scores and labels that the loss compares, and has an evaluation graph fetch them for the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.passes.loss_terms import CROSS_ENTROPIES
from pipetrain.ir.fetch import FETCH, FetchSpec, Problem
from pipetrain.ir.graph import StepGraph, ancestors, reads, same_sizes
from pipetrain.ir.nodes import Source, argument, is_view, key, op_name, source, typical, value
from pipetrain.metrics.fetchable import check_predictions, no_scores
from pipetrain.metrics.predictions import OUTPUT
from pipetrain.objectives.model_loss import RETURNED, TARGET

aten = torch.ops.aten

Append = Callable[..., Node]  # adds an op to the graph

_ELEMENTWISE = {
    aten.binary_cross_entropy_with_logits.default: Problem.MULTILABEL,
    aten.binary_cross_entropy.default: Problem.MULTILABEL,
    aten.mse_loss.default: Problem.REGRESSION,
    aten.smooth_l1_loss.default: Problem.REGRESSION,
    aten.huber_loss.default: Problem.REGRESSION,
}
_RELABELLING = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach", "clone", "_to_copy")
_PICKING = ("index", "index_select", "masked_select", "gather", "take", "sort")
_REORDERING = (*_PICKING, "t", "transpose", "permute", "cat", "stack", "repeat", "flip")


@dataclass(frozen=True)
class Compared:
    problem: Problem
    scores: Node
    labels: Node
    loss: Any = None  # the op that compares them, if there is just one

    @property
    def ignore_index(self) -> int:
        return argument(self.loss, "ignore_index") if self.loss and self.loss.target in CROSS_ENTROPIES else -100


def find_compared(step: StepGraph) -> Compared | None:
    """The loss's one cross-entropy, else its one other loss op, else the model's own output and the batch's target."""
    behind = ancestors([step.outputs["loss"]])
    losses: list[Any] = [node for node in step.find(*CROSS_ENTROPIES) if node in behind]
    losses = losses or [at for at in step.find(*_ELEMENTWISE) if at in behind and _is_given(at.args[1])]
    if len(losses) == 1:
        (loss,) = losses
        return Compared(_ELEMENTWISE.get(loss.target, Problem.MULTICLASS), loss.args[0], loss.args[1], loss)
    scores = step.outputs.get(f"{RETURNED}logits") or step.outputs.get(f"{RETURNED}output")
    if scores is None or (labels := step.outputs.get(TARGET)) is None:
        return None
    is_classifier = value(scores).dim() == 2 and value(labels).dim() == 1 and not value(labels).is_floating_point()
    has_classes = is_classifier and typical(value(scores).shape[1]) > 1
    return Compared(Problem.MULTICLASS if has_classes else Problem.OTHER, scores, labels)


def without_masked(step: StepGraph, compared: Compared, append: Append) -> Compared:
    """Ignores the labels whose cross-entropies the model itself multiplies by a mask of the batch."""
    if not (compared.loss and compared.problem is Problem.MULTICLASS and _has_positions(step, compared.labels)):
        return compared
    labels, behind = compared.labels, ancestors([step.outputs["loss"]])
    for product in (node for node in step.find(aten.mul.Tensor) if node in behind):
        for losses, mask in permutations(product.all_input_nodes, 2):
            fits = _viewed(losses).args[:1] == (compared.loss,) and value(losses).dim() and _is_given(mask)
            if fits and same_sizes(value(mask).shape, value(losses).shape):
                is_out = append(aten.eq.Scalar, mask, 0)
                is_out = append(aten.reshape.default, is_out, [-1]) if value(labels).dim() == 1 else is_out
                if same_sizes(value(is_out).shape, value(labels).shape):
                    labels = append(aten.masked_fill.Scalar, labels, is_out, compared.ignore_index)
    return replace(compared, labels=labels)


def fetch_scores(step: StepGraph, compared: Compared | None, append: Append) -> None:
    if compared is None:
        raise no_scores()
    _fetch(step, compared, {"scores": compared.scores, "labels": compared.labels}, append)


def with_rows(step: StepGraph) -> frozenset[str]:
    """The outputs that seem to have a row for each sample, with "loss" if what the loss compares does.

    A dimension may have the microbatch's size by chance, so only what graphs of two sizes agree on is certain.
    """
    compared = find_compared(step)
    is_ordered = compared and compared.problem is not Problem.OTHER and _is_in_row_order(step, compared.labels)
    returned = (name for name, at in step.outputs.items() if name.startswith(RETURNED) and _has_rows(step, at))
    return frozenset([*returned, *["loss"] * bool(is_ordered)])


def fetch_predictions(step: StepGraph, compared: Compared | None, known: frozenset[str] | None, append: Append) -> None:
    """Only tensors with a row for each sample. Of scores for each position, only the best and the label's."""
    tensors: dict[str, Node] = {}
    names = with_rows(step) if known is None else with_rows(step) & known
    if compared and "loss" in names:
        scores, labels = compared.scores, compared.labels
        if compared.problem is Problem.MULTICLASS and _has_positions(step, labels):
            valid = append(aten.masked_fill.Scalar, labels, append(aten.eq.Scalar, labels, compared.ignore_index), 0)
            place = append(aten._to_copy.default, append(aten.unsqueeze.default, valid, 1), dtype=torch.int64)
            tensors = {"labels": labels, "classes": append(aten.argmax.default, scores, 1)}
            tensors["best"] = append(aten.amax.default, scores, [1])
            tensors["of_label"] = append(aten.gather.default, scores, 1, place)
        elif value(scores).dim() <= 2:
            tensors = {"scores": scores}
    if not ("classes" in tensors and step.batch.tokens()):  # a language model's logits would fill the disk
        returned = {name: at for name, at in step.outputs.items() if name in names - {"loss"}}
        tensors |= {OUTPUT + name.removeprefix(RETURNED): at for name, at in returned.items()}
    shapes = {name: tuple(map(typical, value(at).shape)) for name, at in tensors.items()}
    check_predictions(shapes, has_tokens=step.batch.tokens() > 0)
    _fetch(step, compared, tensors, append)


def _fetch(step: StepGraph, compared: Compared | None, tensors: dict[str, Node], append: Append) -> None:
    append(FETCH, list(tensors.values()))
    examples = {name: (tuple(map(typical, value(at).shape)), value(at).dtype) for name, at in tensors.items()}
    step.fetched = FetchSpec(Problem.OTHER, examples)
    if compared:
        is_probability = bool(compared.loss) and compared.loss.target is aten.binary_cross_entropy.default
        labels = _viewed(compared.labels)
        labels_key = key(labels) if source(labels) is Source.BATCH else None
        step.fetched = FetchSpec(compared.problem, examples, compared.ignore_index, is_probability, labels_key)


def _viewed(node: Node) -> Node:
    while op_name(node) in _RELABELLING or (is_view(node) and _keeps_shape(node)):
        node = node.all_input_nodes[0]
    return node


def _keeps_shape(node: Node) -> bool:
    return op_name(node) == "expand" and same_sizes(value(node).shape, value(node.args[0]).shape)


def _is_given(labels: Any) -> bool:
    return reads(ancestors([labels])) - {Source.CONSTANT} == {Source.BATCH}


def _has_rows(step: StepGraph, node: Node) -> bool:
    """All that comes of one sample is its row, in any shape."""
    rows = [*map(typical, value(node).shape[:1])]
    return (step.batch.samples == 1 or rows == [step.batch.samples]) and not value(node).is_complex()


def _is_in_row_order(step: StepGraph, labels: Node) -> bool:
    """Whether equal runs of the flattened labels belong to one sample after another."""
    behind = ancestors([labels])
    has_rows = all(_has_rows(step, node) for node in behind if source(node) is Source.BATCH)
    slices = (node for node in behind if op_name(node) in ("slice", "select") and argument(node, "dim") == 0)
    drops_rows = any(not same_sizes(value(at).shape, value(at.args[0]).shape) for at in slices)
    is_moved = drops_rows or any(op_name(at) in _REORDERING for at in behind)
    return _is_given(labels) and has_rows and (step.batch.samples == 1 or not is_moved)


def _has_positions(step: StepGraph, labels: Node) -> bool:
    """A language model looks like a classifier on rows of one token, but for the shape of the batch's labels."""
    ids = step.batch.tensors.get(("input_ids",))
    given = (tuple(map(typical, value(at).shape)) for at in ancestors([labels]) if source(at) is Source.BATCH)
    is_one_each = not value(labels).dim() or same_sizes(value(labels).shape, [step.batch.samples])
    return not is_one_each or (ids is not None and ids.shape in given)
