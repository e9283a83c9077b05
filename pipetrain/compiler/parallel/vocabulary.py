"""Rewrites lookups and cross-entropies for a vocabulary of which each rank has a part. No rank sees all the logits."""

import operator
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler import tp_ops
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.parallel.rules import LOG_SOFTMAXES
from pipetrain.distributed import collectives
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import argument, value

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # reductions
_ELSEWHERE = -1  # stands for the label of another rank's word


def look_up(step: StepGraph, node: Any, words: int, tp: int) -> Node:
    """For an embedding, this rank's term of its result. For its backward op, the gradient of this rank's rows."""
    add, indices, part = step.add, node.args[1], -(-words // tp)
    own, is_elsewhere = tp_ops.within_own(step, indices, part)
    # Other ranks' words are spread over this one's rows, as a GPU adds to one row in turn.
    own = add(aten.remainder.Scalar, own, part)
    if node.target is aten.embedding.default:
        own = add(aten.masked_fill.Scalar, own, tp_ops.outside(step, indices, words), part)  # which raises, as it would
        rows = add(node.target, node.args[0], own)
        return add(aten.masked_fill.Scalar, rows, add(aten.unsqueeze.default, is_elsewhere, -1), 0)
    if (padding := argument(node, "padding_idx")) >= 0:
        is_elsewhere = add(aten.logical_or.default, is_elsewhere, add(aten.eq.Scalar, indices, padding))
    rows = add(aten.masked_fill.Scalar, node.args[0], add(aten.unsqueeze.default, is_elsewhere, -1), 0)
    return add(node.target, rows, own, part, -1, False)


def divide_losses(step: StepGraph, context: PlanContext) -> None:
    for node in [node for node in step.ops() if tp_ops.DIVIDED_CLASSES in node.meta]:
        rewriter = _Rewriter(step, node, context.mesh.size(tp_ops.AXIS))
        with step.before(node):
            if node.target in LOG_SOFTMAXES:
                is_forward = node.target is aten._log_softmax.default
                result = rewriter.log_softmax() if is_forward else rewriter.log_softmax_backward()
            elif isinstance(value(node), torch.Tensor):
                result = rewriter.entropy_backward()
            else:
                results = rewriter.entropy()
                for user in list(node.users):
                    step.replace(user, results[user.args[1]])  # type: ignore[index]
                continue
        step.replace(node, tp_ops.labelled(result, node.meta["placement"]))


class _Rewriter:
    def __init__(self, step: StepGraph, node: Any, tp: int) -> None:
        self._step, self._add, self._cast, self._node, self._tp = step, step.add, step.cast, node, tp
        self._words = node.meta[tp_ops.DIVIDED_CLASSES]

    def log_softmax(self) -> Node:
        """Each rank takes that of its own part, and shifts it by the log of the part's share."""
        add, node = self._add, self._node
        dim = argument(node, "dim") % value(node).dim()
        logits = add(aten.clamp_min.default, self._widened(node.args[0]), tp_ops.LOWEST_LOGIT)
        logits = self._without_padding(logits, dim, tp_ops.LOWEST_LOGIT)
        own = add(node.target, logits, dim, False)
        # In fp32, large logits would leave too few digits for a loss near zero.
        largest = [self._cast(add(aten.amax.default, each, [dim], True), torch.float64) for each in (logits, own)]
        log_sum = add(aten.sub.Tensor, *largest)
        everyones = tp_ops.all_gather(self._step, log_sum, dim, self._tp, self._tp)
        shift = add(aten.sub.Tensor, log_sum, tp_ops.log_sum(self._step, everyones, dim))
        return self._cast(add(aten.add.Tensor, own, self._cast(shift, value(own).dtype)), value(node).dtype)

    def log_softmax_backward(self) -> Node:
        add, node = self._add, self._node
        dim = argument(node, "dim") % value(node).dim()
        gradient = self._without_padding(self._widened(node.args[0]), dim, 0)
        total = tp_ops.all_reduce(self._step, add(aten.sum.dim_IntList, gradient, [dim], True))
        softmax = self._without_padding(add(aten.exp.default, self._widened(node.args[1])), dim, 0)
        spread = add(aten.mul.Tensor, softmax, add(aten.neg.default, total))
        return self._cast(add(aten.add.Tensor, spread, gradient), value(node).dtype)

    def entropy(self) -> tuple[Node, Node]:
        """The loss, and the total weight of the labels that count."""
        add, node, (dtype, _) = self._add, self._node, (result.dtype for result in value(self._node))
        own = add(node.target, node.args[0], *self._own_labels(), _NONE, _ELSEWHERE)
        losses = tp_ops.all_reduce(self._step, add(operator.getitem, own, 0))
        target, weights = argument(node, "target"), argument(node, "weight")
        counts = add(aten.ne.Scalar, target, argument(node, "ignore_index"))
        if weights:
            known = add(aten.masked_fill.Scalar, target, add(aten.logical_not.default, counts), 0)
            counts = add(aten.mul.Tensor, add(aten.index.Tensor, weights, [self._cast(known, torch.int64)]), counts)
        wide = torch.promote_types(dtype, torch.float32)
        count, reduction = add(aten.sum.default, counts, dtype=wide), argument(node, "reduction")
        if reduction != _NONE:
            losses = add(aten.sum.default, losses, dtype=wide)
        losses = add(aten.div.Tensor, losses, count) if reduction == _MEAN else losses
        return self._cast(losses, dtype), self._cast(count, dtype)

    def entropy_backward(self) -> Node:
        node = self._node
        settings = argument(node, "reduction"), _ELSEWHERE, argument(node, "total_weight")
        return self._add(node.target, *node.args[:2], *self._own_labels(), *settings)

    def _own_labels(self) -> tuple[Node, Node | None]:
        """And this rank's class weights. A label that is no word stays out of range, and raises."""
        add, node, step = self._add, self._node, self._step
        target, weights = self._cast(argument(node, "target"), torch.int64), argument(node, "weight")
        part = value(argument(node, "self")).shape[1]
        own, is_elsewhere = tp_ops.within_own(step, target, part)
        own = add(aten.masked_fill.Scalar, own, is_elsewhere, _ELSEWHERE)
        unknown = add(aten.masked_fill.Scalar, target, add(aten.eq.Scalar, target, _ELSEWHERE), self._words)
        own = add(aten.where.self, tp_ops.outside(step, target, self._words), unknown, own)
        own = add(aten.masked_fill.Scalar, own, add(aten.eq.Scalar, target, argument(node, "ignore_index")), _ELSEWHERE)
        if weights:
            weights = tp_ops.labelled(add(collectives.own_padded_part, weights, 0, tp_ops.AXIS, self._tp), "local")
        return own, weights

    def _without_padding(self, item: Node, dim: int, filler: float) -> Node:
        return tp_ops.fill_padding(self._step, item, dim, self._words, filler) if self._words % self._tp else item

    def _widened(self, item: Node) -> Node:
        return self._cast(item, torch.promote_types(value(item).dtype, torch.float32))
