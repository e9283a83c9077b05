"""Follows one microbatch through a stage's programs, and counts the bytes in its tensors as the runtime makes them."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from pipetrain.codegen.inplace import overwrites
from pipetrain.ir.nodes import has_side_effect, is_view, leaves, result_bytes, source, stored_bytes, value
from pipetrain.ir.program import Program


class Footprint(NamedTuple):
    peak: int  # while the job runs
    left: int  # for the jobs that follow


@dataclass
class _Allocation:
    size: int
    first: int
    last: int


def footprints(programs: Sequence[Program], beside: Sequence[Sequence[int]] = ()) -> list[Footprint]:
    """One for each of the programs, which run in this order. Weights and prepared values are not counted.

    `beside` has, for each program, further bytes that are held during each of its ops.
    """
    allocations: list[_Allocation] = []
    memory: dict[Node, Any] = {}  # an allocation, None, or a list of those for an op with several results
    moment, spans = 0, []

    def allocate(size: int) -> _Allocation:
        allocations.append(_Allocation(size, moment, moment))
        return allocations[-1]

    def use(nodes: Sequence[Node]) -> None:
        for allocation in leaves([memory.get(node) for node in nodes]):
            if allocation:
                allocation.last = moment

    node: Any
    for program in programs:
        start, in_place = moment, overwrites(program)
        given = [node for node in program.inputs if node not in memory and node not in program.resident]
        received = [node for node in given if not source(node)]  # in one buffer, which lasts as long as any of them
        memory |= dict.fromkeys(received, allocate(sum(map(result_bytes, received))))
        memory |= {node: allocate(result_bytes(node)) for node in given if source(node)}
        for node in program.nodes:
            use(node.all_input_nodes)
            if is_view(node) or node in in_place:
                memory[node] = memory.get(in_place[node].args[0] if node in in_place else node.all_input_nodes[0])
            elif node.target is operator.getitem:
                results: Any = memory.get(node.all_input_nodes[0])
                memory[node] = results[node.args[1]] if isinstance(results, list) else results
            elif isinstance(value(node), tuple | list):
                memory[node] = [allocate(stored_bytes(at)) if hasattr(at, "stride") else None for at in value(node)]
            else:
                memory[node] = None if has_side_effect(node) else allocate(result_bytes(node))
            moment += 1
        use(program.sends)
        moment += 1
        use(list(program.keeps))
        spans.append((start, moment))
        moment += 1
    changes = [0] * (moment + 1)
    for allocation in allocations:
        changes[allocation.first] += allocation.size
        changes[allocation.last + 1] -= allocation.size
    live = list(itertools.accumulate(changes))
    for (start, _), sizes in zip(spans, beside):
        for moment, size in enumerate(sizes, start):
            live[moment] += size
    return [Footprint(max(live[start:end]), live[end]) for start, end in spans]
