"""Describes a stage for the plan: its ops by role, its cost, its memory and its traffic."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import Node

from pipetrain.codegen import segments
from pipetrain.compiler.context import PlanContext, PlanSettings
from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.cost.memory import Footprint, footprints
from pipetrain.compiler.parallel.plan_notes import collective_lines
from pipetrain.compiler.planner.param_specs import policy_for
from pipetrain.ir.graph import origin
from pipetrain.ir.mesh import REPLICATE
from pipetrain.ir.nodes import op_name, result_bytes
from pipetrain.ir.plan import LETTERS, Bucket, BucketJob, Cost, Kind, Memory, Op, Role, Stage
from pipetrain.ir.program import ParamSpecs, StagePrograms
from pipetrain.schedule.layout import Layout
from pipetrain.utils.formatting import counted, size

_PARTS = (Kind.FORWARD, Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT)  # each runs the ops of the role of its name


def describe_stage(
    index: int,
    stage: StagePrograms,
    layout: Layout,
    buckets: Sequence[Bucket],
    param_specs: ParamSpecs,
    context: PlanContext,
    costs: CostModel,
    sends_early: bool,
) -> Stage:
    settings, mesh = context.settings, context.mesh
    programs, placement = stage.programs, layout.placement
    parameters = {name: spec for name, spec in param_specs.parameters.items() if index in spec.stages}
    kinds = {job.kind for job in layout.order[placement[index]] if job.stage == index}

    def counts_here(stages: Sequence[int]) -> bool:
        """Stages on one rank share a copy, which counts with the first of them."""
        return index == min((at for at in stages if placement[at] == placement[index]), default=None)

    def leaves_rank(sent: int, peer: int) -> int:
        return sent if sent and placement[peer] != placement[index] else 0

    def used(*kinds: Kind) -> list[Footprint]:
        whole = [segments.whole_bytes(programs[kind], index, orders[kind], buckets) for kind in kinds if orders]
        return footprints([programs[kind] for kind in kinds], whole)

    lasting = [spec for spec in (param_specs.parameters | param_specs.buffers).values() if counts_here(spec.stages)]
    own = [bucket for bucket in buckets if counts_here(bucket.stages)]
    update, *per_step = bucket_costs(own, param_specs, context, costs)
    sharded = [bucket for bucket in buckets if index in bucket.stages and bucket.policy.shard_gradients]
    orders = {kind: segments.order_bucket_jobs(programs[kind], kind, index, buckets) for kind in LETTERS if sharded}
    forward_bytes, backward_bytes = (_size(programs[kind].sends) for kind in (Kind.FORWARD, Kind.BACKWARD))
    ahead, back = leaves_rank(forward_bytes, index + 1), leaves_rank(backward_bytes, index - 1)
    (prepared,) = footprints([programs[Kind.PREPARE]])
    forward, inputs, weights = used(*_PARTS)
    early = bool(back) and sends_early
    run = _PARTS if early or Kind.BACKWARD not in kinds else (Kind.FORWARD, Kind.BACKWARD)

    def seconds(kind: Kind) -> float:
        order = orders.get(kind, ())
        transfers = sum(costs.gather(_moved(job, buckets), "dp") for job in order)
        blocks = len({buckets[job.bucket].block for job in order})
        return costs.overlapped(sum(costs.ops(programs[kind].nodes)), transfers, blocks)

    # In one program the halves overlap each other's launches and transfers.
    halves = [seconds(Kind.BACKWARD_INPUT), seconds(Kind.BACKWARD_WEIGHT)]
    share = seconds(Kind.BACKWARD) / sum(halves) if Kind.BACKWARD in run and any(halves) else 1.0
    backward = (inputs, weights) if early else used(Kind.FORWARD, Kind.BACKWARD)[1:]
    working = {
        Kind.FORWARD: forward.peak - forward.left,
        Kind.BACKWARD: max(part.peak for part in backward) - forward.left,
        Kind.BACKWARD_INPUT: inputs.peak - max(forward.left, inputs.left),
        Kind.BACKWARD_WEIGHT: weights.peak - inputs.left,
    }
    working = {kind: working[kind] for kind in working if kind in kinds}
    cost = Cost(
        seconds(Kind.FORWARD) + costs.job(ahead),
        share * halves[0] + costs.job(back),
        share * halves[1],
        activation_bytes=forward.left,
        deferred_bytes=inputs.left,
        latency=costs.message(max(forward_bytes, _size(stage.receives[Kind.BACKWARD]))),
        once=seconds(Kind.PREPARE) + sum(per_step),
        sends_early=early,
    )
    memory = replace(
        update,
        weights=sum(spec.local_bytes(mesh) for spec in lasting) + prepared.left + update.weights,
        working=max(working.values()),
        working_by_kind=tuple(working.items()),
    )
    ops = [_op(node, Role.FORWARD) for node in programs[Kind.PREPARE].nodes]
    ops += [_op(node, Role(kind)) for kind in _PARTS for node in programs[kind].nodes]
    optimizer = settings.optim.target["_target_"].rpartition(".")[2].lower()
    ops += [Op(optimizer, Role.OPTIMIZE, name.rpartition(".")[0]) for name, spec in parameters.items() if spec.changes]
    gathered = {name for bucket in sharded if bucket.policy.shard_weights for name in bucket.parameters}
    placed: dict[str, tuple[str, ...]] = {}
    for name, spec in sorted(parameters.items(), key=lambda item: bool(item[1].rows and item[1].placements)):
        along_dp = "shard:flat" if name in gathered else str(REPLICATE)
        placed[spec.whole_name(name)] = along_dp, str(spec.placements.get("tp", REPLICATE))
    return Stage(
        placement[index],
        cost,
        placed,
        sum(spec.elements() for spec in parameters.values()),
        tuple(op for op in ops if op.name != operator.getitem.__name__),
        memory,
        forward_bytes,
        backward_bytes,
        (*collective_lines(programs), *_zero_lines({kind: orders.get(kind, ()) for kind in run}, own, buckets)),
        bucket_jobs=orders,
    )


def _moved(job: BucketJob, buckets: Sequence[Bucket]) -> int:
    return buckets[job.bucket].weight_bytes if job.kind is Kind.GATHER else buckets[job.bucket].bytes


def _zero_lines(
    orders: Mapping[Kind, Sequence[BucketJob]], own: Sequence[Bucket], buckets: Sequence[Bucket]
) -> Iterator[str]:
    if kept := [bucket.weight_bytes for bucket in own if bucket.policy.keep_gathered]:
        yield f"{Kind.PREPARE}: {counted(len(kept), 'all-gather')} along dp, {size(sum(kept))} per step"
    for kind, order in orders.items():
        for wanted, name in ((Kind.GATHER, "all-gather"), (Kind.REDUCE, "reduce-scatter")):
            if moved := [_moved(job, buckets) for job in order if job.kind is wanted]:
                yield f"{kind}: {counted(len(moved), name)} along dp, {size(sum(moved))} per microbatch"


def lasting_bytes(name: str, param_specs: ParamSpecs, context: PlanContext) -> int:
    """About what a parameter or buffer takes on a device, with its gradient and its optimizer state."""
    mesh, spec = context.mesh, param_specs.parameters.get(name) or param_specs.buffers[name]
    if name in param_specs.buffers:
        return spec.local_bytes(mesh)
    policy, weights = policy_for(context.settings, mesh), spec.local_bytes(mesh)
    alone = Bucket(spec.stages, (name,), spec.gradient_bytes(mesh), policy, weights, spec.changes)
    memory = bucket_costs([alone], param_specs, context, context.estimate)[0]
    return weights + min(0, memory.weights) + memory.gradients + memory.optimizer


def with_memory_of(stage: Stage, other: Stage) -> Stage:
    """The stage with its own times, and with room for the microbatch that `other` was described for too."""

    def larger(first: Any, second: Any, *fields: str) -> Any:
        return replace(first, **{at: max(getattr(first, at), getattr(second, at)) for at in fields})

    others = dict(other.memory.working_by_kind)
    by_kind = tuple((kind, max(size, others[kind])) for kind, size in stage.memory.working_by_kind)
    return replace(
        larger(stage, other, "forward_bytes", "backward_bytes"),
        cost=larger(stage.cost, other.cost, "activation_bytes", "deferred_bytes"),
        memory=replace(larger(stage.memory, other.memory, "weights", "working"), working_by_kind=by_kind),
    )


def _op(node: Node, role: Role) -> Op:
    return Op(op_name(node), role, origin(node).module, node.meta.get("placement", "replicate"))


def bucket_costs(
    buckets: Sequence[Bucket], param_specs: ParamSpecs, context: PlanContext, costs: CostModel
) -> tuple[Memory, float, float]:
    """What the buckets need beyond one whole copy of their weights, and a step's seconds of update and of traffic."""
    settings, mesh, states = context.settings, context.mesh, context.settings.state_ratio
    on_deepspeed, dp = settings.train.engine == "deepspeed", mesh.size("dp")
    weights = gradients = updated = masters = 0
    seconds = traffic = 0.0
    for bucket in (bucket for bucket in buckets if bucket.policy.shard_weights):
        weights += bucket.weight_bytes // dp - bucket.weight_bytes * bucket.policy.gather_in_each_job
        traffic += costs.gather(bucket.weight_bytes, "dp") * bucket.policy.keep_gathered
    buckets = [bucket for bucket in buckets if bucket.is_trained]
    for bucket in buckets:
        policy = bucket.policy
        part = bucket.bytes // policy.copies if policy.shard_optimizer else bucket.bytes
        updated += bucket.bytes // dp if on_deepspeed else part
        if param_specs.parameters[bucket.parameters[0]].has_master and not on_deepspeed:
            masters += part
            seconds += costs.update(part) / 6  # to read them, and write them in half precision
        gradients += part if policy.shard_gradients else bucket.bytes
        # A tied weight's copies lie along the pipeline too.
        gather = partial(costs.gather, axis="dp" if policy.copies == dp else "pp", ranks=policy.copies)
        traffic += 0 if policy.shard_gradients else gather(bucket.bytes) * (1 if policy.shard_optimizer else 2)
        traffic += gather(bucket.weight_bytes) if policy.gather_after_update else 0
    is_offloaded = settings.deepspeed.offload_optimizer and context.hardware.device != "cpu"
    seconds += costs.offloaded_update(updated) if is_offloaded else costs.update(updated)
    optimizer = 0 if is_offloaded else round(updated * states) + masters
    update = Memory(weights, gradients, optimizer)
    if not (on_deepspeed and buckets):
        return update, seconds, traffic
    specs = [param_specs.parameters[name] for bucket in buckets for name in bucket.parameters]
    sizes, is_half = [spec.gradient_bytes(mesh) for spec in specs], any(spec.has_master for spec in specs)
    if policy_for(settings, mesh).shard_weights:  # it is given only this rank's shards
        copies, updating = _deepspeed_bytes([whole // dp for whole in sizes], settings, 1, is_offloaded)
        return replace(update, weights=weights + copies, updating=updating), seconds, traffic
    copies, updating = _deepspeed_bytes(sizes, settings, dp, is_offloaded)
    # The engine spreads our part of a bucket over a whole one, and keeps them all unless it shards gradients.
    spread = [bucket.bytes for bucket in buckets if bucket.policy.shard_optimizer] or [0]
    updating += (max if any(bucket.policy.shard_gradients for bucket in buckets) and not is_half else sum)(spread)
    # It averages the gradients itself, and gathers the weights.
    return replace(update, weights=copies, updating=updating), seconds, traffic + 3 * costs.gather(sum(sizes), "dp")


def _deepspeed_bytes(sizes: Sequence[int], settings: PlanSettings, dp: int, is_offloaded: bool) -> tuple[int, int]:
    """What DeepSpeed holds on the device for parameters of `sizes` bytes: always, and during the update only."""
    total, largest, bucket = sum(sizes), max(sizes), min(sum(sizes), int(settings.mesh.bucket_mb * 2**20))
    padded = sum(each for each in sizes if each % (8 * dp))  # it works on our memory, unless it must pad to align
    if not settings.deepspeed.offload_optimizer:
        return padded + total // dp, bucket + total  # master weights; a copy of the gradients
    on_host = 3 * total // dp + largest  # master weights, their gradients, and buffers for the transfers
    return padded + largest + (0 if is_offloaded else on_host), bucket + (largest if largest > bucket else 0)


def _size(nodes: Iterable[Node]) -> int:
    return sum(map(result_bytes, nodes))
