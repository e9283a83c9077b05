"""Decides where each op may run, and its role.

- An invariant op gives the same result for every microbatch. Each stage that needs it runs it once a step.
- A cheap op that depends on the batch but on no weight is duplicated on each stage that needs it.
- A transient op, which widens or dequantises a weight, runs with the op that reads it.
- Any other op gets a position, and runs on one stage. Backward ops never stand later than the gradients they read,
  so gradients only ever travel towards the first stage.
"""

import operator
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.ir.graph import StepGraph, invariant_nodes, must_run_once, origin
from pipetrain.ir.nodes import (
    Source,
    has_side_effect,
    input_name,
    is_gradient,
    is_transient,
    result_bytes,
    source,
    symbols,
    tensors,
)
from pipetrain.ir.plan import Role


@dataclass
class Locations:
    invariant: set[Node]
    positions: dict[Node, float] = field(default_factory=dict)  # in the graph's order
    roles: dict[Node, Role] = field(default_factory=dict)
    holds: dict[Node, frozenset[str]] = field(default_factory=dict)  # the parameters and buffers it needs at hand
    unbroken: list[tuple[float, float]] = field(default_factory=list)  # spans of positions that no cut may divide


def locate(step: StepGraph, costs: CostModel, placed_buffers: Collection[str]) -> Locations:
    """`placed_buffers` live with the stages that use them; every stage has a copy of the others."""
    found = Locations(invariant_nodes(step))
    unknown = {name for node in step.ops() for name in node.meta.get("binds", ())}
    spans: dict[str, list[float]] = {}
    effort: dict[Node, float] = {}  # to recompute a duplicated op from the batch
    last = max((origin(node).position or 0 for node in step.ops()), default=0)
    for node in step.graph.nodes:
        if kind := source(node):
            is_placed_buffer = kind is Source.BUFFER and input_name(node) in placed_buffers
            placed = is_placed_buffer or kind in (Source.PARAMETER, Source.GRADIENT)
            found.holds[node] = frozenset([input_name(node)] if placed else [])
            continue
        inputs = node.all_input_nodes
        found.holds[node] = frozenset().union(*(found.holds[item] for item in inputs if item not in found.positions))
        # A view of a gradient goes with the op that adds to it: across a cut it would be a copy, and lose the sum.
        if node in found.invariant or is_gradient(node) or is_transient(node):
            continue
        shapes = (tensor.shape for item in (node, *inputs) for tensor in tensors(item))
        shared = unknown and unknown & symbols((node.args, node.kwargs, list(shapes)))
        if not (shared or found.holds[node] or must_run_once(node) or any(item in found.positions for item in inputs)):
            effort[node] = costs.op(node) + max((effort.get(item, 0.0) for item in inputs), default=0.0)
            if node.target is operator.getitem or effort[node] <= costs.message(result_bytes(node)):
                continue
        found.positions[node] = position = _position(node, found.positions, last)
        changing = [item for item in inputs if source(item) is Source.BUFFER and item not in found.invariant]
        for name in (*(shared or ()), *node.meta.get("binds", ()), *(item.name for item in changing)):
            spans.setdefault(name, []).append(position)
    found.unbroken = [(min(span), max(span)) for span in spans.values()]
    _assign_roles(found)
    return found


def _position(node: Node, positions: dict[Node, float], last: float) -> float:
    inputs = [item for item in node.all_input_nodes if item in positions]
    place = origin(node)
    if node.target is operator.getitem:
        return positions[inputs[0]]
    if not place.backward:
        return max([place.position or 0, *(positions[item] for item in inputs)])
    limits = [positions[item] for item in inputs if origin(item).backward]
    if place.position is not None:
        limits.append(place.position)
    return min(limits) if limits else max((positions[item] for item in inputs), default=last)


def _assign_roles(found: Locations) -> None:
    """A result that leaves its position is an activation's gradient. What stays is needed by parameters alone."""
    for node, position in reversed(found.positions.items()):
        if not origin(node).backward:
            found.roles[node] = Role.FORWARD
            continue
        stays = all(found.roles[at] is Role.BACKWARD_WEIGHT and found.positions[at] == position for at in node.users)
        is_weight = stays and "binds" not in node.meta and (bool(node.users) or has_side_effect(node))
        found.roles[node] = Role.BACKWARD_WEIGHT if is_weight else Role.BACKWARD_INPUT
    for node in found.positions:
        if node.target is operator.getitem:
            found.roles[node] = found.roles[node.all_input_nodes[0]]
