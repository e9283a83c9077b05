"""Reads the loss of an eager call as a sum of terms, and finds what each term is a mean over.

The rules are those of `compiler/passes/loss_terms.py`. A graph has symbols for the numbers that Python reads from
tensors. Here such a number is known by its value alone.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from pipetrain.eager.nodes import (
    BATCH,
    MOVING,
    RELABELLING,
    SUMS,
    TRAINED,
    UNKNOWN,
    VIEWS,
    WEIGHTS,
    Node,
    ancestors,
    is_cross_entropy,
    plain,
)

_PASSING = (*RELABELLING, "neg", "rsub", "nan_to_num", "masked_fill", "where")  # what they pass on keeps its size
_DIFFERENCES = ("sub", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_COMPARISONS = ("lt", "le", "gt", "ge")
_EPSILON = 0.01  # the most that Python is taken to add to a count, to keep it from being 0


class Divisor(NamedTuple):
    count: float  # type: ignore[assignment]
    written: float  # as the model divides by it, with what keeps it from being 0
    flags: int  # what it follows from
    is_doubtful: bool = False  # the number may be a coefficient that matches it by chance


@dataclass(frozen=True)
class Term:
    """Its denominator is the product of `counts` and `scale`, in which every whole number takes part."""

    node: Node  # the op that made it a mean, or else its last op
    is_mean: bool = False
    reduced: Node | None = None  # what it sums, if it is a sum or a mean
    factors: frozenset[Node] = frozenset()  # of the elements that it sums
    counts: tuple[Divisor, ...] = ()
    scale: float = 1.0
    coefficient: float = 1.0

    @property
    def is_sum(self) -> bool:
        return self.reduced is not None and not self.is_mean

    @property
    def is_picked(self) -> bool:
        return self.reduced is not None and self.reduced.picked is not None

    def scaled(self, number: float, *, divide: bool = False) -> "Term":
        number = abs(number)
        if divide and self.is_sum:
            return replace(self, is_mean=True, scale=self.scale * number)
        term = self
        if isinstance(number, int) and number:
            term = replace(self, scale=self.scale * number if divide else self.scale / number)
        if self.reduced and number in self.reduced.shape:
            return term
        factor = 1 / number if divide and number else number
        # A large factor on what is no mean, such as the number of experts in a router's loss, only normalises it.
        return replace(term, coefficient=term.coefficient * (factor if self.is_mean else min(factor, 1)))

    def over(self, divisor: Divisor, node: Node) -> "Term":
        counts = (at for at in self.counts if not at.is_doubtful)  # that was a coefficient after all
        return replace(self, node=node, is_mean=True, counts=(*counts, divisor))


class Terms:
    """Goes through a call's scalars in order. `is_own` tells the tensors that the model keeps."""

    def __init__(
        self, nodes: Sequence[Node], loss: Node, samples: int, is_own: Callable[[Node], bool], *, training: bool
    ) -> None:
        self._nodes, self._samples, self._is_own, self._training = nodes, samples, is_own, training
        self.in_rows: set[Node] = set()  # the means that each row has to itself
        # The lines that scale a sum by a Python number, by whether that number is a count which Python has read.
        self.lines: dict[bool, set[str]] = {True: set(), False: set()}
        self._terms: dict[Node, list[Term]] = {}
        behind = ancestors([loss], lambda node: node.is_single or node.name in ("stack", "cat"))
        for node in sorted(behind, key=lambda node: node.index):
            if node.is_single and node.flags & WEIGHTS and node.flags & (BATCH | UNKNOWN):
                found = self._read(node)
                self._terms[node] = [Term(node)] if found is None else found
        self.of_loss = self._of([loss])

    def _of(self, items: Iterable[Any]) -> list[Term]:
        return [term for item in items if isinstance(item, Node) for term in self._terms.get(item, ())]

    def _read(self, node: Node) -> list[Term] | None:
        name, (first, second) = node.name, node.operands()
        if name in ("add", "sub"):
            return self._of([first]) + [term.scaled(float(node.kwargs.get("alpha", 1))) for term in self._of([second])]
        is_whole = name == "getitem" and first.is_single and first.picked is None
        if name in (*_PASSING, "copy", "setitem") or is_whole:
            return self._of(_passed(node))
        if name == "mul":
            first, second = (first, second) if first in self._terms else (second, first)
            return self._times(node, self._of([first]), second)
        if name == "div":
            return self._over(node, self._of([first]), second)
        if name in ("mean", *SUMS):
            return self._reduce(node, node.inputs[0], is_mean=name == "mean")
        if (held := node.held.get("count", node.held.get("numbers"))) is not None:  # a cross-entropy's, or `nanmean`'s
            count = float(held)
            return [Term(node, True, counts=(Divisor(count, count, BATCH),))]
        if node.reduction not in ("mean", "sum", "batchmean"):
            return None
        if node.reduction != "sum" and (node.reduction == "batchmean" or name == "ctc_loss"):
            rows = first.shape[:1] if node.reduction == "batchmean" else first.shape[1:-1]
            return [Term(node, True, first, scale=rows.numel())]
        return self._reduce(node, first, is_mean=node.reduction == "mean")

    def _reduce(self, node: Node, reduced: Node, *, is_mean: bool) -> list[Term] | None:
        if node.name in ("mean", "sum"):
            if not reduced.shape:
                return self._of([reduced])
            if reduced.name in ("stack", "cat") and all(part.is_single for part in reduced.inputs):
                terms = self._of(reduced.inputs)
                return self._over_number(node, terms, len(reduced.inputs), reads=False) if is_mean else terms
        inner = _linear_behind(reduced)
        factors = frozenset(plain(item) for at in inner if at.name == "mul" for item in at.inputs)
        size = reduced.shape.numel()
        if node.name == "cross_entropy" and not is_cross_entropy(node):  # soft labels
            size //= reduced.shape[min(1, len(reduced.shape) - 1)]
        term = Term(node, is_mean, reduced, factors, scale=size if is_mean else 1)
        # The elements may have been divided already, as in `(losses * mask / mask.sum()).sum()`.
        for division in inner:
            if divisor := self._count(_divisor_of(division), [term]):
                return [term.over(divisor, node)]
            number = None if is_mean else _python_divisor(division)
            if number and (divisor := self._read_count(node, term, number)):
                return [term.over(divisor._replace(is_doubtful=True), node)]
        return [term]

    def _times(self, node: Node, terms: list[Term], factor: Any) -> list[Term] | None:
        if not isinstance(factor := _number(factor), Node):
            return None if factor is None else [self._times_number(node, term, abs(factor)) for term in terms]
        size = 1  # as in `losses.mean() * (mask.numel() / mask.sum())`
        while factor.name in RELABELLING or (factor.name == "mul" and len(factor.inputs) == 1):
            size *= _whole_number(factor) if factor.name == "mul" else 1
            factor = factor.inputs[0]
        if factor.name != "div" or not isinstance(_number(factor.args[0]), Node):
            size *= _whole_number(factor) if factor.name == "rdiv" else 1
            if (divisor := _divisor_of(factor)) is not None:
                return self._over(node, [replace(term, scale=term.scale / size) for term in terms], divisor)
        is_switch = factor.dtype == torch.bool  # as in `loss * (count > 0)`
        return terms if is_switch or not factor.flags & BATCH else None

    def _times_number(self, node: Node, term: Term, number: float) -> Term:
        may_be_inverse = term.is_sum and isinstance(number, float) and number and number not in node.constants
        if may_be_inverse and (divisor := self._read_count(node, term, 1 / number)):
            return term.over(divisor._replace(is_doubtful=True), node)
        return term.scaled(number)

    def _over(self, node: Node, terms: list[Term], divisor: Any) -> list[Term] | None:
        if not isinstance(divisor := _number(divisor), Node):
            return None if divisor is None else self._over_number(node, terms, abs(divisor))
        if count := self._count(divisor, terms):
            return [term.over(count, node) for term in terms]
        return None if divisor.flags & BATCH else terms

    def _over_number(self, node: Node, terms: list[Term], number: float, *, reads: bool = True) -> list[Term] | None:
        if number == self._samples and all(self._has_one_row(term.node) for term in terms):
            self.in_rows.update(term.node for term in terms)
            return [Term(node, True, scale=number)]
        if number % 1 and any(at.args[1] == number and at.flags & WEIGHTS for at in self._reads):
            return None  # as in `loss / loss.item()`
        divided = []
        for term in terms:
            # A small whole number after a mean is far more often a constant than a count.
            may_count = not term.is_mean or number % 1 or (term.node.name == "div" and not term.counts)
            may_count = reads and (may_count or any(at.is_doubtful for at in term.counts))
            if may_count and (divisor := self._read_count(node, term, number)):
                divided.append(term.over(divisor, node))
            else:
                divided.append(replace(term, node=node if term.is_sum else term.node).scaled(number, divide=True))
        return divided

    @cached_property
    def _reads(self) -> list[Node]:
        return [node for node in self._nodes if node.name == "read"]

    def _counts_read(self, term: Term) -> Iterator[Divisor]:
        """Each with the number that Python got, and the total of each line, as a loop may add them up."""
        if term.reduced and term.reduced.picked is not None:
            yield Divisor(term.reduced.picked, term.reduced.picked, term.reduced.flags & ~WEIGHTS)
        totals: dict[str, Divisor] = {}
        for read in self._reads:
            source, number = read.args
            if source is None or source.shape:  # a size, or the sum of an array
                divisor = (
                    Divisor(number, number, read.flags) if read.flags & BATCH and not read.flags & WEIGHTS else None
                )
            else:
                divisor = self._count(source, [term])
            if divisor:
                yield divisor._replace(written=number)
                count, written, flags, _ = totals.get(read.line, Divisor(0, 0, 0))
                totals[read.line] = Divisor(count + divisor.count, written + number, flags | divisor.flags)
        yield from totals.values()
        # `max(mask.sum(), 1)` compares the tensor, and gives Python's own 1 where the count is less.
        for test in (node for node in self._nodes if node.name in _COMPARISONS and node.is_single):
            source, least = test.operands()
            if type(least) in (int, float) and (divisor := self._count(source, [term])) and divisor.count < least <= 1:
                yield divisor._replace(written=least)

    def _read_count(self, node: Node, term: Term, number: float) -> Divisor | None:
        """The count that Python has read, if `number` is one, or one that is kept from 0 or multiplied by a width."""
        counts = list(self._counts_read(term))
        width = term.reduced.shape[-1] if term.reduced and len(term.reduced.shape) > 1 else 1
        found = [at for at in counts if math.isclose(at.written, number)]
        found = found or [at for at in counts if 0 < number - at.written <= _EPSILON or (at.written, number) == (0, 1)]
        found = found or [at._replace(count=at.count * width) for at in counts if at.written * width == number]
        self.lines[bool(found)].add(node.line)
        return found[0]._replace(written=number) if found else None

    def _count(self, written: Any, terms: list[Term]) -> Divisor | None:
        """None unless it is one. What only keeps it from being 0 is left out, so that such a weight is 0."""
        if not (isinstance(count := written, Node) and written.is_single):
            return None
        factor, follows = 1.0, written.flags & (BATCH | UNKNOWN)
        while count.inputs:
            varying = [item for item in _passed(count) if item.flags & follows]
            if count.name == "mul" and len(count.inputs) == 1:
                factor *= next(at for at in count.operands() if not isinstance(at, Node)) or 0
            elif count.name in ("maximum", "max") and len(count.inputs) == 2:
                varying = [item for item in count.inputs if item.flags & follows]
            elif count.name == "add" and any(map(_is_little, count.operands())):
                varying = [item for item in count.inputs if not _is_little(item)]
            elif count.name not in (*RELABELLING, "where", "detach", "clamp", "masked_fill"):
                break
            if len(varying) != 1:
                return None
            count = varying[0]
        # An evaluation does not show what the model computes under `no_grad`.
        is_fixed = not written.flags & TRAINED or not (self._training or count.name in ("add", "sub"))
        if not (_is_for_all_rows(count) and "value" in count.held and is_fixed and self._is_count(count, terms)):
            return None
        value = float(count.held["value"]) * factor
        flags = count.flags | BATCH * bool(count.flags & UNKNOWN)
        return Divisor(value, float(written.held.get("value", value)), flags)

    def _is_count(self, count: Node, terms: list[Term]) -> bool:
        """Whether, as the divisor of `terms`, it sums something over the microbatch that is not being trained."""

        def adds(node: Node) -> bool:
            if node.name == "unbind":  # as in Python's `sum`
                return not (node.inputs[0].name == "batch" and node.dtype.is_floating_point)
            return node.name in (*RELABELLING, "detach", "add", "sub", "rsub")

        parts = [at for at in ancestors([count], adds) if not adds(at)]
        parts = [at for at in parts if at.flags or at.inputs]  # a sum may start from zeros
        return bool(parts) and all(self._sums_samples(part, terms) for part in parts)

    def _sums_samples(self, node: Node, terms: list[Term]) -> bool:
        if node.name == "batch":
            return all(term.is_sum for term in terms)
        if node.name not in ("mean", *SUMS):
            return False
        if node.flags & WEIGHTS:  # the weights of a weighted mean, but not `loss / loss.detach()`
            return all(plain(node.inputs[0]) in term.factors for term in terms)
        if node.flags & BATCH:
            return not self._measures_target(node)
        # A mask may have come through NumPy, but a buffer or a vector of coefficients counts nothing.
        sources = [at for at in ancestors([node]) if at.flags & UNKNOWN and not at.inputs]
        masks = (at for at in sources if len(at.shape) > 1 or not at.dtype.is_floating_point)
        return not sources or not all(map(self._is_own, masks))

    @cached_property
    def _targets(self) -> set[Node]:
        """Of a regression."""
        differences = (node for node in self._nodes if node.name in _DIFFERENCES and node.flags & WEIGHTS)
        return {_whole(item) for node in differences for item in node.inputs}

    def _measures_target(self, node: Node) -> bool:
        """Whether it is the size of a regression's target, as in a relative error. A mask made from it is not."""
        behind = ancestors([node], lambda member: member.dtype != torch.bool)
        return any(member.dtype != torch.bool and member in self._targets for member in behind)

    def _has_one_row(self, node: Node) -> bool:
        """Whether it reads just one row of some tensor that has a row for each sample."""
        rows: dict[Node, set[str]] = {}
        for pick in ancestors([node]):
            if (row := _row(pick)) is None or (whole := pick.inputs[0]).shape[:1] != (self._samples,):
                continue
            if len(pick.shape) < len(whole.shape) or (self._samples > 1 and pick.shape[:1] == (1,)):
                rows.setdefault(whole, set()).add(repr(row))
        return any(len(picked) == 1 for picked in rows.values())

    # What `refuse_unread_counts` asks.

    def name(self, node: Node) -> str:
        return node.name

    def inputs(self, node: Node) -> list[Node]:
        return node.inputs

    def has_weights(self, node: Node) -> bool:
        return bool(node.flags & WEIGHTS)

    def divisors(self, node: Node) -> list[Node]:
        if node.name == "normalize" and len(node.shape) == 1:
            return [node]
        at = _divisor_of(node)  # no number in Python, which may equal a count by chance
        return [at] if isinstance(at, Node) and plain(at).is_single and not self._has_one_row(at) else []

    def is_total(self, node: Node) -> bool:
        is_total = _is_for_all_rows(node) or (node.name in ("cumsum", "normalize") and len(node.shape) == 1)
        return is_total and bool(node.flags & BATCH) and not self._measures_target(node)

    def line(self, node: Node) -> str:
        return node.line


