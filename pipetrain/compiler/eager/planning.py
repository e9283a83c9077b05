"""From the probe's calls to a job plan for eager stages, through the same schedules and verifier as a graph's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipetrain import schedule
from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.compile import CompiledStep, zero_notes
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.eager.placement import UnitChain
from pipetrain.compiler.eager.probe import Probed
from pipetrain.compiler.eager.staging import Staged, Staging, Uncut, fit
from pipetrain.eager.results import Wanted
from pipetrain.eager.weight_guess import WeightGuess
from pipetrain.ir import cpu
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.eager import EagerSpec
from pipetrain.ir.program import BoundMicrobatch, Variant
from pipetrain.models.precision import HALF_TYPES
from pipetrain.objectives.objective import Objective
from pipetrain.utils.formatting import collapse, counted, ranges, size, some


@dataclass(frozen=True)
class EagerStep(CompiledStep):
    objective: Objective
    spec: EagerSpec
    wanted: Wanted
    variants: Mapping[bool, Variant]  # by whether it is for training
    guess: WeightGuess  # by which the loss scale is applied before the weights are known


class EagerVariants:
    """In place of a `VariantCache`. Eager stages serve every batch, so nothing is ever planned again."""

    planned = 0

    def __init__(self, compiled: EagerStep) -> None:
        self.compiled = compiled

    def bind(self, batch: Mapping[str, Any], samples: int, index: int, *, training: bool) -> BoundMicrobatch:
        step, flat = self.compiled, FlatBatch.of(batch, samples)
        weight = given_weight(batch, step.context.settings.train.loss_weight)
        weight = step.guess.of(flat) if weight is None else weight
        return BoundMicrobatch(step.variants[training], {}, index, samples, flat.tokens(), weight, batch)


class ProbedStep(NamedTuple):
    """What serves every mesh, as a captured graph does."""

    objective: Objective
    wanted: Wanted
    probed: Probed
    chain: UnitChain

    def uncut(self, context: PlanContext) -> Uncut:
        return Uncut(self.objective, self.probed, self.chain, context)


def plan_eager(step: ProbedStep, context: PlanContext) -> EagerStep:
    step.probed.state.check(context.mesh)
    uncut, probed, first = step.uncut(context), step.probed, step.probed.calls[0]
    fastest = Staging(uncut, uncut.fastest_layout()).finish(uncut.blocks(context.settings.pipeline.recompute))
    staged = fit(fastest)
    staging, plan = staged.staging, replace(staged.plan, notes=tuple(_notes(staged, fastest)))
    probed.state.check_cuts(staging.specs.parameters)
    evaluation = replace(plan, jobs=schedule.lower_evaluation(plan.stages, plan.microbatches, plan.buckets))
    schedule.verify(plan)
    schedule.verify(evaluation, evaluation=True)

    most_ops = 10 * sum(len(unit.ops) for units in step.chain.units for unit in units) + 10_000
    runs_ahead = tuple(stage < staging.ahead for stage in range(len(plan.stages)))
    starts, passes = staging.placement.starts, _cpu_passes(context)
    spec = EagerSpec(starts, runs_ahead, most_ops, staged.recomputed, probed.state.spec, passes)
    variants = {
        call.training: Variant(
            (), {}, frozenset(), None, step.wanted.counts, None, call.results.metrics, call.results.fetch_spec
        )
        for call in reversed(probed.calls)
    }
    common = plan, evaluation, first.batch, staging.specs, False, context, tuple(first.results.outputs), first.training
    has_loss_op = any(call.results.has_loss_op for call in probed.calls)
    has_count = any(call.results.weighing.has_count for call in probed.calls if call.training == first.training)
    wanted = step.wanted._replace(example=first.results.weighing.counts, has_count=has_count, has_loss_op=has_loss_op)
    return EagerStep(*common, step.objective, spec, wanted, variants, probed.guess)


def _cpu_passes(context: PlanContext) -> frozenset[str]:
    settings, is_cpu = context.settings, context.hardware.device == "cpu"
    half = HALF_TYPES.get(settings.amp.kind)
    widens = half in cpu.slow_dtypes()
    pays = {"attention": bool(half), "widen_matmuls": widens, "onednn": (widens or not half) and cpu.prefers_onednn()}
    return frozenset(name for name in pays if is_cpu and pays[name] and name not in settings.pipeline.disabled_passes)


def _notes(staged: Staged, fastest: Staged) -> Iterator[str]:
    staging, plan, uncut = staged.staging, staged.plan, staged.staging.uncut
    pipeline, specs = uncut.context.settings.pipeline, staging.specs.parameters
    if staging.ahead:
        stages = f"Stages {ranges(range(staging.ahead))} go" if staging.ahead > 1 else "Stage 0 goes"
        yield f"{stages} through the rest of each call without its values, to keep up with the model's state."
    if copied := [name for name in uncut.chain.unused if len(specs[name].stages) > 1]:
        yield f"Planning saw no use of {some(collapse(copied), 3)}, so each stage that may need one holds a copy."
    if plan.cuts != fastest.plan.cuts:
        needed, limit = size(max(fastest.peak_bytes)), size(plan.memory_limit)
        yield f"The cuts are moved to save memory: the fastest ones need {needed} on a device, which has {limit}."
    if pipeline.recomputes_to_fit or (pipeline.recompute != "none" and not staged.recomputed):
        counts = [
            f"{chosen} of {counted(len(blocks), 'block')} on stage {stage}"
            for stage, blocks in enumerate(uncut.costs.blocks(*edges) for edges in staging.edges)
            if (chosen := len(staged.recomputed.intersection(blocks)))
        ]
        yield f"pipeline.recompute={pipeline.recompute} recomputes {', '.join(counts) or 'no block'}."
    elif pipeline.recompute == "selective":
        yield "In eager stages, pipeline.recompute=selective recomputes whole blocks, as full does."
    if pipeline.cost_model == "profile":
        yield "pipeline.cost_model=profile times only a graph's ops, so the costs of eager stages are estimates."
    yield from uncut.probed.state.notes(uncut.context.mesh)
    yield from zero_notes(plan, uncut.context)
