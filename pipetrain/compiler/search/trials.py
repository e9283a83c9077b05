"""Estimates the candidates that share a microbatch size and a tensor degree, from one rewritten graph."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipetrain.compiler.compile import rewrite
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.cost.memory import footprints
from pipetrain.compiler.planner.param_specs import make_buckets, policy_for
from pipetrain.compiler.planner.stage_summary import bucket_costs
from pipetrain.compiler.staging import UncutStep
from pipetrain.config.search import changed
from pipetrain.data.loader import microbatches_per_replica
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import is_collective, is_view
from pipetrain.ir.plan import Cost, Kind
from pipetrain.ir.program import ParamSpecs
from pipetrain.ir.search import Candidate, Trial
from pipetrain.schedule.estimate import Estimate, Estimator, Pipeline, Totals
from pipetrain.schedule.layout import Cuts

_MESSAGE_BUFFERS = 4  # one in use and one under way, each way


class _Sharding(NamedTuple):
    """What the weights cost under one dp and ZeRO level. The lists are running totals over the units."""

    context: PlanContext
    lasting: list[float]  # bytes
    lasting_apart: list[float]  # the same where a tied weight is on two ranks
    once: list[float]  # seconds in a step
    gathers: list[float]  # seconds in each job
    reductions: list[float]
    update: float  # the part of `once` that is no traffic
    working: float  # bytes of the blocks that are whole


class UnitFigures(NamedTuple):
    """What a search needs to know of a model's units, under one microbatch size and tensor degree."""

    param_specs: ParamSpecs  # as on a single stage
    holdings: Sequence[Sequence[str]]
    prepared_bytes: Sequence[int]
    crossing_bytes: Sequence[int]
    plain_costs: Sequence[Cost]
    unit_costs: Callable[[str], Sequence[Cost]]  # under a `pipeline.recompute`
    job_bytes: Callable[[str], float]  # the same: what the running job holds beside the stored activations
    cuts: Cuts | None  # the user's
    blocks: int
    tp_seconds: float = 0.0
    growth: float = 1.0  # from these bytes to those of the largest microbatch
    reduces_by_block: bool = True  # otherwise, under ZeRO-2, a stage's gradients are all whole during backward


def graph_figures(graph: StepGraph, largest: FlatBatch | None, context: PlanContext) -> UnitFigures:
    uncut, split = UncutStep(rewrite(graph, context), context), context.settings.pipeline.split

    def job_bytes(mode: str) -> int:
        programs = uncut.whole(mode).programs
        forward, backward = footprints([programs[Kind.FORWARD], programs[Kind.BACKWARD]])
        return max(forward.peak, backward.peak) - forward.left

    units = uncut.units
    collectives = (node for node in units.index if is_collective(node) and not is_view(node))
    return UnitFigures(
        *(uncut.param_specs, units.holdings(), uncut.prepared_bytes(), units.crossing_bytes()),
        *(uncut.plain_costs, uncut.unit_costs, job_bytes),
        cuts=None if split == "auto" else units.cuts_at(uncut.step, split),
        blocks=len({origin(node).block for node in units.index}),
        tp_seconds=sum(map(context.estimate.op, collectives)),
        growth=max(1.0, _bytes(largest) / _bytes(graph.batch)) if largest else 1.0,
    )


