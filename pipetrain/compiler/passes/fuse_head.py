"""Fuses a vocabulary head with its cross-entropy, a block of the vocabulary at a time.

Each block's softmax is taken alone, and backward weighs it by the block's share of the whole. Of the logits, their
log-softmax and the gradients of both, only these softmaxes are ever stored. Where tp divides the vocabulary, a
rank does this for its own part, and the ranks exchange two numbers for each token.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.compiler import tp_ops
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.cost.work import flops
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph, ancestors, invariant_nodes, must_run_once, origin, reads, same_sizes
from pipetrain.ir.nodes import Source, argument, input_name, is_accumulation, source, symbols, value
from pipetrain.ir.program import Rows

aten = torch.ops.aten

_BLOCK_WORDS = {"cpu": 4096, "cuda": 16384}  # at least; a GPU needs larger blocks to hide their launches
_MOST_BLOCKS = 16
# A spread head sends more between stages, so a slight excess is not worth it.
_HEAVY = 1.15  # times a rank's share of the matmuls
_MATMULS = (aten.mm.default, aten.addmm.default)
_RELABELLING = (aten.reshape.default, aten._to_copy.default)


@dataclass
class _Head:
    matmul: Any
    entropy: Any
    entropy_backward: Any = None
    input_gradient: Node | None = None
    additions: dict[str, Any] = field(default_factory=dict)  # to the gradients of the "weight" and the "bias"


class _VocabularyBlock(NamedTuple):
    words: range
    position: float
    weight: Node
    softmax: Node
    log_sum: Node  # of the exponentials of its logits
    place: Node  # each row's target within the block, or else any word of it
    has_target: Node


@register_pass("fuse_head", order=600)
def fuse_head(step: StepGraph, context: PlanContext) -> None:
    """A head that outweighs a pipeline rank gets a position for each block, so that cuts can fall between them."""
    ranks = 1 if "spread_head" in context.settings.pipeline.disabled_passes else context.mesh.size("pp")
    for entropy in list(step.find(aten.nll_loss_forward.default)):
        words = value(entropy.args[0]).shape[-1]
        count = 0 if symbols(words) else min(_MOST_BLOCKS, words // _BLOCK_WORDS[context.hardware.device])
        if count > 1 and (head := _match(step, entropy)):
            forward = sum(flops(node) for node in step.find(*_MATMULS) if not origin(node).backward)
            is_heavy = flops(head.matmul) * ranks > _HEAVY * forward
            if context.param_specs and step.left_out:  # a later graph must not depend on its batch's counts
                is_heavy = ranks > 1
            rewriter = _Rewriter(step, head, context.mesh.size("tp"))
            rewriter.rewrite(_divide(words, count), spread=is_heavy and not rewriter.whole_words)


def _divide(words: int, count: int) -> list[range]:
    edges = [words * index // count // 8 * 8 for index in range(count)]  # a GPU's fast kernels need that alignment
    return [range(start, stop) for start, stop in itertools.pairwise([*edges, words])]


def _match(step: StepGraph, entropy: Any) -> _Head | None:
    """A linear layer whose result only this cross-entropy reads, with labels that follow from the batch."""
    log_softmax, target, class_weights = entropy.args[:3]
    if log_softmax.target is not aten._log_softmax.default or class_weights is not None:
        return None
    logits = value(log_softmax)
    if logits.dtype != torch.float32 or logits.dim() != 2 or log_softmax.args[1] not in (1, -1):
        return None
    labelling = ancestors([target])
    if not reads(labelling) <= {Source.BATCH, Source.CONSTANT} or any(map(must_run_once, labelling)):
        return None
    matmul = log_softmax.args[0]
    while len(matmul.users) == 1 and (matmul.target is aten.reshape.default or _is_cast_to_fp32(matmul)):
        matmul = matmul.args[0]
    if matmul.target not in _MATMULS or len(matmul.users) > 1 or matmul.kwargs:
        return None
    *bias, _, columns = matmul.args
    is_linear = columns.target is aten.t.default and all(value(item).shape == logits.shape[1:] for item in bias)
    is_alike = same_sizes(value(matmul).shape, logits.shape) and value(matmul).device == logits.device
    if not (is_linear and is_alike and invariant_nodes(step).issuperset([*bias, columns])):
        return None
    head = _Head(matmul, entropy)
    return head if len(log_softmax.users) == 1 or _match_backward(head, log_softmax) else None


def _match_backward(head: _Head, log_softmax: Any) -> bool:
    """Fills in the head's backward ops, if they are autograd's own and nothing else reads their results."""
    readers = {user.target: user for user in log_softmax.users}
    head.entropy_backward = readers.get(aten.nll_loss_backward.default)
    gradient = readers.get(aten._log_softmax_backward_data.default)
    if len(log_softmax.users) != 3 or not head.entropy_backward or list(head.entropy_backward.users) != [gradient]:
        return False
    gradient = _relabelled(gradient)
    *_, rows, columns = head.matmul.args
    for user in gradient.users:
        reader = _only_user(user)
        if user.target is aten.mm.default and user.args == (gradient, columns.args[0]):
            head.input_gradient = user
        elif user.target is aten.t.default and reader.target is aten.mm.default and reader.args == (user, rows):
            head.additions["weight"] = _only_user(reader)
        elif user.target is aten.sum.dim_IntList and list(user.args[1]) == [0]:
            head.additions["bias"] = _only_user(_relabelled(user))
    shapes = {"weight": value(columns.args[0]).shape, "bias": value(columns).shape[1:]}
    return (
        same_sizes(value(gradient).shape, value(head.matmul).shape)
        and len(gradient.users) == len(head.additions) + bool(head.input_gradient)
        and all(
            is_accumulation(addition) and value(addition).shape == shapes[role]
            for role, addition in head.additions.items()
        )
    )


def _is_cast_to_fp32(node: Node) -> bool:
    return node.target is aten._to_copy.default and value(node).dtype == torch.float32


def _only_user(node: Node) -> Any:
    """Or else the node itself, which then matches nothing further."""
    return next(iter(node.users)) if len(node.users) == 1 else node


def _relabelled(node: Any) -> Any:
    while (user := _only_user(node)) is not node and user.target in _RELABELLING:
        node = user
    return node


class _Rewriter:
    def __init__(self, step: StepGraph, head: _Head, tp: int) -> None:
        self.step, self.add, self._cast, self.head, self.tp = step, step.add, step.cast, head, tp
        self.whole_words = head.entropy.meta.pop(tp_ops.DIVIDED_CLASSES, 0)  # where tp divides them
        self.own_words = value(head.matmul).shape[1]
        *bias, self.rows, columns = head.matmul.args
        self.bias, self.weight = bias[0] if bias else None, columns.args[0]
        self.target, self.start = head.entropy.args[1], origin(head.matmul)

    def rewrite(self, parts: list[range], *, spread: bool) -> None:
        add, entropy, first = self.add, self.head.entropy, self.start.position or 0
        for node in ancestors([self.target]).intersection(self.step.ops()):  # every block needs the labels
            node.meta["origin"] = origin(node)._replace(position=min(first, origin(node).position or 0))
        blocks: list[_VocabularyBlock] = []
        picked = log_sum = None  # the target's logit, and the log of the sum of all exponentials, so far
        for index, words in enumerate(parts):
            position = first + spread * index / len(parts)
            with self.step.before(entropy, place=self.start._replace(position=position)):
                block, logit = self._forward(words, position)
                picked = add(aten.where.self, block.has_target, logit, picked) if picked else logit
                log_sum = add(aten.logaddexp.default, block.log_sum, log_sum) if log_sum else block.log_sum
                blocks.append(block)
        with self.step.before(entropy):
            if self.whole_words:
                picked, log_sum = self._over_ranks(picked, log_sum)
            log_probability = self._cast(add(aten.sub.Tensor, picked, log_sum), torch.float32)
            self._narrow_entropy(log_probability, self.whole_words or self.own_words)
        if self.head.entropy_backward:
            self._backward(blocks, log_sum)
        held = self.weight.args[0] if self.weight.target is aten._to_copy.default else self.weight
        if spread and source(held) is Source.PARAMETER:
            self.step.rows[input_name(held)] = [Rows(input_name(held), words.start, words.stop) for words in parts]

    def _forward(self, words: range, position: float) -> tuple[_VocabularyBlock, Node]:
        add, weight = self.add, self._part(self.weight, words)
        if self.bias is None:
            logits = add(aten.mm.default, self.rows, add(aten.t.default, weight))
        else:
            # A block of nothing but -inf would have no softmax. The half leaves room for the product, in fp16 too.
            lowest = torch.finfo(value(self.bias).dtype).min / 2
            bias = add(aten.clamp_min.default, self._part(self.bias, words), lowest)
            logits = add(aten.addmm.default, bias, self.rows, add(aten.t.default, weight))
        logits = self._cast(logits, torch.float32)
        if self.whole_words and (self.tp - 1) * self.own_words + words.stop > self.whole_words:
            is_padding = tp_ops.is_padding(self.step, self.own_words, self.whole_words)
            logits = add(aten.masked_fill.Scalar, logits, self._part(is_padding, words), tp_ops.LOWEST_LOGIT)
        softmax = add(aten._softmax.default, logits, 1, False)
        # In fp32, large logits would leave too few digits for a loss near zero.
        largest = self._cast(add(aten.amax.default, logits, [1], True), torch.float64)
        its_share = self._cast(add(aten.amax.default, softmax, [1], True), torch.float64)
        log_sum = add(aten.sub.Tensor, largest, add(aten.log.default, its_share))
        offset = add(aten.sub.Tensor, self._own_target(), words.start)
        place = add(aten.clamp.default, offset, 0, len(words) - 1)
        block = _VocabularyBlock(words, position, weight, softmax, log_sum, place, add(aten.eq.Tensor, place, offset))
        return block, add(aten.gather.default, logits, 1, place)

    def _own_target(self) -> Node:
        """As a column, counted from this rank's first word."""
        target = self._cast(self.add(aten.unsqueeze.default, self.target, 1), torch.int64)
        return tp_ops.within_own(self.step, target, self.own_words)[0] if self.whole_words else target

    def _over_ranks(self, picked: Node | None, log_sum: Node | None) -> tuple[Node, Node]:
        add, target = self.add, self.add(aten.unsqueeze.default, self.target, 1)
        is_elsewhere = tp_ops.within_own(self.step, target, self.own_words)[1]
        own = self._cast(add(aten.masked_fill.Scalar, picked, is_elsewhere, 0), torch.float64)
        both = tp_ops.all_gather(self.step, add(aten.stack.default, [own, log_sum]), 2, self.tp, self.tp)
        everyones = [add(aten.select.int, both, 0, index) for index in (0, 1)]
        return add(aten.sum.dim_IntList, everyones[0], [1], True), tp_ops.log_sum(self.step, everyones[1], 1)

    def _narrow_entropy(self, log_probability: Node, words: int) -> None:
        """The loss keeps its op, on the targets' column alone. A label out of range stays as it is, and raises."""
        add, entropy, ignored = self.add, self.head.entropy, 1
        labels = self._cast(self.target, torch.int64)
        is_word = add(aten.eq.Tensor, add(aten.clamp.default, labels, 0, words - 1), labels)
        is_ignored = add(aten.eq.Scalar, labels, argument(entropy, "ignore_index"))
        target = add(aten.masked_fill.Scalar, add(aten.masked_fill.Scalar, labels, is_word, 0), is_ignored, ignored)
        entropy.args = log_probability, target, None, argument(entropy, "reduction"), ignored

    def _backward(self, blocks: list[_VocabularyBlock], log_sum: Node | None) -> None:
        add, old = self.add, self.head.entropy_backward
        with self.step.before(old):
            of_target = add(old.target, old.args[0], *self.head.entropy.args, old.args[-1])
            whole, of_others = add(aten.neg.default, log_sum), add(aten.neg.default, of_target)
        of_rows = None
        for block in reversed(blocks):
            with self.step.before(old, place=self.start._replace(position=block.position, backward=True)):
                share = self._cast(add(aten.exp.default, add(aten.add.Tensor, block.log_sum, whole)), torch.float32)
                gradient = add(aten.mul.Tensor, block.softmax, add(aten.mul.Tensor, share, of_others))
                at_target = add(aten.mul.Tensor, of_target, block.has_target)
                gradient = add(aten.scatter_add.default, gradient, 1, block.place, at_target)
                gradient = self._cast(gradient, value(self.rows).dtype)
                if self.head.input_gradient:
                    term = self._cast(add(aten.mm.default, gradient, block.weight), torch.float32)
                    of_rows = term if of_rows is None else add(aten.add.Tensor, term, of_rows)
                for addition, part in self._parameter_gradients(gradient):
                    add(aten.add_.Tensor, self._part(addition.args[0], block.words), part)
        if self.head.input_gradient and of_rows:
            with self.step.before(self.head.input_gradient):
                self.step.replace(self.head.input_gradient, self._cast(of_rows, value(self.rows).dtype))
        for addition in self.head.additions.values():
            self.step.graph.erase_node(addition)

    def _parameter_gradients(self, gradient: Node) -> Iterator[tuple[Any, Node]]:
        if addition := self.head.additions.get("weight"):
            yield addition, self.add(aten.mm.default, self.add(aten.t.default, gradient), self.rows)
        if addition := self.head.additions.get("bias"):
            yield addition, self.add(aten.sum.dim_IntList, gradient, [0])

    def _part(self, whole: Any, words: range) -> Node:
        """A weight is cut before it is cast, so that each stage casts only its own blocks."""
        if whole.target is aten._to_copy.default:
            return self.add(whole.target, self._part(whole.args[0], words), **whole.kwargs)
        return self.add(aten.slice.Tensor, whole, 0, words.start, words.stop)
