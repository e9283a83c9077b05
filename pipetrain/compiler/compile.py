"""Plans a captured step: runs the passes, cuts the graph into stages, and orders and verifies the jobs.

    graph = capture(objective, batch, device)  # in capture/capture.py
    compiled = plan(graph, hardware, mesh, settings)

Neither needs ranks or weights, and `plan` never calls the model, so one graph can be planned for many meshes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pipetrain import schedule
from pipetrain.compiler.capture.guards import Guard, serves
from pipetrain.compiler.context import PlanContext, PlanSettings, Profiling
from pipetrain.compiler.cost.work import work_of
from pipetrain.compiler.fitting import fit, keep_what_fits
from pipetrain.compiler.parallel import packing, sharding_passes
from pipetrain.compiler.parallel.plan_notes import label_new_ops
from pipetrain.compiler.passes.loss_weight import add_loss_weight
from pipetrain.compiler.passes.metrics import add_metrics, recorded_outputs
from pipetrain.compiler.passes.norm_statistics import find_statistics
from pipetrain.compiler.passes.registry import run_passes
from pipetrain.compiler.planner.cuda_graph_regions import check_blacklist, describe_regions, mark_regions
from pipetrain.compiler.planner.param_specs import policy_for
from pipetrain.compiler.planner.partition import partition
from pipetrain.compiler.planner.recompute import recompute, recomputed_units
from pipetrain.compiler.planner.variant_stages import StageAssignment, place_variant
from pipetrain.compiler.staging import StagedStep, Staging, UncutStep, gradient_bytes
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.graph import StepGraph, detach_parameter_gradients, origin
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import is_random
from pipetrain.ir.plan import Plan
from pipetrain.ir.program import ParamSpecs, StagePrograms, Variant
from pipetrain.schedule.choice import TooManyStages
from pipetrain.schedule.search import CutRule
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import collapse, counted, ranges, size, some


class LargestNotServed(Exception):
    """A pass has assumed more of the sizes than capture did, so the largest microbatch needs a graph of its own."""


class GuardedVariant(NamedTuple):
    batch: FlatBatch  # that it was captured on
    guard: Guard
    variant: Variant


@dataclass(frozen=True)
class CompiledStep:
    plan: Plan
    evaluation_plan: Plan
    example: FlatBatch  # the first microbatch
    param_specs: ParamSpecs
    is_random: bool
    context: PlanContext
    outputs: tuple[str, ...]  # the scalars that are recorded beside the loss
    training: bool  # otherwise it was planned from an evaluation, and has no gradients


@dataclass(frozen=True)
class GraphStep(CompiledStep):
    variants: tuple[GuardedVariant, ...]  # for the first microbatch, and for the largest if that needs another
    assignment: StageAssignment
    chances: packing.Chances  # less the passes that the first graph has ruled out
    left_out: frozenset[str]  # the passes that ran for the first microbatch

    def leaves_out(self, batch: FlatBatch) -> frozenset[str]:
        """It follows from this batch and the first alone, so that a resumed run takes the same variants."""
        return self.left_out | self.chances._replace(passes=self.chances.passes - self.left_out).in_batch(batch)


def plan(
    graph: StepGraph,
    hardware: Hardware,
    mesh: Mesh,
    settings: PlanSettings,
    largest: StepGraph | None = None,
    profile: Profiling | None = None,
) -> GraphStep:
    """Leaves its arguments unchanged. The graph of the `largest` microbatch counts for the plan's memory alone."""
    context, pipeline = PlanContext(hardware, mesh, settings), settings.pipeline
    check_settings(hardware, mesh, settings, settings.mesh.zero)
    step = rewrite(graph, context)
    is_shared = largest is not None and largest.graph is graph.graph
    if largest and is_shared and not serves(step, largest.batch):
        raise LargestNotServed
    uncut = UncutStep(step, context, profile)
    cuts: CutRule = "tuned" if pipeline.split == "auto" else uncut.units.cuts_at(step, pipeline.split)
    try:
        # Whatever `pipeline.recompute` is, so that it changes neither the cuts nor the dropout masks that follow them.
        layout = schedule.choose(uncut.unit_costs("none"), pipeline, mesh.size("pp"), uncut.microbatches, cuts)
    except TooManyStages as error:
        raise uncut.units.no_cut(str(error)) from None
    chances = packing.Chances.of(graph, context)
    chances = chances._replace(passes=chances.passes - (chances.in_batch(graph.batch) - step.left_out))
    if largest and is_shared:
        uncut.largest_batch = largest.batch
    elif largest:
        leaves_out = step.left_out | chances.in_batch(largest.batch)
        later = replace(context, param_specs=uncut.param_specs, leaves_out=leaves_out)
        uncut.largest, uncut.largest_batch = rewrite(largest, later), largest.batch
    fastest = Staging(uncut, layout).finish(sends_early=True)
    staged = keep_what_fits(fit(fastest))

    programs, training = staged.programs[0], staged.plan
    units = staged.grown(recomputed_units(uncut.plain_costs, uncut.units.index, programs, uncut.costs))
    if any(each.demands(node) for each in set(staged.assignment.recomputed) for node in step.ops()):
        units = [replace(unit, sends_early=False) for unit in units]
    training = replace(training, notes=tuple(_notes(staged, fastest)), units=tuple(units))
    variants = tuple(_variant(*each, settings) for each in zip(staged.staging.graphs, staged.programs))
    if settings.cuda_graph.enabled:
        training = describe_regions(training, variants[0].variant.stages)
    evaluation = replace(
        training, jobs=schedule.lower_evaluation(training.stages, uncut.microbatches, training.buckets)
    )
    schedule.verify(training)
    schedule.verify(evaluation, evaluation=True)
    draws = any(map(is_random, step.ops()))
    outputs = tuple(recorded_outputs(graph))
    common = training, evaluation, graph.batch, staged.assignment.param_specs, draws, context, outputs, graph.training
    return GraphStep(*common, variants, staged.assignment, chances, step.left_out)


