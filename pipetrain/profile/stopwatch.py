"""Times a function on a device."""

import statistics
from collections.abc import Callable

import torch

from pipetrain.distributed.world import World
from pipetrain.runtime.clock import Clock

_FEWEST, _MOST, _ENOUGH_SECONDS = 3, 15, 0.15


class Stopwatch:
    def __init__(self, device: torch.device, world: World | None) -> None:
        self.clock, self._world = Clock(device), world

    def seconds(self, function: Callable[[], object], repeats: int | None = None) -> float:
        """The median, after a call to warm up. Ranks that call a collective must agree on the `repeats`."""
        if self._world:
            self._world.activity = "profiling"
        function()
        times: list[float] = []
        fewest, most = (repeats, repeats) if repeats else (_FEWEST, _MOST)
        while len(times) < fewest or (len(times) < most and sum(times) < _ENOUGH_SECONDS):
            start = self.clock.mark()
            function()
            end = self.clock.mark()
            self.clock.wait_for(end)
            times.append(self.clock.between(start, end))
        return statistics.median(times)
