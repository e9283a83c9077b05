"""Spreads an objective's further model calls over the positions of the trained model's first call.

Stages are ranges of positions, so a teacher that runs before the model would otherwise fill the first stages, and a
reference that shares the model's weights would need each of them on two stages.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph, ancestors, invariant_nodes, origin
from pipetrain.ir.nodes import Source, input_name, source, symbols


@register_pass("align_calls", order=50, required=True)
def align_calls(step: StepGraph, context: PlanContext) -> None:
    if len({origin(node).call for node in step.ops()} - {0}) < 2:
        return
    calls = _Calls(step)
    trained = {name for name, parameter in step.model.named_parameters() if parameter.requires_grad}
    main = next((call for call, uses in calls.uses.items() if trained.intersection(uses)), None)
    moved = [call for call in calls.uses if main and call != main and calls.align(call, main)]
    if main and (sharing := [call for call in moved if calls.uses[call].keys() & calls.uses[main].keys()]):
        calls.interleave(sharing, main)


def _position(node: Node) -> float:
    return origin(node).position or 0


class _Calls:
    def __init__(self, step: StepGraph) -> None:
        self.step, invariant = step, invariant_nodes(step)
        self.forward = [node for node in step.ops() if not origin(node).backward]
        self.starts = dict(step.module_starts)
        self.binders = {name: node for node in self.forward for name in node.meta.get("binds", ())}
        self.ops: defaultdict[int, list[Node]] = defaultdict(list)
        self.uses: defaultdict[int, dict[str, float]] = defaultdict(dict)  # where a call first reads each parameter
        self.activations: set[Node] = set()
        weights = {node: {input_name(node)} for node in step.inputs.values() if source(node) is Source.PARAMETER}
        for node in self.forward:
            call, read = origin(node).call, {name for at in node.all_input_nodes for name in weights.get(at, ())}
            self.ops[call].append(node)
            if node in invariant:
                weights[node] = read
            elif read or self.activations.intersection(node.all_input_nodes):
                self.activations.add(node)
                for name in sorted(read) if call else ():
                    self.uses[call].setdefault(name, _position(node))

    def align(self, call: int, main: int) -> bool:
        """Unless it needs the result of another call. It ends before `main` needs its own."""
        own = self.activations.intersection(self.ops[call])
        if any(origin(node).call != call for node in ancestors(own) & self.activations):
            return False
        following = set(own)
        for node in self.forward:
            following |= {node} if following.intersection(node.all_input_nodes) else set()
        end = min(map(_position, following.intersection(self.ops[main])), default=_position(self.ops[main][-1]))
        first, last = _position(self.ops[call][0]), _position(self.ops[call][-1])
        anchors = [(first - 1, _position(self.ops[main][0]))]
        for old, new in _twins(self.uses[call], self.uses[main]):
            anchors += [(old, new)] if old > anchors[-1][0] and anchors[-1][1] <= new <= end else []
        before, after = zip(*anchors, (last + 1, end))

        def moved(position: float) -> float:
            return float(np.interp(position, before, after))

        for node in self.step.ops():
            if origin(node).call == call and origin(node).position is not None:
                node.meta["origin"] = origin(node)._replace(position=moved(_position(node)))
        self.step.module_starts |= {name: moved(at) for name, at in self.starts.items() if first <= at <= last}
        for node in reversed(self.forward):  # what the objective made of the batch for it
            for item in self._needs(node) if node not in self.activations or node in own else ():
                if not source(item) and item not in self.activations and _position(item) > _position(node):
                    item.meta["origin"] = origin(item)._replace(position=_position(node))
        return True

    def _needs(self, node: Node) -> list[Node]:
        sizes = symbols((node.args, node.kwargs)) if self.binders else ()
        return [*node.all_input_nodes, *(self.binders[name] for name in sizes if name in self.binders)]

    def interleave(self, calls: Collection[int], main: int) -> None:
        """Runs the calls block by block, so that ZeRO-3 gathers each block's weights once, and briefly."""
        places: dict[Node, float] = {}
        for node in self.step.ops():
            if origin(node).backward:
                break
            places[node] = max([_position(node), *(places.get(item, 0) for item in self._needs(node))])
        previous = next(iter(places)).prev
        for node in sorted(places, key=places.__getitem__):
            if previous.next is not node:
                previous.append(node)
            previous = node
        blocks = sorted((_position(node), origin(node).block) for node in self.ops[main] if node in self.activations)
        for node in (node for node in self.step.ops() if origin(node).call in calls):
            index = max(0, bisect.bisect_right(blocks, _position(node), key=lambda block: block[0]) - 1)
            node.meta["origin"] = origin(node)._replace(block=blocks[index][1])


def _twins(uses: Mapping[str, float], main: Mapping[str, float]) -> list[tuple[float, float]]:
    """Where both calls read the same parameter, or a copy of the model reads its copy."""
    is_copy = {name if name in main else name.partition(".")[2] for name in uses} == main.keys()
    names = {name: name.partition(".")[2] if is_copy and name not in main else name for name in uses}
    return sorted((uses[name], main[twin]) for name, twin in names.items() if twin in main)
