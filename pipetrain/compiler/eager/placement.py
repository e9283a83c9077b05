"""Puts the units of all probed calls in one order, and finds the stages that must hold each weight.

A stage may hold a weight that it never uses, which costs only memory. A weight that it lacks ends the run, so every
doubt is settled by holding more.
"""

import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from pipetrain.compiler.eager.probe import Probed, Unit
from pipetrain.ir.eager import ModuleCall
from pipetrain.utils.errors import RefusedError, suggest

_LISTS = (nn.ModuleList, nn.Sequential, nn.ParameterList)


class Placement(NamedTuple):
    starts: dict[ModuleCall, int]
    parameters: dict[str, tuple[int, ...]]  # the stages that hold each
    buffers: dict[str, set[int]]  # the stages that were seen to use each
    last_change: int  # the last stage that changes the model's state


class UnitOrder:
    def __init__(self, module: nn.Module, probed: Probed) -> None:
        self._calls, self._members = probed.calls, dict(module.named_modules())
        self._names = [name for name, _ in module.named_parameters()]
        in_mode = [call for call in probed.calls if call.training == probed.calls[0].training]
        fullest = max(in_mode, key=lambda call: len(_parameters(call.units)))
        self.units = list(fullest.units)
        for call in probed.calls:
            self._merge(call.units)
        paths = {tuple(at for unit in call.units for at in unit.entered) for call in in_mode}
        varies = self._add_uncalled() or len(paths) > 1
        # Where the path varies, a module's second call may come at any place.
        entered = (at for call in probed.calls for unit in call.units for at in unit.entered)
        self._repeated = {name for name, number in entered if number > 1 and varies}
        self.units = list(_joined(self.units, self._repeated))

    def _merge(self, others: Sequence[Unit]) -> None:
        """A unit with parameters that are new follows the one that it followed in its own call."""
        homes, place = _homes(self.units), 0
        for unit in others:
            if homes.keys() >= unit.parameters.keys():
                place = max([place, *(homes[name] + 1 for name in unit.parameters)])
            else:
                self.units.insert(place, unit)
                homes, place = _homes(self.units), place + 1

    def _add_uncalled(self) -> bool:
        """Gives a unit to each member at the end of a list that no call reached, as after an early exit."""
        homes, tails = _homes(self.units), dict[tuple[str, int, int], list[list[str]]]()
        for name, member in self._members.items():
            children = [_joined_name(name, child) for child, _ in member.named_children()]
            if isinstance(member, _LISTS) and (called := [at for at in children if self._inside(at, homes)]):
                tail = children[children.index(called[-1]) :]
                # Lists of one length that end alike are gone through side by side.
                tails.setdefault((_parent(name), len(children), len(tail)), []).append(tail)
        has_added = False
        for lists in tails.values():
            homes, added = _homes(self.units), []
            models = [sorted({homes[name] for name in self._inside(tail[0], homes)}) for tail in lists]
            for index in range(1, len(lists[0])):
                for places, tail in sorted(zip(models, lists)):
                    if names := [name for name in self._inside(tail[index], self._names) if name not in homes]:
                        like = next(_joined([self.units[place] for place in places], None))
                        added.append(replace(like, start=(tail[index], 1), parameters=dict.fromkeys(names), ops=[]))
            place = max(map(max, models)) + 1
            self.units[place:place], has_added = added, has_added or bool(added)
        return has_added

    def _inside(self, module: str, names: Collection[str]) -> list[str]:
        member = self._members[module]
        return [name for name, _ in member.named_parameters(module) if name in names]

    def cuts_at(self, modules: Sequence[str]) -> tuple[int, ...]:
        cuts: list[int] = []
        for name in modules:
            entries = ((index, at) for index, unit in enumerate(self.units) for at in (unit.start, *unit.entered) if at)
            index = next((index for index, (called, _) in entries if f"{called}.".startswith(f"{name}.")), None)
            if index is None:
                hint = suggest(name, (at for unit in self.units for at, _ in unit.entered))
                raise RefusedError(f"pipeline.split: the model calls no module with parameters named '{name}'.{hint}")
            if index <= max(cuts, default=0):
                raise RefusedError(
                    f"pipeline.split: a cut at '{name}' would leave a stage with no weights. List the modules in the "
                    "order in which they run."
                )
            cuts.append(index)
        return tuple(cuts)

    def place(self, cuts: Sequence[int], shared: Collection[str]) -> Placement:
        last = len(cuts)
        starts = {start: stage for stage, cut in enumerate(cuts, 1) if (start := self.units[cut].start)}
        holders: dict[str, set[int]] = {name: set(range(last + 1)) for name in shared}
        for index, unit in enumerate(self.units):
            for name in unit.parameters:
                holders.setdefault(name, set()).add(bisect.bisect_right(cuts, index))
        for module in (name for name in self._repeated if not self._is_listed(name)):
            for name in self._inside(module, holders):
                holders[name] |= set(range(min(holders[name]), last + 1))
        self._place_unused(holders)
        buffers, last_change = dict[str, set[int]](), 0
        for stage, unit in (each for call in self._calls for each in _followed(call.units, starts, holders)):
            last_change = max(last_change, stage * unit.changes_state)
            for name in unit.buffers:
                buffers.setdefault(name, set()).add(stage)
        return Placement(starts, {name: tuple(sorted(holders[name])) for name in self._names}, buffers, last_change)

    def _is_listed(self, name: str) -> bool:
        return bool(name) and (isinstance(self._members[_parent(name)], _LISTS) or self._is_listed(_parent(name)))

    def _place_unused(self, holders: dict[str, set[int]]) -> None:
        """Between its neighbours in a list, and otherwise anywhere in the nearest module that was used."""
        used, spans = dict(holders), dict[str, set[int]]()
        for name, stages in used.items():
            while name:
                spans.setdefault(name, set()).update(stages)
                name = _parent(name)
            spans.setdefault("", set()).update(stages)
        for name in (name for name in self._names if name not in used):
            child = name
            while _parent(child) not in spans:
                child = _parent(child)
            parent, stages = _parent(child), spans[_parent(child)]
            if isinstance(member := self._members.get(parent), _LISTS):
                keys = [_joined_name(parent, key) for key in (*member._modules, *member._parameters)]
                before = [max(spans[at]) for at in keys[: keys.index(child)] if at in spans]
                after = [min(spans[at]) for at in keys[keys.index(child) :] if at in spans]
                stages = {*before[-1:], *after[:1]}
            holders[name] = set(range(min(stages), max(stages) + 1))


