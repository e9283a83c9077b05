"""Plans a captured step: runs the passes, cuts the graph into stages, and orders and verifies the jobs.

    graph = capture(objective, batch, device)  # in capture/capture.py
    compiled = plan(graph, hardware, mesh, settings)

Neither needs ranks or weights, and `plan` never calls the model, so one graph can be planned for many meshes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch.fx import Node

from pipetrain import schedule
from pipetrain.compiler.capture.guards import Guard
from pipetrain.compiler.context import Hardware, PlanContext, PlanSettings
from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.parallel import apply_tensor_parallel
from pipetrain.compiler.parallel.plan_notes import label_new_ops
from pipetrain.compiler.passes.loss_weight import add_loss_weight
from pipetrain.compiler.passes.metrics import add_metrics
from pipetrain.compiler.passes.norm_statistics import find_statistics
from pipetrain.compiler.passes.registry import run_passes
from pipetrain.compiler.planner.cuda_graph_regions import check_blacklist, describe_regions, mark_regions
from pipetrain.compiler.planner.op_positions import Locations, locate
from pipetrain.compiler.planner.param_specs import find_param_specs, make_buckets, placed_buffers
from pipetrain.compiler.planner.partition import partition
from pipetrain.compiler.planner.recompute import recompute, recomputed_units, recomputes
from pipetrain.compiler.planner.split_points import Units
from pipetrain.compiler.planner.stage_summary import describe_stage, grown_units, with_memory_of
from pipetrain.compiler.planner.variant_stages import StageAssignment, place_variant
from pipetrain.data.loader import microbatches_per_replica
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import StepGraph, detach_parameter_gradients, origin
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import Source, input_name, is_random, result_bytes, source
from pipetrain.ir.plan import Plan, Stage
from pipetrain.ir.program import ParamSpecs, Variant
from pipetrain.schedule.search import CutRule


class GuardedVariant(NamedTuple):
    batch: FlatBatch  # that it was captured on
    guard: Guard
    variant: Variant


@dataclass(frozen=True)
class CompiledStep:
    plan: Plan
    evaluation_plan: Plan
    variants: tuple[GuardedVariant, ...]  # the training programs for the first microbatch, then for the largest
    is_random: bool
    context: PlanContext
    assignment: StageAssignment

    @property
    def param_specs(self) -> ParamSpecs:
        return self.assignment.param_specs

    @property
    def example(self) -> FlatBatch:
        return self.variants[0].batch


def plan(
    graph: StepGraph, hardware: Hardware, mesh: Mesh, settings: PlanSettings, largest: StepGraph | None = None
) -> CompiledStep:
    """Leaves its arguments unchanged. The graph of the `largest` microbatch sets the plan's memory and nothing else."""
    context, step, pipeline = PlanContext(hardware, mesh, settings), graph.copy(), settings.pipeline
    _rewrite(step, context)
    costs = hardware.profiler(step) if hardware.profiler else hardware.estimate
    placed = placed_buffers(step)
    units = Units(locate(step, hardware.estimate, placed), finest=pipeline.split != "auto")
    unit_costs = units.costs(costs, _gradient_bytes(step), sends_early="early_send" not in pipeline.disabled_passes)
    microbatches = microbatches_per_replica(settings.train, mesh.size("dp"))
    cuts: CutRule = "tuned" if pipeline.split == "auto" else units.cuts_at(step, pipeline.split)
    layout = schedule.choose(unit_costs, pipeline, mesh.size("pp"), microbatches, cuts)

    count = len(layout.placement)
    stage_of = {node: sum(cut <= unit for cut in layout.cuts) for node, unit in units.index.items()}
    param_specs = find_param_specs(step, units.locations, stage_of, count)
    stage_by_op = {op_id: stage_of[node] for node, op_id in units.op_ids().items()}
    assignment = StageAssignment(count, stage_by_op, param_specs, placed)
    variants = [_make_programs(step, units.locations, stage_of, count, settings)]
    programs = variants[0].variant.stages
    if recomputes(step.ops(), pipeline.recompute):
        unit_costs = recomputed_units(unit_costs, units.index, programs, costs)
    buckets = make_buckets(param_specs, layout.placement, mesh, settings)

    def describe(variant: Variant, costs: CostModel) -> tuple[Stage, ...]:
        return tuple(
            describe_stage(index, stage, layout, buckets, param_specs, context, costs, unit_costs[0].sends_early)
            for index, stage in enumerate(variant.stages)
        )

    stages, notes = describe(variants[0].variant, costs), list(step.notes)
    stage_costs = [stage.cost for stage in stages]
    jobs = schedule.lower(layout, stage_costs, buckets)
    if largest is not None:
        variants.append(plan_variant(largest.copy(), context, assignment))
        grown = tuple(map(with_memory_of, stages, describe(variants[1].variant, hardware.estimate)))
        stages, unit_costs = grown, grown_units(unit_costs, stages, grown)
        batch = largest.batch.describe()
        notes.append(f"Memory is planned for the largest microbatch ({batch}), and time for the first.")
    if any(origin(node).checkpoint for node in step.ops()):
        notes.append("What the model passes to torch.utils.checkpoint is recomputed during backward.")
    notes += check_blacklist(settings.cuda_graph.blacklist, step.ops())

    degrees = mesh.size("dp"), mesh.size("tp"), settings.mesh.zero
    training = Plan(
        layout.schedule, microbatches, stages, jobs, buckets, *degrees, tuple(notes), tuple(unit_costs), layout.cuts
    )
    if settings.cuda_graph.enabled:
        training = describe_regions(training, programs)
    evaluation = replace(training, jobs=schedule.lower_evaluation(layout.placement, stage_costs, microbatches))
    schedule.verify(training)
    schedule.verify(evaluation, evaluation=True)
    return CompiledStep(training, evaluation, tuple(variants), any(map(is_random, step.ops())), context, assignment)


def plan_variant(step: StepGraph, context: PlanContext, assignment: StageAssignment) -> GuardedVariant:
    """Programs for another graph of the same model, on the stages of the first. It rewrites `step` in place."""
    _rewrite(step, context, assignment.param_specs)
    locations, stage_of = place_variant(step, context.hardware.estimate, assignment)
    return _make_programs(step, locations, stage_of, assignment.count, context.settings)


def _rewrite(step: StepGraph, context: PlanContext, param_specs: ParamSpecs | None = None) -> None:
    detach_parameter_gradients(step)
    step.statistics = find_statistics(step)  # before the passes, while the ops are still torch's own
    step.weight, late_weight = add_loss_weight(step) if context.settings.train.loss_weight == "auto" else (None, None)
    step.late_weight = late_weight is not None
    add_metrics(step, late_weight)
    run_passes(step, context, shard=partial(apply_tensor_parallel, param_specs=param_specs))
    label_new_ops(step)


def _make_programs(
    step: StepGraph, locations: Locations, stage_of: Mapping[Node, int], count: int, settings: PlanSettings
) -> GuardedVariant:
    stages = [recompute(stage, settings.pipeline.recompute) for stage in partition(step, locations, stage_of, count)]
    if settings.cuda_graph.enabled:
        stages = [mark_regions(stage, settings.cuda_graph.blacklist, step.device) for stage in stages]
    variant = Variant(tuple(stages), step.constants, frozenset(_gradient_bytes(step)), step.weight, step.late_weight)
    return GuardedVariant(step.batch, Guard(step), variant)


def _gradient_bytes(step: StepGraph) -> dict[str, int]:
    return {input_name(node): result_bytes(node) for node in step.inputs.values() if source(node) is Source.GRADIENT}
