"""A graph holds the first microbatch, but not a later one, or not evaluation. The job then goes on in eager stages.

Only one replica may meet that batch, so the ranks first agree. The graphs have not changed the model's Python state as
its own code would have, so a run goes on only if the batch does not depend on that state.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from pipetrain.compiler.capture.capture import Capturer, FailedCall
from pipetrain.compiler.capture.fake_run import ModelCall
from pipetrain.compiler.capture.side_effects.between_calls import ReadsState
from pipetrain.compiler.eager.probe import loss_after
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.data.seeding import seed_globals
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.models import Model, build_model
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.trainer.build import KnownCause, check_may_leave_graph, check_none_is_spent
from pipetrain.utils.errors import NoGraph, RefusedError
from pipetrain.utils.formatting import some
from pipetrain.utils.run_folder import notice
from pipetrain.utils.tracebacks import message_of

T = TypeVar("T")


class LateRefusal(RefusedError):
    """All ranks raise it at one point, before the step has changed anything. The engine's `refusals` know more."""

    def __init__(self, message: str, refusals: "Refusals") -> None:
        super().__init__(message)
        self.refusals = refusals


class _Refused(NamedTuple):
    call: ModelCall
    rows: Sequence[int]  # its samples, where they are known
    refusal: NoGraph
    message: str


@dataclass
class Refusals:
    """What the graphs of one job could not hold. It keeps no weights alive."""

    config: Config
    world: World
    data: Data
    model: Model
    capturer: Capturer
    own: _Refused | None = None  # the first that this rank has met
    _first: tuple[NoGraph, Sequence[int]] | None = None  # the first rank's and its rows, once all have agreed

    def note(self, call: ModelCall, rows: Sequence[int], refusal: NoGraph) -> None:
        self.own = _Refused(call, rows, refusal, message_of(refusal))
        refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None  # their frames hold the engine

    def agree(self) -> LateRefusal | None:
        """Collective."""
        own = self.own and (self.own.refusal.cause, self.own.message, self.own.rows)
        for cause, message, rows in filter(None, all_gather_json(own, self.world.control)):
            self._first = NoGraph(cause, message=message), rows
            return LateRefusal(message, self)
        return None

    def cause(self, *, has_trained: bool) -> KnownCause:
        """Collective. Refuses unless eager stages can take over. Drop the weights first, as it may call the model."""
        assert self._first is not None
        first, rows = self._first
        check_may_leave_graph(self.config, first)
        gc.collect()
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
        self.world.activity, problem = "trying a batch that no graph holds", None
        own = [name for _, effects in self.capturer.writers for name in effects.sets] if has_trained else []
        left = {name for theirs in all_gather_json(own, self.world.control) for name in theirs}
        try:
            if self.own:
                self._try(self.own, left)
        except RefusedError as error:
            problem = message_of(error)
        for message in filter(None, all_gather_json(problem, self.world.control)):
            raise RefusedError(message)
        if self.world.rank == 0:
            notice("No graph holds the next batch, so the job is planned again.")
        return KnownCause(first.cause, rows)

    def _try(self, refused: _Refused, left: set[str]) -> None:
        """`left` names the Python state that the calls so far would have left, on any replica."""
        (call, _, refusal, _), writers = refused, self.capturer.writers if left else []
        if refusal.spent:
            again = build_model(self.config.model, self.config.train, self.data.info).module
            check_none_is_spent(PythonState.of_model(again, None), refusal.spent, refusal.cause)
        if not (left or isinstance(refusal, FailedCall)):
            return
        # The probe cannot train after it has evaluated.
        earlier = sorted(
            (at for at in writers if at[0].training or not call.training), key=lambda at: not at[0].training
        )
        loss = self._loss_after([*(writer for writer, _ in earlier), call])  # it refuses a model that simply raises
        is_read = isinstance(refusal, ReadsState) and any(refusal.writer is writer for writer, _ in writers)
        is_known = left <= {name for _, effects in earlier for name in effects.sets}
        if (
            is_read
            or not is_known
            or any(effects.grows for _, effects in writers)
            or (left and self._differs(call, loss))
        ):
            raise RefusedError(
                f"No graph holds a later batch, because {refusal.cause}.\nEager stages cannot take over now: that "
                f"batch may read {some(sorted(left))}, which the graphs have not kept up to date. Start afresh in "
                "another folder with hydra.run.dir, and set pipeline.capture=eager."
            )

    def _differs(self, call: ModelCall, loss: torch.Tensor) -> bool:
        try:
            return not torch.allclose(self._loss_after([call]), loss, rtol=1e-5, atol=0, equal_nan=True)
        except RefusedError:
            return True

    def _loss_after(self, calls: Sequence[ModelCall]) -> torch.Tensor:
        """That of the last call, with the starting weights. Each call draws the same numbers."""

        def seed(*_: object) -> None:
            torch.manual_seed(0)
            seed_globals(0)

        with self.model.module.register_forward_pre_hook(seed):
            return loss_after(self.capturer.objective, self.model, calls, self.world.device)


def starting_again(work: Callable[[KnownCause | None], T]) -> T:
    """For work that can begin anew. Its argument is the cause for which it must use eager stages, if one is known."""
    try:
        return work(None)
    except LateRefusal as late:
        refusals = late.refusals
    cause = refusals.cause(has_trained=False)
    del refusals
    return work(cause)
