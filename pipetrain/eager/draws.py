"""The global random generators, as a model in eager stages sees them."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy
import torch

from pipetrain.data.seeding import derive

Streams = tuple[Any, Any]  # the states of `random` and of NumPy's global generator


def current_streams() -> Streams:
    return random.getstate(), numpy.random.get_state()


def set_streams(streams: Streams) -> None:
    random.setstate(streams[0])
    numpy.random.set_state(streams[1])


def streams_to_json(streams: Streams) -> Any:
    return streams[0], [part.tolist() if isinstance(part, numpy.ndarray) else part for part in streams[1]]


def streams_from_json(document: Any) -> Streams:
    (version, words, gaussian), (kind, keys, *rest) = document
    return (version, tuple(words), gaussian), (kind, numpy.array(keys, numpy.uint32), *rest)


class Draws:
    """For one stage's calls, or a plain loop's.

    torch's generators are seeded for each microbatch. `random` and NumPy go on from the `streams` that the builder
    left, whatever data loading draws in between. Without `streams` they too are seeded for each microbatch.
    """

    def __init__(self, seed: int, device: torch.device, streams: Streams | None) -> None:
        self.streams, self._seed, self._device = streams, seed, device
        self._latest: Streams | None = None

    @contextmanager
    def for_call(self, step: int, microbatch: int) -> Iterator[None]:
        place = self._seed, step, microbatch
        torch.default_generator.manual_seed(derive("model torch", *place))
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(derive("model cuda", *place))
        with self._drawing(self.streams):
            if not self.streams:
                random.seed(derive("model random", *place))
                numpy.random.seed(derive("model numpy", *place) % 2**32)
            yield

    def for_backward(self) -> AbstractContextManager[None]:
        """For one that follows its call at once. It goes on from where that stopped."""
        return self._drawing(self._latest)

    @contextmanager
    def _drawing(self, streams: Streams | None) -> Iterator[None]:
        outside = current_streams()
        if streams:
            set_streams(streams)
        try:
            yield
        finally:
            self._latest = current_streams()
            self.streams = self.streams and self._latest
            set_streams(outside)
