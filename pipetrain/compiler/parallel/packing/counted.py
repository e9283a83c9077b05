"""The `counted_rows` pass: runs what only a cross-entropy reads on the rows whose labels count.

That is the head, and what follows the last attention. A row with an ignored label adds nothing to the loss, and its
gradient is zero. The host reads from the labels which rows count, so nothing waits for the device.
"""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.packing import host
from pipetrain.compiler.parallel.packing.layout import (
    Layout,
    Strategy,
    as_argument,
    broadcasts,
    expanded,
    follow,
    follow_all,
    reshaped,
    sizes_of,
    whole_dimensions,
)
from pipetrain.compiler.parallel.packing.rewriter import Rewriter
from pipetrain.compiler.parallel.packing.zeros import keeps_zeros
from pipetrain.compiler.parallel.rules import SUM, operands
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import StepGraph, batch_values, origin, same_sizes
from pipetrain.ir.nodes import argument, op_name, reads_only_shape, results_of, typical, value

aten = torch.ops.aten

FEWEST_CLASSES = 1024  # a smaller head costs less than picking its rows


def heads(step: StepGraph) -> list[Node]:
    """The cross-entropies over a vocabulary."""
    entropies = step.find(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
    scores = {node: value(node.args[0]) for node in entropies}
    return [node for node, at in scores.items() if at.dim() > 1 and typical(at.shape[1]) >= FEWEST_CLASSES]


def keep_counted_rows(step: StepGraph) -> bool:
    """Returns whether it has changed the graph."""
    changed = False
    for number, entropy in enumerate(heads(step)):
        on_host = host.HostGraph(step)
        if argument(entropy, "target") in on_host.known and (region := _find_region(step, entropy, on_host.known)):
            _rewrite(step, region, on_host, f"counted{number}.")
            step.remove_dead()
            changed = True
    return changed


def _find_region(step: StepGraph, entropy: Node, known: set[Node]) -> "_Region | None":
    """The largest whose backward ops can all be followed."""
    layout, after = _label_layout(entropy), -math.inf
    while layout:
        region = _Region(step, entropy, layout, known, after)
        if not any(node.target in rules.MATMULS for node in region.strategies):
            break
        if not (stuck := region.follow_backward()):
            return region
        after = max(origin(item).position or 0 for item in stuck)
    return None


def _label_layout(entropy: Any) -> Layout | None:
    """With an axis for each dimension that the model has flattened into the labels' one."""
    shape, node = value(argument(entropy, "target")).shape, entropy.args[0]
    while value(node).dim() == 2 == len(shape) + 1:
        tensors = (item for item in operands(node) if isinstance(value(item), Tensor))
        if not (given := [item for item in tensors if rules.same_count(value(item).shape[:-1], shape)]):
            break
        node = given[0]
    grid = value(node).shape[:-1] if len(shape) == 1 else shape
    return reshaped(whole_dimensions(grid, range(len(grid))), grid, shape)


class _Region:
    """The ops that treat each row alone and whose results only `entropy` needs, from the position `after` on."""

    def __init__(self, step: StepGraph, entropy: Node, layout: Layout, known: set[Node], after: float) -> None:
        self.entropy, self.layout, self._step = entropy, layout, step
        self.strategies: dict[Node, Strategy] = {}
        self.shift: Any = None  # a slice of the positions, such as `logits[:, :-1]`
        self.zeroed: set[Node] = set()  # the gradients and losses, which are zero in the rows that do not count
        self._packed: dict[Node, Layout] = {}
        for node in reversed(step.ops()):
            is_open = not origin(node).backward and node not in known and (origin(node).position or 0) > after
            if node is entropy:
                strategy = follow(node, 1, layout)
            elif is_open and node.target is not operator.getitem:
                strategy = self._for_readers(node)
            else:
                continue
            if strategy:
                self._add(node, strategy)
        self.zeroed.update(self._packed.keys() & entropy.users.keys())

    def _add(self, node: Node, strategy: Strategy) -> None:
        self.strategies[node] = strategy
        for item, place in results_of(node):
            if item is not node:
                self.strategies[item] = Strategy([], [strategy.results[place]])
            if isinstance(form := strategy.results[place], tuple):
                self._packed[item] = form

    def _for_readers(self, node: Any) -> Strategy | None:
        """The one that gives each forward op that reads a result the layout that it wants."""
        wanted = {(place, form) for item, place in results_of(node) for form in self._wanted(item)}
        if not wanted or any(form is None for _, form in wanted):
            return None
        place, layout = min(wanted, key=operator.itemgetter(0))
        assert layout
        strategy = follow(node, len(operands(node)) + place, layout)
        if not strategy and node.target is aten.slice.Tensor and not self.shift and len(wanted) == 1:
            strategy = self._shifted(node, layout)
        suits = strategy and SUM not in strategy.results and all(strategy.results[at] == form for at, form in wanted)
        return strategy if suits else None

    def _wanted(self, item: Node) -> list[Layout | None]:
        """By each forward op that reads it. None if that needs all rows, or broadcasts it."""
        forms: list[Layout | None] = []
        for user in item.users:
            if user in self.strategies:
                given = zip(operands(user), self.strategies[user].inputs)
                forms += [form if form and _is_whole(item, user, form) else None for at, form in given if at is item]
            elif not (origin(user).backward or reads_only_shape(user)):
                forms.append(None)
        return forms

    def _shifted(self, node: Any, layout: Layout) -> Strategy | None:
        """The counted rows keep their order, so the packed tensor is the same on both sides of the slice."""
        dim, shape = argument(node, "dim") % value(node).dim(), value(node.args[0]).shape
        cut = whole_dimensions(value(node).shape, [dim])
        if [axis for axis in layout if axis.dim == dim] != [*cut] or not cut:
            return None
        self.shift = node
        longer = tuple(axis._replace(size=sizes_of(shape)[dim]) if axis.dim == dim else axis for axis in layout)
        return Strategy([longer], [layout])

    def follow_backward(self) -> list[Node]:
        """Adds the backward ops. Returns the forward ops whose values in all rows another op would need."""
        made_from = {item: [item] for item in self._packed if item not in self.zeroed}
        for node in self._step.ops():
            given = [item for item in operands(node) if item in self._packed] if origin(node).backward else []
            if not given or node.target is operator.getitem:
                continue
            values = [forward for item in given for forward in made_from.get(item, ())]
            strategy = self._unshifted(node) or follow_all(node, self._packed)
            is_gradient = any(item in self.zeroed for item in given)
            if strategy and (self._is_entropy_backward(node) or (is_gradient and keeps_zeros(node, self.zeroed))):
                self.zeroed.update(item for item, at in results_of(node) if isinstance(strategy.results[at], tuple))
            elif strategy and not is_gradient and SUM not in strategy.results:
                made_from |= {item: values for item, _ in results_of(node)}
            elif values and not reads_only_shape(node):
                return values
            else:
                continue
            assert strategy
            self._add(node, strategy)
        return []

    def _is_entropy_backward(self, node: Node) -> bool:
        return op_name(node) == op_name(self.entropy).replace("forward", "backward") and (
            node.args[1:-1] == tuple(argument(self.entropy, name) for name in _ENTROPY_ARGUMENTS)
        )

    def _unshifted(self, node: Any) -> Strategy | None:
        if node.target is not aten.slice_backward.default or not self.shift:
            return None
        (longer,), (layout,) = self.strategies[self.shift]
        is_its_own = origin(node).position == origin(self.shift).position and self._packed[node.args[0]] == layout
        is_alike = same_sizes(value(node).shape, value(self.shift.args[0]).shape)
        return Strategy([self._packed[node.args[0]]], [longer]) if is_its_own and is_alike else None


_ENTROPY_ARGUMENTS = "self", "target", "weight", "reduction", "ignore_index"


def _is_whole(item: Node, user: Node, layout: Layout) -> bool:
    """Whether the user reads it without broadcasting it over the rows."""
    shape = value(item).shape
    return not broadcasts(user) or same_sizes(shape, expanded(shape, layout, rules.tensors_of(user)[-1].shape))


def _sizes(layout: Layout) -> tuple[Any, ...]:
    return tuple(axis.size for axis in layout)


def _rewrite(step: StepGraph, region: _Region, on_host: host.HostGraph, name: str) -> None:
    entropy, shift, sizes = region.entropy, region.shift, step.sizes
    labels, ignored = on_host.copy(argument(entropy, "target")), argument(entropy, "ignore_index")
    grids = {_sizes(region.layout): on_host.call(_counted, labels, ignored, as_argument(step, _sizes(region.layout)))}
    if shift:
        longer: Any = region.strategies[shift].inputs[0]
        axis = [at.dim for at in longer].index(argument(shift, "dim") % value(shift).dim())
        bounds = (argument(shift, at) for at in ("start", "end", "step"))
        grids[_sizes(longer)] = on_host.call(_placed, *grids.values(), as_argument(step, _sizes(longer)), axis, *bounds)
    run = on_host.function(*grids.values())
    most = value(argument(entropy, "target")).numel()
    size = host.new_count(step, name, functools.partial(_count, run, sizes), most)
    selections = {
        at: host.select(step, f"{name}{index}", size, as_argument(step, at)) for index, at in enumerate(grids)
    }
    host.add_packer(step, functools.partial(_pack, run, name, str(sizes_of([size])[0])))

    passing = [node for node, at in region.strategies.items() if _is_passing(node, at)]
    for node in passing:
        node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    Rewriter(step, region.strategies, region.zeroed, lambda layout: selections[_sizes(layout)]).rewrite()
    for node in passing:  # they would hide the head from `fuse_head`
        step.replace(node, node.all_input_nodes[0])
    for selection in selections.values():
        for pick in selection.tokens.users:
            pick.meta["counts_if"] = selection.kept.meta["key"]


def _is_passing(node: Node, strategy: Strategy) -> bool:
    is_shift = node.target in (aten.slice.Tensor, aten.slice_backward.default) and strategy.inputs != strategy.results
    return is_shift or node.target is aten.clone.default


def _count(run: Any, sizes: Mapping[tuple[int, int], str], batch: FlatBatch) -> int:
    return int(run(batch_values(batch, sizes))[0].sum())


def _pack(run: Any, name: str, symbol: str, values: Mapping[str, Any]) -> dict[str, Any]:
    grids = run(values)
    found: dict[str, Any] = {symbol: max(1, int(grids[0].sum()))}
    for index, kept in enumerate(grids):
        found |= host.indices(f"{name}{index}", kept, host.at_least_one(kept))
    return found


def _counted(labels: Tensor, ignored: int, sizes: list[int]) -> Tensor:
    return (labels != ignored).reshape(sizes)


def _placed(kept: Tensor, sizes: list[int], axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    return kept.new_zeros(sizes).slice_scatter(kept, axis, start, end, step)
