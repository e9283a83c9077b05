"""`log.metrics` through torchmetrics. One process is given the whole evaluation set, in order, whatever the mesh."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pipetrain.config import instantiate
from pipetrain.config.metric_names import OF_CLASSES, OF_VALUES, Asked
from pipetrain.ir.fetch import MOST_CLASSES, Problem
from pipetrain.metrics.undefined import area_under, matthews
from pipetrain.utils.errors import RefusedError, RunError

_FINISHED_BY: dict[str, Callable[[Any], Tensor]] = {"auroc": area_under, "mcc": matthews}
_FOUND = {
    Problem.MULTICLASS: "a cross-entropy over classes",
    Problem.MULTILABEL: "a binary cross-entropy",
    Problem.REGRESSION: "a regression loss",
    Problem.OTHER: "neither one cross-entropy nor one regression loss",
}


class TorchMetrics:
    """Each metric is tried on the `trial` batches, which tell its figures' names. One that fails there is refused."""

    def __init__(
        self, asked: Asked, problem: Problem, trial: Sequence[Sequence[Tensor]], class_names: Sequence[str] = ()
    ) -> None:
        self._metrics = {name: _build(name, metric, problem, *trial[0]) for name, metric in asked.items()}
        self._finish = {name: _FINISHED_BY.get(str(metric)) for name, metric in asked.items()}
        self._class_names = class_names
        self._has_data = False
        self.higher_is_better: dict[str, bool | None] = {}
        for name, metric in self._metrics.items():
            given = ", and ".join(f"{at.dtype}{list(at.shape)}" for at in trial[0])
            failing = _blaming(f"log.metrics.{name} fails on predictions and targets of {given}", RefusedError)
            with failing, warnings.catch_warnings(action="ignore"):  # about data that is made up
                for batch in trial:
                    metric.update(*_adapted(metric, *batch))
                names = self._computed(name)
            self.higher_is_better |= dict.fromkeys(
                names, True if self._finish[name] else getattr(metric, "higher_is_better", None)
            )

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        for name, metric in self._metrics.items() if targets.numel() else ():
            self._has_data = True
            with _blaming(f"log.metrics.{name} failed", RunError):
                metric.update(*_adapted(metric, predictions, targets))

    def compute(self) -> dict[str, float]:
        """And starts anew."""
        figures: dict[str, float] = {}
        for name in self._metrics if self._has_data else ():
            with _blaming(f"log.metrics.{name} failed", RunError):
                figures |= self._computed(name)
        self._has_data = False
        return figures

    def _computed(self, name: str) -> dict[str, float]:
        metric, finish = self._metrics[name], self._finish[name]
        with warnings.catch_warnings(action="ignore" if finish else None):  # of the figures that it leaves out
            result = finish(metric.compute()) if finish else metric.compute()
        metric.reset()
        return dict(self._figures(name, result))

    def _figures(self, name: str, result: Any) -> Iterator[tuple[str, float]]:
        if isinstance(result, Mapping):
            for key, item in result.items():
                yield from self._figures(f"{name}_{key}", item)
        elif not isinstance(result, Tensor | float | int) or (values := torch.as_tensor(result).squeeze()).dim() > 1:
            raise ValueError("its result is not a number, a vector or a dict of those, so it cannot be recorded")
        elif values.dim() == 0:
            yield name, float(values)
        else:
            keys = self._class_names if len(self._class_names) == len(values) else range(len(values))
            yield from ((f"{name}_{key}", float(item)) for key, item in zip(keys, values))


def _build(name: str, metric: Any, problem: Problem, predictions: Tensor, targets: Tensor) -> Any:
    import torchmetrics  # which takes seconds

    if isinstance(metric, dict):
        built = instantiate.build(f"log.metrics.{name}", metric)
        if not isinstance(built, torchmetrics.Metric | torchmetrics.MetricCollection):
            raise RefusedError(
                f"log.metrics.{name}._target_ built a {type(built).__name__}, not a torchmetrics.Metric."
            )
    elif metric in OF_VALUES and problem in (Problem.REGRESSION, Problem.OTHER):
        kind, arguments = OF_VALUES[metric]
        columns = {"num_outputs": targets.shape[1]} if kind.endswith("CorrCoef") and targets.dim() == 2 else {}
        built = getattr(torchmetrics, kind)(**arguments, **columns).set_dtype(torch.float64)
    elif metric in OF_CLASSES and problem in (Problem.MULTICLASS, Problem.MULTILABEL):
        kind, arguments = OF_CLASSES[metric]
        built = getattr(torchmetrics, kind)(**_task(name, kind, arguments, problem, predictions))
    else:
        needs = "a regression loss" if metric in OF_VALUES else "one cross-entropy"
        needs += " without class weights" * (metric == "perplexity")
        raise RefusedError(f"log.metrics: {metric} needs {needs}, but the model's loss has {_FOUND[problem]}.")
    for part in built.modules():  # the other ranks take no part
        if isinstance(part, torchmetrics.Metric):
            part.sync_on_compute = part._to_sync = part.dist_sync_on_step = False
    return built


def _task(name: str, kind: str, arguments: dict[str, Any], problem: Problem, predictions: Tensor) -> dict[str, Any]:
    """As in scikit-learn, two classes are scored by the second unless an average is named."""
    classes = predictions.shape[1] if predictions.dim() > 1 else 1
    if classes > MOST_CLASSES:
        raise RefusedError(
            f"log.metrics: {name} takes at most {MOST_CLASSES} classes, but the model has {classes}. "
            "For a language model, use perplexity or accuracy."
        )
    has_no_average = kind in ("ExactMatch", "ConfusionMatrix", "ROC")
    average = {} if has_no_average else {"average": "macro"} | arguments
    if problem is Problem.MULTILABEL and classes > 1:
        return {"task": "multilabel", "num_labels": classes, **average}
    if classes > 2 or arguments or kind == "ExactMatch":
        return {"task": "multiclass", "num_classes": max(2, classes), **average}
    return {"task": "binary"}


def _adapted(metric: Any, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Two classes may have one output or two, and torchmetrics has classes for each form."""
    kinds = [kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("torchmetrics.classif")]
    has_columns = predictions.dim() > targets.dim()
    if any(kind.startswith("Binary") for kind in kinds) and has_columns and predictions.shape[1] == 2:
        return predictions[:, 1], targets
    if any(kind.startswith("Multiclass") for kind in kinds) and not has_columns and predictions.is_floating_point():
        predictions, targets = torch.stack([1 - predictions.flatten(), predictions.flatten()], 1), targets.flatten()
    if getattr(metric, "dtype", None) == torch.float64:  # sums over many samples, in a regression metric
        return predictions.double().reshape(targets.shape), targets.double()
    return predictions, targets


@contextmanager
def _blaming(headline: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise kind(f"{headline}: {type(error).__name__}: {error}") from error
