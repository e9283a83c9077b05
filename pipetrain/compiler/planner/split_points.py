"""Divides the ops into units, the runs between possible cuts, and gives units to stages."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from torch.fx import Node

from pipetrain.compiler.cost.cost_model import CostModel, seconds_with_weights
from pipetrain.compiler.planner.op_positions import Locations
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import has_side_effect, is_view, op_name, result_bytes, source, storage_owner
from pipetrain.ir.plan import Cost, Role
from pipetrain.utils.errors import NoCut, RefusedError, suggest
from pipetrain.utils.user_code import place_of


class Units:
    def __init__(self, locations: Locations, *, finest: bool) -> None:
        """Unless `finest`, views join the unit that follows, so that no stage is made of views alone."""
        working: dict[float, bool] = {}
        for node, position in locations.positions.items():
            if locations.roles[node] is Role.FORWARD:
                working[position] = working.get(position, False) or not (is_view(node) or has_side_effect(node))
        order = sorted(working)
        self.starts = [0.0] + [  # the first position of each
            position
            for previous, position in itertools.pairwise(order)
            if (finest or working[previous]) and not any(low < position <= high for low, high in locations.unbroken)
        ]
        self.index = {node: bisect.bisect_right(self.starts, at) - 1 for node, at in locations.positions.items()}
        self.locations = locations

    def costs(self, model: CostModel, trained_bytes: Mapping[str, float], *, sends_early: bool) -> list[Cost]:
        count, roles = len(self.starts), self.locations.roles
        seconds = {role: [0.0] * count for role in Role}
        stored: list[set[Node]] = [set() for _ in range(count)]
        deferred: list[set[Node]] = [set() for _ in range(count)]
        for role in Role:
            for node, more in seconds_with_weights((at for at in self.index if roles[at] is role), model).items():
                seconds[role][self.index[node]] += more
        for node in self.index:
            owner = storage_owner(node)
            later = {roles[user] for user in node.users} - {Role.FORWARD}
            if later and roles.get(owner) is Role.FORWARD:
                stored[self.index[owner]].add(owner)
            if Role.BACKWARD_WEIGHT in later and roles[node] is not Role.BACKWARD_WEIGHT and owner in self.index:
                deferred[self.index[owner]].add(owner)
        return [
            Cost(
                forward=seconds[Role.FORWARD][unit],
                backward_input=seconds[Role.BACKWARD_INPUT][unit],
                backward_weight=seconds[Role.BACKWARD_WEIGHT][unit],
                activation_bytes=sum(map(result_bytes, stored[unit])),
                deferred_bytes=sum(map(result_bytes, deferred[unit])),
                latency=model.message(size),
                once=sum(model.update(trained_bytes.get(name, 0)) for name in held),
                sends_early=sends_early,
            )
            for unit, (size, held) in enumerate(zip(self.crossing_bytes(), self.holdings()))
        ]

    def crossing_bytes(self) -> list[int]:
        """The larger of the two messages across the cut that follows each unit."""
        changes = {ahead: [0] * len(self.starts) for ahead in (True, False)}
        for node, unit in self.index.items():
            reach = [unit, *(self.index[user] for user in node.users)]
            for ahead, (low, high) in ((True, (unit, max(reach))), (False, (min(reach), unit))):
                if low < high:
                    changes[ahead][low] += result_bytes(node)
                    changes[ahead][high] -= result_bytes(node)
        return list(map(max, itertools.accumulate(changes[True]), itertools.accumulate(changes[False])))

    def holdings(self) -> list[list[str]]:
        """The parameters and buffers that each unit brings to its stage."""
        held: list[list[str]] = [[] for _ in self.starts]
        counted = set()
        for node, unit in self.index.items():
            for name in sorted(self.locations.holds[node]) if self.locations.roles[node] is Role.FORWARD else ():
                # A second use nearby is on the same stage; one far away is a tied copy.
                if (name, 2 * unit // len(held)) not in counted:
                    counted.add((name, 2 * unit // len(held)))
                    held[unit].append(name)
        return held

    def cuts_at(self, step: StepGraph, modules: Sequence[str]) -> tuple[int, ...]:
        """The unit with which each named module begins."""
        forward = sorted(at for node, at in self.locations.positions.items() if not origin(node).backward)
        cuts: list[int] = []
        for name in modules:
            # A container such as a ModuleList is never called itself.
            called = [at for module, at in step.module_starts.items() if f"{module}.".startswith(f"{name}.")]
            if not called:
                hint = suggest(name, step.module_starts)
                raise RefusedError(f"pipeline.split: the model calls no module named '{name}'.{hint}")
            first = bisect.bisect_left(forward, min(called))
            if first in (0, len(forward)):
                raise RefusedError(f"pipeline.split: a cut at '{name}' would leave a stage with nothing to compute.")
            if forward[first] not in self.starts:
                raise self.no_cut(
                    f"pipeline.split: no cut can fall at '{name}', because a buffer's update or a size that depends "
                    "on values spans it. Name a module before or after.",
                    forward[first],
                )
            cuts.append(self.starts.index(forward[first]))
            if cuts[:-1] and cuts[-1] <= cuts[-2]:
                raise RefusedError(
                    f"pipeline.split: '{name}' does not begin after '{modules[len(cuts) - 2]}'. "
                    "List the modules in the order in which they run."
                )
        return tuple(cuts)

    def no_cut(self, message: str, position: float | None = None) -> RefusedError:
        """The refusal, with the line that begins the longest span which forbids a cut, at `position` if it is given."""
        spans = [(low, high) for low, high in self.locations.unbroken if low < (position or high) <= high]
        if not spans:
            return RefusedError(message)
        start = max(spans, key=lambda span: span[1] - span[0])[0]
        line = max(origin(node).line for node, at in self.locations.positions.items() if at == start)
        cause = "makes a size that depends on values, or updates a buffer, and a graph cannot be cut while that lasts"
        return NoCut(f"{place_of(line)} {cause}", message=message)

    def op_ids(self) -> dict[Node, Hashable]:
        """An id for each forward op that is likely the same in another graph of this model."""
        seen: Counter[Hashable] = Counter()
        names: dict[Node, Hashable] = {}
        for node in self.index:
            if not origin(node).backward and not is_view(node) and not source(node):
                kind = origin(node).module, op_name(node)
                names[node] = kind, seen[kind]
                seen[kind] += 1
        return names

    def follow(
        self,
        earlier: Mapping[Hashable, int],
        holders: Mapping[str, Sequence[int]],
        stages: int,
        on_owner: Mapping[Node, int],
    ) -> list[int]:
        """Each unit's stage, as near to an earlier graph's as can be, given that weights stay where they are."""
        misfit = [[0.0] * stages for _ in self.starts]
        for node, op_id in self.op_ids().items():
            if op_id in earlier:
                for stage in range(stages):
                    misfit[self.index[node]][stage] += stage != earlier[op_id]
        for node, unit in self.index.items():
            if node in on_owner:
                continue
            for name in self.locations.holds[node]:
                for stage in set(range(stages)).difference(holders[name]):
                    misfit[unit][stage] += len(self.index) if stage > min(holders[name]) else math.inf
            # A weight that is sent travels only ahead, and its gradient only back.
            for other in (*node.all_input_nodes, *node.users) if on_owner else ():
                if other in on_owner and origin(other).backward <= origin(node).backward:
                    misfit[unit][: on_owner[other]] = [math.inf] * on_owner[other]
        totals = [misfit[0]]
        for row in misfit[1:]:
            totals.append([own + best for own, best in zip(row, itertools.accumulate(totals[-1], min))])
        chosen = [stages - 1]
        for row in reversed(totals):
            chosen.append(min(range(chosen[-1] + 1), key=row.__getitem__))
        return chosen[:0:-1]
