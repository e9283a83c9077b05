"""Places a later graph on the stages of the first one, whose weights stay where they are.

If the graph needs a parameter on a later stage, the owning stage sends it with each microbatch, like an activation,
and its gradient is sent back.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.planner.op_positions import Locations, locate
from pipetrain.compiler.planner.recompute import Recomputation
from pipetrain.compiler.planner.split_points import Units
from pipetrain.ir.graph import Origin, StepGraph, changed_buffers, origin
from pipetrain.ir.nodes import Source, has_side_effect, input_name, is_accumulation, is_transient, storage_owner
from pipetrain.ir.program import ParamSpecs
from pipetrain.utils.errors import NoGraph
from pipetrain.utils.user_code import place_of


@dataclass(frozen=True)
class StageAssignment:
    """What the first graph decided."""

    count: int
    stage_by_op: Mapping[Hashable, int]  # by `Units.op_ids`
    param_specs: ParamSpecs
    placed_buffers: Collection[str]
    recomputed: tuple[Recomputation, ...]  # for each stage


def place_variant(step: StepGraph, costs: CostModel, first: StageAssignment) -> tuple[Locations, dict[Node, int]]:
    specs, changed = first.param_specs, set(map(input_name, changed_buffers(step)))
    for name in sorted(changed):
        if not specs.buffers[name].changes:
            problem = f"changes the buffer {name} for some batches, but not for the first one"
            raise NoGraph(f"{_changing_line(step, name)} {problem}", message=f"The model {problem}.")
    holders = {name: spec.stages for name, spec in (specs.parameters | specs.buffers).items()}
    on_owner: dict[Node, int] = {}  # the ops that must run where a sent parameter is held
    while True:
        units = Units(locate(step, costs, first.placed_buffers), finest=True)
        stages = units.follow(first.stage_by_op, holders, first.count, on_owner)
        stage_of = {node: on_owner.get(node, stages[unit]) for node, unit in units.index.items()}
        holds = units.locations.holds
        missing = {name for node, stage in stage_of.items() for name in holds[node] if stage not in holders[name]}
        if not missing:
            return units.locations, stage_of
        if stuck := missing & changed:
            problem = f"changes {', '.join(sorted(stuck))} at another point for this batch than for the first one"
            message = f"The model {problem}, on a stage that does not hold it. Choose other cuts with pipeline.split."
            raise NoGraph(f"{_changing_line(step, min(stuck))} {problem}", message=message)
        for name in sorted(missing):
            on_owner |= dict.fromkeys(_send(step, name), min(holders[name]))


def _changing_line(step: StepGraph, buffer: str) -> str:
    stores = filter(has_side_effect, step.inputs[Source.BUFFER.key(buffer)].users)
    return place_of(next((origin(node).line for node in stores), ""))


def _send(step: StepGraph, name: str) -> list[Node]:
    """The op that reads the tensor and those that add to its gradient, at a position that no other op has."""
    held = step.inputs.get(Source.PARAMETER.key(name)) or step.inputs[Source.BUFFER.key(name)]
    with step.before(step.ops()[0]):
        alias = step.add(torch.ops.aten.alias.default, held)
    held.replace_all_uses_with(alias, lambda user: user is not alias)
    copies = {alias}
    for node in step.ops():  # what is made of the sent tensor needs a place of its own
        if is_transient(node) and copies.intersection(node.all_input_nodes):
            copies.add(node)
            del node.meta["transient"]
    gradient = step.inputs.get(Source.GRADIENT.key(name))
    additions = filter(is_accumulation, step.ops())
    nodes = [alias, *(node for node in additions if storage_owner(node.all_input_nodes[0]) is gradient)]
    for node in nodes:
        node.meta.update(origin=Origin(-1, name.rpartition(".")[0], backward=node is not alias), on_owner=True)
    return nodes
