"""Describes a stage for the plan: its ops by role, its cost, its memory and its traffic."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from torch.fx import Node

from pipetrain.config.schema import Config
from pipetrain.mesh import Mesh
from pipetrain.nodes import is_sink, op_name, result_bytes, source, storage_owner
from pipetrain.plan import Cost, Kind, Memory, Op, Role, Stage
from pipetrain.planner.costs import CostModel
from pipetrain.planner.graph import origin
from pipetrain.planner.holdings import local_bytes
from pipetrain.planner.tensor_parallel.report import collective_lines
from pipetrain.program import Holdings, Program, StagePrograms

_ROLES = {
    Kind.FORWARD: Role.FORWARD,
    Kind.BACKWARD_INPUT: Role.BACKWARD_INPUT,
    Kind.BACKWARD_WEIGHT: Role.BACKWARD_WEIGHT,
}


def describe_stage(
    index: int,
    stage: StagePrograms,
    placement: Sequence[int],
    holdings: Holdings,
    config: Config,
    mesh: Mesh,
    costs: CostModel,
) -> Stage:
    programs = stage.programs
    parameters = {name: held for name, held in holdings.parameters.items() if index in held.stages}
    # Stages on one rank share a copy, which counts with the first of them.
    first_here = [
        (held, name in parameters)
        for name, held in (*holdings.parameters.items(), *holdings.buffers.items())
        if index == min((at for at in held.stages if placement[at] == placement[index]), default=None)
    ]
    trained = sum(local_bytes(held, mesh.tp) for held, is_parameter in first_here if is_parameter and held.changes)
    updated = trained // (mesh.dp if config.mesh.zero else 1)
    seconds = {kind: sum(map(costs.op, program.nodes)) for kind, program in programs.items()}
    forward_bytes, backward_bytes = (_size(programs[kind].sends) for kind in (Kind.FORWARD, Kind.BACKWARD))
    received = {*stage.receives[Kind.FORWARD], *stage.receives[Kind.BACKWARD]}
    stored = _held(programs[Kind.FORWARD].keeps, received)
    weight_job = programs[Kind.BACKWARD_WEIGHT]
    deferred = {item for node in weight_job.nodes for item in node.all_input_nodes}
    cost = Cost(
        seconds[Kind.FORWARD],
        seconds[Kind.BACKWARD_INPUT],
        seconds[Kind.BACKWARD_WEIGHT],
        activation_bytes=stored,
        deferred_bytes=_held(deferred - set(weight_job.nodes) - weight_job.resident, received),
        latency=costs.message(max(forward_bytes, _size(stage.receives[Kind.BACKWARD]))),
        once=seconds[Kind.PREPARE] + costs.update(updated),
    )
    peak = _peak([programs[Kind.FORWARD], programs[Kind.BACKWARD]], received)
    memory = Memory(
        weights=sum(local_bytes(held, mesh.tp) for held, _ in first_here) + _held(programs[Kind.PREPARE].keeps, set()),
        gradients=updated if config.mesh.zero == 2 else trained,
        optimizer=updated * _optimizer_copies(config),
        working=max(peak - stored, 0) + (trained if config.mesh.zero == 2 and mesh.dp > 1 else 0),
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


def _optimizer_copies(config: Config) -> int:
    return int(bool(config.optim.target.get("momentum"))) if config.optim.kind == "sgd" else 2


def _size(nodes: Iterable[Node]) -> int:
    return sum(map(result_bytes, nodes))


def _owner(node: Node, received: set[Node]) -> Node | None:
    """The node that owns its memory on this stage, unless that memory is counted with the weights."""
    owner = storage_owner(node, stop=received)
    return None if source(owner) or is_sink(owner) else owner


def _held(nodes: Iterable[Node], received: set[Node]) -> int:
    return _size({owner for node in nodes if (owner := _owner(node, received))})


def _peak(programs: Sequence[Program], received: set[Node]) -> int:
    """The most bytes that one microbatch holds while it goes through the programs."""
    first: dict[Node, int] = {}
    last: dict[Node, int] = {}
    resident = {storage_owner(node) for program in programs for node in program.resident}
    moments = [
        nodes for job in programs for nodes in (*([node, *node.all_input_nodes] for node in job.nodes), job.sends)
    ]
    for moment, nodes in enumerate(moments):
        for node in nodes:
            owner = _owner(node, received)
            if owner and owner not in resident and not isinstance(owner.meta["val"], tuple | list):
                first.setdefault(owner, moment)
                last[owner] = moment
    changes = [0] * (len(moments) + 1)
    for owner, moment in first.items():
        changes[moment] += result_bytes(owner)
        changes[last[owner] + 1] -= result_bytes(owner)
    return max(itertools.accumulate(changes))
