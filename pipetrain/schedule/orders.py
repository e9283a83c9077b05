"""The named schedules. Each orders one rank's compute jobs, for any number of microbatches.

To add one, write its function here and put `@register_schedule("name")` on it. Simpler ones come first, because
`auto` keeps the earlier of two that tie.

A stage runs each kind of job in microbatch order, so running statistics and gradient sums do not depend on
the schedule.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from pipetrain.ir.plan import Job, Kind
from pipetrain.schedule.layout import looped, zigzag

Action = tuple[Kind, int]  # a kind and a stage; its n-th appearance on a rank is microbatch n
Actions = Callable[[int, int, int, int], list[Action]]  # from the rank and the numbers of ranks, microbatches, chunks
StageRanks = Callable[[int, int], tuple[int, ...]]  # each stage's rank, from the numbers of ranks and chunks


class Schedule(NamedTuple):
    actions: Actions
    placement: StageRanks
    chunks: int
    any_chunks: bool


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


@register_schedule("1f1b")
def one_f_one_b(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    return _alternate([rank] * microbatches, [rank] * microbatches, lead=ranks - 1 - rank)


@register_schedule("gpipe")
def gpipe(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    return _alternate([rank] * microbatches, [rank] * microbatches, lead=microbatches)


@register_schedule("eager_1f1b")
def eager_one_f_one_b(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """Twice 1F1B's lead, so that a message has a whole job's time to arrive."""
    return _alternate([rank] * microbatches, [rank] * microbatches, lead=2 * (ranks - 1 - rank))


@register_schedule("zb_h1")
def zb_h1(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """1F1B with each rank's weight gradients put off by `rank` microbatches, into the idle time at the end."""
    actions: list[Action] = []
    backwards = 0
    for kind, stage in one_f_one_b(rank, ranks, microbatches, chunks):
        if kind is Kind.FORWARD:
            actions.append((kind, stage))
            continue
        actions.append((Kind.BACKWARD_INPUT, stage))
        backwards += 1
        if backwards > rank:
            actions.append((Kind.BACKWARD_WEIGHT, stage))
    return actions + [(Kind.BACKWARD_WEIGHT, rank)] * min(rank, microbatches)


@register_schedule("interleaved", chunks=2, any_chunks=True)
def interleaved(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """Groups of microbatches visit each chunk in turn. A remainder is spread over the groups: a short one stalls."""
    groups = max(1, microbatches // ranks)
    sizes = [stop - start for start, stop in pairwise(microbatches * group // groups for group in range(groups + 1))]
    stages = range(rank, ranks * chunks, ranks)
    forwards = [stage for size in sizes for stage in stages for _ in range(size)]
    backwards = [stage for size in sizes for stage in reversed(stages) for _ in range(size)]
    return _alternate(forwards, backwards, lead=(chunks - 1) * max(sizes) + 2 * (ranks - 1 - rank))


@register_schedule("zb_v", chunks=2, placement=zigzag)
def zb_v(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Action]:
    """The V of Qi et al. (arXiv 2401.10241): a rank has one stage on the way down and one on the way up."""
    kinds = (Kind.FORWARD, Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT)
    forward_down, input_down, weight_down = ((kind, rank) for kind in kinds)
    forward_up, input_up, weight_up = ((kind, 2 * ranks - 1 - rank) for kind in kinds)
    below = ranks - rank
    rounds = max(microbatches, 2 * ranks - 1) - below
    return [
        *[forward_down] * (2 * below - 1),
        *[forward_up, forward_down] * rank,
        *[forward_up, input_up, weight_up] * below,
        *[forward_down, input_down, weight_down, forward_up, input_up, weight_up] * (rounds - rank),
        *[input_down, input_up] * rank,
        *[input_down, weight_down] * below,
        *[weight_up, weight_down] * rank,
    ]


def _alternate(forwards: Sequence[int], backwards: Sequence[int], lead: int) -> list[Action]:
    """`lead` forwards, then a forward and a backward in turn, then the backwards that are left."""
    actions: list[Action] = [(Kind.FORWARD, stage) for stage in forwards[:lead]]
    for index, stage in enumerate(backwards):
        if lead + index < len(forwards):
            actions.append((Kind.FORWARD, forwards[lead + index]))
        actions.append((Kind.BACKWARD, stage))
    return actions
