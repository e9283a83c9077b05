"""Joins the units of all probed calls into one chain, and finds the stages that hold each weight at given cuts.

A stage may hold a weight that it never uses, which costs only memory. A weight that it lacks ends the run, so every
doubt is settled by holding more.
"""

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from pipetrain.compiler.eager.list_walks import Use, ancestors
from pipetrain.compiler.eager.scopes import Scope
from pipetrain.compiler.eager.units import Path, Unit
from pipetrain.compiler.eager.use_order import START, Span, UseOrder, merged
from pipetrain.ir.eager import ModuleCall
from pipetrain.utils.errors import RefusedError, suggest

_SHORT = 8  # a part of the model this many times shorter than the whole is not cut, if a weight would be on both sides


class Placement(NamedTuple):
    starts: dict[ModuleCall, int]
    parameters: dict[str, tuple[int, ...]]  # the stages that hold each
    buffers: dict[str, set[int]]  # the stages that may use each
    last_change: int  # the last stage that may change the model's state


class UnitChain:
    """A cut may fall before each entry of `units`. Only the `finest` has those that copy a weight for little."""

    def __init__(self, module: nn.Module, paths: Sequence[Path], *, finest: bool = False) -> None:
        self._module, self._paths, self._order = module, paths, UseOrder(module, paths)
        order, self._held = self._order.order, self._order.held()
        self._names = [name for name, _ in module.named_parameters()]
        self.unused = [name for unused in self._order.unused.values() for name in unused.parameters]
        self._runs = self._find_runs()
        self._runs |= dict(self._skipped_members())
        whole = [(min(spans)[0], max(last for _, last in spans)) for spans in self._held.values()]
        short = [] if finest else merged(span for span in whole if _SHORT * (span[1] - span[0]) < len(order))
        unbroken = [*self._unbroken(), *(span for span in short if _SHORT * (span[1] - span[0]) < len(order))]
        inside = {place for first, last in merged(unbroken) for place in range(first + 1, last + 1)}
        places = [place for place, use in enumerate(order) if use != START and use in self._runs]
        self._firsts = [0, *(place for place in places[1:] if place not in inside)]  # of each entry, in the order
        self.units = [
            [unit for use in order[first:stop] for unit in self._runs.get(use, ())]
            for first, stop in pairwise((*self._firsts, len(order)))
        ]
        self._earliest = self._earliest_needs()

    def _find_runs(self) -> dict[Use, list[Unit]]:
        """The units from each use to the next that begins one: the first call's times, and the largest one's bytes."""
        found: dict[Use, list[Unit]] = {}
        for path, visits in zip(self._paths, self._order.calls):
            heads = {id(unit): use for use, _, unit in visits if use.parameter == next(iter(unit.parameters), None)}
            runs, use = dict[Use, list[Unit]](), START
            for unit in path.units:
                use = heads.get(id(unit), use)
                is_idle = path.training != self._paths[0].training
                runs.setdefault(use, []).append(replace(unit, forward=0.0, ops=[]) if is_idle else unit)
            for use, units in runs.items():
                known = found.setdefault(use, units)
                growth = sum(at.stored_bytes for at in units) / (sum(at.stored_bytes for at in known) or 1)
                if growth > 1:
                    known = [replace(unit, stored_bytes=round(unit.stored_bytes * growth)) for unit in known]
                crossing = max(known[0].crossing_bytes, units[0].crossing_bytes)
                found[use] = [replace(known[0], crossing_bytes=crossing), *known[1:]]
        return found

    def _skipped_members(self) -> Iterator[tuple[Use, list[Unit]]]:
        """Each costs as much as the nearest member of its list that was called."""
        runs: dict[str, list[Unit]] = {}
        for use in self._order.order:
            for name in (use.parameter, *ancestors(use.parameter)):
                runs.setdefault(name, []).extend(self._runs.get(use, ()))
        for use, (parameters, walk) in self._order.unused.items():
            if walk:
                name, own = use.parameter, next(filter(walk.indices.__contains__, parameters), "")
                like = walk.members[min(walk.reached, key=lambda at: (abs(at - walk.indices.get(own, 0)), at))]
                first, *others = (_renamed(unit, like, name) for unit in runs.get(like) or [Unit()])
                scopes = dict.fromkeys(parameters, Scope((*reversed([*ancestors(name)]), name)))
                is_certain = self._order.spans[use][0] == self._order.places[use] and name not in parameters
                yield use, [replace(first, entered=[(name, 1)] * is_certain, parameters=scopes), *others]

    def _unbroken(self) -> Iterator[Span]:
        """Within one unit, which may be one op, and within joined ones."""
        for path, visits in zip(self._paths, self._order.calls):
            groups, number = dict[int, int](), 0
            for unit in path.units:
                groups[id(unit)] = number = number + (not unit.is_joined)
            for before, after in pairwise(visits[1:-1]):
                if groups[id(before.unit)] == groups[id(after.unit)]:
                    places = self._order.places[before.use], self._order.places[after.use]
                    yield min(places), max(places)

    def _earliest_needs(self) -> dict[ModuleCall, int]:
        """The last place at which each module call finds all its weights. A stage may begin with it up to there."""
        needs: list[tuple[ModuleCall, Use]] = []
        for path, visits in zip(self._paths, self._order.calls):
            numbers, uses = dict[str, int](), {(id(visit.unit), visit.use.parameter): visit.use for visit in visits}
            for unit in path.units:
                numbers.update(unit.entered)
                for name, scope in unit.parameters.items():
                    if use := uses.get((id(unit), name)):
                        needs += [((module, numbers.get(module, 0)), use) for module in scope.modules]
        needs += [((module, 1), use) for use in self._order.unused for module in ancestors(use.parameter)]
        earliest: dict[ModuleCall, int] = {}
        for call, use in needs:
            earliest[call] = min(earliest.get(call, len(self._order.order)), self._order.spans[use][1])
        return earliest

    def holdings(self) -> list[list[str]]:
        """The parameters that each entry of `units` brings to its stage."""
        found: list[list[str]] = [[] for _ in self.units]
        for name in self._names:
            indices = sorted({bisect.bisect_right(self._firsts, first) - 1 for first, _ in self._held[name]})
            # A second use nearby is on the same stage; one far away is a tied copy.
            for index in {2 * index // len(found): index for index in reversed(indices)}.values():
                found[index].append(name)
        return found

    def cuts_at(self, modules: Sequence[str]) -> tuple[int, ...]:
        """A module without parameters goes with the one before it."""
        weighted, called = dict[str, tuple[int, bool]](), dict[str, tuple[int, bool]]()
        for index, units in enumerate(self.units):
            for number, unit in enumerate(units):
                for scope in list(unit.parameters.values())[:1]:
                    for name in (name for module in scope.modules for name in (module, *ancestors(module))):
                        weighted.setdefault(name, (index, number == 0))
                for name in (name for _, module, _ in unit.ops for name in (module, *ancestors(module))):
                    called.setdefault(name, (index + 1, index + 1 < len(self.units)))
        cuts: list[int] = []
        for name in modules:
            if not name or name not in weighted | called:
                hint = suggest(name, weighted | called)
                raise RefusedError(f"pipeline.split: the model calls no module named '{name}'.{hint}")
            index, is_first = weighted.get(name) or called[name]
            if not is_first:
                raise RefusedError(
                    f"pipeline.split: no cut can fall at '{name}'. A stage begins with a weight that has a fixed place "
                    "in the call, outside what forward differentiates, and not between two calls of one batch norm. "
                    "Name a module before or after."
                )
            if index <= max(cuts, default=0):
                raise RefusedError(
                    f"pipeline.split: a cut at '{name}' would leave a stage with no weights. List the modules in the "
                    "order in which they run."
                )
            cuts.append(index)
        return tuple(cuts)

    def place(self, cuts: Sequence[int], shared: Collection[str] = ()) -> Placement:
        edges = [self._firsts[cut] for cut in cuts]
        starts = {start: stage for stage, cut in enumerate(cuts, 1) if (start := self._start(cut))}
        holders = {name: set(range(len(cuts) + 1)) if name in shared else set() for name in self._names}
        for name, spans in self._held.items():
            for first, last in set(spans):
                holders[name].update(range(bisect.bisect_right(edges, first), bisect.bisect_right(edges, last) + 1))
        buffers, last_change, is_fixed = dict[str, set[int]](), 0, self._is_fixed()
        for path in self._paths:
            for stage, unit in _followed(path.units, starts, holders):
                if unit.changes_state:  # on another way through the model, the same line may run on any later stage
                    last_change = max(last_change, stage if is_fixed or unit is path.units[0] else len(cuts))
                for name in unit.buffers:
                    buffers.setdefault(name, set()).add(stage)
        modules: dict[str, set[int]] = {"": set(range(len(cuts) + 1))}
        for name, stages in holders.items():
            for module in ancestors(name):
                modules.setdefault(module, set()).update(stages)
        for name in (name for name, _ in self._module.named_buffers() if not (is_fixed and name in buffers)):
            buffers.setdefault(name, set()).update(next(modules[at] for at in ancestors(name) if at in modules))
        return Placement(
            starts, {name: tuple(sorted(stages)) for name, stages in holders.items()}, buffers, last_change
        )

    def _is_fixed(self) -> bool:
        return not (self._order.varies or any(unused.walk for unused in self._order.unused.values()))

    def _start(self, cut: int) -> ModuleCall | None:
        """The outermost module that begins there. Without one, the stage begins when its first weight is needed."""
        unit, place = self.units[cut][0], self._firsts[cut]
        modules = next(iter(unit.parameters.values())).modules
        return next((at for at in unit.entered if at[0] in modules and self._earliest.get(at, place) >= place), None)


def _followed(
    units: Sequence[Unit], starts: Mapping[ModuleCall, int], holders: Mapping[str, set[int]]
) -> Iterator[tuple[int, Unit]]:
    """Each unit with the stage that would run it. That stage comes to hold any parameter that it would lack."""
    stage = 0
    for unit in units:
        stage = stage if unit.is_joined else max([stage, *(starts.get(at, 0) for at in unit.entered)])
        for name in () if unit.is_joined else unit.parameters:
            stage = min((later for later in holders[name] if later >= stage), default=stage)
        for name in unit.parameters:
            holders[name].add(stage)
        yield stage, unit


def _renamed(unit: Unit, old: str, new: str) -> Unit:
    """With the unit's costs and ops, for another module."""

    def rename(name: str) -> str:
        return new + name.removeprefix(old) if f"{name}.".startswith(f"{old}.") else name

    ops = [(name, rename(module), has_backward) for name, module, has_backward in unit.ops]
    return replace(unit, entered=[], parameters={}, buffers=[], ops=ops)
