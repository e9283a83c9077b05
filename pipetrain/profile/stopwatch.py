"""Times a function on a device."""

import gc
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from pipetrain.distributed.world import World
from pipetrain.runtime.clock import Clock

_FEWEST, _MOST, _ENOUGH_SECONDS = 3, 15, 0.15


@contextmanager
def _without_collection() -> Iterator[None]:
    """A collection among the planner's objects would outlast all the calls that are timed."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Stopwatch:
    def __init__(self, device: torch.device, world: World | None) -> None:
        self.clock, self._world = Clock(device), world

    @_without_collection()
    def seconds(
        self, function: Callable[[], object], repeats: int | None = None, between: Callable[[], object] = lambda: None
    ) -> float:
        """After a call to warm up. Ranks that call a collective must agree on the `repeats`. `between` is not timed.

        It is the mean, as a step is a sum: a median would leave out the stalls that only some short calls meet.
        """
        if self._world:
            self._world.activity = "profiling"
        function()
        times: list[float] = []
        fewest, most = (repeats, repeats) if repeats else (_FEWEST, _MOST)
        while len(times) < fewest or (len(times) < most and sum(times) < _ENOUGH_SECONDS):
            between()
            start = self.clock.mark()
            function()
            end = self.clock.mark()
            self.clock.wait_for(end)
            times.append(self.clock.between(start, end))
        return statistics.mean(times)
