"""Times a contender against our defaults on the same ranks, a step of each in turn, so that drift cancels."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.throughput import peers
from benchmarks.throughput.workloads import LR, RANKS, Cell, step_tokens
from pipetrain.config.schema import Config
from pipetrain.distributed.devices import resolve_mesh
from pipetrain.distributed.world import World

Step = Callable[[], float]  # takes the next step, and returns this rank's share of its loss


class Turns:
    """The seconds and losses of contenders' steps. A step begins and ends on all ranks together."""

    def __init__(self, world: World) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._group, self._start = world.control, 0.0

    def begin(self) -> None:
        dist.barrier(self._group)
        self._start = time.perf_counter()

    def end(self, name: str, loss: float) -> None:
        dist.barrier(self._group)
        self.seconds[name].append(time.perf_counter() - self._start)
        self._losses[name].append(loss)

    def take(self, steps: Mapping[str, Step]) -> None:
        for name, step in steps.items():
            self.begin()
            self.end(name, step())

    def losses(self, name: str) -> list[float]:
        """Collective."""
        summed = torch.tensor(self._losses[name], dtype=torch.float64)
        dist.all_reduce(summed, group=self._group)
        return summed.tolist()


def median_ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    return statistics.median(one / other for one, other in zip(slow, fast, strict=True))


def against_peer(peer: peers.Peer, cell: Cell, folder: Path, config: Config, world: World) -> dict[str, Any]:
    everyone: list[Any] = [None] * RANKS
    dist.all_gather_object(everyone, os.sched_getaffinity(0), group=world.control)
    cores = set().union(*everyone) if peer.ranks == 1 else os.sched_getaffinity(0)
    batches = (step_tokens(cell, index) for index in itertools.count())
    peer_step = peers.build(peer, cell, folder, world.rank) if world.rank < peer.ranks else None

    def step() -> float:
        with _running_on(cores, torch.get_num_threads() * RANKS // peer.ranks):
            return peer_step(next(batches)) if peer_step else 0.0

    return _in_turn(started(engine(config, world)), step, config, world)


def against_settings(other: Config, cell: Cell, config: Config, world: World) -> dict[str, Any]:
    from pipetrain.schedule import predict

    usual, changed = engine(config, world), engine(other, world)
    is_alike = (usual.plan.stages, usual.plan.jobs) == (changed.plan.stages, changed.plan.jobs)
    # Where lengths change, a pass may act on microbatches other than the one that the plan shows.
    if other.pipeline.disabled_passes and is_alike and not cell.is_padded:
        return {"alike": True}
    memory = max(predict(changed.plan).peak_bytes) / max(predict(usual.plan).peak_bytes)
    record = _in_turn(started(usual), started(changed), config, world, steps_differ=cell.is_padded)
    return record | {"predicted_memory": memory}


def against_shorter(shorter: Config, times: int, config: Config, world: World) -> dict[str, Any]:
    """How many of `shorter`'s steps take as long as one step with `times` the microbatches."""
    short, long = started(engine(shorter, world)), started(engine(config, world))
    ratios = _in_turn(lambda: sum(short() for _ in range(times)), long, config, world)["ratios"]
    return {"times": times * statistics.median(ratios[1:])}


def engine(config: Config, world: World) -> Any:
    from pipetrain.trainer.engine import TrainEngine

    return TrainEngine(config, dataclasses.replace(world, mesh=resolve_mesh(config)))


def started(training: Any) -> Step:
    training.start_afresh()
    batches = enumerate(training.loader, 1)
    return lambda: training.step(*next(batches), LR).loss / RANKS


def _in_turn(usual: Step, other: Step, config: Config, world: World, *, steps_differ: bool = False) -> dict[str, Any]:
    """Each of the other's steps is set against the mean of our two on either side, or else ours on the same samples."""
    turns = Turns(world)
    turns.take({"usual": usual})
    for _ in range((config.train.steps or 0) - 1):
        turns.take({"other": other, "usual": usual})
    units = [own[0] if steps_differ else statistics.mean(own) for own in itertools.pairwise(turns.seconds["usual"])]
    ratios = [seconds / unit for seconds, unit in zip(turns.seconds["other"], units)]
    return {"ratios": ratios, "losses": turns.losses("other")}


@contextlib.contextmanager
def _running_on(cores: set[int], threads: int) -> Iterator[None]:
    """Lends the one-process peer the cores of the other rank, which sleeps meanwhile."""
    own_cores, own_threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)
    yield
    torch.set_num_threads(own_threads)
    os.sched_setaffinity(0, own_cores)
