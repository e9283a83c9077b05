"""Gives each rank the rows of its own experts, among rows that are sorted by expert.

How many those are depends on values. So that no shape does, a rank keeps all the rows and turns them until its own
come first. A grouped matmul then stops after those.
"""

from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler import tp_ops
from pipetrain.compiler.parallel.rules import PERMUTATIONS, rows
from pipetrain.distributed import collectives
from pipetrain.ir.graph import StepGraph

aten = torch.ops.aten


class Routing:
    """`offsets` has the end of each expert's rows. The methods add ops where the graph is being written."""

    def __init__(self, step: StepGraph, offsets: Node, count: Any, tp: int) -> None:
        self._step, add = step, step.add

        def own_part(whole: Node) -> Node:
            return tp_ops.labelled(add(collectives.own_part, whole, 0, tp_ops.AXIS, tp), "local")

        starts = add(aten.constant_pad_nd.default, add(aten.slice.Tensor, offsets, 0, 0, -1), [1, 0])
        first = add(aten.slice.Tensor, own_part(starts), 0, 0, 1)
        places = add(aten.arange.default, count, device=step.device)
        self._offsets = add(aten.sub.Tensor, own_part(offsets), first)
        self._forth, self._back = (
            add(aten.remainder.Scalar, add(op, places, first), count) for op in (aten.add.Tensor, aten.sub.Tensor)
        )
        self._is_elsewhere = add(aten.ge.Tensor, self._back, add(aten.slice.Tensor, self._offsets, 0, -1))
        self._turned: dict[tuple[Node, int], Node] = {}

    def own(self, whole: Any, dim: int | None) -> Node:
        """The rows along `dim` with this rank's first, or without one, the offsets of its experts among those."""
        if dim is None:
            return self._offsets
        if (whole, dim) not in self._turned:
            # A transposed matrix stays one, as the kernel needs aligned strides.
            if dim == 1 and whole.target in PERMUTATIONS and [*rows(whole)] == [(1, 0), (0, 1)]:
                self._turned[whole, dim] = self._step.add(aten.t.default, self.own(whole.args[0], 0))
            else:
                self._turned[whole, dim] = self._step.add(aten.index_select.default, whole, dim, self._forth)
        return self._turned[whole, dim]

    def term(self, routed: Node, dim: int) -> Node:
        """The rows in their first order, with zeros for other ranks' experts."""
        in_order = self._step.add(aten.index_select.default, routed, dim, self._back)
        return tp_ops.fill_along(self._step, in_order, dim, self._is_elsewhere)
