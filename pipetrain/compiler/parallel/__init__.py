"""Tensor parallelism: places the parameters, derives every op's placements, and adds the collectives."""

from collections.abc import Callable

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.parallel.auto_placements import find_placements
from pipetrain.compiler.parallel.fused_projections import find_projections, separate
from pipetrain.compiler.parallel.key_heads import repeat_key_heads
from pipetrain.compiler.parallel.plan_notes import placement_notes
from pipetrain.compiler.parallel.propagation import propagate
from pipetrain.compiler.parallel.reductions import defer_gradient_sums, overlap_reductions
from pipetrain.compiler.parallel.sequence import divide_tokens
from pipetrain.compiler.parallel.shard_graph import localize
from pipetrain.compiler.parallel.user_placements import match_globs
from pipetrain.compiler.parallel.vocabulary import divide_losses
from pipetrain.compiler.tp_ops import AXIS
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.mesh import Placement
from pipetrain.ir.nodes import Source, input_name, source


def sharding_passes(context: PlanContext) -> list[tuple[int, Callable[[StepGraph, PlanContext], None]]]:
    """Each with its order among the other passes.

    The weights are divided while the graph has plain ATen ops. The losses are left for `fuse_head` to try first, and
    the tokens until the passes that match whole norms have run.
    """
    later = [(610, divide_losses), (750, divide_tokens), (760, defer_gradient_sums), (1120, overlap_reductions)]
    return [(300, _divide_weights), *(later if context.mesh.size(AXIS) > 1 else ())]


def _divide_weights(step: StepGraph, context: PlanContext) -> None:
    """The first graph decides the parameters' placements. Later graphs follow it."""
    tp, globs, first = context.mesh.size(AXIS), context.settings.mesh.placements, context.param_specs
    given = None if first or isinstance(globs, str) else match_globs(globs, step.model, tp)  # refuses at any degree
    if tp == 1:
        return
    repeat_key_heads(step, tp)
    if first:
        separate(step, [spec.rows for spec in first.parameters.values() if spec.rows and spec.rows.is_projection])
        placements = {name: at.placements[AXIS] for name, at in first.parameters.items() if AXIS in at.placements}
    elif given is None:
        separate(step, find_projections(step))
        placements, reasons = find_placements(step, tp)
        step.notes += placement_notes(step, placements, reasons, tp)
    else:
        placements = {name: Placement("shard", dim) for name, dim in given.items()}
        step.notes += placement_notes(step, placements, {}, tp)
    inputs = {
        node: placements[input_name(node)]
        for node in step.inputs.values()
        if source(node) in (Source.PARAMETER, Source.GRADIENT) and input_name(node) in placements
    }
    localize(step, inputs, propagate(step, inputs, tp), tp)
