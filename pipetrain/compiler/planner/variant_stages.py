"""Places a later graph on the stages of the first one, whose weights stay where they are.

Where no order of stages gives every op its weights, their stage lends them: they travel with each microbatch like
activations, and their gradients travel back.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch.fx import Node

from pipetrain.compiler.planner.op_positions import Locations
from pipetrain.compiler.planner.split_points import Units
from pipetrain.ir.graph import Origin, StepGraph, changed_buffers
from pipetrain.ir.nodes import Source, input_name, is_gradient_sink, storage_owner
from pipetrain.utils.errors import RefusedError


def place_variant(
    step: StepGraph,
    locate: Callable[[StepGraph], Locations],
    landmarks: Mapping[Hashable, int],
    holders: Mapping[str, Sequence[int]],
    count: int,
) -> tuple[Units, dict[Node, int]]:
    loans: dict[Node, int] = {}  # the ops that must run on a lender's stage
    while True:
        units = Units.of(locate(step), finest=True)
        stages = units.follow(landmarks, holders, count, loans)
        stage_of = {node: loans.get(node, stages[unit]) for node, unit in units.index.items()}
        holds = units.locations.holds
        missing = {name for node, stage in stage_of.items() for name in holds[node] if stage not in holders[name]}
        if not missing:
            return units, stage_of
        if stuck := missing.intersection(map(input_name, changed_buffers(step))):
            raise RefusedError(
                f"The model changes {', '.join(sorted(stuck))} at another point for this batch than for the first "
                "one, on a stage that does not hold it. Choose other cuts with pipeline.split."
            )
        for name in sorted(missing):
            loans |= dict.fromkeys(_lend(step, name), min(holders[name]))


def _lend(step: StepGraph, name: str) -> list[Node]:
    """The op that reads the tensor and those that add to its gradient, at a position that no other op has."""
    held = step.inputs.get(Source.PARAMETER.key(name)) or step.inputs[Source.BUFFER.key(name)]
    with step.before(step.ops()[0]):
        loan = step.add(torch.ops.aten.alias.default, held)
    held.replace_all_uses_with(loan, lambda user: user is not loan)
    gradient = step.inputs.get(Source.GRADIENT.key(name))
    sinks = filter(is_gradient_sink, step.ops())
    nodes = [loan, *(sink for sink in sinks if storage_owner(sink.all_input_nodes[0]) is gradient)]
    for node in nodes:
        node.meta.update(origin=Origin(-1, name.rpartition(".")[0], backward=node is not loan), loan=True)
    return nodes
