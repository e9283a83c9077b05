"""Describes a stage for the plan: its ops by role, its cost, its memory and its traffic."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.fx import Node

from pipetrain.config.schema import Config
from pipetrain.mesh import Mesh
from pipetrain.nodes import op_name, result_bytes, tensors
from pipetrain.plan import Bucket, Cost, Kind, Memory, Op, Role, Stage
from pipetrain.planner.costs import CostModel
from pipetrain.planner.footprint import footprints
from pipetrain.planner.graph import origin
from pipetrain.planner.holdings import local_bytes
from pipetrain.planner.tensor_parallel.report import collective_lines
from pipetrain.program import Holdings, StagePrograms
from pipetrain.schedule.layout import Layout

_ROLES = {
    Kind.FORWARD: Role.FORWARD,
    Kind.BACKWARD_INPUT: Role.BACKWARD_INPUT,
    Kind.BACKWARD_WEIGHT: Role.BACKWARD_WEIGHT,
}


class _Update(NamedTuple):
    """What a stage's trained parameters need beyond their weights."""

    gradients: int = 0
    updated: int = 0  # the bytes of parameters that this rank updates
    copies: int = 0  # bytes that DeepSpeed holds again
    passing: int = 0  # bytes that ZeRO-2 holds from a backward job until its reduction ends
    per_step: float = 0.0  # seconds of reduction
    per_microbatch: float = 0.0


def describe_stage(
    index: int,
    stage: StagePrograms,
    layout: Layout,
    buckets: Sequence[Bucket],
    holdings: Holdings,
    config: Config,
    mesh: Mesh,
    costs: CostModel,
    sends_early: bool,
) -> Stage:
    programs, placement = stage.programs, layout.placement
    parameters = {name: held for name, held in holdings.parameters.items() if index in held.stages}
    kinds = {job.kind for job in layout.order[placement[index]] if job.stage == index}

    def counts_here(stages: Sequence[int]) -> bool:
        """Stages on one rank share a copy, which counts with the first of them."""
        return index == min((at for at in stages if placement[at] == placement[index]), default=None)

    def leaves_rank(size: int, peer: int) -> int:
        return size if size and placement[peer] != placement[index] else 0

    lasting = [held for held in (*holdings.parameters.values(), *holdings.buffers.values()) if counts_here(held.stages)]
    update = _update([bucket for bucket in buckets if counts_here(bucket.stages)], placement, config, mesh, costs)
    seconds = {kind: sum(map(costs.op, program.nodes)) for kind, program in programs.items()}
    forward_bytes, backward_bytes = (_size(programs[kind].sends) for kind in (Kind.FORWARD, Kind.BACKWARD))
    ahead, back = leaves_rank(forward_bytes, index + 1), leaves_rank(backward_bytes, index - 1)
    (prepared,) = footprints([programs[Kind.PREPARE]])
    forward, inputs, weights = footprints([programs[kind] for kind in _ROLES])
    early = bool(back) and sends_early
    backward = (inputs, weights) if early else footprints([programs[Kind.FORWARD], programs[Kind.BACKWARD]])[1:]
    working = {
        Kind.FORWARD: forward.peak - forward.left,
        Kind.BACKWARD: max(part.peak for part in backward) - forward.left,
        Kind.BACKWARD_INPUT: inputs.peak - max(forward.left, inputs.left),
        Kind.BACKWARD_WEIGHT: weights.peak - inputs.left,
    }
    working = {kind: size + update.passing for kind, size in working.items() if kind in kinds}
    cost = Cost(
        seconds[Kind.FORWARD] + costs.job(ahead),
        seconds[Kind.BACKWARD_INPUT] + costs.job(back),
        seconds[Kind.BACKWARD_WEIGHT] + update.per_microbatch,
        activation_bytes=forward.left,
        deferred_bytes=inputs.left,
        latency=costs.message(max(forward_bytes, _size(stage.receives[Kind.BACKWARD]))),
        once=seconds[Kind.PREPARE] + costs.update(update.updated) + update.per_step,
        sends_early=early,
    )
    memory = Memory(
        weights=sum(local_bytes(held, mesh.tp) for held in lasting) + prepared.left + update.copies,
        gradients=update.gradients,
        optimizer=0 if config.deepspeed.offload_optimizer and not _on_cpu(stage) else update.updated * _states(config),
        working=max(working.values()),
        working_by_kind=tuple(working.items()),
    )
    ops = [_op(node, Role.FORWARD) for node in programs[Kind.PREPARE].nodes]
    ops += [_op(node, role) for kind, role in _ROLES.items() for node in programs[kind].nodes]
    optimizer = config.optim.target["_target_"].rpartition(".")[2].lower()
    ops += [Op(optimizer, Role.OPTIMIZE, name.rpartition(".")[0]) for name, held in parameters.items() if held.changes]
    return Stage(
        placement[index],
        cost,
        {
            name: ("replicate", "replicate" if held.shard_dim is None else f"shard:{held.shard_dim}")
            for name, held in parameters.items()
        },
        sum(math.prod(held.shape) for held in parameters.values()),
        tuple(op for op in ops if op.name != operator.getitem.__name__),
        memory,
        forward_bytes,
        backward_bytes,
        collective_lines(programs),
    )


def _op(node: Node, role: Role) -> Op:
    return Op(op_name(node), role, origin(node).module, node.meta.get("placement", "replicate"))


def _update(
    buckets: Sequence[Bucket], placement: Sequence[int], config: Config, mesh: Mesh, costs: CostModel
) -> _Update:
    zero, on_deepspeed = config.mesh.zero if mesh.dp > 1 else 0, config.train.engine == "deepspeed"
    rows = []
    for bucket in buckets:
        size, copies = bucket.bytes, len({placement[at] for at in bucket.stages}) * mesh.dp
        part = size // copies if zero or bucket.split else size
        updated = size // mesh.dp if on_deepspeed else part
        again, seconds = (size + updated) * on_deepspeed, costs.reduction(size, copies)
        if zero == 2 and len(bucket.stages) == 1:
            rows.append(_Update(part, updated, again, 2 * size - part, seconds / 2, seconds / 2))
        else:
            rows.append(_Update(size, updated, again, 0, seconds))
    return _Update(*map(sum, zip(*rows)))


def _on_cpu(stage: StagePrograms) -> bool:
    return all(tensor.is_cpu for node in stage.programs[Kind.FORWARD].nodes for tensor in tensors(node))


def _states(config: Config) -> int:
    """The optimizer's tensors for each parameter."""
    return int(bool(config.optim.target.get("momentum"))) if config.optim.kind == "sgd" else 2


def _size(nodes: Iterable[Node]) -> int:
    return sum(map(result_bytes, nodes))
