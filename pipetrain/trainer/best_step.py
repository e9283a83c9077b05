"""The best evaluation so far, by the metric of `checkpoint.best`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pipetrain.config.schema import Config
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.run_folder import digest


@dataclass
class BestStep:
    """It has only JSON values, so that a checkpoint can keep it."""

    metric: str
    mode: str  # min or max
    definition: str  # a digest of the metric's arguments
    is_kept: bool  # as checkpoints/best; train.patience alone keeps none
    step: int | None = None
    value: float | None = None
    evaluated: int = 0  # the last step whose evaluation was seen
    waited: int = 0  # evaluations since the best

    def observe(self, step: int, evaluation: Mapping[str, float], *, counts: bool = True) -> None:
        """Unless it `counts`, an evaluation may be the best, but uses up no patience."""
        if step <= self.evaluated:  # a finished run that is started again
            return
        self.evaluated, value, sign = step, evaluation.get(self.metric, math.nan), 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self.value is None or sign * value > sign * self.value):
            self.step, self.value, self.waited = step, value, 0
        else:
            self.waited += counts


def best_step_of(config: Config, metrics: Mapping[str, bool | None]) -> BestStep:
    """For a run that has not been evaluated yet. `metrics` says whether higher is better."""
    named, patience = config.checkpoint.best, config.train.patience
    if not metrics:
        raise RefusedError(
            f"{'train.patience' if named is None else 'checkpoint.best'} compares evaluations, but the run has no "
            "evaluation data. Set data.eval_fraction above 0, data.eval_path, or data.eval."
        )
    if patience and not config.train.eval_every:
        raise RefusedError("train.patience counts evaluations, but only the last step has one. Set train.eval_every.")
    metric, mode = ("eval_loss", "min") if named is None else (named, config.checkpoint.best_mode)
    if metric not in metrics:
        raise RefusedError(
            f"checkpoint.best={metric}, but this run's evaluations give {', '.join(metrics)}."
            f"{suggest('eval_' + metric.removeprefix('eval_'), metrics)} Add any other metric to log.metrics."
        )
    if mode == "auto" and metrics[metric] is None:
        raise RefusedError(
            f"checkpoint.best={metric}, but it is not known whether higher or lower is better. "
            "Set checkpoint.best_mode to min or max."
        )
    mode = ("max" if metrics[metric] else "min") if mode == "auto" else mode
    name, given = metric.removeprefix("eval_"), config.log.metrics
    definition = given.get(name, name) if isinstance(given, dict) else name
    definition = digest(sorted(definition.items()) if isinstance(definition, dict) else definition)
    return BestStep(metric, mode, definition, is_kept=named is not None)