def check_settings(hardware: Hardware, mesh: Mesh, settings: PlanSettings, zero: int) -> None:
    if settings.cuda_graph.enabled and hardware.device == "cuda" and bucket_policy(mesh, zero).shard_weights:
        raise RefusedError(
            "mesh.zero=3 gathers the weights into new memory for each use, but a CUDA graph needs them at fixed "
            "addresses. Set cuda_graph.enabled=false, or mesh.zero=1."
        )
    if settings.cuda_graph.enabled and hardware.device == "cuda" and settings.packing:
        raise RefusedError(
            "data.packing gives nearly every microbatch another number of tokens, but a CUDA graph serves only one. "
            "Set cuda_graph.enabled=false, or data.packing=false."
        )


def plan_variant(graph: StepGraph, context: PlanContext, assignment: StageAssignment) -> GuardedVariant:
    """Programs for another graph of the same model, on the stages of the first."""
    step = rewrite(graph, replace(context, param_specs=assignment.param_specs))
    stages = partition(step, *place_variant(step, context.estimate, assignment), assignment.count)
    return _variant(step, list(map(recompute, stages, assignment.recomputed)), context.settings)


def rewrite(graph: StepGraph, context: PlanContext, ruled_out: Mapping[str, str] = {}) -> StepGraph:
    """Runs the passes on a copy."""
    step, leave_out = graph.copy(), partial(_leave_out, ruled_out=ruled_out)
    _analyse(step, context)
    try:
        run_passes(step, context, [(packing.ORDER, leave_out), *sharding_passes(context)])
    except packing.RuledOut as refusal:
        ruled_out = {**ruled_out, refusal.name: refusal.cause}
    else:
        label_new_ops(step)
        return step
    return rewrite(graph, context, ruled_out)


def check_packing(step: StepGraph, context: PlanContext) -> None:
    """Refuses a graph whose rows could not be packed. It is of no use afterwards."""
    _analyse(step, context)
    run_passes(step, context, [(packing.ORDER, packing.check_padding)], last=packing.ORDER)


