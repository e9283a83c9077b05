"""The minimum cut of a flow network whose paths are short, as a step's are. networkx takes several times as long."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

_Residual = defaultdict[Hashable, dict[Hashable, float]]


def sink_side(edges: Iterable[tuple[Hashable, Hashable, float]], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The smallest of any minimum cut. Each edge has a capacity, and each path from the source a finite one."""
    room: _Residual = defaultdict(dict)
    for start, end, capacity in edges:
        room[start][end] = capacity
        room[end].setdefault(start, 0)
    cut_off = {source}  # what cannot reach the sink never will again
    for first in room[source]:
        while room[source][first] and first not in cut_off:
            before = _search(room, first, sink, cut_off)
            if sink not in before:
                cut_off.update(before)
                break
            path, end = [(source, first)], sink
            while end != first:
                path.append((before[end], end))
                end = before[end]
            amount = min(room[start][end] for start, end in path)
            for start, end in path:
                room[start][end] -= amount
                room[end][start] += amount
    found, waiting = {sink}, [sink]
    while waiting:
        end = waiting.pop()
        waiting += (more := [start for start in room[end] if room[start][end] and start not in found])
        found.update(more)
    return found


def _search(room: _Residual, first: Hashable, sink: Hashable, avoided: set[Hashable]) -> dict[Hashable, Hashable]:
    """Breadth first, until the sink. Gives each vertex that it reaches the one before."""
    before, waiting = {first: first}, deque([first])
    while waiting and sink not in before:
        start = waiting.popleft()
        for end, left in room[start].items():
            if left and end not in before and end not in avoided:
                before[end] = start
                waiting.append(end)
    return before
