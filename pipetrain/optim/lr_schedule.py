"""A run's rates. They follow from the step and the evaluations so far, so a resumed run needs no scheduler's state."""

import math
from collections.abc import Mapping
from typing import Any

from pipetrain.config.schema import LrScheduleConfig
from pipetrain.optim import rate_curves
from pipetrain.optim.torch_scheduler import TorchScheduler
from pipetrain.runtime.step import OptimizerBackend
from pipetrain.utils.errors import RefusedError, suggest

_TRIED_STEPS = 100_000  # of a torch scheduler, before the run's first. They take about a second


class LrSchedule:
    """The schedule counts from the step after `start`."""

    def __init__(self, config: LrScheduleConfig, optimizer: OptimizerBackend, start: int = 0) -> None:
        self._config, self._optimizer, self._start = config, optimizer, start
        self._target = dict(config.target or {})
        self._monitor = self._target.pop("monitor", None) or "eval_loss"
        self._scheduler: TorchScheduler | None = None
        self._observed: dict[int, float] = {}  # the monitored metric, by step

    def rate(self, step: int, total_steps: int | None) -> float:
        """Asked just before `step` is taken, and perhaps more than once.

        A torch scheduler also sets each of the optimizer's groups for that step. The result is then the rate of the
        parameters in none of `train.groups`, or if there are none, of the last group.
        """
        step, total_steps = step - self._start, total_steps and total_steps - self._start
        if not self._target:
            return rate_curves.rate(self._config, self._optimizer.peak_lr, step, total_steps)
        if self._scheduler is None:
            self._try_scheduler(total_steps)
        if self._scheduler is None or self._scheduler.steps >= step:
            self._scheduler = TorchScheduler(self._target, self._optimizer, total_steps)
        while self._scheduler.steps < step - 1:
            self._scheduler.step(self._observed.get(self._start + self._scheduler.steps + 1))
        self._optimizer.scheduled = self._scheduler.settings()
        return self._optimizer.scheduled[-1]["lr"]

    def _try_scheduler(self, total_steps: int | None) -> None:
        """Refuses now what would otherwise end the run on its way, or leave the groups' own rates unused."""
        groups, name = self._optimizer.groups, self._target["_target_"]
        trial, parts_groups = TorchScheduler(self._target, self._optimizer, total_steps), False
        for step in range(min(total_steps or 1, _TRIED_STEPS)):
            if step:
                trial.step(None)
            rates = {group["lr"] for group in trial.settings()}
            parts_groups |= len(rates) > 1
        if len({group["lr"] for group in groups}) > 1 and any(rates) and not parts_groups:
            raise RefusedError(
                f"lr_schedule._target_={name} gives all groups one rate, though train.groups gives them several. Leave "
                f"out lr_schedule.max_lr, or give the scheduler a list of {len(groups)} rates, one for each group."
            )

    def check_monitor(self, metrics: Mapping[str, bool | None], *, evaluates: bool) -> None:
        """After `rate`. `metrics` are those of an evaluation, each with whether higher is better, if that is known."""
        if not (self._scheduler and self._scheduler.takes_metric):
            if self._scheduler and (self._config.target or {}).get("monitor"):
                raise RefusedError(f"lr_schedule.monitor: {self._target['_target_']} follows no metric. Remove it.")
            return
        if not (metrics and evaluates):
            missing = "Set train.eval_every." if metrics else "The run has no evaluation data."
            raise RefusedError(f"lr_schedule._target_={self._target['_target_']} steps after evaluations. {missing}")
        if (name := str(self._monitor)) not in metrics:
            raise RefusedError(f"lr_schedule.monitor: no evaluation gives '{name}'.{suggest(name, metrics)}")
        mode = "max" if metrics[name] else "min"
        if metrics[name] is not None and self._scheduler.mode not in (None, mode):
            raise RefusedError(
                f"lr_schedule.mode is {self._scheduler.mode}, but the best {name} is its {mode}imum. "
                f"Set +lr_schedule.mode={mode}, or another lr_schedule.monitor."
            )

    def observe(self, step: int, evaluation: Mapping[str, float]) -> None:
        """Told of each evaluation that is due or asked for, on every rank."""
        if self._scheduler and self._scheduler.takes_metric and self._monitor in evaluation:
            self._observed[step] = evaluation[self._monitor]

    def state_dict(self) -> dict[str, Any]:
        values = [[step, value if math.isfinite(value) else None] for step, value in self._observed.items()]
        return {"observed": {self._monitor: values}} if values else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        values = state.get("observed", {}).get(self._monitor, ())
        self._observed = {step: math.nan if value is None else value for step, value in values}
        self._scheduler = None