def _is_for_all_rows(node: Node) -> bool:
    """Its shape does not tell, as a microbatch of one sample has a single number for each row too."""
    if not node.shape or node.name not in ("sum", "nansum", "mean") or not node.is_single:
        return not node.shape
    dims = node.argument(1, "dim", "axis")
    return len(node.inputs[0].shape) == len([dims] if type(dims) is int else dims or node.shape)


def _row(node: Node) -> Any:
    """Where along the first dimension it takes a part of its input, if it does."""
    if node.name in ("unbind", "split", "chunk"):
        return None if node.argument(1 if node.name == "unbind" else 2, "dim") else node.output
    if node.name in ("select", "narrow"):
        return None if node.argument(1, "dim") else node.argument(2, "index", "start")
    index = node.args[1] if node.name == "getitem" else None
    index = index[0] if type(index) is tuple and index else index
    return index if type(index) is int or (type(index) is slice and index.stop and node.shape[:1] == (1,)) else None


def _passed(node: Node) -> list[Node]:
    """The inputs whose values it passes on."""
    if node.name == "where":
        return [item for item in node.inputs if item.dtype != torch.bool]
    if node.name in ("copy", "setitem"):
        return node.inputs[1:][-1:]
    return node.inputs if node.name in ("mul", "add", "sub") else node.inputs[:1]


