"""Makes the plan of eager stages at a layout, and fits it into memory by other cuts and by recomputation."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from pipetrain import schedule
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.eager.costs import UnitCosts
from pipetrain.compiler.eager.param_specs import find_param_specs, shared_parameters
from pipetrain.compiler.eager.placement import Placement, UnitChain
from pipetrain.compiler.eager.probe import Probed
from pipetrain.compiler.planner.param_specs import make_buckets
from pipetrain.compiler.planner.stage_summary import bucket_costs, lasting_bytes
from pipetrain.data.loader import microbatches_per_replica
from pipetrain.ir.mesh import REPLICATE
from pipetrain.ir.plan import LETTERS, BucketJob, Op, Plan, Role, Stage
from pipetrain.ir.program import ParamSpecs
from pipetrain.objectives.objective import Objective
from pipetrain.schedule.cuts import TOLERATED_IMBALANCE, Cutter
from pipetrain.schedule.layout import Chain, Cuts, Layout, per_rank
from pipetrain.schedule.memory_cuts import MemoryCutter
from pipetrain.schedule.timing import Replay, busy_seconds

_ATTEMPTS = 4


class Uncut:
    """A probed model as a chain of units."""

    def __init__(self, objective: Objective, probed: Probed, chain: UnitChain, context: PlanContext) -> None:
        self.objective, self.probed, self.chain, self.context = objective, probed, chain, context
        self.costs = UnitCosts(objective.module, chain, context, training=probed.calls[0].training)
        self.microbatches = microbatches_per_replica(context.settings.train, context.mesh.size("dp"))
        self.shared = shared_parameters(objective, context.settings.pipeline.shared)
        split = context.settings.pipeline.split
        self.given_cuts = None if split == "auto" else chain.cuts_at(split)

    def param_specs(self, placement: Placement, stages: int) -> ParamSpecs:
        return find_param_specs(self.objective, placement, self.probed, stages, self.context.settings.quantized)

    def blocks(self, mode: str) -> frozenset[str]:
        """That are recomputed under this `pipeline.recompute`, whatever the memory."""
        return frozenset(self.costs.blocks() if mode in ("selective", "full") else ())

    def fastest_layout(self) -> Layout:
        """The schedule's own cuts know nothing of what a stage spends on the others' ops, so they may move again."""
        units, pipeline, ranks = self.costs.units(), self.context.settings.pipeline, self.context.mesh.size("pp")
        layout = schedule.choose(units, pipeline, ranks, self.microbatches, self.given_cuts or "tuned")
        if self.given_cuts is not None or not layout.cuts or pipeline.schedule == "auto":
            return layout
        chain, replay, ahead = Chain(units), Replay(layout.order, layout.placement), Staging(self, layout).ahead

        def heaviest(cuts: Cuts) -> float:
            return max(per_rank(layout.placement, [busy_seconds(at, self.microbatches) for at in chain.costs(cuts)]))

        def score(cuts: Cuts) -> float:
            if heaviest(cuts) > tolerated:  # or one rank might get nearly the whole model
                return math.inf
            return replay.step_seconds(self.costs.around(chain.costs(cuts), cuts, layout.placement, ahead))

        tolerated = TOLERATED_IMBALANCE * heaviest(layout.cuts)
        cuts = Cutter(chain, self.microbatches).improve(layout.cuts, score, replay)
        return replace(layout, cuts=cuts, costs=chain.costs(cuts))


class Staging:
    """One set of cuts. What is recomputed is still open."""

    def __init__(self, uncut: Uncut, layout: Layout) -> None:
        self.uncut, self.layout, context = uncut, layout, uncut.context
        self.edges = list(pairwise((0, *layout.cuts, len(uncut.chain.units))))
        self.placement = uncut.chain.place(layout.cuts, uncut.shared)
        self.specs = uncut.param_specs(self.placement, len(self.edges))
        self._buckets = make_buckets(self.specs, layout.placement, context.mesh, context.settings)
        buffers = self.placement.buffers.items()
        spanning = (stages for name, stages in buffers if len(stages) > 1 and name in uncut.probed.changed_buffers)
        last_change = len(layout.cuts) if uncut.probed.state.changes_at_end else self.placement.last_change
        self.ahead = max([last_change, *map(max, spanning)])  # how many stages run ahead

    def finish(self, recomputed: frozenset[str]) -> "Staged":
        uncut, layout, context = self.uncut, self.layout, self.uncut.context
        units = uncut.costs.units(recomputed)
        costs = uncut.costs.around(Chain(units).costs(layout.cuts), layout.cuts, layout.placement, self.ahead)
        stages = []
        for stage, cost, edges in zip(self._stages, costs, self.edges):
            seconds, working = cost.backward_input + stage.cost.backward_input, uncut.costs.working(recomputed, *edges)
            memory = replace(stage.memory, working=stage.memory.working + working)
            stages.append(
                replace(stage, cost=replace(cost, backward_input=seconds, once=stage.cost.once), memory=memory)
            )
        jobs, dp = schedule.lower(layout, stages, self._buckets), context.mesh.size("dp")
        plan = Plan(layout.schedule, uncut.microbatches, tuple(stages), jobs, self._buckets, dp, capture="eager")
        plan = replace(plan, zero=context.settings.mesh.zero, units=tuple(units), cuts=layout.cuts)
        plan = replace(plan, memory_limit=context.hardware.memory, hardware=context.hardware)
        return Staged(self, plan, recomputed, schedule.predict(plan).peak_bytes)

    @cached_property
    def _stages(self) -> list[Stage]:
        """With only what their weights and buckets cost."""
        return [self._describe(index) for index in range(len(self.edges))]

    def _describe(self, index: int) -> Stage:
        context, specs, buckets, ranks = self.uncut.context, self.specs, self._buckets, self.layout.placement

        def counts_here(stages: Sequence[int]) -> bool:
            """Stages on one rank share a copy, which counts with the first of them."""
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
        # Under ZeRO-2 a stage's gradients are all whole until its backward job ends.
        whole = [buckets[number].bytes for number in sharded]
        reductions = sum(context.estimate.gather(size, "dp") for size in whole)
        weights = memory.weights + sum(spec.local_bytes(context.mesh) for spec in held)
        (start, stop), crossing = self.edges[index], self.uncut.costs.crossing
        return Stage(
            ranks[index],
            replace(self.layout.costs[index], backward_input=reductions, once=sum(per_step)),
            dict.fromkeys(parameters, (str(REPLICATE), str(REPLICATE))),
            sum(spec.elements() for spec in parameters.values()),
            tuple(self._ops(start, stop, [name for name, spec in parameters.items() if spec.changes])),
            replace(memory, weights=weights, working=sum(whole)),
            crossing[stop - 1],
            crossing[start - 1],
            bucket_jobs=bucket_jobs,
        )

    def _ops(self, start: int, stop: int, trained: Collection[str]) -> Iterator[Op]:
        """Autograd finds the gradients of an op's inputs and weights together, in the role `backward_input`."""
        ops = [op for units in self.uncut.chain.units[start:stop] for unit in units for op in unit.ops]
        yield from (Op(name, Role.FORWARD, module) for name, module, _ in ops)
        for name, module, _ in (op for op in reversed(ops) if op[2]):
            yield Op(f"{name}_backward", Role.BACKWARD_INPUT, module)
        modules = [name.rpartition(".")[0] for name in trained]
        yield from (Op("accumulate_gradient", Role.BACKWARD_WEIGHT, module) for module in reversed(modules))
        optimizer = self.uncut.context.settings.optim.target["_target_"].rpartition(".")[2].lower()
        yield from (Op(optimizer, Role.OPTIMIZE, module) for module in modules)


