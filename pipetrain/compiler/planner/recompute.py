"""Rewrites a stage's programs so that its backward jobs run some forward ops again, in place of keeping their results.

It comes after the cuts are chosen, so it changes neither them nor the dropout masks that follow from them.
"""

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence

from torch.fx import Node

from pipetrain.compiler.cost.cost_model import CostModel, flops
from pipetrain.ir.blocks import blocks
from pipetrain.ir.graph import must_run_once, origin
from pipetrain.ir.nodes import depends_on_values, has_side_effect, is_collective, is_view, result_bytes, storage_owner
from pipetrain.ir.plan import Cost, Kind
from pipetrain.ir.program import Program, StagePrograms, in_sequence

_LEAST_SAVING = 4  # a block's edge is kept once this many times its size can be dropped before it


def recomputes(nodes: Iterable[Node], mode: str) -> bool:
    return mode != "none" or any(origin(node).checkpoint for node in nodes)


def recompute(stage: StagePrograms, mode: str) -> StagePrograms:
    """What the model itself checkpoints runs again under any `mode`."""
    forward = stage.programs[Kind.FORWARD]
    if not (forward.keeps and recomputes(forward.nodes, mode)):
        return stage
    again = _cheapest_cut(forward, _run_once(forward, mode))
    programs = dict(stage.programs)
    resident = frozenset[Node]().union(*(program.resident for program in programs.values()))
    keeps: frozenset[Node] = frozenset()
    for kinds in ([Kind.BACKWARD], [Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT]):
        waiting = set(again)
        parts = [(_just_in_time(programs[kind].nodes, waiting), programs[kind].sends) for kind in kinds]
        first, *later = in_sequence([(forward.nodes, forward.sends), *parts], resident)
        programs.update(zip(kinds, later))
        keeps |= first.keeps
    programs[Kind.FORWARD] = dataclasses.replace(forward, keeps=keeps)
    return dataclasses.replace(stage, programs=programs)


def _run_once(forward: Program, mode: str) -> set[Node]:
    """The ops that must not run again, or are not worth it."""
    own, inputs = set(forward.nodes), set(forward.inputs)
    written = {item for item in inputs if any(has_side_effect(user) and item in user.args[:1] for user in item.users)}
    once = set() if mode == "none" else _block_edges(forward)
    for node in forward.nodes:
        checkpoint = origin(node).checkpoint
        if mode != "full" and checkpoint:
            once.update(item for item in node.all_input_nodes if item in own and origin(item).checkpoint != checkpoint)
        if (
            must_run_once(node)
            or is_collective(node)
            or depends_on_values(node)
            or any(storage_owner(item) in written for item in node.all_input_nodes)
            or (node.target is operator.getitem and node.args[0] in once)
            or (not checkpoint and (mode == "none" or (mode == "selective" and flops(node) > 0)))
        ):
            once.add(node)
    # A kept view keeps its memory. Two copies of that under one name would mislead the ops that work in place.
    return once | ({storage_owner(node, inputs) for node in once} & own)


def _block_edges(forward: Program) -> set[Node]:
    """What passes from one block to the next. With these kept, only one block's values exist at a time."""
    inputs = set(forward.inputs)
    last_use = {storage_owner(item, inputs): node for node in forward.nodes for item in node.all_input_nodes}
    stored = {storage_owner(node, inputs) for node in forward.keeps}
    edges: set[Node] = set()
    live: set[Node] = set()
    dropped = 0
    for block in blocks(forward.nodes, split_checkpoints=True):
        if dropped >= _LEAST_SAVING * sum(map(result_bytes, live)):
            edges, live, dropped = edges | live, set(), 0
        for node in block.nodes:
            live |= {node} if node in last_use else set()
            owners = (storage_owner(item, inputs) for item in node.all_input_nodes)
            live -= {owner for owner in owners if last_use[owner] is node}
            dropped += result_bytes(node) if node in stored else 0
    return edges


def _cheapest_cut(forward: Program, once: set[Node]) -> set[Node]:
    """The fewest ops to run again that leave the fewest bytes to keep."""
    import networkx  # slow to import

    own, flow = set(forward.nodes), networkx.DiGraph()
    # Each value is an edge, from its making to its use, and cutting that edge keeps it. No capacity means no limit.
    for node in (*(item for item in forward.inputs if item not in forward.resident), *forward.nodes):
        made, used = (node.name, "made"), (node.name, "used")
        is_tuple = isinstance(node.meta["val"], tuple | list)
        if node in once or node not in own:
            flow.add_edge("forward", made)
            flow.add_edge(made, used, capacity=(result_bytes(node) + 1) * (1 + is_tuple) + is_tuple * len(node.users))
        else:
            flow.add_edge(made, used, **{} if is_tuple or is_view(node) else {"capacity": result_bytes(node) + 1})
            flow.add_edges_from(((item.name, "used"), made) for item in node.all_input_nodes)
        if node in forward.keeps:
            flow.add_edge(used, "backward")
    flow.add_nodes_from(["forward", "backward"])
    _, (_, beyond) = networkx.minimum_cut(flow, "forward", "backward")
    return {node for node in forward.nodes if (node.name, "made") in beyond}


def _just_in_time(nodes: Iterable[Node], waiting: set[Node]) -> tuple[Node, ...]:
    """`nodes`, each after the ops of `waiting` that it is the first to need. Those leave `waiting`."""
    ordered: list[Node] = []
    for node in nodes:
        due, wanted = [], list(node.all_input_nodes)
        while wanted:
            if (item := wanted.pop()) in waiting:
                waiting.remove(item)
                due.append(item)
                wanted += [*item.all_input_nodes, *(user for user in item.users if user.target is operator.getitem)]
        ordered += [*sorted(due), node]
    return tuple(ordered)


def recomputed_units(
    units: Sequence[Cost], unit_of: Mapping[Node, int], stages: Iterable[StagePrograms], costs: CostModel
) -> list[Cost]:
    """The units' costs under the rewrite, so that other schedules are compared on equal terms.

    Sending early ends here, as the weights' gradients would wait with every block's recomputed values.
    """
    seconds, stored = [0.0] * len(units), [0] * len(units)
    for stage in stages:
        forward = stage.programs[Kind.FORWARD]
        again = unit_of.keys() & forward.nodes & set(stage.programs[Kind.BACKWARD].nodes)
        for node in sorted(again):  # in order, so that the sums round alike each time
            seconds[unit_of[node]] += costs.op(node)
        for node in unit_of.keys() & {storage_owner(kept) for kept in forward.keeps}:
            stored[unit_of[node]] += result_bytes(node)
    return [
        dataclasses.replace(unit, backward_input=unit.backward_input + extra, activation_bytes=size, sends_early=False)
        for unit, extra, size in zip(units, seconds, stored)
    ]