def _linear_behind(node: Node) -> list[Node]:
    """It, and the ops whose elements it passes on or multiplies together."""
    found = [node]
    for member in found:
        if member.name in (*_PASSING, *MOVING, "getitem", "mul", "sum"):
            found += [item for item in _passed(member) if item not in found]
    return found


def _whole(node: Node) -> Node:
    """The tensor that it is a part or a copy of."""
    while node.name in VIEWS and node.inputs and node.picked is None:
        node = node.inputs[0]
    return node


def _divisor_of(node: Node) -> Any:
    is_inverse = node.name in ("reciprocal", "rdiv") or (node.name == "pow" and node.argument(1, "exponent") == -1)
    return node.operands()[1] if node.name == "div" else node.inputs[0] if is_inverse else None


def _python_divisor(node: Node) -> float | None:
    """The number that it divides by, if Python has computed that after reading from a tensor."""
    numbers = node.operands()[1:] if node.name == "div" else node.operands() if node.name == "mul" else ()
    number = next((abs(at) for at in numbers if type(at) in (int, float)), None)
    if not (number and node.line) or number in node.constants:
        return None
    return number if node.name == "div" else 1 / number if isinstance(number, float) else None


def _whole_number(node: Node) -> int:
    return next((abs(item) for item in node.operands() if type(item) is int and item), 1)


def _number(item: Any) -> Any:
    """The Python number that a tensor was made from, or else the item itself."""
    if isinstance(item, Node) and not item.flags and "value" in item.held and plain(item).name not in SUMS:
        return item if any(at.name == "given" for at in ancestors([item])) else item.held["value"].item()
    return item


def _is_little(item: Any) -> bool:
    """Whether adding it only keeps a count from being 0."""
    if isinstance(item, Node):
        if item.flags or "value" not in item.held or plain(item).name in SUMS:
            return plain(item).name == "eq" and item.is_single  # as in `count + (count == 0)`
        item = item.held["value"].item()
    return type(item) in (int, float) and 0 <= item <= 1