class Staged(NamedTuple):
    staging: Staging
    plan: Plan
    recomputed: frozenset[str]
    peak_bytes: Sequence[int]  # of each rank

    @property
    def excess(self) -> float:
        return max(0.0, max(self.peak_bytes) - self.plan.memory_limit)


def fit(fastest: Staged) -> Staged:
    """As `compiler/fitting.py` does for a graph. If nothing fits, the result is the nearest miss."""
    uncut = fastest.staging.uncut
    pipeline = uncut.context.settings.pipeline
    if not fastest.excess:
        return fastest
    found = fastest if pipeline.recompute == "fastest" else _recut(fastest, fastest.recomputed)
    if not (found.excess and pipeline.recomputes_to_fit):
        return found
    return min(found, _least_recomputation(_recut(fastest, uncut.blocks("full"))), key=lambda at: at.excess)


def _recut(fastest: Staged, recomputed: frozenset[str]) -> Staged:
    uncut, layout, tried = fastest.staging.uncut, fastest.staging.layout, [fastest.staging.finish(recomputed)]
    if not layout.cuts or uncut.given_cuts is not None:
        return tried[0]
    costs, specs, limit = uncut.costs, fastest.staging.specs, fastest.plan.memory_limit
    lasting = [sum(lasting_bytes(name, specs, uncut.context) for name in held) for held in costs.holdings]
    if sum(lasting) > limit * len(layout.order):
        return tried[0]
    units = fastest.plan.units, tried[0].plan.units
    cutter = MemoryCutter(layout, uncut.microbatches, *units, lasting, costs.crossing)
    for _ in range(_ATTEMPTS):
        exact, estimated = tried[-1].peak_bytes, cutter.least_bytes(tried[-1].plan.cuts)
        cuts = cutter.fit([limit - size + estimate for size, estimate in zip(exact, estimated)])
        if cuts in (each.plan.cuts for each in tried):
            break
        tried.append(Staging(uncut, cutter.layout(cuts)).finish(recomputed))
        if not tried[-1].excess:
            break
    return min(reversed(tried), key=lambda at: at.excess)


def _least_recomputation(full: Staged) -> Staged:
    """Each rank recomputes the fewest blocks that let it fit, beginning with its first stage, which holds most."""
    staging, choices = full.staging, [list[str]() for _ in full.plan.jobs]
    for rank, edges in zip(staging.layout.placement, staging.edges):
        choices[rank] += staging.uncut.costs.blocks(*edges)

    def finish(counts: Sequence[int]) -> Staged:
        return staging.finish(frozenset(block for own, count in zip(choices, counts) for block in own[:count]))

    # A bisection for all ranks at once. It tries none first, as a few blocks can need more memory than none.
    low, high, counts = [0] * len(choices), list(map(len, choices)), [0] * len(choices)
    while low != high:
        for rank, size in enumerate(finish(counts).peak_bytes):
            if low[rank] < high[rank]:
                fits = size <= full.plan.memory_limit
                low[rank], high[rank] = (low[rank], counts[rank]) if fits else (counts[rank] + 1, high[rank])
        counts = [(least + most) // 2 for least, most in zip(low, high)]
    return min(finish(high), full, key=lambda at: at.excess)