def _analyse(step: StepGraph, context: PlanContext) -> None:
    detach_parameter_gradients(step)
    step.statistics = find_statistics(step)  # before the passes, while the ops are still torch's own
    is_counted = context.settings.train.loss_weight == "auto" and not context.settings.predicts
    step.weight, late_weight = add_loss_weight(step) if is_counted else (None, None)
    step.late_weight = late_weight is not None
    add_metrics(step, late_weight, context.settings)
    step.outputs.clear()  # the passes would leave it stale


def _leave_out(step: StepGraph, context: PlanContext, ruled_out: Mapping[str, str]) -> None:
    packing.leave_out(step, context, ruled_out)
    step.work = work_of(step)  # before the later passes, which hide some ops' sizes in kernels of their own


def _variant(step: StepGraph, stages: Sequence[StagePrograms], settings: PlanSettings) -> GuardedVariant:
    if settings.cuda_graph.enabled:
        stages = [mark_regions(stage, settings.cuda_graph.blacklist, step.device) for stage in stages]
    trained = frozenset(gradient_bytes(step))
    weighing, results = (step.weight, step.late_weight), (step.metrics, step.fetched)
    variant = Variant(tuple(stages), step.constants, trained, *weighing, step.pack, *results, step.work)
    return GuardedVariant(step.batch, Guard(step), variant)


def _notes(staged: StagedStep, fastest: StagedStep) -> Iterator[str]:
    uncut = staged.staging.uncut
    yield from uncut.step.notes
    if uncut.largest_batch is not uncut.step.batch:
        batch = uncut.largest_batch.describe()
        yield f"Memory is planned for the largest microbatch ({batch}), and time for the first."
    if any(origin(node).checkpoint for node in uncut.step.ops()):
        yield "What the model passes to torch.utils.checkpoint is recomputed during backward."
    if staged.plan.cuts != fastest.plan.cuts:
        needed, limit = size(max(fastest.prediction.peak_bytes)), size(staged.plan.memory_limit)
        yield f"The cuts are moved to save memory: the fastest ones need {needed} on a device, which has {limit}."
    recomputed = [
        f"{len(set(each.blocks) - {''})} of {counted(len(staged.staging.blocks(stage)), 'block')} on stage {stage}"
        + " and the ops between them" * ("" in each.blocks)
        for stage, each in enumerate(staged.assignment.recomputed)
        if each.blocks
    ]
    if (pipeline := uncut.context.settings.pipeline).recomputes_to_fit:
        yield f"pipeline.recompute={pipeline.recompute} recomputes {', '.join(recomputed) or 'no block'}."
    yield from zero_notes(staged.plan, uncut.context)
    yield from check_blacklist(uncut.context.settings.cuda_graph.blacklist, uncut.step.ops())


def zero_notes(plan: Plan, context: PlanContext) -> Iterator[str]:
    policy = policy_for(context.settings, context.mesh)
    if plan.zero > 1 and plan.dp > 1 and not policy.shard_gradients:
        yield f"With CUDA graphs, which need fixed addresses, mesh.zero={plan.zero} shards only the optimizer's state."
    tied = [name for at in plan.buckets if policy.shard_gradients > at.policy.shard_gradients for name in at.parameters]
    if tied:
        yield f"ZeRO shards only the optimizer's state of what several pipeline ranks train: {some(collapse(tied), 4)}."
    if policy.shard_weights:
        keeping = {plan.stages[bucket.stages[0]].pp_rank for bucket in plan.buckets if bucket.policy.keep_gathered}
        others = set(range(len(plan.jobs))) - keeping
        for ranks, when in ((keeping, "once a step, and kept"), (others, "a block at a time, for each microbatch")):
            where = f"On pipeline rank{'s' * (len(ranks) > 1)} {ranges(ranks)}, the" if keeping and others else "The"
            if ranks:
                yield f"{where} weights are gathered {when}."
