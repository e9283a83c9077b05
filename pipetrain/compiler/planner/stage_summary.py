"""Describes a stage for the plan: its ops by role, its cost, its memory and its traffic."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from pipetrain.compiler.context import PlanContext, PlanSettings
from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.cost.memory import footprints
from pipetrain.compiler.parallel.plan_notes import collective_lines
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.graph import origin
from pipetrain.ir.mesh import REPLICATE
from pipetrain.ir.nodes import op_name, result_bytes
from pipetrain.ir.plan import Bucket, Cost, Kind, Memory, Op, Role, Stage
from pipetrain.ir.program import ParamSpecs, StagePrograms
from pipetrain.schedule.layout import Layout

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

    def leaves_rank(size: int, peer: int) -> int:
        return size if size and placement[peer] != placement[index] else 0

    lasting = [spec for spec in (param_specs.parameters | param_specs.buffers).values() if counts_here(spec.stages)]
    own = [bucket for bucket in buckets if counts_here(bucket.stages)]
    update, per_step, per_microbatch = _update(own, param_specs, context, costs)
    seconds = {kind: sum(map(costs.op, program.nodes)) for kind, program in programs.items()}
    forward_bytes, backward_bytes = (_size(programs[kind].sends) for kind in (Kind.FORWARD, Kind.BACKWARD))
    ahead, back = leaves_rank(forward_bytes, index + 1), leaves_rank(backward_bytes, index - 1)
    (prepared,) = footprints([programs[Kind.PREPARE]])
    forward, inputs, weights = footprints([programs[kind] for kind in _PARTS])
    early = bool(back) and sends_early
    backward = (inputs, weights) if early else footprints([programs[Kind.FORWARD], programs[Kind.BACKWARD]])[1:]
    working = {
        Kind.FORWARD: forward.peak - forward.left,
        Kind.BACKWARD: max(part.peak for part in backward) - forward.left,
        Kind.BACKWARD_INPUT: inputs.peak - max(forward.left, inputs.left),
        Kind.BACKWARD_WEIGHT: weights.peak - inputs.left,
    }
    working = {kind: size + update.working for kind, size in working.items() if kind in kinds}
    cost = Cost(
        seconds[Kind.FORWARD] + costs.job(ahead),
        seconds[Kind.BACKWARD_INPUT] + costs.job(back),
        seconds[Kind.BACKWARD_WEIGHT] + per_microbatch,
        activation_bytes=forward.left,
        deferred_bytes=inputs.left,
        latency=costs.message(max(forward_bytes, _size(stage.receives[Kind.BACKWARD]))),
        once=seconds[Kind.PREPARE] + per_step,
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
    return Stage(
        placement[index],
        cost,
        {
            spec.whole_name(name): tuple(
                str(spec.placements.get(axis, REPLICATE)) for axis in mesh.axes if axis != "pp"
            )
            for name, spec in parameters.items()
        },
        sum(
            math.prod(spec.local_shape(mesh)) * math.prod(map(mesh.size, spec.placements))
            for spec in parameters.values()
        ),
        tuple(op for op in ops if op.name != operator.getitem.__name__),
        memory,
        forward_bytes,
        backward_bytes,
        collective_lines(programs),
    )


def lasting_bytes(name: str, param_specs: ParamSpecs, context: PlanContext) -> int:
    """About what a parameter or buffer takes on a device, with its gradient and its optimizer state."""
    mesh, spec = context.mesh, param_specs.parameters.get(name) or param_specs.buffers[name]
    if not spec.changes or name in param_specs.buffers:
        return spec.local_bytes(mesh)
    alone = Bucket(spec.stages, (name,), spec.gradient_bytes(mesh), bucket_policy(mesh, context.settings.mesh.zero))
    memory = _update([alone], param_specs, context, context.hardware.estimate)[0]
    return spec.local_bytes(mesh) + memory.gradients + memory.optimizer + memory.working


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


def _update(
    buckets: Sequence[Bucket], param_specs: ParamSpecs, context: PlanContext, costs: CostModel
) -> tuple[Memory, float, float]:
    """What trained parameters need beyond their weights, and the seconds that they take per step and per microbatch.

    The working memory is what ZeRO-2 holds from a backward job until its reduction ends.
    """
    settings, mesh, states = context.settings, context.mesh, context.settings.state_ratio
    on_deepspeed = settings.train.engine == "deepspeed"
    gradients = updated = masters = passing = 0
    per_step = per_microbatch = 0.0
    for bucket in buckets:
        size, copies = bucket.bytes, bucket.policy.copies
        part, seconds = size // copies if bucket.policy.shard_optimizer else size, costs.reduction(size, copies)
        updated += size // mesh.size("dp") if on_deepspeed else part
        if param_specs.parameters[bucket.parameters[0]].has_master and not on_deepspeed:
            masters += part
            per_step += costs.update(part) / 6  # to read them, and write them in half precision
        if bucket.policy.shard_gradients:
            gradients, passing = gradients + part, passing + 2 * size - part
            per_step, per_microbatch = per_step + seconds / 2, per_microbatch + seconds / 2
        else:
            gradients, per_step = gradients + size, per_step + seconds
    is_offloaded = settings.deepspeed.offload_optimizer and context.hardware.device != "cpu"
    per_step += costs.offloaded_update(updated) if is_offloaded else costs.update(updated)
    optimizer = 0 if is_offloaded else round(updated * states) + masters
    update = Memory(gradients=gradients, optimizer=optimizer, working=passing)
    if not (on_deepspeed and buckets):
        return update, per_step, per_microbatch
    specs = [param_specs.parameters[name] for bucket in buckets for name in bucket.parameters]
    sizes, is_half = [spec.gradient_bytes(mesh) for spec in specs], any(spec.has_master for spec in specs)
    copies, updating = _deepspeed_bytes(sizes, settings, mesh.size("dp"), is_offloaded)
    # The engine spreads our part of a bucket over a whole one, and keeps them all unless it shards gradients.
    spread = [bucket.bytes for bucket in buckets if bucket.policy.shard_optimizer] or [0]
    updating += (max if any(bucket.policy.shard_gradients for bucket in buckets) and not is_half else sum)(spread)
    # It averages the gradients itself, and gathers the weights.
    again = 1.5 * costs.reduction(sum(sizes), mesh.size("dp"))
    return replace(update, weights=copies, updating=updating), per_step + again, per_microbatch


def _deepspeed_bytes(sizes: Sequence[int], settings: PlanSettings, dp: int, is_offloaded: bool) -> tuple[int, int]:
    """What DeepSpeed holds on the device for parameters of `sizes` bytes: always, and during the update only."""
    total, largest, bucket = sum(sizes), max(sizes), min(sum(sizes), int(settings.mesh.bucket_mb * 2**20))
    padded = sum(size for size in sizes if size % (8 * dp))  # it works on our memory, unless it must pad to align
    if not settings.deepspeed.offload_optimizer:
        return padded + total // dp, bucket + total  # master weights; a copy of the gradients
    on_host = 3 * total // dp + largest  # master weights, their gradients, and buffers for the transfers
    return padded + largest + (0 if is_offloaded else on_host), bucket + (largest if largest > bucket else 0)


def _size(nodes: Iterable[Node]) -> int:
    return sum(map(result_bytes, nodes))
