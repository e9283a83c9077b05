"""Finds the scores and labels that the loss of an eager evaluation compares, and what the host is to get of them.

The rules are those of `compiler/passes/fetch.py`.
"""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipetrain.eager.loss_weight import Denominators
from pipetrain.eager.nodes import ACTIVATIONS, BATCH, MOVING, PARTS, Node, ancestors, is_cross_entropy, plain, reaching
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.fetch import FetchSpec, Problem
from pipetrain.metrics.predictions import OUTPUT
from pipetrain.objectives.model_loss import RETURNED, TARGET

_ELEMENTWISE = {
    **dict.fromkeys(("binary_cross_entropy_with_logits", "binary_cross_entropy"), Problem.MULTILABEL),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), Problem.REGRESSION),
}
_PICKING = ("index_select", "masked_select", "gather", "take", "take_along_dim", "sort", "pack_padded_sequence")
_REORDERING = (*_PICKING, *MOVING, "cat", "stack", "repeat", "tile", "flip")


class Compared(NamedTuple):
    problem: Problem
    scores: Tensor  # log-probabilities, if the loss is a cross-entropy
    labels: Tensor
    of_labels: Node
    loss: Node | None = None  # the op that compares them, if there is just one
    ignore_index: int = -100


class Scores(Denominators):
    """Watches an evaluation. It holds a classifier's scores, and any other only if it `needs_all`."""

    holds_products = True

    def __init__(self, module: nn.Module, batch: FlatBatch, *, needs_all: bool) -> None:
        super().__init__(module, batch, training=False)
        self._batch, self._needs_all = batch, needs_all

    def hold(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """They are copies, as the model may go on in place."""
        super().hold(node, args, kwargs)
        if node.name == "mul":
            for (losses, _), (of_mask, mask) in permutations(zip(node.args, args), 2):
                fits = isinstance(losses, Node) and isinstance(of_mask, Node) and "scores" in plain(losses).held
                if fits and losses.shape and losses.shape == of_mask.shape and _is_given(of_mask):
                    node.held = {"is_out": mask == 0}
        elif is_cross_entropy(node) and (self._needs_all or _labels(node).shape == (self._samples,)):
            scores, labels = args[:2]
            if node.name == "linear_cross_entropy":
                scores, labels = functional.linear(args[0], args[1], kwargs.get("linear_bias")), args[2]
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32), copy=node.name == "nll_loss")
            scores = scores if node.name == "nll_loss" else scores.log_softmax(min(1, scores.dim() - 1))
            node.held = {**node.held, "scores": scores, "labels": labels.clone()}
        elif node.name in _ELEMENTWISE and self._needs_all and _is_given(_labels(node)):
            node.held = {"scores": args[0].clone(), "labels": args[1].clone()}

    def compared(self, outputs: Mapping[str, Tensor]) -> Compared | None:
        """The loss's one cross-entropy, else its one other loss op, else the model's output and the batch's target."""
        last = self.node_of(outputs["loss"])
        losses = reaching([node for node in self.nodes if is_cross_entropy(node)], last)
        losses = losses or reaching([at for at in self.nodes if at.name in _ELEMENTWISE and "scores" in at.held], last)
        if len(losses) == 1:
            return self._of_loss(losses[0], last) if "scores" in losses[0].held else None
        scores = outputs.get(f"{RETURNED}logits", outputs.get(f"{RETURNED}output"))
        if scores is None or (labels := outputs.get(TARGET)) is None:
            return None
        has_classes = scores.dim() == 2 and scores.shape[1] > 1 and labels.dim() == 1 and not labels.is_floating_point()
        return Compared(Problem.MULTICLASS if has_classes else Problem.OTHER, scores, labels, self.node_of(labels))

    def _of_loss(self, loss: Node, last: Node) -> Compared:
        scores, labels, of_labels = loss.held["scores"], loss.held["labels"], _labels(loss)
        if loss.name in _ELEMENTWISE:
            # A model may have squeezed them, which takes the rows' dimension from a microbatch of one sample.
            if plain(of_labels).name == "batch" and plain(of_labels).shape.numel() == labels.numel():
                labels = labels.reshape(plain(of_labels).shape)
            return Compared(_ELEMENTWISE[loss.name], scores, labels, of_labels, loss)
        ignored = -100 if loss.kwargs.get("ignore_index") is None else loss.kwargs["ignore_index"]
        # The labels whose cross-entropies the model itself multiplies by a mask of the batch do not count.
        products = [node for node in self.nodes if "is_out" in node.held and loss in map(plain, node.inputs)]
        for product in reaching(products, last) if self._has_positions(of_labels) else ():
            if (is_out := product.held["is_out"]).numel() == labels.numel():
                labels = labels.long().masked_fill(is_out.reshape(labels.shape), ignored)
        return Compared(Problem.MULTICLASS, scores, labels, of_labels, loss, ignored)

    def with_rows(self, outputs: Mapping[str, Tensor], compared: Compared | None) -> frozenset[str]:
        """The outputs that seem to have a row for each sample, with "loss" if what the loss compares does."""
        is_ordered = compared and compared.problem is not Problem.OTHER and self._is_in_row_order(compared.of_labels)
        returned = (name for name, at in outputs.items() if name.startswith(RETURNED) and self._has_rows(at))
        return frozenset([*returned, *["loss"] * bool(is_ordered)])

    def predictions(
        self, outputs: Mapping[str, Tensor], compared: Compared | None, names: frozenset[str]
    ) -> dict[str, Tensor]:
        """Of scores for each position, only the best and the label's."""
        tensors: dict[str, Tensor] = {}
        if compared and "loss" in names:
            scores, labels = compared.scores, compared.labels
            if compared.problem is Problem.MULTICLASS and self._has_positions(compared.of_labels):
                place = labels.masked_fill(labels == compared.ignore_index, 0).unsqueeze(1).long()
                tensors = {"labels": labels, "classes": scores.argmax(1), "best": scores.amax(1)}
                tensors["of_label"] = scores.gather(1, place)
            elif scores.dim() <= 2:
                tensors = {"scores": scores}
        if not ("classes" in tensors and self._batch.tokens()):  # a language model's logits would fill the disk
            returned = {name: at for name, at in outputs.items() if name in names - {"loss"}}
            tensors |= {OUTPUT + name.removeprefix(RETURNED): at for name, at in returned.items()}
        return tensors

    def _has_rows(self, tensor: Tensor | Node) -> bool:
        """All that comes of one sample is its row, in any shape."""
        return (self._samples == 1 or tensor.shape[:1] == (self._samples,)) and not tensor.dtype.is_complex

    def _is_in_row_order(self, labels: Node) -> bool:
        """Whether equal runs of the flattened labels belong to one sample after another."""
        behind = list(ancestors([labels]))
        has_rows = all(self._has_rows(node) for node in behind if node.name == "batch")
        return _is_given(labels) and has_rows and (self._samples == 1 or not any(map(_moves_rows, behind)))

    def _has_positions(self, labels: Node) -> bool:
        """A language model looks like a classifier on rows of one token, but for the shape of the batch's labels."""
        ids = self._batch.tensors.get(("input_ids",))
        given = (node.shape for node in ancestors([labels]) if node.name == "batch")
        return labels.shape not in ((), (self._samples,)) or (ids is not None and ids.shape in given)


def fetch_spec(compared: Compared | None, tensors: Mapping[str, Tensor]) -> FetchSpec:
    examples = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    if compared is None:
        return FetchSpec(Problem.OTHER, examples)
    is_probability = compared.loss is not None and compared.loss.name == "binary_cross_entropy"
    return FetchSpec(compared.problem, examples, compared.ignore_index, is_probability)


def _labels(loss: Node) -> Node:
    return loss.args[2 if loss.name == "linear_cross_entropy" else 1]


def _is_given(node: Node) -> bool:
    return node.flags & (BATCH | ACTIVATIONS) == BATCH


def _moves_rows(node: Node) -> bool:
    if node.name in PARTS:
        is_listed = node.name == "getitem" and (len(node.inputs) > 1 or type(node.args[1]) is list)
        return is_listed or node.shape[:1] != node.inputs[0].shape[:1] or (node.output > 0 and node.name == "unbind")
    return node.name in _REORDERING
