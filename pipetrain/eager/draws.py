"""The global random generators, as a model in eager stages sees them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from pipetrain.data.seeding import derive

Streams = tuple[Any, Any]  # the states of `random` and of NumPy's global generator


def current_streams() -> Streams:
    return random.getstate(), numpy.random.get_state()


def _set_streams(streams: Streams) -> None:
    random.setstate(streams[0])
    numpy.random.set_state(streams[1])


class Draws:
    """For one stage's calls, or a plain loop's.

    torch's generators are seeded for each microbatch. `random` and NumPy go on from the `streams` that the builder
    left, whatever data loading draws in between. Without `streams` they too are seeded for each microbatch.
    """

    def __init__(self, seed: int, device: torch.device, streams: Streams | None) -> None:
        self.streams, self._seed, self._device = streams, seed, device

    @contextmanager
    def for_call(self, step: int, microbatch: int) -> Iterator[None]:
        outside, place = current_streams(), (self._seed, step, microbatch)
        torch.default_generator.manual_seed(derive("model torch", *place))
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(derive("model cuda", *place))
        if self.streams:
            _set_streams(self.streams)
        else:
            random.seed(derive("model random", *place))
            numpy.random.seed(derive("model numpy", *place) % 2**32)
        try:
            yield
        finally:
            self.streams = self.streams and current_streams()
            _set_streams(outside)
