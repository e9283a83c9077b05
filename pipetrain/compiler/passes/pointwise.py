"""Rewrites chains of fp32 elementwise ops, as autograd leaves them, into fewer passes over memory.

Half-precision ops are left alone, so that they round as they do in plain PyTorch.
"""

from typing import Any

import torch
from torch.fx import Node

from pipetrain.ir.graph import StepGraph, origin, same_sizes, steady_nodes
from pipetrain.ir.nodes import argument, elements, source, value

aten = torch.ops.aten

_TIMES = (aten.mul.Tensor, aten.mul.Scalar)
_OVER = (aten.div.Tensor, aten.div.Scalar)


def merge_pointwise(step: StepGraph) -> None:
    rewriter = _Rewriter(step)
    for rules, targets in ((rewriter.shrink, (*_TIMES, *_OVER)), (rewriter.merge_sum, (aten.add.Tensor,))):
        for node in list(step.find(*targets)):
            if _is_fp32(node) and all(map(_is_fp32, node.all_input_nodes)) and node not in rewriter.steady:
                with step.before(node):
                    if (new := rules(node)) is not None:
                        step.replace(node, new)
        step.remove_dead()


def _is_fp32(node: Node) -> bool:
    return getattr(value(node), "dtype", None) == torch.float32


def _is_number(item: Any) -> bool:
    return type(item) in (int, float)


class _Rewriter:
    def __init__(self, step: StepGraph) -> None:
        self.step, self.steady = step, steady_nodes(step)

    def _is_private(self, inner: Any, outer: Node, *targets: Any) -> bool:
        """Whether `inner` is one of `targets` and is computed for `outer` alone."""
        if not isinstance(inner, Node) or inner.target not in targets or source(inner) or inner in self.steady:
            return False
        is_alike = origin(inner).backward == origin(outer).backward and all(map(_is_fp32, inner.all_input_nodes))
        return is_alike and len(inner.users) == 1 and outer.args.count(inner) == 1

    def _factor(self, item: Any, user: Node) -> tuple[Any, float]:
        """Takes a constant factor out of an operand."""
        return item.args if self._is_private(item, user, *_TIMES) and _is_number(item.args[1]) else (item, 1)

    def shrink(self, node: Any) -> Node | None:
        """Scales the smaller operand, before it is broadcast."""
        add, (first, second) = self.step.add, node.args
        if not isinstance(second, Node):
            if self._is_private(first, node, aten.expand.default):
                return add(aten.expand.default, add(node.target, first.args[0], second), first.args[1])
            return None
        for small, large in ((first, second), (second, first)) if node.target in _TIMES else ():
            if self._is_private(small, node, aten.expand.default) and same_sizes(value(large).shape, value(node).shape):
                small, (large, factor) = small.args[0], self._factor(large, node)
                return add(aten.mul.Tensor, large, small if factor == 1 else add(aten.mul.Scalar, small, factor))
        return None

    def merge_sum(self, node: Any) -> Node | None:
        if not all(isinstance(item, Node) for item in node.args) or argument(node, "alpha") != 1:
            return None
        add, (first, second) = self.step.add, node.args
        if all(self._is_private(item, node, aten.slice_backward.default) for item in node.args):
            return self._join(first, second) or self._join(second, first)
        for base, term in ((first, second), (second, first)):
            if not same_sizes(value(base).shape, value(node).shape) or elements(value(term)) < elements(value(node)):
                continue
            if self._is_private(term, node, *_TIMES) and _is_number(term.args[1]):
                return add(aten.add.Tensor, base, term.args[0], alpha=term.args[1])
            if self._is_private(term, node, *_TIMES) and isinstance(term.args[1], Node):
                (left, one), (right, other) = (self._factor(item, term) for item in term.args)
                return add(aten.addcmul.default, base, left, right, value=one * other)
        return None

    def _join(self, head: Any, tail: Any) -> Node | None:
        """Two slices' gradients that fill a tensor between them need no zeros."""
        (_, sizes, dim, start, middle, stride), (_, other_sizes, *rest) = head.args, tail.args
        if not all(map(_is_number, (sizes[dim], start, middle, stride, *rest))) or not same_sizes(sizes, other_sizes):
            return None
        fills = (start, stride) == (0, 1) and rest[:2] == [dim, middle] and rest[2] >= sizes[dim] and rest[3] == 1
        return self.step.add(aten.cat.default, [head.args[0], tail.args[0]], dim) if fills else None
