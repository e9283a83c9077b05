"""Trains for two steps and weighs the last: the bytes in tensors before it, plus what the allocator reports.

The figures do not depend on the process's resident size, on timing or on the CPU's model.
"""

import gc
import itertools
import weakref
from typing import NamedTuple
from unittest import mock

import torch

from pipetrain.ir import cpu
from pipetrain.schedule import predict
from pipetrain.trainer.engine import TrainEngine


class Weight(NamedTuple):
    predicted: float
    measured: int
    messages: int  # the most that the links held at once


def tensor_bytes():
    """Of this rank's own tensors: the fork server's objects are frozen, and so not listed."""
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Sends:
    """Timing decides how long a link holds a message, so links get copies that are counted instead of weighed.

    The latest message to each peer stays alive in their place.
    """

    def __init__(self, links):
        self.most, self._latest, self._copies = 0, {}, []
        self._send, self._finish = links.send, links.finish_sends
        links.send, links.finish_sends = self.send, self.finish

    def send(self, buffer, peer):
        self._latest[peer], copy = buffer, buffer.numpy().copy()
        self._copies.append(weakref.ref(copy))
        self._send(torch.from_numpy(copy), peer)
        self.most = max(self.most, sum(each() is not None for each in self._copies))

    def finish(self):
        self._finish()
        self._latest.clear()


def weigh(config, world):
    """Each rank's `Weight`."""
    config.data.prefetch = False  # batches that wait in its queue are no part of the plan
    before = tensor_bytes()
    with mock.patch.object(cpu, "features", frozenset):  # oneDNN's scratch space differs by CPU
        training = TrainEngine(config, world)
    sends = Sends(training.runner._p2p)
    training.start_afresh()
    batches = training.loader
    training.step(1, next(batches), 1e-3)
    batch, held = next(batches), tensor_bytes() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        training.step(2, batch, 1e-3)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=held))
    predicted, weights = predict(training.plan).peak_bytes[world.coordinate["pp"]], [None] * world.mesh.size()
    torch.distributed.all_gather_object(weights, Weight(predicted, peak, sends.most))
    return weights


def each(task, configs, _, world):
    """Runs a task for several configs on the same ranks, which saves starting them again."""
    return [task(config, world) for config in configs]