class Trials:
    def __init__(self, figures: UnitFigures, context: PlanContext) -> None:
        """`context` has the longest pipeline for this tensor degree, whose graph can be cut most finely."""
        self._context, self._figures, self._settings = context, figures, context.settings.pipeline
        specs, mesh, crossing = figures.param_specs, context.mesh, figures.crossing_bytes
        self._cuts, self._growth, self._tp_seconds = figures.cuts, figures.growth, figures.tp_seconds
        self._held = [[name for name in names if name in specs.parameters] for names in figures.holdings]
        self._holders = Counter(name for names in self._held for name in names)  # a tied weight is in two units
        self._tied_bytes = sum(self._bytes_of(name)[1] for name, count in self._holders.items() if count > 1)
        self._weight_bytes = sum(spec.local_bytes(mesh) for spec in specs.parameters.values())
        self._trained_bytes = sum(spec.gradient_bytes(mesh) for spec in specs.parameters.values() if spec.changes)
        self._crossing = min(crossing[len(crossing) // 4 : -(len(crossing) // 4) or None]) * self._growth
        self._sharding, self._totals, self._working = cache(self._shard), cache(self._sum), cache(figures.job_bytes)

    def work(self) -> float:
        """The seconds of one microbatch's ops, over all the ranks that share them."""
        return sum(map(_seconds, self._figures.plain_costs)) * self._context.mesh.size("tp")

    def bound(self, candidate: Candidate) -> float:
        """Its step takes at least this long: an even share of the work, after the first microbatch has arrived."""
        sharding, pp = self._sharding(candidate.dp, candidate.zero), candidate.pp
        if not (patterns := self._patterns(candidate)):
            return math.inf
        stages = pp * max(chunks for _, chunks in patterns)
        totals = self._totals(candidate.dp, candidate.zero, self._settings.least_recompute)
        microbatches = microbatches_per_replica(sharding.context.settings.train, candidate.dp)
        transfers = microbatches * (2 * sharding.gathers[-1] + sharding.reductions[-1])
        return max(totals.seconds[-1], transfers) / pp + totals.whole.forward * (pp - 1) / stages

    def estimate(self, candidate: Candidate) -> Trial:
        trials = (self._estimate(candidate, *pattern) for pattern in self._patterns(candidate))
        return min(trials, key=lambda trial: (not trial.fits, trial.step_seconds))

    def _patterns(self, candidate: Candidate) -> list[tuple[str, int]]:
        """Named schedules with their chunks, which there are enough units for. `auto` is as quick as any of its own."""
        name, chunks = candidate.schedule, candidate.chunks
        named = [(name, chunks or 1)] if name != "auto" else [("1f1b", 1), ("zb_h1", 1), ("zb_v", 2)]
        named = [pattern for pattern in named if chunks in (None, pattern[1])] or [("interleaved", chunks or 1)]
        counts = range(len(self._held) + 1) if self._cuts is None else [len(self._cuts) + 1]
        return [pattern for pattern in named if candidate.pp * pattern[1] in counts]

    def _estimate(self, candidate: Candidate, name: str, chunks: int) -> Trial:
        pp = candidate.pp
        sharding, totals = (
            self._sharding(candidate.dp, candidate.zero),
            partial(self._totals, candidate.dp, candidate.zero),
        )
        train, plain = sharding.context.settings.train, totals(self._settings.least_recompute)
        microbatches = microbatches_per_replica(train, candidate.dp)
        pipeline = Pipeline(name, pp, chunks, microbatches)
        besides = sharding.working + _MESSAGE_BUFFERS * self._crossing * chunks * (pp > 1)
        lasting = sharding.lasting if pipeline.placement[0] == pipeline.placement[-1] else sharding.lasting_apart
        recomputed = partial(totals, "full") if self._settings.recomputes_to_fit else None
        estimator = Estimator(pipeline, plain, recomputed, lasting, self._cuts)
        found = estimator.estimate(
            self._context.hardware.memory - besides, recomputes_last=candidate.recompute == "auto"
        )
        stages = self._with_transfers(found, sharding)
        exposed = sum(map(_seconds, stages)) - sum(map(_seconds, found.costs))
        seconds = pipeline.step_seconds(self._with_messages(stages, pipeline, sharding.context.estimate))

        unrecomputed, needed = (
            _seconds(totals("none").whole),
            train.batch_size / train.microbatch_samples / candidate.dp,
        )
        parts = {
            "ops": needed * (unrecomputed - self._tp_seconds),
            "uneven replicas": (microbatches - needed) * (unrecomputed - self._tp_seconds),
            "tp traffic": microbatches * self._tp_seconds,
            "dp traffic": microbatches * exposed + sharding.once[-1] - sharding.update,
            "recomputation": microbatches * (_seconds(plain.whole) - unrecomputed + found.recompute_seconds),
            "update": sharding.update,
        }
        parts = {cause: busy / pp for cause, busy in parts.items()}
        return Trial(candidate, seconds, found.peak_bytes + besides, found.fits, parts)

    def _with_transfers(self, found: Estimate, sharding: _Sharding) -> list[Cost]:
        """The stages' costs with ZeRO's gathers and reductions, taken to overlap the whole of a job."""
        stages, edges = [], pairwise((0, *found.cuts, len(self._held)))
        overlapped = partial(sharding.context.estimate.overlapped, blocks=self._figures.blocks // len(found.costs))
        for cost, (start, stop) in zip(found.costs, edges):
            gathers, reductions = (at[stop] - at[start] for at in (sharding.gathers, sharding.reductions))
            forward, inputs = overlapped(cost.forward, gathers), overlapped(cost.backward_input, gathers)
            weights = overlapped(cost.backward_weight, reductions)
            if not found.cuts:  # a lone stage's backward is one program
                inputs, weights = overlapped(cost.backward_input + cost.backward_weight, gathers + reductions), 0.0
            stages.append(replace(cost, forward=forward, backward_input=inputs, backward_weight=weights))
        return stages

    def _with_messages(self, stages: list[Cost], pipeline: Pipeline, costs: CostModel) -> list[Cost]:
        """Those between neighbours, and the sum of a tied weight's gradients between the two ends."""
        tied, is_apart = self._tied_bytes, pipeline.placement[0] != pipeline.placement[-1]
        between_ends = 2 * costs.gather(tied, "pp", 2) if tied > 0 and is_apart else 0.0
        job = costs.job(self._crossing * (pipeline.ranks > 1))
        return [
            replace(
                cost,
                forward=cost.forward + job,
                backward_input=cost.backward_input + job,
                latency=costs.message(self._crossing),
                once=cost.once + between_ends * (index in (0, len(stages) - 1)),
            )
            for index, cost in enumerate(stages)
        ]

    def least_bytes(self, candidate: Candidate) -> float:
        """What its average device holds whatever the activations."""
        return self._sharding(candidate.dp, candidate.zero).lasting[-1] / candidate.pp

    def _bytes_of(self, name: str) -> tuple[int, int]:
        """A parameter's, and its gradient's."""
        spec, mesh = self._figures.param_specs.parameters[name], self._context.mesh
        return spec.local_bytes(mesh), spec.gradient_bytes(mesh) * spec.changes

    def _shares(self, part: int, of_tied: float | None = None) -> list[float]:
        """Running totals of the units' shares of the weights (`part` 0) or the gradients (1).

        A tied weight counts in its first unit, or else `of_tied` of it in each.
        """
        seen, sizes = set[str](), []
        for names in self._held:
            factors = [name not in seen if of_tied is None or self._holders[name] == 1 else of_tied for name in names]
            sizes.append(sum(factor * self._bytes_of(name)[part] for name, factor in zip(names, factors)))
            seen.update(names)
        whole = (self._weight_bytes, self._trained_bytes)[part] or 1
        return [total / whole for total in accumulate(sizes, initial=0)]

    def _shard(self, dp: int, zero: int) -> _Sharding:
        """Prices the whole model's buckets, and gives each unit a share by its bytes."""
        hardware, specs, tp = self._context.hardware, self._figures.param_specs, self._context.mesh.size("tp")
        mesh = replace(self._context.mesh, axes={"pp": hardware.devices // dp // tp, "dp": dp, "tp": tp})
        context = PlanContext(hardware, mesh, changed(self._context.settings, {"mesh.zero": zero}))
        costs, policy = context.estimate, policy_for(context.settings, mesh)
        buckets = make_buckets(specs, [0], mesh, context.settings)
        memory, update, traffic = bucket_costs(buckets, specs, context, costs)
        by_weight, by_gradient = self._shares(0), self._shares(1)
        copied = [0] * len(self._held) if policy.shard_weights else self._figures.prepared_bytes
        prepared, by_block = list(accumulate(copied, initial=0)), self._figures.reduces_by_block
        gradients = memory.gradients + self._trained_bytes * (policy.shard_gradients and not by_block)

        def lasting(*shares: list[float]) -> list[float]:
            sizes = self._weight_bytes + memory.weights, gradients, memory.optimizer
            return [copies + sum(map(operator.mul, sizes, own)) for copies, *own in zip(prepared, *shares)]

        state = 0.5 if policy_for(context.settings, mesh, (0, 1)).shard_optimizer else 1.0
        gathers = sum(costs.gather(at.weight_bytes, "dp") for at in buckets if policy.shard_weights)
        reductions = sum(costs.gather(at.bytes, "dp") for at in buckets if policy.shard_gradients and at.is_trained)
        whole = Counter[str]()
        for bucket in buckets if policy.shard_gradients and by_block else ():
            whole[bucket.block] += bucket.bytes + bucket.weight_bytes * policy.shard_weights
        return _Sharding(
            context,
            lasting(by_weight, by_gradient, by_gradient),
            lasting(self._shares(0, 1.0), self._shares(1, 1.0), self._shares(1, state)),
            [(update + traffic) * share for share in by_gradient],
            [gathers * share for share in by_weight],
            [reductions * share for share in by_gradient],
            update,
            max(whole.values(), default=0) + sum(whole.values()) / (len(whole) or 1),
        )

    def _sum(self, dp: int, zero: int, mode: str) -> Totals:
        sharding, growth = self._sharding(dp, zero), self._growth
        units = [
            replace(
                unit,
                activation_bytes=unit.activation_bytes * growth,
                deferred_bytes=unit.deferred_bytes * growth,
                once=stop - start,
                sends_early=unit.sends_early and mode == "none",
            )
            for unit, (start, stop) in zip(self._figures.unit_costs(mode), pairwise(sharding.once))
        ]
        return Totals(
            units, microbatches_per_replica(sharding.context.settings.train, dp), self._working(mode) * growth
        )


def _seconds(cost: Cost) -> float:
    return cost.forward + cost.backward_input + cost.backward_weight


def _bytes(batch: FlatBatch) -> int:
    return sum(tensor.nbytes for tensor in batch.tensors.values()) or 1
