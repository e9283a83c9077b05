"""Times a contender against our defaults on the same ranks, a step of each in turn, so that drift cancels."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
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


def against_peer(peer: peers.Peer, cell: Cell, folder: Path, config: Config, world: World) -> dict[str, Any]:
    everyone: list[Any] = [None] * RANKS
    dist.all_gather_object(everyone, os.sched_getaffinity(0), group=world.control)
    cores = set().union(*everyone) if peer.ranks == 1 else os.sched_getaffinity(0)
    batches = (step_tokens(cell, index) for index in itertools.count())
    peer_step = peers.build(peer, cell, folder, world.rank) if world.rank < peer.ranks else None

    def step() -> float:
        with _running_on(cores, torch.get_num_threads() * RANKS // peer.ranks):
            return peer_step(next(batches)) if peer_step else 0.0

    return _in_turn(_started(_training(config, world)), step, config, world)


def against_settings(other: Config, config: Config, world: World) -> dict[str, Any]:
    from pipetrain.schedule import predict

    usual, changed = _training(config, world), _training(other, world)
    if other.pipeline.disabled_passes and (usual.plan.stages, usual.plan.jobs) == (
        changed.plan.stages,
        changed.plan.jobs,
    ):
        return {"alike": True}
    memory = max(predict(changed.plan).peak_bytes) / max(predict(usual.plan).peak_bytes)
    return _in_turn(_started(usual), _started(changed), config, world) | {"predicted_memory": memory}


def against_shorter(shorter: Config, times: int, config: Config, world: World) -> dict[str, Any]:
    """How many of `shorter`'s steps take as long as one step with `times` the microbatches."""
    short, long = _started(_training(shorter, world)), _started(_training(config, world))
    ratios = _in_turn(lambda: sum(short() for _ in range(times)), long, config, world)["ratios"]
    return {"times": times * statistics.median(ratios[1:])}


def _training(config: Config, world: World) -> Any:
    from pipetrain.trainer.engine import TrainEngine

    return TrainEngine(config, dataclasses.replace(world, mesh=resolve_mesh(config)))


def _started(training: Any) -> Step:

    training.start_afresh()
    batches = enumerate(training.loader, 1)
    return lambda: training.step(*next(batches), LR).loss / RANKS


def _in_turn(usual: Step, other: Step, config: Config, world: World) -> dict[str, Any]:
    """Each of the other's steps is set against the mean of our two on either side of it."""

    def timed(step: Step) -> tuple[float, float]:
        dist.barrier(world.control)
        start, loss = time.perf_counter(), step()
        dist.barrier(world.control)
        return time.perf_counter() - start, loss

    ratios, losses, before = [], [], timed(usual)[0]
    for _ in range((config.train.steps or 0) - 1):
        (seconds, loss), after = timed(other), timed(usual)[0]
        ratios.append(2 * seconds / (before + after))
        losses.append(loss)
        before = after
    summed = torch.tensor(losses, dtype=torch.float64)
    dist.all_reduce(summed, group=world.control)
    return {"ratios": ratios, "losses": summed.tolist()}


@contextlib.contextmanager
def _running_on(cores: set[int], threads: int) -> Iterator[None]:
    """Lends the one-process peer the cores of the other rank, which sleeps meanwhile."""
    own_cores, own_threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)
    yield
    torch.set_num_threads(own_threads)
    os.sched_setaffinity(0, own_cores)
