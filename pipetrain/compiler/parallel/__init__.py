"""Tensor parallelism: places the parameters, derives every op's placements, and adds the collectives."""

from collections.abc import Mapping

from torch import nn

from pipetrain.compiler.parallel.auto_placements import find_pairs
from pipetrain.compiler.parallel.plan_notes import placement_notes
from pipetrain.compiler.parallel.propagation import propagate
from pipetrain.compiler.parallel.shard_graph import localize
from pipetrain.compiler.parallel.user_placements import match_globs
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.mesh import Placement
from pipetrain.ir.nodes import Source, input_name, source


class TensorParallel:
    """The first graph fixes where the parameters are. Graphs for other shapes and for evaluation follow."""

    def __init__(self, module: nn.Module, placements: str | Mapping[str, str], tp: int) -> None:
        self._module, self._tp = module, tp
        self._given = None if isinstance(placements, str) else match_globs(placements, module, tp)
        self._dims: dict[str, int] | None = None

    def divide(self, step: StepGraph) -> None:
        if self._tp == 1:
            return
        if self._dims is None:
            self._dims, reasons = find_pairs(step, self._tp) if self._given is None else (self._given, {})
            step.notes += placement_notes(self._module, self._dims, reasons, self._tp)
        inputs = {
            node: Placement("shard", self._dims[input_name(node)])
            for node in step.inputs.values()
            if source(node) in (Source.PARAMETER, Source.GRADIENT) and input_name(node) in self._dims
        }
        localize(step, inputs, propagate(step, inputs, self._tp), self._tp)
