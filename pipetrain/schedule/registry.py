"""What a named schedule is, and the table of those that `pipeline.schedule` can name."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pipetrain.ir.plan import Job, Kind
from pipetrain.schedule.layout import Order, looped

Action = tuple[Kind, int]  # a kind and a stage; its n-th appearance on a rank is microbatch n
Actions = Callable[[int, int, int, int], list[Action]]  # from the rank and the numbers of ranks, microbatches, chunks
StageRanks = Callable[[int, int], tuple[int, ...]]  # each stage's rank, from the numbers of ranks and chunks


@dataclass(frozen=True)
class Schedule:
    actions: Actions
    placement: StageRanks
    chunks: int
    any_chunks: bool

    def order(self, ranks: int, microbatches: int, chunks: int) -> Order:
        return tuple(number(self.actions(rank, ranks, microbatches, chunks), microbatches) for rank in range(ranks))


SCHEDULES: dict[str, Schedule] = {}


def register_schedule(
    name: str, *, chunks: int = 1, any_chunks: bool = False, placement: StageRanks = looped
) -> Callable[[Actions], Actions]:
    """`chunks` is the number of stages on each rank. With `any_chunks` it is a default for `pipeline.chunks`."""

    def register(actions: Actions) -> Actions:
        if name in (*SCHEDULES, "auto"):
            raise ValueError(f"There is already a schedule named '{name}'.")
        SCHEDULES[name] = Schedule(actions, placement, chunks, any_chunks)
        return actions

    return register


def number(actions: Iterable[Action], microbatches: int) -> tuple[Job, ...]:
    """Gives each action its microbatch. Actions past the last microbatch are dropped, so a pattern may overshoot."""
    seen: Counter[Action] = Counter()
    jobs = []
    for action in actions:
        if seen[action] < microbatches:
            jobs.append(Job(*action, seen[action]))
            seen[action] += 1
    return tuple(jobs)
