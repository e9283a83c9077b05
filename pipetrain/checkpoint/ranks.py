"""Work on the run folder whose result, or refusal, every rank must share."""

from collections.abc import Callable
from typing import Any, TypeVar

from pipetrain.distributed.exchange import all_gather_json, rebuild
from pipetrain.distributed.world import World
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.tracebacks import message_of

T = TypeVar("T")


class Ranks:
    """Results travel as JSON, so one that JSON does not keep as it is needs its type as `kind`."""

    def __init__(self, world: World) -> None:
        self._world = world
        # A gloo group used for nothing else, so that a background save's messages cannot cross training's.
        self.group = world.new_group(list(range(world.mesh.size())), backend="gloo")

    def on_first(self, work: Callable[[], T], kind: Any = None) -> T:
        """Rank 0's result."""
        return rebuild(self.on_all(work if self._world.rank == 0 else lambda: None)[0], kind)

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A refusal on any rank is raised on all."""
        outcome: dict[str, Any]
        try:
            outcome = {"result": work()}
        except (RefusedError, RunError) as error:
            outcome = {"error": message_of(error), "refused": isinstance(error, RefusedError)}
        except OSError as error:
            outcome = {"error": f"Could not prepare the run folder {self._world.run_dir}: {error}.", "refused": False}
        outcomes = all_gather_json(outcome, self.group)
        for each in outcomes:
            if "error" in each:
                raise (RefusedError if each["refused"] else RunError)(each["error"])
        return [each["result"] for each in outcomes]
