"""Reads the loss as a sum of terms, and finds what each term is a mean over."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from pipetrain.ir.graph import StepGraph, ancestors, evaluate, is_literal, origin, reads, same_sizes
from pipetrain.ir.nodes import (
    SYMBOLIC,
    Source,
    argument,
    is_random,
    op_name,
    reads_only_shape,
    schema,
    source,
    storage_owner,
    symbols,
    typical,
    value,
)

aten = torch.ops.aten

CROSS_ENTROPIES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
MEAN, _SUM = 1, 2  # as a loss op's `reduction`

_RELABELLING = ("view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "alias", "clone", "_to_copy")
_PASSING = (*_RELABELLING, "neg", "rsub", "nan_to_num", "masked_fill", "where")  # what they pass on keeps its size
_MOVING = ("t", "transpose", "permute", "slice", "index")
_SUMS = ("sum", "nansum", "count_nonzero", "dot")
_DIFFERENCES = ("sub", "mse_loss", "smooth_l1_loss", "huber_loss")


@dataclass(frozen=True)
class Term:
    """Its denominator is the product of `counts` and `divisors`, over that of `multipliers`.

    Sizes are plain numbers in one graph and symbols in another, and nothing tells the former from constants. So every
    whole number takes part: a constant scales all microbatches' weights alike.
    """

    node: Node  # the op that made it a mean, or else its last op
    is_mean: bool = False
    reduced: tuple[Any, ...] | None = None  # the shape of what it sums, if it is a sum or a mean
    factors: frozenset[Node] = frozenset()  # of the elements that it sums
    counts: tuple[Node, ...] = ()  # tensors of no dimensions, or a mean cross-entropy for its own denominator
    divisors: tuple[Any, ...] = ()
    multipliers: tuple[Any, ...] = ()
    divisions: tuple[Node, ...] = ()  # the ops that divide by `counts`
    guards: tuple[tuple[Node, tuple[Any, ...]], ...] = ()  # each count as it is divided by, and the `divisors` in that
    coefficient: float = 1.0

    @property
    def is_sum(self) -> bool:
        return self.reduced is not None and not self.is_mean

    def scaled(self, number: Any, *, divide: bool = False) -> "Term":
        number = number if isinstance(number, SYMBOLIC) else abs(number)
        if divide and self.is_sum:
            return replace(self, is_mean=True, divisors=(*self.divisors, number))
        term = self
        if isinstance(number, SYMBOLIC) or (isinstance(number, int) and number):
            field = "divisors" if divide else "multipliers"
            term = replace(self, **{field: (*getattr(self, field), number)})  # type: ignore[arg-type]
        if any(same_sizes([number], [size]) for size in self.reduced or ()) or _is_unknown(number):
            return term
        factor = abs(typical(number)) if isinstance(number, SYMBOLIC) else number
        factor = 1 / factor if divide and factor else factor
        # A large factor on what is no mean, such as the number of experts in a router's loss, only normalises it.
        return replace(term, coefficient=term.coefficient * (factor if self.is_mean else min(factor, 1)))


def _is_unknown(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and number.node.hint is None


def _is_single(node: Any) -> bool:
    example = value(node) if isinstance(node, Node) else None
    return isinstance(example, torch.Tensor) and same_sizes(example.shape, [1] * example.dim())


def _operands(node: Node) -> list[Node]:
    """The inputs whose values it passes on."""
    first = 1 if op_name(node) in ("where", "copy") else 0
    last = None if op_name(node) in ("where", "mul", "add", "sub") else first + 1
    return [item for item in node.args[first:last] if isinstance(item, Node)]


class Terms:
    """Goes through the forward ops in order, and keeps the terms of each result that has a single element."""

    def __init__(self, step: StepGraph, loss: Node, samples: int) -> None:
        self._step, self._samples = step, samples
        self.binders = {name: node for node in step.ops() for name in node.meta.get("binds", ())}
        self.in_rows: set[Node] = set()  # the counts of the means that each row has to itself
        self._differentiated = {origin(node).position for node in step.ops() if origin(node).backward}
        self._from_batch: set[Node] = set()
        self._from_weights: set[Node] = set()  # by way of floating-point values, and so through no mask
        self._targets: set[Node] = set()  # of a regression
        self._terms: dict[Node, list[Term]] = {}
        for node in (node for node in step.graph.nodes if source(node) or not origin(node).backward):
            inputs = node.all_input_nodes
            if source(node) is Source.BATCH or is_random(node) or not self._from_batch.isdisjoint(inputs):
                self._from_batch.add(node)
            if source(node) is Source.PARAMETER or (_carries(node) and not self._from_weights.isdisjoint(inputs)):
                self._from_weights.add(node)
                if op_name(node) in _DIFFERENCES:
                    self._targets.update(map(_whole, inputs))
            if node in self._from_batch and node in self._from_weights and _is_single(node):
                found = self._read(node)
                self._terms[node] = [Term(node)] if found is None else found
        self.of_loss = self._of([loss])

    def _of(self, items: Iterable[Any]) -> list[Term]:
        return [term for item in items if isinstance(item, Node) for term in self._terms.get(item, ())]

    def _read(self, node: Any) -> list[Term] | None:
        name = op_name(node)
        if name in ("add", "sub"):
            alpha = node.kwargs.get("alpha", 1)
            return self._of(node.args[:1]) + [term.scaled(float(alpha)) for term in self._of(node.args[1:2])]
        if name in (*_PASSING, "copy"):
            return self._of(_operands(node))
        if name == "select" and _is_single(node.args[0]):  # after `keepdim=True`
            return [term for term in self._of(node.args[:1]) if term.counts] or None
        if name == "mul":
            first, second = node.args if node.args[0] in self._terms else node.args[::-1]
            return self._times(node, self._of([first]), second)
        if name == "div":
            return self._over(node, self._of(node.args[:1]), node.args[1])
        if name in ("mean", *_SUMS):
            return self._reduce(node, node.args[0], is_mean=name == "mean")
        op = node.args[0] if node.target is operator.getitem else node
        if any(declared.name == "reduction" for declared in getattr(schema(op), "arguments", ())):
            reduction = argument(op, "reduction")
            if op.target in CROSS_ENTROPIES and reduction == MEAN:
                return [Term(node, True, (), counts=(op,))]
            return self._reduce(node, op.args[0], is_mean=reduction == MEAN) if reduction in (MEAN, _SUM) else None
        return None

    def _reduce(self, node: Node, reduced: Any, *, is_mean: bool) -> list[Term] | None:
        shape = tuple(value(reduced).shape)
        if op_name(node) in ("mean", "sum"):
            if not shape:
                return self._of([reduced])
            if op_name(reduced) in ("stack", "cat") and all(map(_is_single, parts := reduced.args[0])):
                return self._over(node, self._of(parts), len(parts)) if is_mean else self._of(parts)
        inner = _linear_behind(reduced)
        factors = frozenset(_plain(item) for at in inner if op_name(at) == "mul" for item in _operands(at))
        term = Term(node, is_mean, shape, factors, divisors=shape if is_mean else ())
        # The elements may have been divided already, as in `(losses * mask / mask.sum()).sum()`.
        for division in inner:
            if _is_unknown(divisor := divisor_of(division)):
                return self._over(node, [term], divisor)
            if divided := self._over_count(division, [term], divisor):
                return divided
        return [term]

    def _number(self, item: Any) -> Any:
        """The Python number that a tensor was made from, or else the item itself."""
        if isinstance(item, Node) and _plain(item).target is aten.scalar_tensor.default:
            return _plain(item).args[0]
        is_made = isinstance(item, Node) and item not in self._from_batch and is_literal(item)
        return evaluate(self._step, item).item() if is_made and op_name(_plain(item)) not in _SUMS else item

    def _times(self, node: Node, terms: list[Term], factor: Any) -> list[Term] | None:
        if not isinstance(factor := self._number(factor), Node):
            if _is_inverse(factor) and all(term.is_sum for term in terms):
                return self._over(node, terms, 1 / factor)
            return None if _is_unknown(factor) else [term.scaled(factor) for term in terms]
        sizes: tuple[Any, ...] = ()  # as in `losses.mean() * (mask.numel() / mask.sum())`
        while op_name(factor) in _RELABELLING or (op_name(factor) == "mul" and len(factor.all_input_nodes) == 1):
            if op_name(factor) == "mul" and isinstance(size := factor.args[1], int | torch.SymInt):
                sizes += (size,)
            factor = factor.args[0]
        if op_name(factor) in ("reciprocal", "pow") and divisor_of(factor):
            terms = [replace(term, multipliers=term.multipliers + sizes) for term in terms]
            return self._over(factor, terms, factor.args[0], at=node)
        is_switch = value(factor).dtype == torch.bool  # as in `loss * (count > 0)`
        return terms if is_switch or factor not in self._from_batch else None

    def _over(self, node: Node, terms: list[Term], divisor: Any, at: Node | None = None) -> list[Term] | None:
        if isinstance(divisor := self._number(divisor), Node):
            if divided := self._over_count(node, terms, divisor):
                return [replace(term, node=at or node) for term in divided]
            return None if divisor in self._from_batch else terms
        numbers = [self.binders.get(name) for name in symbols(divisor)]
        items = [at.args[0] for at in numbers if at and at.target is aten._local_scalar_dense.default]
        if not all(self._is_count(item, terms) for item in items):
            # `count.clamp(min=1).item()` is a count, but `loss.item()` is none.
            return (len(items) == 1 and self._over_count(node, terms, items[0])) or None
        if same_sizes([divisor], [self._samples]) and all(self._has_one_row(term.node) for term in terms):
            self.in_rows.update(count for term in terms for count in term.counts)
            return [Term(node, True, (), divisors=(divisor,))]
        return [
            replace(term, node=node if term.is_sum or _is_unknown(divisor) else term.node).scaled(divisor, divide=True)
            for term in terms
        ]

    def _over_count(self, division: Node, terms: list[Term], count: Any) -> list[Term]:
        """Empty unless `count` is one. What only keeps it from being 0 is left out, so that such a weight is 0."""
        factors: tuple[Any, ...] = ()
        if not _is_single(written := count):
            return []
        while True:
            name, varying = op_name(count), [item for item in _operands(count) if item in self._from_batch]
            if name == "mul" and len(count.all_input_nodes) == 1:
                factors += count.args[1:]
            elif name in ("maximum", "where"):
                varying = [item for item in count.args[-2:] if item in self._from_batch and not reads_only_shape(item)]
            elif name == "add" and self._is_little(count.args[1]):
                varying = count.args[:1]
            elif name not in (*_RELABELLING, "detach", "clamp", "clamp_min", "masked_fill"):
                break
            if len(varying) != 1:
                return []
            count = varying[0]
        if not (_is_for_all_rows(count) and self._is_count(count, terms)):
            return []
        return [
            replace(
                term,
                is_mean=True,
                counts=(*term.counts, count),
                divisors=term.divisors + factors,
                divisions=(*term.divisions, division),
                guards=(*term.guards, (written, factors)),
            )
            for term in terms
        ]

    def _is_little(self, item: Any) -> bool:
        """Whether adding it only keeps a count from being 0."""
        if isinstance(item := self._number(item), Node):
            return op_name(_plain(item)) == "eq" and _is_single(item)  # as in `count + (count == 0)`
        return type(item) in (int, float) and 0 <= item <= 1

    def _is_count(self, node: Any, terms: list[Term]) -> bool:
        """Whether, as the divisor of `terms`, it sums something over the microbatch that is not being trained."""
        if op_name(node := _plain(node)) in ("add", "sub", "rsub"):
            return all(self._is_count(item, terms) for item in node.all_input_nodes)
        if node.target is operator.getitem and op_name(node.args[0]).startswith("unbind"):  # as in Python's `sum`
            rows = _plain(node.args[0].args[0])
            return not (source(rows) and value(rows).is_floating_point()) and self._is_count(rows, terms)
        if source(node):
            return source(node) is Source.BATCH and all(term.is_sum for term in terms)
        if op_name(node) not in ("mean", *_SUMS):
            return False
        if node in self._from_weights:  # the weights of a weighted mean, but not `loss / loss.detach()`
            is_fixed = origin(node).position not in self._differentiated
            return is_fixed and all(_plain(node.args[0]) in term.factors for term in terms)
        return not self._measures_target(node) if node in self._from_batch else not reads(ancestors([node]))

    def _measures_target(self, node: Node) -> bool:
        """Whether it is the size of a regression's target, as in a relative error. A mask made from it is not."""

        def has_values(member: Node) -> bool:
            return getattr(value(member), "dtype", None) != torch.bool and not reads_only_shape(member)

        return any(map(has_values, ancestors([node], lambda member, _: has_values(member)) & self._targets))

    def _has_one_row(self, node: Node) -> bool:
        """Whether it reads just one row of some tensor that has a row for each sample."""
        rows: dict[Node, set[Any]] = {}
        for pick in ancestors([node]):
            op: Any = pick.args[0] if pick.target is operator.getitem else pick
            is_row = op_name(op) in ("select", "unbind", "split", "slice") and argument(op, "dim") == 0
            if is_row and isinstance(value(pick), torch.Tensor):
                whole, part = value(op.args[0]).shape, value(pick).shape
                is_one = len(part) < len(whole) or (self._samples > 1 and same_sizes(part[:1], [1]))
                if is_one and same_sizes(whole[:1], [self._samples]):
                    rows.setdefault(op.args[0], set()).add(repr(pick.args[1:]))
        return any(len(picked) == 1 for picked in rows.values())

    # What `refuse_unread_counts` asks.

    def name(self, node: Node) -> str:
        return op_name(node)

    def inputs(self, node: Node) -> list[Node]:
        return node.all_input_nodes

    def has_weights(self, node: Node) -> bool:
        return node in self._from_weights

    def divisors(self, node: Node) -> list[Node]:
        divisor = divisor_of(node)
        if op_name(node) == "mul" and _is_unknown(node.args[1]) and isinstance(node.args[1], torch.SymFloat):
            divisor = node.args[1] if "Div" in str(node.args[1].node.expr.func) else divisor
        numbers = [self.binders[name] for name in symbols(divisor) & self.binders.keys()]
        found = [at.args[0] for at in numbers] if numbers else [divisor]
        return [at for at in found if isinstance(at, Node) and _is_single(_plain(at)) and not self._has_one_row(at)]

    def is_total(self, node: Node) -> bool:
        is_running = op_name(node) == "cumsum" and value(node).dim() == 1
        return node in self._from_batch and (is_running or _is_for_all_rows(node)) and not self._measures_target(node)

    def line(self, node: Node) -> str:
        return origin(node).line


