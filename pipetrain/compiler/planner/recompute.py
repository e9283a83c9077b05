"""Rewrites a stage's programs so that its backward jobs run some forward ops again, in place of keeping their results.

An op that is cheaper to redo than to keep always runs again. `pipeline.recompute` adds others, whatever they cost.
"""

import dataclasses
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.compiler.cost.cost_model import CostModel, seconds_with_weights
from pipetrain.compiler.cost.work import flops, traffic
from pipetrain.compiler.planner.min_cut import sink_side
from pipetrain.ir.blocks import blocks
from pipetrain.ir.graph import ancestors, must_run_once, origin
from pipetrain.ir.nodes import (
    Source,
    depends_on_values,
    has_side_effect,
    is_collective,
    is_transient,
    is_view,
    op_name,
    result_bytes,
    source,
    storage_owner,
)
from pipetrain.ir.plan import Cost, Kind
from pipetrain.ir.program import Program, StagePrograms, in_sequence

_LEAST_SAVING = 4  # a block's edge is kept once this many times its size can be dropped before it
_TRAFFIC_PER_BYTE = 5  # reads and writes that are worth one byte less to keep
SMALLEST_SAVING = 1 << 18  # bytes that are worth calling one more op
# Like the ops that torch tags as pointwise, these take a pass or two over memory.
_CHEAP = {
    *("_to_copy", "clone", "cat", "constant_pad_nd", "masked_fill", "gelu", "elu", "leaky_relu", "hardtanh", "mish"),
    *("softplus", "hardswish", "native_layer_norm", "native_group_norm", "_fused_rms_norm"),
    *("tril", "triu", "full", "ones", "zeros", "new_full", "new_ones", "new_zeros"),
}


class Recomputation(NamedTuple):
    mode: str = "none"  # or "selective" or "full"
    blocks: Collection[str] = ()  # that are recomputed in full all the same; "" stands for the ops between blocks
    cheap: bool = True

    def demands(self, node: Node) -> bool:
        """What the model itself checkpoints runs again under any mode."""
        place = origin(node)
        is_chosen = self.mode == "full" or place.block in self.blocks
        return is_chosen or bool(place.checkpoint) or (self.mode == "selective" and not flops(node))


def recompute(stage: StagePrograms, wanted: Recomputation) -> StagePrograms:
    forward = stage.programs[Kind.FORWARD]
    has_large = wanted.cheap and any(result_bytes(storage_owner(node)) > SMALLEST_SAVING for node in forward.keeps)
    if not (has_large or any(map(wanted.demands, forward.nodes))):
        return stage
    if not (again := _cheapest_cut(forward, _prices(forward, wanted))):
        return stage
    programs = dict(stage.programs)
    resident = frozenset[Node]().union(*(program.resident for program in programs.values()))
    whole, weights = _just_in_time(programs[Kind.BACKWARD].nodes, again), programs[Kind.BACKWARD_WEIGHT].nodes
    # All runs again in the first half, so that the second waits with its matmuls' operands and nothing else.
    late = set(weights)
    halves = {Kind.BACKWARD_INPUT: [node for node in whole if node not in late], Kind.BACKWARD_WEIGHT: weights}
    keeps: frozenset[Node] = frozenset()
    for jobs in ({Kind.BACKWARD: whole}, halves):
        parts = [(nodes, programs[kind].sends) for kind, nodes in jobs.items()]
        first, *later = in_sequence([(forward.nodes, forward.sends), *parts], resident)
        programs.update(zip(jobs, later))
        keeps |= first.keeps
    programs[Kind.FORWARD] = dataclasses.replace(forward, keeps=keeps)
    return dataclasses.replace(stage, programs=programs)


