"""`lr_schedule._target_`: a torch scheduler, which steps an optimizer that has the run's groups and no weights.

So every rank has the same one, whichever parameters it holds, and a resumed run steps a new one up to its place.
"""

import copy
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from hydra.utils import get_object

from pipetrain.config import instantiate
from pipetrain.config.schema import Target
from pipetrain.runtime.step import OptimizerBackend
from pipetrain.utils.errors import RefusedError, refusing, suggest

_LENGTHS = ("total_steps", "num_training_steps", "T_max")  # as OneCycleLR, transformers and CosineAnnealingLR say it


class _Groups(torch.optim.Optimizer):
    def __init__(self, groups: Sequence[Mapping[str, Any]], lr: float) -> None:
        own = [copy.deepcopy(dict(group)) | {"params": [torch.zeros(())]} for group in groups]
        super().__init__(own, {**groups[-1], "lr": lr})  # transformers' schedulers measure a final rate against this

    def step(self, closure: Any = None) -> Any:
        pass


class TorchScheduler:
    def __init__(self, target: Target, optimizer: OptimizerBackend, total_steps: int | None) -> None:
        groups = optimizer.groups
        self._name, self._groups, self._optimizer = target["_target_"], groups, _Groups(groups, optimizer.peak_lr)
        self.steps = 0  # those that it has been told of
        self._scheduler = _build("lr_schedule", _completed(target, groups, total_steps), self._optimizer)
        if self._scheduler is self._optimizer or not callable(getattr(self._scheduler, "step", None)):
            raise RefusedError(f"lr_schedule._target_ built a {type(self._scheduler).__name__}, not a scheduler.")
        arguments = inspect.signature(self._scheduler.step).parameters.values()
        self.takes_metric = any(at.default is at.empty and at.kind is at.POSITIONAL_OR_KEYWORD for at in arguments)
        self.mode: str | None = getattr(self._scheduler, "mode", None)  # min or max, for one that takes a metric
        self._optimizer.step()  # or torch warns that the scheduler has stepped first

    def step(self, metric: float | None) -> None:
        """After a training step. `metric` is that of the step's evaluation, if it had one."""
        self.steps += 1
        with refusing(f"lr_schedule._target_={self._name} fails after its step {self.steps}"):
            if not self.takes_metric:
                self._scheduler.step()
            elif metric is not None:
                self._scheduler.step(metric)

    def settings(self) -> list[dict[str, Any]]:
        """For each group its rate, and those of the optimizer's other settings that the scheduler has changed."""
        settings = []
        for group, configured in zip(self._optimizer.param_groups, self._groups):
            if not 0 <= (rate := float(group["lr"])) < float("inf"):
                raise RefusedError(
                    f"lr_schedule._target_={self._name} gives its step {self.steps + 1} the rate {rate}."
                )
            plain = (key for key, value in configured.items() if isinstance(value, int | float | tuple | list))
            settings.append({key: group[key] for key in plain if group[key] != configured[key]} | {"lr": rate})
        return settings


def _completed(target: Target, groups: Sequence[Mapping[str, Any]], total_steps: int | None) -> Target:
    """With the run's length and the peak rates, where the scheduler takes them and the user has not given them."""
    missing = {name: at for name, at in _arguments(target).items() if target.get(name) is None}
    found: dict[str, Any] = {"max_lr": [group["lr"] for group in groups]} if _needs(missing, "max_lr") else {}
    for name in (name for name in _LENGTHS if name in missing and not target.get("epochs")):
        if total_steps is None and (_needs(missing, name) or "epochs" in missing):
            raise RefusedError(
                f"lr_schedule._target_={target['_target_']} needs the run's length, but data.train is a stream of "
                f"unknown length. Set train.steps, data.max_samples or +lr_schedule.{name}."
            )
        found |= {name: total_steps} if total_steps else {}
    return target | found


def _needs(arguments: Mapping[str, inspect.Parameter], name: str) -> bool:
    return name in arguments and arguments[name].default is inspect.Parameter.empty


def _arguments(target: Target) -> Mapping[str, inspect.Parameter]:
    with suppress(Exception):  # building it says what is wrong
        return inspect.signature(get_object(target["_target_"])).parameters
    return {}


def _build(key: str, target: Target, optimizer: _Groups) -> Any:
    """A scheduler among its arguments, as in SequentialLR's, gets the optimizer too."""

    def is_scheduler(value: Any) -> bool:
        return isinstance(value, dict) and "optimizer" in _arguments(value)

    inner: dict[str, Any] = {}
    for name, value in target.items():
        if is_scheduler(value):
            inner[name] = _build(f"{key}.{name}", value, optimizer)
        elif isinstance(value, list) and value and all(map(is_scheduler, value)):
            inner[name] = [_build(f"{key}.{name}.{index}", item, optimizer) for index, item in enumerate(value)]
    arguments = _arguments(target)
    if arguments and all(at.kind is not at.VAR_KEYWORD for at in arguments.values()):
        for name in (name for name in target if name not in arguments and not name.startswith("_")):
            is_warmup = "warmup" in name and not any("warmup" in each for each in arguments)
            advice = " To warm up first, put it in a SequentialLR." if is_warmup else suggest(name, arguments)
            raise RefusedError(f"{key}.{name}: {target['_target_']} takes no {name}.{advice}")
    rest = {name: value for name, value in target.items() if name not in (*inner, "_partial_")}
    if "optimizer" in arguments:
        return instantiate.build(key, rest, optimizer=optimizer, **inner)
    return instantiate.build(key, rest, optimizer, **inner)