def _followed(
    units: Sequence[Unit], starts: Mapping[ModuleCall, int], holders: Mapping[str, set[int]]
) -> Iterator[tuple[int, Unit]]:
    """Each unit with the stage that would run it. That stage comes to hold any parameter that it would lack."""
    stage = 0
    for unit in units:
        stage = max([stage, *(starts.get(at, 0) for at in unit.entered)])
        for name in unit.parameters:
            stage = min((later for later in holders[name] if later >= stage), default=stage)
        for name in unit.parameters:
            holders[name].add(stage)
        yield stage, unit


def _joined(units: Sequence[Unit], repeated: Collection[str] | None) -> Iterator[Unit]:
    """With no cut at the start of a `repeated` module, or with None at any."""
    current = units[0]
    for unit in units[1:]:
        if repeated is not None and not (unit.start and unit.start[0] in repeated):
            yield current
            current = unit
            continue
        current = replace(
            current,
            entered=current.entered + unit.entered,
            parameters=current.parameters | unit.parameters,
            ops=current.ops + unit.ops,
            work=current.work + unit.work,
            stored_bytes=current.stored_bytes + unit.stored_bytes,
            has_backward=current.has_backward or unit.has_backward,
        )
    yield current


def _parameters(units: Sequence[Unit]) -> Counter[str]:
    return Counter(name for unit in units for name in unit.parameters)


def _homes(units: Sequence[Unit]) -> dict[str, int]:
    """The first unit that uses each parameter."""
    return {name: index for index, unit in reversed([*enumerate(units)]) for name in unit.parameters}


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _joined_name(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child
