"""From the probe's calls to a job plan for eager stages, through the same schedules and verifier as a graph's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from pipetrain import schedule
from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.compile import CompiledStep
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.eager.placement import Placement, UnitOrder
from pipetrain.compiler.eager.probe import Probed, Unit
from pipetrain.compiler.planner.param_specs import make_buckets
from pipetrain.compiler.planner.stage_summary import bucket_costs
from pipetrain.data.loader import microbatches_per_replica
from pipetrain.eager.results import Wanted
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.eager import EagerSpec
from pipetrain.ir.mesh import REPLICATE
from pipetrain.ir.plan import LETTERS, Bucket, BucketJob, Cost, Op, Plan, Role, Stage
from pipetrain.ir.program import BoundMicrobatch, ParamSpec, ParamSpecs, Variant
from pipetrain.models.parameter_globs import ParameterGlobs
from pipetrain.objectives.objective import Objective
from pipetrain.schedule.layout import Layout
from pipetrain.schedule.search import CutRule

_OP_SECONDS = 2e-5  # of Python, for an op and its entry in the log
_COPIED_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class EagerStep(CompiledStep):
    objective: Objective
    spec: EagerSpec
    wanted: Wanted
    variants: Mapping[bool, Variant]  # by whether it is for training
    weight_per_sample: float  # a guess, by which the loss scale is applied before the weights are known


class EagerVariants:
    """In place of a `VariantCache`. Eager stages serve every batch, so nothing is ever planned again."""

    planned = 0

    def __init__(self, compiled: EagerStep) -> None:
        self.compiled = compiled

    def bind(self, batch: Mapping[str, Any], samples: int, index: int, *, training: bool) -> BoundMicrobatch:
        step, tokens = self.compiled, FlatBatch.of(batch, samples).tokens()
        weight = given_weight(batch, step.context.settings.train.loss_weight)
        weight = samples * step.weight_per_sample if weight is None else weight
        return BoundMicrobatch(step.variants[training], {}, index, samples, tokens, weight, batch)


def plan_eager(objective: Objective, probed: Probed, wanted: Wanted, context: PlanContext) -> EagerStep:
    settings, mesh, first = context.settings, context.mesh, probed.calls[0]
    pipeline, order = settings.pipeline, UnitOrder(objective.module, probed)
    microbatches = microbatches_per_replica(settings.train, mesh.size("dp"))
    sizes = {name: 4 * at.numel() for name, at in objective.module.named_parameters() if at.requires_grad}
    crossing = [unit.crossing_bytes for unit in order.units[1:]] + [0]
    units = [_cost(unit, sent, sizes, context) for unit, sent in zip(order.units, crossing)]
    cuts: CutRule = "tuned" if pipeline.split == "auto" else order.cuts_at(pipeline.split)
    layout = schedule.choose(units, pipeline, mesh.size("pp"), microbatches, cuts)
    placement, count = order.place(layout.cuts, _shared(objective, pipeline.shared)), len(layout.placement)
    specs = _param_specs(objective, placement, probed, count)
    specs.parameters.update({name: replace(specs.parameters[name], nf4=at) for name, at in settings.quantized.items()})
    buckets = make_buckets(specs, layout.placement, mesh, settings)
    stages = tuple(_stages(order.units, layout, buckets, specs, context))
    plan = Plan(
        layout.schedule, microbatches, stages, schedule.lower(layout, stages, buckets), buckets, mesh.size("dp")
    )
    plan = replace(plan, zero=settings.mesh.zero, capture="eager", units=tuple(units), cuts=layout.cuts)
    plan = replace(plan, memory_limit=context.hardware.memory, hardware=context.hardware)
    evaluation = replace(plan, jobs=schedule.lower_evaluation(stages, microbatches, buckets))
    schedule.verify(plan)
    schedule.verify(evaluation, evaluation=True)

    spanning = [stages for name, stages in placement.buffers.items() if name in probed.changed_buffers]
    last_change = max([placement.last_change, *(max(stages) for stages in spanning if len(stages) > 1)])
    most_ops = 10 * sum(len(unit.ops) for unit in order.units) + 10_000
    last_change = count - 1 if probed.state.changes_at_end else last_change
    spec = EagerSpec(placement.starts, tuple(stage < last_change for stage in range(count)), most_ops)
    spec = replace(spec, state=probed.state.spec)
    variants = {
        call.training: Variant(
            (), {}, frozenset(), None, wanted.counts, None, call.results.metrics, call.results.fetch_spec
        )
        for call in reversed(probed.calls)
    }
    weights = [(call.results.weight, call.batch.samples) for call in probed.calls]
    per_sample = sum(weight for weight, _ in weights) / sum(samples for _, samples in weights) or 1.0
    common = plan, evaluation, first.batch, specs, False, context, tuple(first.results.outputs), first.training
    return EagerStep(*common, objective, spec, wanted, variants, per_sample)


def _shared(objective: Objective, globs: Sequence[str]) -> Collection[str]:
    if not globs:
        return ()
    (matcher := ParameterGlobs(objective.module)).check("pipeline.shared", globs)
    matched = set(matcher.matches(globs))
    return [name for name, parameter in objective.module.named_parameters() if parameter in matched]


def _cost(unit: Unit, sent: int, sizes: Mapping[str, int], context: PlanContext) -> Cost:
    hardware, costs = context.hardware, context.estimate
    forward = _OP_SECONDS * len(unit.ops) + sum(
        max(flops / (1e12 * (hardware.tflops if is_half else hardware.fp32_tflops)), moved / costs.bandwidth)
        for flops, moved, is_half in unit.work
    )
    trained = sum(sizes.get(name, 0) for name in unit.parameters)
    backward = forward * unit.has_backward * (2 if trained else 1)
    return Cost(forward, backward, 0.0, unit.stored_bytes, 0.0, costs.message(sent), costs.update(trained))


def _param_specs(objective: Objective, placement: Placement, probed: Probed, count: int) -> ParamSpecs:
    specs, training = ParamSpecs({}, {}), probed.calls[0].training
    for name, parameter in objective.module.named_parameters():
        dtype, is_trained = objective.precision.dtype_of(parameter), parameter.requires_grad and training
        has_master = is_trained and dtype != parameter.dtype and parameter.numel() > 0
        stages = placement.parameters[name]
        specs.parameters[name] = ParamSpec(tuple(parameter.shape), dtype, stages, is_trained, has_master=has_master)
    for name, buffer in objective.module.named_buffers():
        changes, users = name in probed.changed_buffers, placement.buffers.get(name, ())
        is_placed = len(users) == 1 and (changes or buffer.nbytes > _COPIED_BUFFER_BYTES)
        is_placed &= name.rpartition(".")[2] not in probed.state.spec.backward_reads  # which the probe does not run
        specs.buffers[name] = ParamSpec(
            tuple(buffer.shape), buffer.dtype, tuple(users if is_placed else range(count)), changes
        )
    return specs


def _stages(
    units: Sequence[Unit], layout: Layout, buckets: Sequence[Bucket], specs: ParamSpecs, context: PlanContext
) -> Iterator[Stage]:
    mesh, ranks = context.mesh, layout.placement
    optimizer = context.settings.optim.target["_target_"].rpartition(".")[2].lower()
    for index, (start, stop) in enumerate(pairwise((0, *layout.cuts, len(units)))):

        def counts_here(stages: Sequence[int], index: int = index) -> bool:
            return index == min((at for at in stages if ranks[at] == ranks[index]), default=None)

        parameters = {name: spec for name, spec in specs.parameters.items() if index in spec.stages}
        held = [spec for spec in (specs.parameters | specs.buffers).values() if counts_here(spec.stages)]
        own = [bucket for bucket in buckets if counts_here(bucket.stages)]
        memory, *per_step = bucket_costs(own, specs, context, context.estimate)
        sharded = [number for number, at in enumerate(buckets) if index in at.stages and at.policy.shard_gradients]
        bucket_jobs = {
            kind: tuple(BucketJob(job, number) for number in sharded for job in buckets[number].jobs_during(kind))
            for kind in (LETTERS if sharded else ())
        }
        working = 2 * max(unit.stored_bytes for unit in units[start:stop]) + sum(buckets[at].bytes for at in sharded)
        weights = memory.weights + sum(spec.local_bytes(mesh) for spec in held)
        ops = [op for unit in units[start:stop] for op in unit.ops]
        ops += [replace(op, role=Role.BACKWARD_INPUT) for at in units[start:stop] if at.has_backward for op in at.ops]
        ops += [Op(optimizer, Role.OPTIMIZE, name.rpartition(".")[0]) for name, at in parameters.items() if at.changes]
        yield Stage(
            ranks[index],
            replace(layout.costs[index], once=sum(per_step)),
            dict.fromkeys(parameters, (str(REPLICATE), str(REPLICATE))),
            sum(spec.elements() for spec in parameters.values()),
            tuple(ops),
            replace(memory, weights=weights, working=working),
            units[stop].crossing_bytes if stop < len(units) else 0,
            units[start].crossing_bytes,
            bucket_jobs=bucket_jobs,
        )
