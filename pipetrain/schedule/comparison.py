"""How the named schedules would do on a plan's model."""

from functools import lru_cache
from typing import NamedTuple

from pipetrain.ir.plan import Cost, Plan
from pipetrain.schedule.layout import Chain
from pipetrain.schedule.orders import SCHEDULES
from pipetrain.schedule.search import Search
from pipetrain.schedule.timing import bubble


class Alternative(NamedTuple):
    schedule: str
    chunks: int
    step_seconds: float
    bubble: float
    activation_bytes: float  # on the heaviest rank


def compare(plan: Plan, *, equal_shares: bool = False) -> tuple[Alternative, ...]:
    """Each named schedule that the model has enough units for, at its own best cuts."""
    units = tuple(plan.units or (stage.cost for stage in plan.stages))
    return _compare(units, len(plan.jobs), plan.microbatches, equal_shares)


@lru_cache(maxsize=1)  # the terminal and the page both ask
def _compare(units: tuple[Cost, ...], ranks: int, microbatches: int, equal_shares: bool) -> tuple[Alternative, ...]:
    search = Search(Chain(units), ranks, microbatches, None, equal_shares)
    alternatives = []
    for name, schedule in SCHEDULES.items():
        if ranks * schedule.chunks <= len(units):
            found = search.named(name, schedule.chunks)
            idle = bubble(units, ranks, microbatches, found.seconds)
            alternatives.append(Alternative(name, schedule.chunks, found.seconds, idle, found.peak_bytes))
    return tuple(alternatives)
