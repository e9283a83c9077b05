"""Cuts a rewritten graph into stages at a given layout, and makes their programs and the plan."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pipetrain import schedule
from pipetrain.compiler.context import PlanContext, Profiling
from pipetrain.compiler.planner.op_positions import locate
from pipetrain.compiler.planner.param_specs import find_param_specs, make_buckets, placed_buffers
from pipetrain.compiler.planner.partition import partition
from pipetrain.compiler.planner.recompute import SMALLEST_SAVING, Recomputation, recompute, recomputed_units
from pipetrain.compiler.planner.split_points import Units
from pipetrain.compiler.planner.stage_summary import describe_stage, with_memory_of
from pipetrain.compiler.planner.variant_stages import StageAssignment, place_variant
from pipetrain.data.loader import microbatches_per_replica
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import SizeHints, Source, input_name, result_bytes, source, storage_owner
from pipetrain.ir.plan import Bucket, Cost, Kind, Plan, Stage
from pipetrain.ir.program import ParamSpecs, StagePrograms
from pipetrain.schedule.layout import Layout


class UncutStep:
    """A graph that the passes have rewritten, as units."""

    def __init__(self, step: StepGraph, context: PlanContext, profile: Profiling | None = None) -> None:
        self.step, self.context = step, context
        self.largest_batch = step.batch
        self.largest: StepGraph | None = None  # its graph, rewritten too, unless `step` serves it
        pipeline = context.settings.pipeline
        self.costs = profile(step, context.estimate) if profile else context.estimate
        self.microbatches = microbatches_per_replica(context.settings.train, context.mesh.size("dp"))
        self.units = Units(locate(step, context.estimate, placed_buffers(step)), finest=pipeline.split != "auto")
        sends_early = "early_send" not in pipeline.disabled_passes
        self.plain_costs = self.units.costs(self.costs, gradient_bytes(step), sends_early=sends_early)
        cheap = "cheap_recompute" not in pipeline.disabled_passes
        self.recomputation = Recomputation(pipeline.least_recompute, cheap=cheap)
        self._unit_costs: dict[str, list[Cost]] = {}
        self._wholes: dict[str, StagePrograms] = {}

    @cached_property
    def fullest(self) -> list[SizeHints]:
        """For `step` and for `largest`, the sizes of the most that each is planned for."""
        smaller = [self.step.at_most(self.step.batch)] if self.largest else []
        return [*smaller, (self.largest or self.step).at_most(self.largest_batch)]

    @cached_property
    def param_specs(self) -> ParamSpecs:
        """As on a single stage."""
        return find_param_specs(self.step, self.units.locations, dict.fromkeys(self.units.index, 0), 1)

    @cached_property
    def _whole(self) -> StagePrograms:
        return partition(self.step, self.units.locations, dict.fromkeys(self.units.index, 0), 1)[0]

    def whole(self, mode: str) -> StagePrograms:
        """As a single stage, under that `pipeline.recompute`."""
        if mode not in self._wholes:
            self._wholes[mode] = recompute(self._whole, self.recomputation._replace(mode=mode))
        return self._wholes[mode]

    def prepared_bytes(self) -> list[int]:
        """For each unit, the copies of its weights that are made once a step."""
        sizes = [0] * len(self.units.starts)
        prepared = {node for node in self.units.locations.invariant if not source(node)}
        for node, unit in self.units.index.items():
            for owner in prepared.intersection(map(storage_owner, node.all_input_nodes)):
                prepared.remove(owner)
                sizes[unit] += result_bytes(owner)
        return sizes

    def unit_costs(self, mode: str) -> list[Cost]:
        """As they would be under that `pipeline.recompute`, wherever the cuts fall."""
        if mode == "none" and all(unit.activation_bytes <= SMALLEST_SAVING for unit in self.plain_costs):
            return self.plain_costs
        if mode not in self._unit_costs:
            self._unit_costs[mode] = recomputed_units(
                self.plain_costs, self.units.index, [self.whole(mode)], self.costs
            )
        return self._unit_costs[mode]


def gradient_bytes(step: StepGraph) -> dict[str, int]:
    return {input_name(node): result_bytes(node) for node in step.inputs.values() if source(node) is Source.GRADIENT}


class Staging:
    """One set of cuts. Each stage's recomputation is still open."""

    def __init__(self, uncut: UncutStep, layout: Layout) -> None:
        self.uncut, self.layout = uncut, layout
        step, units, context, count = uncut.step, uncut.units, uncut.context, len(layout.placement)
        stage_of = {node: sum(cut <= unit for cut in layout.cuts) for node, unit in units.index.items()}
        param_specs = find_param_specs(step, units.locations, stage_of, count)
        stage_by_op = {op_id: stage_of[node] for node, op_id in units.op_ids().items()}
        recomputed = (uncut.recomputation,) * count
        self.assignment = StageAssignment(count, stage_by_op, param_specs, placed_buffers(step), recomputed)
        self._buckets = make_buckets(param_specs, layout.placement, context.mesh, context.settings)
        self.graphs, self._stages = [step], [partition(step, units.locations, stage_of, count)]
        if uncut.largest:
            self.graphs.append(largest := uncut.largest.copy())
            placed = place_variant(largest, context.estimate, self.assignment)
            self._stages.append(partition(largest, *placed, count))
        self._made: dict[tuple[int, Recomputation, bool, bool], _MadeStage] = {}

    def blocks(self, stage: int) -> list[str]:
        """In the order in which they run."""
        names = (origin(node).block for node in self._stages[0][stage].programs[Kind.FORWARD].nodes)
        return list(filter(None, dict.fromkeys(names)))

    def finish(
        self,
        recomputed: Sequence[Recomputation] = (),
        *,
        sends_early: bool = False,
        keeping: Container[int] | None = None,
    ) -> "StagedStep":
        """`keeping` are the pipeline ranks that keep their gathered weights for the whole step."""
        keeps = [
            self.uncut.context.settings.mesh.keep_gathered is True if keeping is None else rank in keeping
            for rank in self.layout.placement
        ]
        buckets = tuple(
            replace(at, policy=replace(at.policy, keep_gathered=at.policy.shard_weights and keeps[at.stages[0]]))
            for at in self._buckets
        )
        recomputed = tuple(recomputed or self.assignment.recomputed)
        made = [self._make(index, at, sends_early, keeps[index], buckets) for index, at in enumerate(recomputed)]
        context, layout, stages = self.uncut.context, self.layout, tuple(each.summary for each in made)
        jobs = schedule.lower(layout, stages, buckets, context.mesh.size("tp"))
        degrees = context.mesh.size("dp"), context.mesh.size("tp"), context.settings.mesh.zero
        plan = Plan(layout.schedule, self.uncut.microbatches, stages, jobs, buckets, *degrees)
        plan = replace(plan, cuts=layout.cuts, memory_limit=context.hardware.memory, hardware=context.hardware)
        programs = list(zip(*(each.programs for each in made)))
        stored = sum(each.stored for each in made)
        return StagedStep(self, plan, replace(self.assignment, recomputed=recomputed), programs, stored, sends_early)

    def _make(
        self, index: int, wanted: Recomputation, sends_early: bool, keeps: bool, buckets: Sequence[Bucket]
    ) -> "_MadeStage":
        if (key := (index, wanted, sends_early, keeps)) not in self._made:
            uncut, context = self.uncut, self.uncut.context
            programs = []
            for stages, hints in zip(self._stages, uncut.fullest):
                with hints.applied():  # what is worth keeping depends on its size
                    programs.append(recompute(stages[index], wanted))
            # The weights' gradients would wait with every block's recomputed values.
            is_plain = not any(map(wanted.demands, programs[0].programs[Kind.FORWARD].nodes))
            early = sends_early and is_plain and uncut.plain_costs[0].sends_early
            given = self.layout, buckets, self.assignment.param_specs, context
            summary = first = describe_stage(index, programs[0], *given, uncut.costs, early)
            if uncut.largest or hints.values:
                with hints.applied():
                    fullest = describe_stage(index, programs[-1], *given, context.estimate, early)
                summary = with_memory_of(first, fullest)
            self._made[key] = _MadeStage(programs, summary, first.cost.activation_bytes)
        return self._made[key]


class _MadeStage(NamedTuple):
    programs: list[StagePrograms]  # for each of `Staging.graphs`
    summary: Stage
    stored: float  # by the first microbatch


@dataclass(frozen=True)
class StagedStep:
    staging: Staging
    plan: Plan  # without its notes and units
    assignment: StageAssignment
    programs: list[tuple[StagePrograms, ...]]  # for each of `staging.graphs`
    stored: float  # by the first microbatch, on all stages
    sends_early: bool

    @cached_property
    def prediction(self) -> schedule.Prediction:
        return schedule.predict(self.plan)

    @property
    def excess(self) -> float:
        """The bytes by which the fullest rank is over the limit; not above 0 if all fit."""
        return max(self.prediction.peak_bytes) - self.plan.memory_limit

    def grown(self, units: Sequence[Cost]) -> list[Cost]:
        """With the bytes of the largest microbatch in place of the first one's."""
        growth = sum(stage.cost.activation_bytes for stage in self.plan.stages) / self.stored if self.stored else 1.0
        return [
            replace(at, activation_bytes=at.activation_bytes * growth, deferred_bytes=at.deferred_bytes * growth)
            for at in units
        ]
