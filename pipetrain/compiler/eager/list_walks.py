"""How the probed calls went through each of the model's lists, which tells where a skipped member would have run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from torch import nn

from pipetrain.compiler.eager.scopes import Loop, Scope
from pipetrain.compiler.eager.units import Path, Unit

LISTS = (nn.ModuleList, nn.Sequential, nn.ParameterList)


class Use(NamedTuple):
    parameter: str
    number: int  # among that parameter's uses in one call, from 1


class Visit(NamedTuple):
    use: Use
    scope: Scope
    unit: Unit


def visits_of(path: Path) -> list[Visit]:
    counts, visits = Counter[str](), list[Visit]()
    for unit in path.units:
        counts.update(unit.parameters.keys())
        visits += [Visit(Use(name, counts[name]), scope, unit) for name, scope in unit.parameters.items()]
    return visits


@dataclass(eq=False)
class Walk:
    name: str
    members: dict[int, str] = field(default_factory=dict)  # those with parameters of their own, by index
    indices: dict[str, int] = field(default_factory=dict)  # for each of those parameters
    seen: dict[int, list[tuple[int, int, Visit]]] = field(default_factory=dict)  # by call: the place, index and visit
    loop: Loop | None = None  # that goes through it

    @cached_property
    def _orders(self) -> list[list[int]]:
        return [[index for index, _ in groupby(index for _, index, _ in seen)] for seen in self.seen.values()]

    @cached_property
    def first_runs(self) -> dict[int, list[tuple[int, int, Visit]]]:
        """`seen`, without the members that a call came back to."""
        found: dict[int, list[tuple[int, int, Visit]]] = {}
        for call, seen in self.seen.items():
            runs: dict[int, list[tuple[int, int, Visit]]] = {}
            for index, run in groupby(seen, lambda at: at[1]):
                runs.setdefault(index, list(run))
            found[call] = [at for run in runs.values() for at in run]
        return found

    @cached_property
    def reached(self) -> set[int]:
        return {index for order in self._orders for index in order}

    @property
    def is_complete(self) -> bool:
        return len(self.reached) == len(self.members)

    @cached_property
    def varies(self) -> bool:
        """It does not if each call goes through all of it in one order, however often."""
        is_even = all(len(set(Counter(order).values())) == 1 for order in self._orders)
        return not (self.is_complete and is_even and len({tuple(dict.fromkeys(order)) for order in self._orders}) == 1)

    @cached_property
    def is_ordered(self) -> bool:
        repeated = {index for order in self._orders for index, count in Counter(order).items() if count > 1}
        return len(repeated) < 2 and bool(direction([self]))


def find_walks(module: nn.Module, calls: Sequence[Sequence[Visit]]) -> list[Walk]:
    """Of the lists that some call has used, from the outermost on. A parameter with several names is in none."""
    walks, lists_of = dict[str, Walk](), dict[str, list[Walk]]()
    names = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    members = dict(module.named_modules())
    keys = {
        name: {key: index for index, key in enumerate((*member._modules, *member._parameters))}
        for name, member in members.items()
        if isinstance(member, LISTS)
    }
    for name in (name for name, parameter in module.named_parameters() if names[parameter] == 1):
        for child in reversed([name, *ancestors(name)][:-1]):
            parent, _, key = child.rpartition(".")
            if parent in keys and (child != name or isinstance(members[parent], nn.ParameterList)):
                walk, index = walks.setdefault(parent, Walk(parent)), keys[parent][key]
                walk.members[index], walk.indices[name] = child, index
                lists_of.setdefault(name, []).append(walk)
    for call, visits in enumerate(calls):
        for place, visit in enumerate(visits):
            for walk in lists_of.get(visit.use.parameter, ()):
                walk.seen.setdefault(call, []).append((place, walk.indices[visit.use.parameter], visit))
    used = [walk for walk in walks.values() if walk.seen]
    for walk in used:
        walk.loop = _loop_of(walk, walks)
    return used


def _loop_of(walk: Walk, walks: Mapping[str, Walk]) -> Loop | None:
    """The outermost loop of the nearest caller that surrounds all of its members, and that no list around it has."""
    taken = {walks[name].loop for name in ancestors(walk.name) if name in walks}
    first, *others = dict.fromkeys(at[2].scope.loops for runs in walk.first_runs.values() for at in runs)
    common = [loop for loop in first if loop not in taken and all(loop in loops for loops in others)]
    common = [loop for loop in common if walk.name not in ancestors(loop[0])]
    return next((loop for loop in common if loop[0] == common[-1][0]), None)


def side_by_side(walks: Sequence[Walk]) -> list[list[Walk]]:
    """The ordered lists, with those together that one loop goes through in step. Its largest group comes first."""
    groups: dict[object, list[list[Walk]]] = {}
    for walk in sorted((walk for walk in walks if walk.is_ordered), key=lambda walk: -len(walk.indices)):
        # An inner loop goes through another list in each turn of the outer one.
        outer = tuple(part for part in walk.name.split(".") if part.isdigit())
        others = groups.setdefault((walk.loop, outer) if walk.loop else walk, [])
        for group in others:
            is_alike = max(walk.members) == max(group[0].members) or len(walk.reached) > 1
            if is_alike and direction([*group, walk]):
                group.append(walk)
                break
        else:
            others.append([walk])
    return [group for others in groups.values() for group in others]


def direction(walks: Sequence[Walk]) -> int:
    """1 if no call goes down these lists, -1 if none goes up, and otherwise 0."""
    steps = {(after > before) - (after < before) for (before, _), (after, _) in _steps(walks)} - {0}
    return 0 if len(steps) > 1 else max(steps, default=1)


def turn_order(walks: Sequence[Walk]) -> list[list[Walk]]:
    """The lists in the order in which one turn of their loop uses them, or all together if the calls do not tell."""
    import networkx  # slow to import

    graph = networkx.DiGraph()
    graph.add_nodes_from(walks)
    graph.add_edges_from((a, b) for (before, a), (after, b) in _steps(walks) if before == after and a is not b)
    if networkx.is_directed_acyclic_graph(graph):
        order = list(networkx.topological_sort(graph))
        if all(graph.has_edge(*pair) for pair in pairwise(order)):
            return [[walk] for walk in order]
    return [list(walks)]


def _steps(walks: Sequence[Walk]) -> Iterator[tuple[tuple[int, Walk], tuple[int, Walk]]]:
    for call in {call for walk in walks for call in walk.seen}:
        runs = {place: (index, walk) for walk in walks for place, index, _ in walk.first_runs.get(call, ())}
        yield from pairwise(runs[place] for place in sorted(runs))


def ancestors(name: str) -> Iterator[str]:
    """From its parent to the model, whose name is empty."""
    while name:
        yield (name := name.rpartition(".")[0])
