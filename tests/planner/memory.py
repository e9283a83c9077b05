"""Trains for a few steps and weighs the last: the bytes in tensors before it, plus what the allocator reports."""

import gc
import itertools

import torch

from pipetrain.data.loader import Position
from pipetrain.schedule import predict
from pipetrain.training import Training


def tensor_bytes():
    gc.unfreeze()
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def weigh(config, world):
    """Each rank's predicted and measured peak."""
    config.data.prefetch = False  # batches that wait in its queue are no part of the plan
    before = tensor_bytes()
    training = Training(config, world)
    training.start_afresh()
    batches = training.batches(Position())
    training.step(1, next(batches), 1e-3)
    batch, held = next(batches), tensor_bytes() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        training.step(2, batch, 1e-3)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=held))
    peaks = [None] * world.mesh.size
    torch.distributed.all_gather_object(peaks, (predict(training.plan).peak_bytes[world.coordinate.pp], peak))
    return peaks


def each(task, configs, _, world):
    """Runs a task for several configs on the same ranks, which saves starting them again."""
    return [task(config, world) for config in configs]
