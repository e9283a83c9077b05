"""Runs the planner's phases: capture, figures, passes, locate, cut, partition, then the job plan."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from pipetrain import schedule
from pipetrain.compiler import passes
from pipetrain.compiler.capture.batch import EntryRead, FlatBatch, Path
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.guards import Guard, changing_sizes
from pipetrain.compiler.capture.side_effects.between_calls import CarriesState
from pipetrain.compiler.cost.cost_model import ESTIMATES, CostModel
from pipetrain.compiler.parallel import TensorParallel
from pipetrain.compiler.parallel.plan_notes import label_new_ops
from pipetrain.compiler.passes.figures import add_figures
from pipetrain.compiler.planner import cuda_graph_regions
from pipetrain.compiler.planner.op_positions import locate
from pipetrain.compiler.planner.param_specs import find_param_specs, make_buckets, placed_buffers
from pipetrain.compiler.planner.partition import partition
from pipetrain.compiler.planner.recompute import recompute, recomputed_units, recomputes
from pipetrain.compiler.planner.split_points import Units
from pipetrain.compiler.planner.stage_summary import describe_stage, grown_units, with_memory_of
from pipetrain.compiler.planner.variant_stages import place_variant
from pipetrain.config.schema import Config
from pipetrain.distributed.devices import resolve_device
from pipetrain.ir.graph import StepGraph, changed_buffers, detach_parameter_gradients, origin
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import Source, input_name, is_random, result_bytes, source
from pipetrain.ir.plan import Plan, Stage
from pipetrain.ir.program import BoundMicrobatch, Program, Variant
from pipetrain.models.objective import Objective
from pipetrain.utils.errors import RefusedError, suggest

_KEPT_VARIANTS = 64


@dataclasses.dataclass(frozen=True)
class _Traced:
    step: StepGraph
    weight: Program | None
    late_weight: bool
    read: Mapping[Path, bytes]  # the entries other than tensors that the model looked at


class Planner:
    """Plans for the run's first microbatch. Other shapes and evaluation get variants that follow the same cuts.

    The plan's memory is that of the `largest` microbatch, which changes neither the cuts nor the jobs.
    """

    def __init__(
        self,
        objective: Objective,
        example: FlatBatch,
        config: Config,
        mesh: Mesh,
        microbatches: int,
        device: torch.device,
        make_costs: Callable[[StepGraph], CostModel],
        state_ratio: float,
        largest: FlatBatch | None = None,
    ) -> None:
        self._objective, self.example, self._config, self._mesh = objective, example, config, mesh
        self._device, self._capturer = device, Capturer(objective, device)
        self._estimate = ESTIMATES[resolve_device(config)]
        self._tensor_parallel = TensorParallel(objective.module, config.mesh.placements, mesh.size("tp"))
        self._variants: dict[Hashable, list[tuple[Guard, Mapping[Path, bytes], Variant]]] = {}
        self.variants_planned = 0
        self._weight_of(example)
        traced = self._trace(example, training=True, first=True)
        step, pipeline = traced.step, config.pipeline
        costs = make_costs(step)
        self.is_random = any(map(is_random, step.ops()))
        self._placed_buffers = placed_buffers(step, objective.module)
        units = Units.of(locate(step, self._estimate, self._placed_buffers), finest=pipeline.split != "auto")
        trained = {input_name(node): result_bytes(node) for node in self._gradients(step)}
        unit_costs = units.costs(costs, trained, sends_early="early_send" not in pipeline.disabled_passes)
        layout = schedule.choose(
            unit_costs,
            schedule=pipeline.schedule,
            ranks=mesh.size("pp"),
            microbatches=microbatches,
            chunks=pipeline.chunks,
            activation_ratio=pipeline.activation_ratio,
            cuts=None if pipeline.split == "auto" else units.cuts_at(step, pipeline.split),
        )
        self._stage_count = count = len(layout.placement)
        stage_of = {node: sum(cut <= unit for cut in layout.cuts) for node, unit in units.index.items()}
        self._stage_by_op = {op_id: stage_of[node] for node, op_id in units.op_ids().items()}
        self.param_specs = find_param_specs(step, objective.module, units.locations, stage_of, count)
        variant = self._keep(example, True, traced, units, stage_of)
        if recomputes(step.ops(), pipeline.recompute):
            unit_costs = recomputed_units(unit_costs, units.index, variant.stages, costs)
        buckets = make_buckets(self.param_specs, layout.placement, mesh, config)
        early, states = unit_costs[0].sends_early, state_ratio

        def describe(variant: Variant, costs: CostModel) -> tuple[Stage, ...]:
            return tuple(
                describe_stage(index, stage, layout, buckets, self.param_specs, config, mesh, costs, early, states)
                for index, stage in enumerate(variant.stages)
            )

        stages, notes = describe(variant, costs), list(step.notes)
        stage_costs = [stage.cost for stage in stages]
        jobs = schedule.lower(layout, stage_costs, buckets)
        if largest is not None and largest.shapes() != example.shapes():
            first = stages
            stages = tuple(map(with_memory_of, first, describe(self._variant(largest, True)[0], self._estimate)))
            unit_costs = grown_units(unit_costs, first, stages)
            notes.append(
                f"Memory is planned for the largest microbatch ({largest.describe()}), and time for the first."
            )
        if any(origin(node).checkpoint for node in step.ops()):
            notes.append("What the model passes to torch.utils.checkpoint is recomputed during backward.")
        self.plan = Plan(
            layout.schedule,
            microbatches,
            stages,
            jobs,
            buckets,
            mesh.size("dp"),
            mesh.size("tp"),
            config.mesh.zero,
            notes=(*notes, *cuda_graph_regions.check_blacklist(config.cuda_graph.blacklist, step.ops())),
            units=tuple(unit_costs),
        )
        if config.cuda_graph.enabled:
            self.plan = cuda_graph_regions.describe_regions(self.plan, variant.stages)
        schedule.verify(self.plan)
        evaluation = schedule.lower_evaluation(layout.placement, stage_costs, microbatches)
        self.evaluation_plan = dataclasses.replace(self.plan, jobs=evaluation)
        schedule.verify(self.evaluation_plan, evaluation=True)

    def work(self, batch: Mapping[str, Any], samples: int, index: int, *, training: bool) -> BoundMicrobatch:
        flat = FlatBatch.of(batch, samples)
        variant, sizes = self._variant(flat, training)
        tensors = {Source.BATCH.key(str(at)): tensor.contiguous() for at, tensor in enumerate(flat.tensors.values())}
        tokens = flat.tensors[("input_ids",)].numel() if ("input_ids",) in flat.tensors else 0
        return BoundMicrobatch(variant, {**tensors, **sizes}, index, samples, tokens, self._weight_of(flat))

    def _variant(self, batch: FlatBatch, training: bool) -> tuple[Variant, dict[str, int]]:
        found = self._find(batch, training)
        if found is None:
            self._plan_variant(batch, training)
            found = self._find(batch, training)
            assert found is not None, "a graph is valid for the batch that it was traced on"
        return found

    def _family(self, batch: FlatBatch, training: bool) -> Hashable:
        changing = changing_sizes(batch, self.example)
        fixed = tuple(
            None if (index, dimension) in changing else size
            for index, shape in enumerate(batch.shapes())
            for dimension, size in enumerate(shape)
        )
        return training, batch.structure(), fixed

    def _find(self, batch: FlatBatch, training: bool) -> tuple[Variant, dict[str, int]] | None:
        for guard, read, variant in self._variants.get(self._family(batch, training), ()):
            if (sizes := guard.bind(batch)) is not None and all(batch.content(path) == read[path] for path in read):
                return variant, sizes
        return None

    def _trace(self, batch: FlatBatch, *, training: bool, first: bool = False) -> _Traced:
        entries = {path for path, other in batch.others.items() if other is not None and not isinstance(other, bool)}
        hidden, symbolic = set(entries), changing_sizes(batch, self.example)
        buffers = self.param_specs.buffers if training and not first else {}
        while True:
            try:
                step, figures = self._capturer.capture(
                    batch,
                    training=training,
                    symbolic=symbolic,
                    hidden=hidden,
                    changing=[name for name, held in buffers.items() if held.changes],
                )
                break
            except EntryRead as read:
                hidden.remove(read.path)
            except CarriesState:
                raise
            except RefusedError:
                if hidden:
                    hidden.clear()  # the stand-ins may be what it failed on
                elif symbolic:
                    hidden, symbolic = entries, frozenset()  # or the symbols: this shape gets a graph of its own
                else:
                    raise
        step.remove_dead(keep=figures.values())
        detach_parameter_gradients(step)
        weigh = self._config.train.loss_weight == "auto"
        weight, late = add_figures(step, figures, batch.samples, weigh=weigh, training=training)
        passes.run(step, self._config, self._mesh.size("pp"), self._tensor_parallel.divide)
        label_new_ops(step)
        return _Traced(step, weight, late, {path: batch.content(path) for path in batch.others if path not in hidden})

    def _plan_variant(self, batch: FlatBatch, training: bool) -> None:
        traced = self._trace(batch, training=training)
        for name in map(input_name, changed_buffers(traced.step)):
            if not self.param_specs.buffers[name].changes:
                raise RefusedError(f"The model changes the buffer {name} for some batches, but not for the first one.")
        holders = {name: held.stages for name, held in (self.param_specs.parameters | self.param_specs.buffers).items()}
        locating = partial(locate, costs=self._estimate, placed_buffers=self._placed_buffers)
        units, stage_of = place_variant(traced.step, locating, self._stage_by_op, holders, self._stage_count)
        self._keep(batch, training, traced, units, stage_of)

    def _keep(
        self, batch: FlatBatch, training: bool, traced: _Traced, units: Units, stage_of: Mapping[Node, int]
    ) -> Variant:
        step = traced.step
        stages = partition(step, units.locations, stage_of, self._stage_count)
        stages = [recompute(stage, self._config.pipeline.recompute) for stage in stages]
        if self._config.cuda_graph.enabled:
            stages = [
                cuda_graph_regions.mark_regions(stage, self._config.cuda_graph.blacklist, self._device)
                for stage in stages
            ]
        variant = Variant(
            tuple(stages),
            step.constants,
            frozenset(map(input_name, self._gradients(step))),
            traced.weight,
            traced.late_weight,
        )
        if sum(map(len, self._variants.values())) >= _KEPT_VARIANTS:
            max(self._variants.values(), key=len).pop(0)
        guard = Guard.of(step, batch)
        self._variants.setdefault(self._family(batch, training), []).append((guard, traced.read, variant))
        self.variants_planned += 1
        return variant

    @staticmethod
    def _gradients(step: StepGraph) -> Sequence[Node]:
        return [node for node in step.inputs.values() if source(node) is Source.GRADIENT]

    def _weight_of(self, batch: FlatBatch) -> float | None:
        name = self._config.train.loss_weight
        if name in ("auto", "samples"):
            return None
        if name not in batch.batch:
            raise RefusedError(f"train.loss_weight: the batch has no '{name}'.{suggest(name, batch.batch)}")
        try:
            weight = float(torch.as_tensor(batch.batch[name], dtype=torch.float64).sum())
        except (TypeError, ValueError) as error:
            raise RefusedError(f"train.loss_weight: the batch's '{name}' is not a number: {error}") from None
        if not 0 <= weight < float("inf"):
            raise RefusedError(f"train.loss_weight: a batch's '{name}' is {weight}; it must be finite and at least 0.")
        return weight
