"""The ops by which a mixture of experts sorts the tokens by expert, runs each expert on its share, and sorts them back.

They work across positions, but a token's result is the same whichever others are present. A sorted tensor has the
layout of what was sorted, marked with the `sort`, so that it can meet no tensor in another order.
"""

import operator
from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.packing.layout import Layout, Strategy
from pipetrain.ir.graph import same_sizes
from pipetrain.ir.nodes import argument, op_name, value

_INDEXING = rules.ops("index.Tensor index_select index_put index_copy index_add")


def is_sorted(layout: Any) -> bool:
    return isinstance(layout, tuple) and layout[0].sort is not None


def follow_experts(node: Any, packed: Mapping[Node, Layout]) -> Strategy | None:
    given = rules.operands(node)
    if op_name(node) == "sort" and value(given[0]).dim() == 1 and not value(given[0]).is_floating_point():
        layout = packed.get(given[0])
        is_plain = all(_only_indexes(user) for user in node.users if _is_result(user, 1)) and not is_sorted(layout)
        return Strategy([layout], [_marked(layout, node)] * 2) if layout and is_plain else None
    layout = next((packed[item] for item in given if is_sorted(packed.get(item))), None)
    if layout is None:
        return None
    if op_name(node) == "histc":
        return Strategy([layout], [None]) if _only_divides(node) else None
    if rules.is_grouped(node):
        return _grouped(node, layout, packed)
    return _by_index(node, layout, packed) if node.target in _INDEXING else None


def _by_index(node: Any, layout: Layout, packed: Mapping[Node, Layout]) -> Strategy | None:
    """For an op that reads or writes the rows of a table, at sorted indices."""
    table, index, *written = rules.operands(node)
    is_by_row = node.args[1] in (0, [index]) and value(index).dim() == 1
    if not is_by_row or any(packed.get(item) != layout for item in (index, *written)):
        return None
    # Unless the table has a row for each expert, it has one for each token or for each of a token's choices.
    order, choices = index.args if op_name(index) == "floor_divide" else (index, 1)
    fits = isinstance(choices, int) and same_sizes([value(table).shape[0] * choices], [value(index).shape[0]])
    form = _marked(layout, None) if _is_result(order, 1) and fits else None
    is_blank = written and op_name(table) in ("empty_like", "zeros_like")
    if not (form or _is_result(index, 0)) or (packed.get(table, form) != form and not (form and is_blank)):
        return None
    if not written:
        return Strategy([form, layout], [layout])
    adds = op_name(node) == "index_add" or (op_name(node) == "index_put" and argument(node, "accumulate"))
    return Strategy([form, layout, layout], [form or rules.SUM]) if adds or _is_result(index, 1) else None


def _marked(layout: Any, sort: Node | None) -> Layout:
    return tuple(axis._replace(sort=sort) for axis in layout)


def _is_result(node: Any, place: int) -> bool:
    """Whether it is the sorted experts, at place 0, or the order."""
    return node.target is operator.getitem and op_name(node.args[0]) == "sort" and node.args[1] == place


def _only_indexes(order: Node) -> bool:
    """Its numbers are places among the packed tokens, so any other use would differ."""
    return all(at.target in _INDEXING or (op_name(at) == "floor_divide" and _only_indexes(at)) for at in order.users)


def _only_divides(counts: Node) -> bool:
    """Whether the counts only say where each expert's rows end. Any other use would have counted the padding."""
    readers = [(total, user) for total in counts.users for user in total.users]
    return all(op_name(total) == "cumsum" and rules.is_grouped(user) for total, user in readers)


def _grouped(node: Node, layout: Layout, packed: Mapping[Node, Layout]) -> Strategy:
    """The experts' weights are stacks, and their offsets a vector. Every matrix has the tokens."""
    rows = tuple(axis._replace(dim=0) for axis in layout)
    tensors, given = rules.tensors_of(node), rules.operands(node)
    inputs = [packed.get(item, rows) if value(item).dim() == 2 else None for item in given]
    return Strategy(inputs, [rows if at is not None and at.dim() == 2 else None for at in tensors[len(given) :]])
