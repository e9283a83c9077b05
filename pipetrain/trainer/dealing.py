"""Deals a step's microbatches to the replicas, and orders them, by their work. A resumed run does the same."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from pipetrain.compiler.compile import CompiledStep, GraphStep
from pipetrain.data.grouping import spread
from pipetrain.data.steps import Microbatch
from pipetrain.distributed.world import World
from pipetrain.ir.program import BoundMicrobatch

_MOST_REPLICAS = 8  # that deal among themselves, as each of them loads the samples of all

Bind = Callable[[Sequence[Microbatch]], list[BoundMicrobatch]]


class Dealer:
    """Replica `r` loads every microbatch whose index is `r` modulo `groups`, and runs its share of those."""

    def __init__(self, compiled: CompiledStep, world: World) -> None:
        self._world, replicas = world, world.mesh.size("dp")
        most = _MOST_REPLICAS if _is_uneven(compiled) and _may_move(compiled) else 1
        self._members = max(count for count in range(1, most + 1) if replicas % count == 0)
        self.groups = replicas // self._members
        self._member = world.coordinate["dp"] // self.groups

    def deal(self, compiled: CompiledStep, loaded: Sequence[Microbatch], bind: Bind) -> list[BoundMicrobatch]:
        """Collective. This replica's microbatches, in the order in which they run."""
        bound = bind(loaded[self._member :: self._members])
        if not _may_move(compiled):
            return bound
        if self._members > 1:
            # Each takes the others' word, so that no microbatch is lost where a dataset differs between replicas.
            works = torch.zeros(compiled.plan.microbatches * compiled.plan.dp, dtype=torch.float64)
            for each in bound:
                works[each.index] = _work(each)
            dist.all_reduce(works, dist.ReduceOp.MAX, group=self._world.control)
            shares = spread([works[at.index].item() for at in loaded], [compiled.plan.microbatches] * self._members)
            wanted = {loaded[place].index for place in shares[self._member]}
            bound = [each for each in bound if each.index in wanted]
            bound += bind([at for at in loaded if at.index in wanted - {each.index for each in bound}])
        bound.sort(key=lambda each: each.index)
        return _rising_then_falling(bound) if len(compiled.plan.stages) > 1 else bound


def _is_uneven(compiled: CompiledStep) -> bool:
    """Whether the microbatches differ in their shapes, or in how many of their tokens are computed."""
    if not isinstance(compiled, GraphStep):
        return False
    shapes_differ = compiled.example.varying or len(compiled.variants) > 1
    return bool(shapes_differ or compiled.left_out or compiled.context.settings.packing)


def _may_move(compiled: CompiledStep) -> bool:
    """Buffers, and the Python state that eager stages allow, follow from the order of the microbatches."""
    changes = any(spec.changes for spec in compiled.param_specs.buffers.values())
    is_off = "deal_by_work" in compiled.context.settings.pipeline.disabled_passes
    return isinstance(compiled, GraphStep) and not (changes or is_off)


def _work(microbatch: BoundMicrobatch) -> float:
    assert microbatch.variant.work
    return float(microbatch.variant.work(microbatch.values))


def _rising_then_falling(bound: list[BoundMicrobatch]) -> list[BoundMicrobatch]:
    """Light ones fill and drain a pipeline soonest, and neighbours of like work seldom wait for each other."""
    works = {each.index: _work(each) for each in bound}
    rising = sorted(bound, key=lambda each: works[each.index])
    return rising[::2] + rising[1::2][::-1] if len(set(works.values())) > 1 else bound
