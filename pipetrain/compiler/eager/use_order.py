"""Puts the uses of all weights in one order, and finds over which part of it each weight must be at hand.

The probed calls and the model's lists give a graph of which use comes before which. A call that goes any way that this
graph allows finds each weight on its stage or on a later one:

- Uses that lie on a cycle come in any order, so each is held over the whole cycle.
- A use is held on to the last one that may precede it.
- A weight that no call has used is held wherever the graph lets it come.
- A weight that is used at varying places, such as the head of an early exit, stays out of the graph, and is held over
  all those places.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from torch import nn

from pipetrain.compiler.eager.list_walks import (
    Use,
    Visit,
    Walk,
    ancestors,
    direction,
    find_walks,
    side_by_side,
    turn_order,
    visits_of,
)
from pipetrain.compiler.eager.scopes import Loop, Scope
from pipetrain.compiler.eager.units import Path, Unit

Span = tuple[int, int]  # the first and the last place
START, _END = Use("", 0), Use("", -1)


class Unused(NamedTuple):
    """The largest module, or else the parameter, that no call has used. In the graph it is `Use(its name, 0)`."""

    parameters: list[str]
    walk: Walk | None  # if it is a member of a list that a loop goes through


class UseOrder:
    def __init__(self, module: nn.Module, paths: Sequence[Path]) -> None:
        self._paths, self._all = paths, [visits_of(path) for path in paths]
        self._counts = [Counter(visit.use.parameter for visit in visits) for visits in self._all]
        self._repeated = {name for counts in self._counts for name, number in counts.items() if number > 1}
        self._walks = find_walks(module, self._all)
        self._groups = side_by_side(self._walks)
        self.unused = self._find_unused(module)
        self._in_loops = list(self._shared_by_turns())
        self._floating = {name for name, _ in self._in_loops}
        self._floating |= self._used_far_apart()
        ends = Visit(START, Scope(), Unit()), Visit(_END, Scope(), Unit())
        self.calls = [
            [ends[0], *(visit for visit in visits if visit.use.parameter not in self._floating), ends[1]]
            for visits in self._all
        ]
        self._uses: dict[str, dict[Use, None]] = {}  # of each parameter
        for visit in (visit for visits in self.calls for visit in visits[1:-1]):
            self._uses.setdefault(visit.use.parameter, {})[visit.use] = None
        for use, unused in self.unused.items():
            self._uses |= {name: {use: None} for name in unused.parameters}
        self._places_in_calls = [{visit.use: place for place, visit in enumerate(visits)} for visits in self.calls]
        self._extents = [_module_extents(visits) for visits in self.calls]
        self.order: list[Use] = []
        self.spans: dict[Use, Span] = {}
        self._sort([*self._call_edges(), *self._list_edges(), *self._unused_edges()])
        self.places = {use: place for place, use in enumerate(self.order)}

    @property
    def varies(self) -> bool:
        alike = (visits for visits, path in zip(self._all, self._paths) if path.training == self._paths[0].training)
        return len({tuple(visit.use for visit in visits) for visits in alike}) > 1

    def _find_unused(self, module: nn.Module) -> dict[Use, Unused]:
        used = {name for counts in self._counts for name in counts}
        reached = {"", *(parent for name in used for parent in ancestors(name))}
        reached |= {name for path in self._paths for unit in path.units for name, _ in unit.entered}
        walks = {name: walk for walk in self._walks if walk.loop and walk.is_ordered for name in walk.members.values()}
        found: dict[Use, Unused] = {}
        for name in (name for name, _ in module.named_parameters() if name not in used):
            # A block that has skipped its own work is a member like one that was not called.
            members = (at for at in ancestors(name) if at in walks and name in walks[at].indices)
            skipped = (at for at in members if walks[at].indices[name] not in walks[at].reached)
            top = [name, *(at for at in ancestors(name) if at not in reached), *skipped]
            largest = min(top, key=len)
            found.setdefault(Use(largest, 0), Unused([], walks.get(largest))).parameters.append(name)
        return found

    def _shared_by_turns(self) -> Iterator[tuple[str, list[Walk]]]:
        """The weights that a list's loop uses beside the members, in turns that may differ from call to call."""
        inside: dict[Loop | None, dict[str, None]] = {}
        for visit in (visit for visits in self._all for visit in visits):
            for loop in visit.scope.loops:
                inside.setdefault(loop, {})[visit.use.parameter] = None
        by_loop: dict[Loop | None, list[list[Walk]]] = {}
        for group in (group for group in self._groups if group[0].loop):
            by_loop.setdefault(group[0].loop, []).append(group)
        for loop, groups in by_loop.items():  # type: ignore[assignment]
            walks = [walk for group in groups for walk in group]
            is_complete, varies = any(at.is_complete for at in groups[0]), any(at.varies for at in groups[0])
            own = {name for walk in self._walks if walk.loop == loop for name in walk.indices}
            for name in (name for name in inside[loop] if name not in own):
                counts = {counts[name] for counts in self._counts}
                if len(counts) > 1 or not is_complete or (varies and max(counts) > 1):
                    yield name, walks

    def _irregular(self) -> set[str]:
        """The weights whose second use, say, is not the same one in every call."""
        return {name for name in self._repeated if len({counts[name] for counts in self._counts} - {0}) > 1}

    def _used_far_apart(self) -> set[str]:
        """Irregular weights that are not just in a loop, as one that is used only once comes between their uses."""
        repeated = self._repeated | self._floating
        shuffled = {name for walk in self._shuffled() for name in walk.indices}
        wanted, found = self._irregular() - shuffled, set[str]()
        for visits in self._all:
            latest, single = dict[str, int](), 0
            for name in (visit.use.parameter for visit in visits):
                single += name not in repeated and name not in shuffled
                found |= {name} if name in wanted and latest.get(name, single) < single else set()
                latest[name] = single
        return found

    def _shuffled(self) -> list[Walk]:
        return [walk for walk in self._walks if walk.varies and not walk.is_ordered]

    def _uses_of(self, names: Iterable[str]) -> list[Use]:
        return list(dict.fromkeys(use for name in names for use in self._uses.get(name, ())))

    def _call_edges(self) -> Iterator[tuple[Use, Use]]:
        for visits in self.calls:
            yield from pairwise(visit.use for visit in visits)
        for name in sorted(self._irregular()):
            yield from ((use, Use(name, 1)) for use in self._uses.get(name, ()))

    def _list_edges(self) -> Iterator[tuple[Use, Use]]:
        for walk in self._shuffled():
            uses = self._uses_of(walk.indices)
            yield from pairwise(uses + uses[:1])
        links = (Use("", number) for number in count(1))  # one between two sets saves an edge for each pair
        for group in self._groups:
            members: dict[tuple[int, Walk], dict[Use, None]] = {}
            for walk in group:
                for _, index, visit in (at for runs in walk.first_runs.values() for at in runs):
                    if visit.use.parameter not in self._floating:
                        members.setdefault((index, walk), {})[visit.use] = None
                for name, index in walk.indices.items():
                    unused = (use for use in self._uses.get(name, ()) if use in self.unused)
                    members.setdefault((index, walk), {}).update(dict.fromkeys(unused))
            indices, turn = sorted({index for index, _ in members})[:: direction(group)], turn_order(group)
            sets = ([use for walk in walks for use in members.get((at, walk), ())] for at in indices for walks in turn)
            extents = [extent for walk in group if walk.loop for extent in self._loop_extents(walk)]
            earlier = [visits[first - 1].use for visits, (first, _) in extents]
            later = [visits[last + 1].use for visits, (_, last) in extents]
            for (before, after), link in zip(pairwise(filter(None, (earlier, *sets, later))), links):
                yield from ((use, link) for use in before)
                yield from ((link, use) for use in after)

    def _unused_edges(self) -> Iterator[tuple[Use, Use]]:
        """Each lies within the nearest module that was called."""
        called = {name for extents in self._extents for name in extents}
        for use in self.unused:
            parent = next((name for name in ancestors(use.parameter) if name in called), "")
            extents = [(visits, at[parent]) for visits, at in zip(self.calls, self._extents) if parent in at]
            yield from ((START, use), (use, _END))
            for visits, (first, last) in extents:
                yield from ((visits[first - 1].use, use), (use, visits[last + 1].use))

    def _loop_extents(self, walk: Walk) -> Iterator[tuple[list[Visit], Span]]:
        for call, runs in walk.first_runs.items():
            visits, own = self.calls[call], self._places_in_calls[call]
            if places := [own[visit.use] for _, _, visit in runs if visit.use in own]:
                first, last = places[0], places[-1]
                while walk.loop in visits[first - 1].scope.loops:
                    first -= 1
                while walk.loop in visits[last + 1].scope.loops:
                    last += 1
                yield visits, (first, last)

    def _sort(self, edges: Sequence[tuple[Use, Use]]) -> None:
        import networkx  # slow to import

        graph = networkx.condensation(networkx.DiGraph(edges))
        fractions: dict[Use, float] = {}  # how far into the fullest call that has it
        for visits in sorted(self.calls, key=len):
            fractions |= {visit.use: place / len(visits) for place, visit in enumerate(visits)}
        cycles = {
            node: sorted((fractions.get(use, -1.0), use) for use in uses) for node, uses in graph.nodes(data="members")
        }
        nodes = list(networkx.lexicographical_topological_sort(graph, key=lambda node: cycles[node][0]))
        # Sets of places, as the bits of a number.
        own, used, members = dict[int, int](), 0, 0
        for node in nodes:
            uses = [use for _, use in cycles[node] if use.parameter or use == START]
            own[node] = ((1 << len(uses)) - 1) << len(self.order)
            used |= own[node] * any(use not in self.unused for use in uses)
            members |= own[node] * any(bool(self.unused[use].walk) for use in uses if use in self.unused)
            self.order += uses
        before, after = dict(own), dict(own)
        for reach, sequence, neighbours in ((before, nodes, graph.pred), (after, nodes[::-1], graph.succ)):
            for node in sequence:
                for other in neighbours[node]:
                    reach[node] |= reach[other]
        for node in filter(own.get, nodes):
            unrelated = ~(before[node] | after[node])
            if own[node] & used:
                span = _ends(own[node])[0], _ends(own[node] | (used & unrelated))[1]
            else:
                others = (used | members) & unrelated
                span = _ends(others | (own[node] & members) or own[node])
            self.spans |= {use: span for _, use in cycles[node]}
        self.spans[_END] = len(self.order), len(self.order)

    def held(self) -> dict[str, list[Span]]:
        """Where each weight must be at hand."""
        found = {name: [self.spans[use] for use in uses] for name, uses in self._uses.items()}
        for name, span in (*self._floating_spans(), *self._repeated_modules(), *self._further_turns()):
            found.setdefault(name, []).append(span)
        return found

    def _over(self, uses: Iterable[Use]) -> Span:
        spans = [self.spans[use] for use in uses] or [(0, len(self.order) - 1)]
        return min(first for first, _ in spans), max(last for _, last in spans)

    def _floating_spans(self) -> Iterator[tuple[str, Span]]:
        for name, walks in self._in_loops:
            yield name, self._over(self._uses_of(member for walk in walks for member in walk.indices))
        for everything, visits in zip(self._all, self.calls):
            place = 0
            for name in (visit.use.parameter for visit in everything):
                if name not in self._floating:
                    place += 1
                    continue
                (first, last), following = self.spans[visits[place].use], visits[place + 1].use
                yield name, (first, max(last, self.places.get(following, len(self.order)) - 1))

    def _repeated_modules(self) -> Iterator[tuple[str, Span]]:
        """A weight that one call of its module has skipped may come in any of them."""
        entered = [dict(at for unit in path.units for at in unit.entered) for path in self._paths]
        spans: dict[str, Span] = {}
        for module in {name for calls in entered for name, number in calls.items() if number > 1}:
            uses = (visits[at].use for visits, own in zip(self.calls, self._extents) for at in own.get(module, ()))
            spans[module] = self._over(uses)
        for name in (*self._uses, *self._floating):
            for module in (module for module in ancestors(name) if module in spans):
                if any(counts[name] < calls.get(module, 0) for counts, calls in zip(self._counts, entered)):
                    yield name, spans[module]

    def _further_turns(self) -> Iterator[tuple[str, Span]]:
        """A loop over no list may go round more often than it has, which the stage that has its end then does."""
        taken, turned = {walk.loop for walk in self._walks}, {loop for path in self._paths for loop in path.turned}
        inside: dict[Loop, dict[str, set[Use]]] = {}
        for use, scope, _ in (visit for visits in self.calls for visit in visits):
            for loop in (loop for loop in scope.loops if loop not in taken):
                inside.setdefault(loop, {}).setdefault(use.parameter, set()).add(use)
        for loop, weights in inside.items():
            spans = {name: self._over(uses) for name, uses in weights.items() if len(uses) > 1 or loop not in turned}
            ends = merged(spans.values()) if loop in turned else [self._over(set().union(*weights.values()))]
            for name, (place, _) in spans.items():
                yield from ((name, (last, last)) for first, last in ends if first <= place <= last)


def merged(spans: Iterable[Span]) -> list[Span]:
    """With those joined that overlap."""
    found: list[Span] = []
    for first, last in sorted(spans):
        if found and first <= found[-1][1]:
            first, last = found[-1][0], max(last, found.pop()[1])
        found.append((first, last))
    return found


def _module_extents(visits: Sequence[Visit]) -> dict[str, Span]:
    """The first and last visit during each module's calls."""
    extents: dict[str, Span] = {}
    for place, visit in enumerate(visits[1:-1], 1):
        extents |= {name: (extents.get(name, (place,))[0], place) for name in visit.scope.modules}
    return extents


def _ends(places: int) -> Span:
    return (places & -places).bit_length() - 1, places.bit_length() - 1