def _prices(forward: Program, wanted: Recomputation) -> dict[Node, int]:
    """The ops that may run again, each with the bytes that it must save to be worth it."""
    own, inputs = set(forward.nodes), set(forward.inputs)
    written = {item for item in inputs if any(has_side_effect(user) and item in user.args[:1] for user in item.users)}
    # Such as a dense attention mask, which is made once for all the blocks, so its traffic hardly counts.
    unweighted = {item for item in inputs if source(item) in (Source.BATCH, Source.BUFFER, Source.CONSTANT)}
    unweighted |= {item for item in forward.resident if Source.PARAMETER not in map(source, ancestors([item]))}
    prices, once = dict[Node, int](), set[Node]()
    for node in forward.nodes:
        is_unweighted = unweighted.issuperset(node.all_input_nodes) and not flops(node)
        unweighted |= {node} if is_unweighted else set()
        if (checkpoint := origin(node).checkpoint) and wanted.mode != "full":
            once.update(item for item in node.all_input_nodes if item in own and origin(item).checkpoint != checkpoint)
        if (
            must_run_once(node)
            or (is_collective(node) and not (op_name(node) == "all_gather" and wanted.demands(node)))
            or depends_on_values(node)
            or node.meta.get("gathers_table")  # a whole embedding, only to look a few rows up again
            or any(storage_owner(item) in written for item in node.all_input_nodes)
        ):
            continue
        if wanted.demands(node) or is_view(node) or is_transient(node) or node.target is operator.getitem:
            prices[node] = 0
        elif wanted.cheap and (torch.Tag.pointwise in getattr(node.target, "tags", ()) or op_name(node) in _CHEAP):
            prices[node] = max(SMALLEST_SAVING, 0 if is_unweighted else traffic(node) // _TRAFFIC_PER_BYTE)
    once |= _block_edges(forward, without=unweighted)
    free = prices.keys() - once
    once |= {node for node in prices if node.target is operator.getitem and node.args[0] not in free}
    # A kept view keeps its memory. Two copies of that under one name would mislead the ops that work in place.
    once |= {storage_owner(node, inputs) for node in once | (own - prices.keys())}
    return {node: price for node, price in prices.items() if node not in once}


def _block_edges(forward: Program, without: set[Node]) -> set[Node]:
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
            live |= {node} if node in last_use and node not in without else set()
            owners = (storage_owner(item, inputs) for item in node.all_input_nodes)
            live -= {owner for owner in owners if last_use[owner] is node}
            dropped += result_bytes(node) if node in stored else 0
    return edges


def _cheapest_cut(forward: Program, prices: Mapping[Node, int]) -> set[Node]:
    """The fewest ops to run again that make the least sum of their prices and the bytes to keep."""
    needed = ancestors(forward.keeps, lambda node, item: node in prices and item not in forward.resident)
    edges: list[tuple[Any, Any, float]] = []
    # Each value is an edge, from its making to its use, and cutting that edge keeps it.
    for node in needed:
        made, used = (node, "made"), node
        is_tuple = isinstance(node.meta["val"], tuple | list)
        if node in prices:
            size = math.inf if is_tuple or is_view(node) else result_bytes(node) + 1
            edges += [(item, made, math.inf) for item in node.all_input_nodes]
        else:
            size = (result_bytes(node) + 1) * (1 + is_tuple) + is_tuple * len(node.users)
        edges += [("forward", made, prices.get(node, math.inf)), (made, used, size)]
        edges += [(used, "backward", math.inf)] * (node in forward.keeps)
    beyond = sink_side(edges, "forward", "backward")
    again, inputs = {node for node in needed if (node, "made") in beyond}, set(forward.inputs)
    return {node for node in again if storage_owner(node, inputs) in again}  # a view of what is kept is kept too


def _just_in_time(nodes: Iterable[Node], again: set[Node]) -> list[Node]:
    """`nodes`, each after the ops of `again` that it is the first to need."""
    ordered, waiting = list[Node](), set(again)
    for node in nodes:
        due, wanted = [], list(node.all_input_nodes)
        while wanted:
            if (item := wanted.pop()) in waiting:
                waiting.remove(item)
                due.append(item)
                wanted += [*item.all_input_nodes, *(user for user in item.users if user.target is operator.getitem)]
        ordered += [*sorted(due), node]
    return ordered


def recomputed_units(
    units: Sequence[Cost], unit_of: Mapping[Node, int], stages: Iterable[StagePrograms], costs: CostModel
) -> list[Cost]:
    """From the units' costs without any recomputation, those under the rewrite."""
    seconds, stored, deferred = [0.0] * len(units), [0] * len(units), [0] * len(units)
    for stage in stages:
        forward = stage.programs[Kind.FORWARD]
        again = unit_of.keys() & forward.nodes & set(stage.programs[Kind.BACKWARD].nodes)
        for node, more in seconds_with_weights(sorted(again), costs).items():
            seconds[unit_of[node]] += more
        for sizes, held in ((stored, forward.keeps), (deferred, stage.programs[Kind.BACKWARD_WEIGHT].inputs)):
            for node in unit_of.keys() & set(map(storage_owner, held)):
                sizes[unit_of[node]] += result_bytes(node)
    return [
        dataclasses.replace(
            unit, backward_input=unit.backward_input + extra, activation_bytes=size, deferred_bytes=late
        )
        for unit, extra, size, late in zip(units, seconds, stored, deferred)
    ]
