"""The time and memory of the probed units, with and without recomputation, before any cut is made."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from torch import nn

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.eager.list_walks import LISTS, ancestors
from pipetrain.compiler.eager.placement import UnitChain
from pipetrain.compiler.eager.units import Unit
from pipetrain.ir.plan import Cost

# The host's seconds for an op: with its entry in the log, in backward, replayed, and run ahead on placeholders.
_RECORDED, _BACKWARD, _REPLAYED, _AHEAD = 2e-5, 1e-5, 1e-5, 1e-4
_CONTAINERS = (*LISTS, nn.ModuleDict)


class _Part(NamedTuple):
    unit: Unit
    block: str  # that may be recomputed; empty between blocks
    kept_bytes: int  # if it is: the block's input, with its first part
    block_bytes: int  # that the whole block stores


class UnitCosts:
    """Lists have an entry for each of the chain's units."""

    def __init__(self, module: nn.Module, chain: UnitChain, context: PlanContext, *, training: bool) -> None:
        self._context, self.holdings = context, chain.holdings()
        self._trained = {
            name: 4 * at.numel() * (at.requires_grad and training) for name, at in module.named_parameters()
        }
        self.crossing = [units[0].crossing_bytes for units in chain.units[1:]] + [0]  # the cut that follows
        parts = _parts([unit for units in chain.units for unit in units], set(find_blocks(module)))
        self._parts = [[next(parts) for _ in units] for units in chain.units]
        self._ops = list(accumulate((sum(len(unit.ops) for unit in units) for units in chain.units), initial=0))

    def blocks(self, start: int = 0, stop: int | None = None) -> list[str]:
        """Those of these units that store something, in the order in which they run."""
        parts = (part for parts in self._parts[start:stop] for part in parts)
        return list(dict.fromkeys(part.block for part in parts if part.block and part.block_bytes))

    def units(self, recomputed: Collection[str] = ()) -> list[Cost]:
        costs, found = self._context.estimate, []
        for parts, held, sent in zip(self._parts, self.holdings, self.crossing):
            units, again = [part.unit for part in parts], [part.unit for part in parts if part.block in recomputed]
            # Autograd writes a weight's gradient to new memory, from which it is added to the bucket.
            gradients = sum(self._trained[name] for unit in units if unit.ops for name in unit.parameters)
            kernels = sum(unit.backward for unit in units) + 3 * gradients / costs.bandwidth
            backward = self._seconds(kernels, _BACKWARD * sum(op[2] for unit in units for op in unit.ops))
            stored = sum(part.kept_bytes if part.block in recomputed else part.unit.stored_bytes for part in parts)
            update = costs.update(sum(map(self._trained.__getitem__, held)))
            times = self._forward(units), backward + self._forward(again), 0.0
            found.append(Cost(*times, stored, latency=costs.message(sent), once=update))
        return found

    def _forward(self, units: Sequence[Unit]) -> float:
        return self._seconds(sum(unit.forward for unit in units), _RECORDED * sum(len(unit.ops) for unit in units))

    def _seconds(self, kernels: float, host: float) -> float:
        return kernels + host if self._context.hardware.device == "cpu" else max(kernels, host)

    def around(self, stages: Sequence[Cost], cuts: Sequence[int], ranks: Sequence[int], ahead: int) -> list[Cost]:
        """With what each stage spends on the others' ops and on messages. The first `ahead` stages run ahead."""
        costs, found = self._context.estimate, []
        for index, (cost, (start, stop)) in enumerate(zip(stages, pairwise((0, *cuts, len(self._parts))))):
            others = _REPLAYED * self._ops[start] + _AHEAD * (self._ops[-1] - self._ops[stop]) * (index < ahead)
            sent = self.crossing[stop - 1] * (index + 1 < len(ranks) and ranks[index + 1] != ranks[index])
            received = self.crossing[start - 1] * (index > 0 and ranks[index - 1] != ranks[index])
            forward, backward = cost.forward + others + costs.job(sent), cost.backward_input + costs.job(received)
            found.append(replace(cost, forward=forward, backward_input=backward))
        return found

    def working(self, recomputed: Collection[str], start: int = 0, stop: int | None = None) -> int:
        """The most that a job holds beside the stored activations: their gradients, a weight's, and a block's own."""
        return max(
            max(2 * part.unit.stored_bytes, part.unit.crossing_bytes)
            + max(map(self._trained.__getitem__, part.unit.parameters), default=0)
            + part.block_bytes * (part.block in recomputed)
            for parts in self._parts[start:stop]
            for part in parts
        )


def _parts(units: Sequence[Unit], blocks: Collection[str]) -> Iterator[_Part]:
    names = [""]
    for unit in units:
        scope = next(iter(unit.parameters.values()), None)
        names.append(next((name for name in scope.modules if name in blocks), "") if scope else names[-1])
    for block, pairs in groupby(zip(names[1:], units), lambda pair: pair[0]):
        own = [unit for _, unit in pairs]
        stored = sum(unit.stored_bytes for unit in own)
        for unit in own:
            yield _Part(unit, block, min(stored, unit.crossing_bytes) * (unit is own[0]), stored)


def find_blocks(module: nn.Module) -> Iterator[str]:
    """The outermost modules that are in a container or have a sibling of their class, unless a stack lies inside."""
    members, sizes = dict(module.named_modules()), Counter[str]()
    for name, parameter in module.named_parameters():
        sizes.update(dict.fromkeys(ancestors(name), parameter.numel()))
    kinds = Counter((name.rpartition(".")[0], type(member)) for name, member in members.items() if name)
    found: set[str] = set()
    for name, member in members.items():
        parent = name.rpartition(".")[0]
        if not (name and sizes[name]) or isinstance(member, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            continue
        is_listed = isinstance(members.get(parent), _CONTAINERS)
        if found.isdisjoint(ancestors(name)) and (is_listed or kinds[parent, type(member)] > 1):
            is_too_large = not is_listed or 2 * sizes[name] > sizes[""]
            if not (is_too_large and any(map(_is_stack, member.modules()))):
                found.add(name)
                yield name


def _is_stack(member: nn.Module) -> bool:
    return isinstance(member, _CONTAINERS) and sum(any(True for _ in at.children()) for at in member.children()) > 1
