"""Work on the run folder whose result, or refusal, every rank must share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from pipetrain.distributed.world import World
from pipetrain.utils.errors import RefusedError, RunError

T = TypeVar("T")


class Ranks:
    def __init__(self, world: World) -> None:
        self._world = world
        # A gloo group used for nothing else, so that a background save's messages cannot cross training's.
        self.group = world.new_group(list(range(world.mesh.size())), backend="gloo")

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0's result."""
        results: list[Any] = self.on_all(work if self._world.rank == 0 else lambda: None)
        return results[0]

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A refusal on any rank is raised on all."""
        outcome: tuple[T | None, Exception | None]
        try:
            outcome = work(), None
        except (RefusedError, RunError) as error:
            outcome = None, error
        except OSError as error:
            outcome = None, RunError(f"Could not prepare the run folder {self._world.run_dir}: {error}.")
        outcomes: list[Any] = [None] * self._world.mesh.size()
        dist.all_gather_object(outcomes, outcome, group=self.group)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]
