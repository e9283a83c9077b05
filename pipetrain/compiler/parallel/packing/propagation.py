"""Follows the tokens from the embeddings through forward and backward, and finds the ops that can run packed.

Every other op is given its operands with the padding put back. In the forward pass that must be shown to be harmless.
Where padding cannot reach the loss, autograd gives a packed tensor a gradient of zero there. Other gradients may have
any value in the padding, and so may what custom backward code makes.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.packing.attention import Attention, AttentionFinder
from pipetrain.compiler.parallel.packing.experts import follow_experts, is_sorted
from pipetrain.compiler.parallel.packing.layout import (
    Layout,
    Strategy,
    broadcasts,
    follow_all,
    reshaped,
    sizes_of,
    whole_dimensions,
)
from pipetrain.compiler.parallel.packing.reach import MOVING, Reach
from pipetrain.compiler.parallel.packing.tokens import Tokens, refusal
from pipetrain.compiler.parallel.packing.zeros import is_zero, keeps_zeros
from pipetrain.compiler.parallel.rules import SUM, operands
from pipetrain.ir.fetch import FETCH
from pipetrain.ir.graph import StepGraph, ancestors, invariant_nodes, origin, same_sizes
from pipetrain.ir.nodes import Source, argument, key, op_name, reads_only_shape, results_of, value
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import collapse, some

aten = torch.ops.aten

_LINEAR = {*rules.RESHAPES, *rules.PERMUTATIONS}
_LINEAR.update(rules.ops("_to_copy clone neg sum sum.dim_IntList mean.dim mul.Tensor mul.Scalar"))
_SUMS = ("sum", "mean", "nll_loss_forward", "nll_loss2d_forward", "scatter_add")


class Propagation:
    def __init__(self, step: StepGraph, tokens: Tokens, device: str) -> None:
        self.strategies: dict[Node, Strategy] = {}  # of the ops that run packed
        self.attention: dict[Node, Attention] = {}  # by its last op, and by its backward op if that is packed
        self.zeroed: dict[Node, Node] = {}  # the packed tensors whose padding a mask has cleared, with their grids
        self._packed: dict[Node, Layout] = {}  # the tensors that their users take packed
        self._padded: dict[Node, tuple[Layout, Node]] = {}  # those with wrong values in the padding, with their grids
        self._left: dict[Node, Node] = {}  # what follows from unpacked tokens, with the op that unpacked them
        self._tokens, self._reach = tokens, Reach(step, tokens)
        self._finder = AttentionFinder(step, tokens, self._packed, device)
        self._invariant, self._mode = invariant_nodes(step), step.mode
        self._followed: dict[Any, Strategy | None] = {}
        self._inside: dict[Node, list[Node]] = {}  # the ops of attention that is written out, each with all of them
        self._products: dict[Any, Node] = {}  # the packed matmuls with a weight, by position
        self._packed_positions: set[Any] = set()  # of the forward ops that run packed
        self._gradients = _gradients(step)
        for node in step.ops():
            if node.target is operator.getitem and node.args[0] in self.strategies:
                self._take_result(node)
            elif node.target is operator.getitem and (found := self.attention.get(node.all_input_nodes[0])):
                self._packed.update({node: found.layout} if found.layout and (found.window or not node.args[1]) else {})
            elif origin(node).backward:
                self._backward(node)
            elif node.target is FETCH:  # it gets padded scores, and the loss has shown that their labels do not count
                continue
            elif node not in self._inside:
                self._forward(node)
            elif node is (ops := self._inside[node])[-1]:
                self._note_attention(ops[0], self._finder.written_out(ops))
        if not self.strategies:
            raise RefusedError("data.packing needs a model that looks its input_ids up in an nn.Embedding.")
        self._check_custom_backward(step)

    def zeroed_tensors(self) -> set[Node]:
        """Those that are zero in the padding."""
        return {*self.zeroed, *self._gradients.intersection(self._packed)}

    def _check_custom_backward(self, step: StepGraph) -> None:
        """A hook or an autograd function could give padding a gradient, or read its values."""
        custom = [node for node in step.ops() if origin(node).custom and origin(node).backward]
        behind = ancestors(node for node in self.strategies if origin(node).backward) if custom else set()
        for node in custom:
            if node.target is not operator.getitem and not is_zero(node) and not self._is_harmless(node, behind):
                line = origin(node).custom
                problem = f"has backward code at {line} that may give padding a gradient. Leave it to autograd"
                raise RefusedError(refusal(node, problem))

    def _is_harmless(self, node: Node, behind: set[Node]) -> bool:
        """`behind` is all that the packed backward ops are computed from."""
        given, strategy = operands(node), self.strategies.get(node)
        if node not in self._gradients:
            if any(item in self._packed for item in given) and not reads_only_shape(node):
                return bool(strategy and SUM not in strategy.results) and _stays_custom(node)
            return not any(item in self._padded for item in given) and (node not in behind or _stays_custom(node))
        if strategy:  # `_may_drop_padding` has allowed it
            return True
        gradients = [item for item in given if item in self._gradients]
        keeps_shape = all(rules.same_count(value(item).shape, value(node).shape) for item in gradients)
        is_alone = (broadcasts(node) or node.target in _LINEAR) and keeps_shape and keeps_zeros(node, self._gradients)
        reads_values = any(item in self._packed or item in self._padded for item in given if item not in gradients)
        return is_alone or not (node in behind or reads_values)

    def notes(self) -> Iterator[str]:
        padded = defaultdict(list)
        for node, found in self.attention.items():
            padded[found.reason].append(origin(node).module or "the model")
        for reason in filter(None, padded):
            yield f"Attention keeps the padding in {some(collapse(padded[reason]), 3)}, as {reason}."

    def _take_result(self, node: Any) -> None:
        parent, place = node.args
        form = self.strategies[parent].results[place]
        self._run_packed(node, Strategy([], [form]))
        if isinstance(form, tuple) and parent in self.zeroed:
            self.zeroed[node] = self.zeroed[parent]

    def _run_packed(self, node: Node, strategy: Strategy) -> None:
        self.strategies[node] = strategy
        self._packed_positions.update([] if origin(node).backward else [origin(node).position])
        if isinstance(form := strategy.results[0], tuple) and isinstance(value(node), torch.Tensor):
            self._packed[node] = form

    def _follow(self, node: Node, layouts: Mapping[Node, Layout]) -> Strategy | None:
        if strategy := follow_experts(node, self._packed):
            return strategy
        given, signature = operands(node), self._mode.signature(node)
        case = signature or node, *map(layouts.get, given)
        if case not in self._followed:  # a model's layers repeat one another
            self._followed[case] = follow_all(node, layouts)
        strategy = self._followed[case]
        if strategy and any(is_sorted(at) and item not in layouts for item, at in zip(given, strategy.inputs)):
            return None
        return strategy

    def _backward(self, node: Node) -> None:
        if node.target in rules.ATTENTION:
            if (found := self.attention.get(argument(node, "out").args[0])) and found.window:
                self.attention[node] = found
            return
        layouts: Mapping[Node, Layout] = self._packed
        if (product := self._products.get(origin(node).position)) and self._is_input_gradient(node, product):
            # A gradient that comes from padded ops would meet nothing packed on its way through a linear layer.
            layouts = {node.all_input_nodes[0]: self._packed[product]}
        if (strategy := self._follow(node, layouts)) and self._may_drop_padding(node, strategy):
            self._run_packed(node, strategy)
        else:
            self._refuse_sorted(node)

    def _may_drop_padding(self, node: Node, strategy: Strategy) -> bool:
        """For a backward op: whether its results there are zero, or are needed only where a zero multiplies them."""
        packed = [item for item in operands(node) if item in self._packed]
        if keeps_zeros(node, self._gradients.intersection(packed)) or any(map(is_sorted, strategy.inputs)):
            return True
        if origin(node).custom:
            return node not in self._gradients
        return self._differentiates_packed(node)

    def _differentiates_packed(self, node: Node) -> bool:
        """Autograd's sum of a tensor's gradients has the position of any of its readers, so its own reader decides."""
        if node.target is aten.add.Tensor and node in self._gradients:
            return any(map(self._differentiates_packed, node.users))
        return origin(node).position in self._packed_positions

    def _is_input_gradient(self, node: Any, product: Node) -> bool:
        if node.target is not aten.mm.default or node.args[1] not in self._invariant:
            return False
        gradient = node.args[0]
        if (
            gradient in self._packed
            or gradient in self._invariant
            or origin(gradient).position == origin(node).position
        ):
            return False
        return same_sizes(value(gradient).shape, value(product).shape)

    def _refuse_sorted(self, node: Node) -> None:
        """Sorted tokens cannot be unpacked."""
        if any(is_sorted(self._packed.get(item)) for item in operands(node)):
            raise self._mixing(node)

    def _forward(self, node: Node) -> None:
        given = operands(node)
        if reads_only_shape(node) and not any(item in self._packed for item in given):
            return
        left = next((self._left[item] for item in given if item in self._left), None)
        if layout := self._embedded(node):
            self._run_packed(node, Strategy([None, layout], [layout]))
        elif not any(item in self._packed for item in given):
            self._left.update({node: left} if left else {})
            if any(item in self._padded for item in given):
                self._forward_padded(node)
        elif node.target in rules.ATTENTION:
            self._note_attention(node, self._finder.kernel(node))
        elif ops := self._finder.written_ops(node):
            self._inside |= dict.fromkeys(ops, ops)
        elif left:
            raise self._mixing(left)
        elif strategy := self._follow(node, self._packed):
            self._forward_packed(node, strategy)
        else:
            self._refuse_sorted(node)
            self._left[node] = node
            self._leave(node)

    def _embedded(self, node: Any) -> Layout | None:
        """The layout of the indices, if it looks `input_ids` up."""
        ids = self._tokens.ids
        if node.target is not aten.embedding.default or node.args[1] not in self._tokens.host.known:
            return None
        shape, grid = value(node.args[1]).shape, (self._tokens.rows, self._tokens.length)
        if ids not in ancestors([node.args[1]]) or not rules.same_count(shape, grid):
            return None
        if sizes_of(shape) == grid[::-1] and node.args[1].target in rules.PERMUTATIONS:
            return whole_dimensions(shape, (1, 0))
        return reshaped(whole_dimensions(grid, (0, 1)), grid, shape)

    def _note_attention(self, first: Node, found: Attention | None) -> None:
        if found is None:
            raise self._mixing(first)
        for item in (item for node in found.ops for item in operands(node)):
            if item in self._padded or (found.layout and item in self._left):
                raise self._mixing(self._left[item])
        *before, last = found.ops
        self.attention[last] = found
        if found.layout and before:
            self._packed[last] = found.layout

    def _forward_packed(self, node: Node, strategy: Strategy) -> None:
        given, padding = [item for item in operands(node) if item in self._packed], self._tokens.padding
        is_linear = node.target in _LINEAR or (op_name(node) == "div" and given == [node.args[0]])
        is_linear |= op_name(node) in ("add", "sub") and given == list(node.args)
        grid = None
        if is_linear and all(item in self.zeroed for item in given):
            grid = self._reach.either([self.zeroed[item] for item in given])
        if not any(map(is_sorted, strategy.inputs)):
            grid = self._reach.masked(node, strategy.inputs, grid or padding, with_zero=True) or grid
        self._run_packed(node, strategy)
        if SUM in strategy.results:
            self._refuse_sorted(node)
            self._require_clear(node, grid)
            self._left.update(dict.fromkeys([node, *(at for at in node.users if at.target is operator.getitem)], node))
        elif grid:
            self.zeroed[node] = grid
        if node.target in (aten.mm.default, aten.addmm.default) and given == [node.args[-2]] and node in self._packed:
            self._products[origin(node).position] = node

    def _forward_padded(self, node: Any) -> None:
        if node.target is operator.getitem:
            return
        layouts = {item: self._padded[item][0] for item in operands(node) if item in self._padded}
        if not (strategy := self._follow(node, layouts)):
            return self._leave(node)
        grid = self._reach.either([self._padded[item][1] for item in layouts])
        grid = self._reach.masked(node, strategy.inputs, grid, with_zero=False) or grid
        if SUM in strategy.results:
            self._reach.check_clear(node, grid)
        for item, place in results_of(node):
            if isinstance(form := strategy.results[place], tuple):
                self._padded[item] = form, grid

    def _leave(self, node: Node) -> None:
        """For an op that works along the tokens."""
        packed = {item: self.zeroed.get(item) for item in operands(node) if item in self._packed}
        given = {item: (self._packed[item], grid or self._tokens.padding) for item, grid in packed.items()}
        given |= {item: self._padded[item] for item in operands(node) if item in self._padded}
        first = operands(node)[0]
        if node.target in MOVING and given.keys() == set(operands(node)):
            dims = sorted({axis.dim for layout, _ in given.values() for axis in layout})
            marks = self._reach.moved(node, [given[item] for item in operands(node)], dims)
            for item, place in results_of(node):
                layout = whole_dimensions(value(item).shape, dims)
                grid = self._reach.grid_of(marks, layout, None if item is node else place)
                if layout:
                    self._padded[item] = layout, grid
                else:
                    self._reach.check_clear(node, grid)
        elif given.keys() != {first} or not self._reach.check_picks(node, *given[first]):
            for item, (_, grid) in given.items():
                self._require_clear(node, packed.get(item, grid))

    def _require_clear(self, node: Node, grid: Node | None) -> None:
        """Without a grid, nothing has removed the padding's values."""
        if op_name(node) not in _SUMS and (not grid or any(item in self._padded for item in operands(node))):
            raise self._mixing(node)
        self._reach.check_clear(node, grid or self._tokens.padding)

    def _mixing(self, node: Node) -> RefusedError:
        advice = "Use a model in which only attention does"
        if node.target in rules.MATMULS:
            advice = "If this is attention, write it with scaled_dot_product_attention"
        problem = f"works across positions with {op_name(node)}, so packed rows would leak into each other. {advice}"
        return RefusedError(refusal(node, problem))


def _gradients(step: StepGraph) -> set[Node]:
    """What follows from the gradient of the loss."""
    found = {node for node in step.inputs.values() if key(node) == Source.SCALAR.key("seed")}
    for node in step.ops():
        if not (found.isdisjoint(node.all_input_nodes) or reads_only_shape(node)):
            found.add(node)
    return found


def _stays_custom(node: Node) -> bool:
    """Whether it is not returned as a gradient."""
    return all(origin(user).custom for user in node.users)