def _is_for_all_rows(node: Node) -> bool:
    """Its shape does not tell, as a microbatch of one sample has a single number for each row too."""
    if not value(node).dim() or op_name(node) not in ("sum", "nansum", "mean", "linalg_vector_norm"):
        return not value(node).dim()
    return len(argument(node, "dim") or ()) in (0, value(node.args[0]).dim())


def _linear_behind(node: Node) -> list[Node]:
    """It, and the ops whose elements it passes on or multiplies together."""
    found = [node]
    for member in found:
        if op_name(member) in (*_PASSING, *_MOVING, "mul", "sum"):
            found += [item for item in _operands(member) if item not in found]
    return found


def _plain(node: Any) -> Any:
    while op_name(node) in (*_RELABELLING, "detach"):
        node = node.args[0]
    return node


def _carries(node: Node) -> bool:
    example = value(node)
    is_number = isinstance(example, torch.Tensor) and not (example.is_floating_point() or example.is_complex())
    return not (is_number or reads_only_shape(node))


def _whole(node: Any) -> Node:
    """The tensor that it is a part or a copy of."""
    while (whole := storage_owner(_plain(node))) is not node:
        node = whole
    return node


def divisor_of(node: Node) -> Any:
    name = op_name(node)
    if name == "mul" and _is_inverse(node.args[1]):
        return 1 / node.args[1]  # type: ignore[operator]
    is_inverse = name == "reciprocal" or (name == "pow" and type(node.args[1]) in (int, float) and node.args[1] == -1)
    return node.args[1] if name == "div" else node.args[0] if is_inverse else None


def _is_inverse(number: Any) -> bool:
    """Whether it is a constant over a number that depends on values, as `1 / count.item()` is."""
    if not _is_unknown(number):
        return False
    kind, parts = type(number.node.expr).__name__, number.node.expr.args
    return ("TrueDiv" in kind and not parts[0].free_symbols) or (kind == "FloatPow" and parts[1] == -1.0)
