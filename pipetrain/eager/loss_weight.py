"""Finds the loss weight of an eager call for `train.loss_weight=auto`: the count that the loss is a mean over.

Eager stages and the plain loop of `pipetrain check` both use it. A graph has `compiler/passes/loss_weight.py`.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipetrain.codegen.microbatch_weight import AUXILIARY, CHOOSE, Count, Counts, check_agreement, count
from pipetrain.codegen.unread_counts import refuse_unread_counts
from pipetrain.eager.dataflow import Dataflow
from pipetrain.eager.loss_terms import Term, Terms
from pipetrain.eager.nodes import ACTIVATIONS, BATCH, RANDOM, Node, ancestors, is_cross_entropy, plain, reaching
from pipetrain.ir.batch import FlatBatch
from pipetrain.utils.errors import RefusedError

_SOFTMAXES = ("log_softmax", "logsumexp", "cross_entropy")


class Weighing(NamedTuple):
    """A number in Python is taken for a count by its value alone, so a step compares what became of each line's."""

    counts: Counts
    has_count: bool = False  # the loss is a mean over one; otherwise the weight is the samples
    is_unexpected: bool = False  # the probe has found otherwise
    counted_lines: tuple[str, ...] = ()  # where such a count has given a weight that is not the samples
    uncounted_lines: tuple[str, ...] = ()  # where the number was no count, and the weight is the samples

    @property
    def stands_alone(self) -> bool:
        """Whether its weight is sure without a look at the step's other microbatches."""
        return len(self.counts.counts) == 1 and not (self.counted_lines or self.is_unexpected)


class Denominators(Dataflow):
    """Watches one call of `module` on `batch`."""

    def __init__(self, module: nn.Module, batch: FlatBatch, *, training: bool = True) -> None:
        super().__init__(batch.tensors.values(), training=training)
        self._module, self._samples, self._training = module, batch.samples, training
        self._row_shapes = tuple(tuple(shape[1:]) for shape in batch.shapes())

    def hold(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if is_cross_entropy(node) and node.reduction == "mean":
            labels, weights = args[2 if node.name == "linear_cross_entropy" else 1], kwargs.get("weight")
            ignored = kwargs.get("ignore_index")
            counted = labels != (-100 if ignored is None else ignored)
            if weights is not None:
                counted = weights.detach().float()[labels.long() * counted] * counted
            node.held = {"count": counted.sum()}
        elif node.name == "nanmean" and node.is_single:
            node.held = {"numbers": args[0].isnan().logical_not().sum()}

    def weigh(self, loss: Tensor, *, expects_count: bool = False) -> Weighing:
        """After the call. It `expects_count` if the model's loss is a mean over a count on some other branch."""
        weighing = self._weigh(self.node_of(loss))
        if expects_count and not (weighing.has_count or loss.any()):  # a guard for a microbatch with nothing to count
            weighing = self._of([Count(0)])
        return weighing._replace(is_unexpected=weighing.has_count != expects_count)

    def _weigh(self, last: Node) -> Weighing:
        entropies = reaching([node for node in self.nodes if "count" in node.held], last)
        if entropies != [plain(last)]:
            terms = Terms(self.nodes, last, self._samples, self._is_own, training=self._training)
            entropies = [node for node in entropies if node not in terms.in_rows]
        if len(entropies) == 1:
            return self._of([count([entropies[0].held["count"]], (), False, entropies[0].line)])
        if entropies:
            return self._of([])
        weighing = self._of(list(map(_count, means := self._deciding(terms))))
        if not means:
            return weighing._replace(uncounted_lines=tuple(terms.lines[False]))
        is_other = weighing.counts.weight() != self._samples
        return weighing._replace(counted_lines=tuple(terms.lines[True]) if is_other else ())

    def _of(self, counts: Sequence[Count]) -> Weighing:
        return Weighing(Counts(self._samples, self._row_shapes, tuple(counts) or (Count(self._samples),)), bool(counts))

    def _deciding(self, terms: Terms) -> list[Term]:
        """The means whose counts must agree, and give the weight."""
        largest = max((term.coefficient for term in terms.of_loss), default=0.0)
        main = [term for term in terms.of_loss if term.coefficient > AUXILIARY * largest]
        refuse_unread_counts(terms, [term.node for term in main if not (term.counts or term.is_picked)])
        means = [term for term in main if term.is_mean]
        if any(term.counts or term.is_picked for term in means):
            return means
        # A mean over all elements goes by the samples, unless it is a cross-entropy over tokens written by hand.
        behind = ancestors(term.node for term in means)
        is_entropy = any(at.name in _SOFTMAXES and at.inputs[0].shape[:-1] != (self._samples,) for at in behind)
        return means if is_entropy else []

    @cached_property
    def _own(self) -> set[int]:
        held = (at for member in self._module.modules() for at in vars(member).values() if isinstance(at, Tensor))
        return set(map(id, (*self._module.buffers(), *held)))

    def _is_own(self, node: Node) -> bool:
        return id(node.tensor()) in self._own


def _count(term: Term) -> Count:
    by_shape = not (term.is_picked or any(at.flags & BATCH for at in term.counts))
    is_late = any(at.flags & (ACTIVATIONS | RANDOM) for at in term.counts)
    factors = [term.scale, *(at.count for at in term.counts)]
    if is_late:  # an overflow makes the step one to skip, and not one to refuse
        factors = [abs(at) if math.isfinite(at) else 1 for at in factors]
    guarded = None if is_late or not term.counts else term.scale * math.prod(at.written for at in term.counts)
    return count(factors, (), by_shape, term.node.line, guarded)


def check_step(weighings: Sequence[Weighing]) -> None:
    """Refuses a step whose microbatches have no weights that fit together."""
    check_agreement(weighing.counts for weighing in weighings)
    counted = {line for weighing in weighings for line in weighing.counted_lines}
    for line in sorted(counted.intersection(line for weighing in weighings for line in weighing.uncounted_lines)):
        raise RefusedError(
            f"train.loss_weight: the loss is divided by a Python number in {line}, which equals a count that the model "
            f"has read from a tensor in only some microbatches. Divide by the count's tensor, or choose {CHOOSE}"
        )
    others = (at.counts for at in weighings if at.has_count and at.counts.weight() not in (0, at.counts.samples))
    if not all(weighing.has_count for weighing in weighings) and (other := next(others, None)):
        raise RefusedError(
            f"train.loss_weight: the loss is a mean over a count (in {other.counts[0].line or 'the model'}) in only "
            f"some of a step's microbatches, as the others take another branch. Choose {CHOOSE}"
        )
