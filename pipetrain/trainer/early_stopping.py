"""Whether a run ends before its last step, which step is its best, and how a resume takes both over."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from pipetrain.checkpoint import Checkpoint, Checkpoints
from pipetrain.checkpoint.best import BEST
from pipetrain.config.record import digested
from pipetrain.trainer.best_step import BestStep, best_step_of
from pipetrain.trainer.callbacks import Callbacks
from pipetrain.trainer.differences import Changes
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.resuming import Start, changed_training
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import counted
from pipetrain.utils.run_folder import CHECKPOINTS, MODEL, digest


class EarlyStopping:
    """Every rank makes one, together, before anything in the run folder changes. All hold the same values."""

    def __init__(self, engine: TrainEngine, checkpoints: Checkpoints, start: Start, callbacks: Callbacks) -> None:
        config, self._asked = engine.config, callbacks.asked
        self._patience, self._checkpoints, self._start = config.train.patience, checkpoints, start
        watches = config.checkpoint.best is not None or self._patience
        self.best = best_step_of(config, engine.evaluation_metrics()) if watches else None
        self.notices: list[str] = []
        # A callback's stop holds for as long as these stay the same.
        given = {name: getattr(config.train, name) for name in ("callbacks", "steps", "epochs")}
        self._terms = checkpoints.ranks.on_first(lambda: digest(digested({"train": given}, config.from_environment)))
        if start.checkpoint:
            self._resume(start.checkpoint)

    @property
    def reason(self) -> str | None:
        """Why the run takes no further step, if it does not."""
        if self.best and self._patience and self.best.waited >= self._patience:
            return f"{self.best.metric} has not improved in {counted(self.best.waited, 'evaluation')}"
        return "a callback asked for it" if "stop" in self._asked else None

    @property
    def kept_step(self) -> int | None:
        """That of checkpoints/best."""
        return self.best.step if self.best and self.best.is_kept else None

    def observe(self, step: int, evaluation: Mapping[str, float], *, counts: bool) -> None:
        if self.best:
            self.best.observe(step, evaluation, counts=counts)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"best": asdict(self.best)} if self.best else {}
        return state | ({"stopped_by_callback": self._terms} if "stop" in self._asked else {})

    def summary(self) -> dict[str, Any]:
        if self.kept_step is None:
            return {}
        return {f"best_{name}": getattr(self.best, name) for name in ("step", "metric", "mode", "value")}

    def describe(self, *, is_early: bool) -> Iterator[str]:
        """How a finished run went."""
        best = self.best
        if is_early:
            yield f"Stopped early, because {self.reason}."
        if best and best.step is not None:
            held = f"{MODEL}/ and {CHECKPOINTS}/{BEST} hold that step"
            last = f"{MODEL}/ holds the last step, as checkpoint.best is not set"
            yield f"The best {best.metric} was {best.value:.6g}, at step {best.step}. {held if best.is_kept else last}."
        elif best:
            yield f"No step is the best, as none that counts has a finite {best.metric}. {MODEL}/ holds the last step."

    def _resume(self, checkpoint: Checkpoint) -> None:
        state, fresh = checkpoint.state if self._start.is_same_job else {}, self.best
        changes = Changes(checkpoint, self._checkpoints.settings)
        if state.get("stopped_by_callback") == self._terms:
            self._asked.add("stop")
        saved = BestStep(**state["best"]) if "best" in state else None
        if fresh and saved and (saved.metric, saved.mode) == (fresh.metric, fresh.mode):
            self.best = replace(saved, is_kept=fresh.is_kept)
        is_last = self._start.total_steps == checkpoint.step
        if self.reason and not is_last:
            self._stay_stopped(changes)
        if fresh and (why := self._why_afresh(fresh, changes, is_over=is_last or bool(self.reason))):
            self.best = replace(fresh, evaluated=checkpoint.step)
            self.notices.append(f"Only the evaluations after step {checkpoint.step} count for the best, because {why}.")

    def _stay_stopped(self, changes: Changes) -> None:
        stopped = f"The run stopped early after step {self._start.step}, because {self.reason}."
        how = "change train.callbacks, train.steps or train.epochs" if "stop" in self._asked else "raise train.patience"
        if lines := changed_training(changes):
            headline = f"{stopped} It was not trained as this run would say, and differs in:"
            advice = f"To train further, {how}. To train anew, choose another folder with hydra.run.dir."
            raise RefusedError("\n  ".join([headline, *lines]) + f"\n{advice}")
        self.notices.append(f"{stopped} To train further, {how}.")

    def _why_afresh(self, fresh: BestStep, changes: Changes, *, is_over: bool) -> str | None:
        """Why the checkpoint's best step is not this run's, if it is not."""
        best = self.best
        if best is None or best is fresh:
            if not self._start.is_same_job:
                return "the model or the data is not the checkpoint's"
            return f"the run did not watch for the {fresh.mode}imum of {fresh.metric} before"
        if not is_over:
            if self._checkpoints.ranks.on_first(lambda: changes.lines("data.eval", unless=changes.names_same_files)):
                return "the evaluation data has changed"
            if best.definition != fresh.definition:
                return f"the settings of {best.metric} have changed"
        if self.kept_step is None or self._checkpoints.find_best():
            return None
        lost = f"the checkpoint of the best step so far, step_{best.step}, is missing or damaged"
        if is_over:  # model/ may be all that is left of it
            raise RefusedError(
                f"No step is left to take, and {lost}. Restore it, or set checkpoint.best=null to write {MODEL}/ from "
                "the last step."
            )
        return lost
