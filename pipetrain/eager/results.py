"""What a call gives beside its loss: the loss weight, the metrics' sums, and the tensors for the host."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain.config.metric_names import Asked
from pipetrain.eager.ops import OpMode
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.fetch import FetchSpec
from pipetrain.metrics.metric import MetricInputs
from pipetrain.metrics.selection import COVERED, select_metrics
from pipetrain.objectives.objective import Objective


class Wanted(NamedTuple):
    counts: bool  # the loss weight is the loss's own denominator
    metrics: Asked
    predicts: bool


class Results(NamedTuple):
    loss: Tensor
    weight: float  # the microbatch's part of the step's total
    factor: float  # what multiplies its loss
    totals: Mapping[str, Tensor | float]  # to add to the step's, by name
    outputs: Sequence[str]  # the scalars that are recorded beside the loss
    metrics: Mapping[str, bool | None]  # those that it has summed, with whether higher is better
    fetched: Mapping[str, Tensor]
    fetch_spec: FetchSpec | None


class WatchedCall(TorchFunctionMode):
    """Calls the objective, and holds what `results` needs.

    To a stage it is part of the model: every stage runs it, and the tensors that it holds cross the cuts.
    """

    def __init__(self, objective: Objective, batch: FlatBatch, wanted: Wanted, *, training: bool) -> None:
        super().__init__()
        self._objective, self._batch, self._wanted, self._training = objective, batch, wanted, training
        self._entropies: list[tuple[Tensor, Tensor | None, int]] = []
        self._outputs: dict[str, Tensor] = {}

    def __call__(self) -> None:
        with self:
            self._outputs = self._objective(self._batch.batch)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_entropy = function in (functional.cross_entropy, functional.nll_loss) and not OpMode.is_inside
        if is_entropy and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            self._entropies.append((args[1], kwargs["weight"], kwargs["ignore_index"]))
        return function(*args, **kwargs)

    def results(self, share: float) -> Results:
        """On the last stage. `share` is the weight that the step has assumed for the microbatch."""
        loss, weight = self._outputs["loss"], share
        with torch.no_grad():
            if self._wanted.counts:
                weight = self._batch.samples
                if len(self._entropies) == 1:
                    labels, weights, ignored = self._entropies[0]
                    counted = labels[labels != ignored]
                    weight = len(counted) if weights is None else float(weights[counted].sum())
            totals: dict[str, Tensor | float] = {"loss": loss.double() * weight if weight else 0.0}
            totals |= {"weight": weight} if self._wanted.counts else {}
            outputs = {name[7:]: at for name, at in self._outputs.items() if name.startswith("output.")}
            inputs, metrics = MetricInputs(outputs, loss.new_tensor(weight, dtype=torch.float64)), {}
            for metric in select_metrics(outputs, self._wanted.metrics, training=self._training):
                if (sums := metric.update(inputs)) is not None:
                    totals |= {metric.total(name): sums[name] for name in metric.sums} | {metric.total(COVERED): share}
                    metrics[metric.name] = metric.higher_is_better
        return Results(loss, weight, weight, totals, list(outputs), metrics, {}, None)
