"""Times all that a step does besides the model's ops: the update, messages, reduction and starting a job."""

import math
import statistics
import time
from collections.abc import Sequence

import torch

from pipetrain.codegen.codegen import generate
from pipetrain.config.schema import OptimConfig
from pipetrain.distributed.groups import Group, Groups
from pipetrain.distributed.p2p import P2P
from pipetrain.distributed.world import World
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.program import Program
from pipetrain.optim.optimizer import build_optimizer, inspect_optimizer
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.profile.stopwatch import Stopwatch

_LARGEST_BYTES = 32 << 20
_SMALL_BYTES, _LARGE_BYTES = 1 << 10, 4 << 20
_REPEATS, _TURNS = 9, 30
_SIDE, _MOST_MATMULS = 256, 32  # a turn takes about 20 ms at most


def time_update(optim: OptimConfig, sizes: Sequence[int], ranks: int, device: torch.device, watch: Stopwatch) -> float:
    """Seconds per byte for the run's optimizer, on matrices of the average of `sizes`, which are bytes."""
    total = min(sum(sizes) / ranks, _LARGEST_BYTES * (8 if device.type == "cuda" else 1))
    count = math.ceil(total * len(sizes) / sum(sizes))
    side = math.ceil(math.sqrt(total / count / 4))
    weights, gradients = torch.rand(2, count, side, side, device=device)
    parameters = [matrix.detach().requires_grad_() for matrix in weights]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    settings = OptimizerSettings(optim)
    optimizer = build_optimizer(settings, parameters, **{"fused": True} if inspect_optimizer(settings).can_fuse else {})

    def update() -> None:
        torch.dot(gradients.view(-1), gradients.view(-1))
        optimizer.step()
        gradients.fill_(0.01)  # in place of clearing them, which would lead to slow subnormal numbers

    return watch.seconds(update) / weights.nbytes


def time_job(watch: Stopwatch) -> float:
    """Seconds for what the runner does around a program: a job's own turn, and one each to send, receive and free."""
    function = generate(Program((), frozenset()), "profile")

    def job() -> None:
        for _ in range(4):
            with torch.inference_mode():
                watch.clock.mark()
                function({}, {})

    return watch.seconds(job)


def time_links(zero: int, flops: float, world: World, watch: Stopwatch) -> dict[str, float]:
    """Every rank exchanges with a neighbour at once. A rank without one learns nothing.

    `flops` are a pipeline rank's for one microbatch.
    """
    mesh, at, groups = world.mesh, world.coordinate, Groups(world, blocking=False)
    link = P2P(world, blocking=False)
    rates: dict[str, float] = {}
    if at["pp"] ^ 1 < mesh.size("pp"):
        peer = world.peer(pp=at["pp"] ^ 1)
        short, short_effort = _time_message(link, peer, world, watch, _SMALL_BYTES)
        long, long_effort = _time_message(link, peer, world, watch, _LARGE_BYTES)
        rates |= {"latency": short, "message_per_byte": max(long - short, 0.0) / _LARGE_BYTES}
        if world.device.type == "cpu":  # where sending takes the cores that would compute
            rates["effort"] = _time_exchange(link, peer, flops, watch)
            rates["effort_per_byte"] = max(long_effort - short_effort, 0.0) / _LARGE_BYTES
    # Without replicas, only tied weights are reduced, and those are usually at the two ends.
    sets = [[pp] for pp in range(mesh.size("pp"))] if mesh.size("dp") > 1 else [[0, mesh.size("pp") - 1]]
    is_sharded = bucket_policy(mesh, zero, sets[0], elementwise=True).shard_optimizer
    for group in [groups.copies(pp_ranks) for pp_ranks in sets]:
        if group.index >= 0 and len(group.ranks) > 1:
            rates["reduction_per_byte"] = _time_reduction(group, world, watch, sharded=is_sharded)
    return rates


def _time_message(link: P2P, peer: int, world: World, watch: Stopwatch, size: int) -> tuple[float, float]:
    """Seconds for one way, and this process's CPU seconds to send one and receive one."""
    buffer = torch.zeros(size, dtype=torch.uint8, device=link.device)

    def there_and_back() -> None:
        for sends in (world.rank < peer, world.rank > peer):
            if sends:
                link.send(buffer, peer)
                link.finish_sends()
            else:
                link.receive(buffer, peer)()

    there_and_back()
    before = time.process_time()
    seconds = watch.seconds(there_and_back, _REPEATS)
    return seconds / 2, min(seconds, (time.process_time() - before) / (_REPEATS + 1))


def _time_exchange(link: P2P, peer: int, flops: float, watch: Stopwatch) -> float:
    """Seconds that a rank loses on a short message each way, between two microbatches' computation.

    That is far more than for messages back to back: caches are cold, and the rank waits whenever its peer is slower.
    """
    rows = torch.rand(_SIDE, _SIDE)
    weights = torch.rand(min(_MOST_MATMULS, math.ceil(flops / (2 * _SIDE**3))), _SIDE, _SIDE)
    sent, received = torch.zeros(2, _SMALL_BYTES, dtype=torch.uint8)
    lost = []

    def turn() -> None:
        for weight in weights:
            torch.mm(rows, weight)
        start = time.perf_counter()
        wait = link.receive(received, peer)
        link.send(sent, peer)
        wait()
        link.finish_sends()
        lost.append(time.perf_counter() - start)

    watch.seconds(turn, _TURNS)
    return statistics.mean(lost[1:])  # the first also waits for the peer to begin


def _time_reduction(group: Group, world: World, watch: Stopwatch, *, sharded: bool) -> float:
    """Seconds for each byte that a rank sends."""
    copies = len(group.ranks)
    flat = torch.zeros(_LARGEST_BYTES // 4 // copies * copies, device=world.device)

    def reduce() -> None:
        for collective in (group.reduce_scatter, group.all_gather) if sharded else (group.all_reduce,):
            collective(flat)()

    return watch.seconds(reduce, 3) / (2 * flat.nbytes * (1 - 1 / copies))
