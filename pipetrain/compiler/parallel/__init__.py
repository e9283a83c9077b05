"""Tensor parallelism: places the parameters, derives every op's placements, and adds the collectives."""

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.parallel.auto_placements import find_pairs
from pipetrain.compiler.parallel.plan_notes import placement_notes
from pipetrain.compiler.parallel.propagation import propagate
from pipetrain.compiler.parallel.shard_graph import AXIS, localize
from pipetrain.compiler.parallel.user_placements import match_globs
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.mesh import Placement
from pipetrain.ir.nodes import Source, input_name, source


def apply_tensor_parallel(step: StepGraph, context: PlanContext) -> None:
    """The first graph decides the parameters' placements. Later graphs follow it."""
    tp, globs = context.mesh.size(AXIS), context.settings.mesh.placements
    if param_specs := context.param_specs:
        placements = {name: at.placements[AXIS] for name, at in param_specs.parameters.items() if AXIS in at.placements}
    else:
        given = None if isinstance(globs, str) else match_globs(globs, step.model, tp)  # refuses a slip at any degree
        if tp == 1:
            return
        dims, reasons = find_pairs(step, tp) if given is None else (given, {})
        step.notes += placement_notes(step.model, dims, reasons, tp)
        placements = {name: Placement("shard", dim) for name, dim in dims.items()}
    if tp > 1:
        inputs = {
            node: placements[input_name(node)]
            for node in step.inputs.values()
            if source(node) in (Source.PARAMETER, Source.GRADIENT) and input_name(node) in placements
        }
        localize(step, inputs, propagate(step, inputs, tp), tp)
