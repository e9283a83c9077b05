"""Sequence parallelism: between the divided matmuls, each rank works on its own share of the microbatch's tokens.

A tensor's leading dimensions, such as samples and positions, are divided as one. Its part has size 1 in all but the
last of them. Where the ranks do not divide the tokens, the last parts end in padding, which may hold anything.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler import tp_ops
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.plan_notes import label_new_ops
from pipetrain.compiler.parallel.rules import SUM, operands
from pipetrain.distributed import collectives
from pipetrain.ir.graph import StepGraph, invariant_nodes, origin, same_sizes
from pipetrain.ir.mesh import PARTIAL, REPLICATE
from pipetrain.ir.nodes import depends_on_values, has_side_effect, is_view, leaves, symbols, typical, value

aten = torch.ops.aten

_LABEL = "shard:tokens"

Leading = tuple[Any, ...]  # the sizes of the dimensions that make up the tokens
Form = Leading | str | None  # or `SUM`, or None for a whole tensor


class _Strategy(NamedTuple):
    inputs: list[Form]
    results: list[Form]


def divide_tokens(step: StepGraph, context: PlanContext) -> None:
    """Each all-reduce of activations becomes a reduce-scatter, and what must be whole again is gathered."""
    if not context.settings.mesh.sequence_parallel:
        return
    label_new_ops(step)
    tp, invariant = context.mesh.size(tp_ops.AXIS), invariant_nodes(step)
    sums = [node for node in step.find(collectives.all_reduce) if node not in invariant and _has_tokens(node, tp)]
    strategies = _propagate(step, sums)
    # A sum that only goes on to a matmul would be gathered at once.
    working: set[Node] = set()
    for node in reversed(strategies):
        is_passing = is_view(node) or node.target in (aten._to_copy.default, collectives.all_reduce)
        working |= {node} if working.intersection(node.users) or not is_passing else set()
    if not working.issuperset(sums):
        strategies = _propagate(step, working.intersection(sums))
    rewriter = _Rewriter(step, tp)
    for node in step.ops():
        rewriter.rewrite(node, strategies.get(node))


def _has_tokens(node: Node, tp: int) -> bool:
    *leading, width = value(node).shape or [1]
    is_wide = symbols(width) or width > 1
    return bool(len(leading) in (1, 2) and is_wide and not depends_on_values(node)) and (
        bool(symbols(leading)) or math.prod(leading) > tp
    )


def _leading(shape: Sequence[Any], tokens: Sequence[Any]) -> Leading | None:
    """The fewest first dimensions that have as many elements as `tokens`."""
    prefixes = (tuple(shape[:count]) for count in range(1, len(shape) + 1))
    return next((prefix for prefix in prefixes if rules.same_count(prefix, tokens)), None)


def _propagate(step: StepGraph, sums: Collection[Node]) -> dict[Node, _Strategy]:
    strategies: dict[Node, _Strategy] = {}
    sums = set(sums)
    for node in step.ops():
        divided = [(index, strategies[item].results) for index, item in enumerate(operands(node)) if item in strategies]
        if node in sums:
            strategies[node] = _Strategy([None], [_leading(value(node).shape, value(node).shape[:-1])])
        elif divided and node.target is operator.getitem:
            strategies[node] = _Strategy([], [divided[0][1][node.args[1]]])  # type: ignore[index]
        elif divided and node.meta["placement"] == str(REPLICATE):
            found = (_follow(node, index, forms[0]) for index, forms in divided if isinstance(forms[0], tuple))
            if strategy := next(filter(None, found), None):
                strategies[node] = strategy
    return strategies


def _follow(node: Node, index: int, leading: Leading) -> _Strategy | None:
    """How the op runs if that operand is divided. A matmul would need its input again, so it takes a whole one."""
    if has_side_effect(node) or depends_on_values(node) or node.target in (*rules.MATMULS, *rules.ATTENTION):
        return None
    if rules.checks_values(node):
        return None
    tensors, count = rules.tensors_of(node), len(operands(node))
    if node.target is aten.expand.default and math.prod(map(typical, tensors[0].shape[len(leading) :])) > 1:
        return None  # it repeats each token for its experts, which need all tokens
    if node.target in rules.RESHAPES:
        after = _leading(tensors[1].shape, leading)
        return _Strategy([leading], [after]) if after else None
    dims = [dim for dim, size in enumerate(leading) if not same_sizes([size], [1])]
    rows = {row[index]: row for row in rules.rows(node)}
    if not rows.keys() >= set(dims):
        return None
    forms: list[Form] = []
    for place, tensor in enumerate(tensors):
        entries = [rows[dim][place] for dim in dims]
        if entries == dims and same_sizes(tensor.shape[: len(leading)], leading):
            forms.append(leading)
        elif set(entries) in ({None}, {SUM}):
            forms.append(entries[0])  # type: ignore[arg-type]
        elif place < count and torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
            forms.append(leading)  # it is broadcast over some of the tokens, as a position's embedding is
        else:
            return None
    return _Strategy(forms[:count], forms[count:])


class _Rewriter:
    def __init__(self, step: StepGraph, tp: int) -> None:
        self._step, self._tp = step, tp
        self._forms: dict[Node, Form] = {}
        self._wholes: dict[tuple[Node, bool], Node] = {}

    def rewrite(self, node: Node, strategy: _Strategy | None) -> None:
        whole = value(node)
        if node.target is not operator.getitem:
            wanted = iter(strategy.inputs if strategy else [None] * len(operands(node)))
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda at: self._convert(at, next(wanted), node))
        if strategy is None:
            return
        form = strategy.results[0]
        if node.target is collectives.all_reduce:
            with self._step.before(node):
                rows = self._as_rows(node.all_input_nodes[0], form)
                rows = tp_ops.collective(self._step, _LABEL, collectives.reduce_scatter, rows, tp_ops.AXIS, self._tp)
            node.target, node.args, node.kwargs = aten.reshape.default, (rows,), {}
            del node.meta["collective"]
        elif SUM in strategy.results:
            self._clear_padding(node, strategy)
        rules.resize(node, self._local_shape(leaves(whole)[0], form))
        tp_ops.labelled(
            self._step.retrace(node), {None: REPLICATE, SUM: PARTIAL}[form] if form in (None, SUM) else _LABEL
        )
        tp_ops.draw_own_numbers(node)
        self._forms[node] = form

    def _local_shape(self, whole: Any, form: Form) -> list[Any] | None:
        if whole is None or not isinstance(form, tuple):
            return None if whole is None else list(whole.shape)
        return [*[1] * (len(form) - 1), (math.prod(form) + self._tp - 1) // self._tp, *whole.shape[len(form) :]]

    def _as_rows(self, whole: Node, leading: Any) -> Node:
        rows = self._step.add(aten.reshape.default, whole, [math.prod(leading), *value(whole).shape[len(leading) :]])
        return tp_ops.labelled(rows, whole.meta.get("placement", REPLICATE))

    def _clear_padding(self, node: Node, strategy: _Strategy) -> None:
        for item, form in dict(zip(operands(node), strategy.inputs)).items():
            if isinstance(form, tuple) and (symbols(form) or math.prod(form) % self._tp):
                with self._step.before(node):
                    node.replace_input_with(item, tp_ops.fill_padding(self._step, item, len(form) - 1, math.prod(form)))

    def _convert(self, item: Node, wanted: Form, user: Any) -> Node:
        has, step = self._forms.get(item), self._step
        is_aligned = (
            torch.Tag.pointwise not in getattr(user.target, "tags", ()) or value(item).dim() == value(user).dim()
        )
        if isinstance(has, tuple) and isinstance(wanted, tuple) and same_sizes(has, wanted) and is_aligned:
            return item
        whole = item if has is None else self._make_whole(item, has, user)
        if not isinstance(wanted, tuple):
            return whole
        with step.before(user):
            if torch.Tag.pointwise in user.target.tags:
                sizes = [*[1] * (value(user).dim() - value(whole).dim()), *value(whole).shape]
                whole = step.add(aten.expand.default, whole, [*wanted, *sizes[len(wanted) :]])
            part = step.add(collectives.own_padded_part, self._as_rows(whole, wanted), 0, tp_ops.AXIS, self._tp)
            local = self._local_shape(value(whole), wanted)
            return tp_ops.labelled(step.add(aten.reshape.default, tp_ops.labelled(part, _LABEL), local), _LABEL)

    def _make_whole(self, item: Node, has: Any, user: Node) -> Node:
        """Where it is first needed, so that only parts cross a cut. Backward gathers again, so only parts are kept."""
        step, key = self._step, (item, origin(user).backward and has != SUM)
        if key not in self._wholes and has == SUM:
            with step.before(item.next, like=item):
                self._wholes[key] = tp_ops.all_reduce(step, item)
        elif key not in self._wholes:
            part, *rest = value(item).shape[len(has) - 1 :]
            with step.before(user):
                rows = step.add(aten.reshape.default, item, [part, *rest])
                gathered = tp_ops.all_gather(step, rows, 0, math.prod(has), self._tp)
                self._wholes[key] = step.add(aten.reshape.default, gathered, [*has, *rest])
        return self._wholes[key]
