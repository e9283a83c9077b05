"""What a call gives beside its loss: the loss weight, the metrics' sums, and the tensors for the host."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain.codegen.microbatch_weight import Count, Counts
from pipetrain.config.metric_names import Asked
from pipetrain.eager.loss_weight import Denominators, Weighing
from pipetrain.eager.scores import Compared, Scores, fetch_spec
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.fetch import FetchSpec, Problem
from pipetrain.metrics.accuracy import Accuracy
from pipetrain.metrics.fetchable import check_predictions, no_scores
from pipetrain.metrics.metric import METRICS, MetricInputs
from pipetrain.metrics.selection import COVERED, select_metrics
from pipetrain.objectives.objective import Objective


class Wanted(NamedTuple):
    counts: bool  # the loss weight is the loss's own denominator
    metrics: Asked
    predicts: bool
    # The probe finds these, and runs without them.
    example: Counts | None = None  # of a full microbatch
    has_count: bool = False  # the loss is a mean over a count, on some branch
    has_loss_op: bool = False  # an evaluation compares scores and labels in one of torch's losses
    predicted: frozenset[str] | None = None  # the outputs that have a row for each sample


class Results(NamedTuple):
    loss: Tensor
    weight: float  # the microbatch's part of the step's total
    factor: float  # what multiplies its loss
    weighing: Weighing
    totals: Mapping[str, Tensor | float]  # to add to the step's, by name
    outputs: Sequence[str]  # the scalars that are recorded beside the loss
    metrics: Mapping[str, bool | None]  # those that it has summed, with whether higher is better
    has_loss_op: bool
    fetched: Mapping[str, Tensor] = {}
    fetch_spec: FetchSpec | None = None
    rows: frozenset[str] = frozenset()  # for `predict`, the outputs that seem to have a row for each sample


class WatchedCall:
    """Calls the objective, and holds what `results` needs.

    To a stage it is part of the model: every stage runs it, and the tensors that it holds cross the cuts.
    """

    def __init__(self, objective: Objective, batch: FlatBatch, wanted: Wanted, *, training: bool) -> None:
        self._objective, self._batch, self._wanted, self._training = objective, batch, wanted, training
        self._outputs: dict[str, Tensor] = {}
        self._watch: Denominators | None = None
        if not training:
            needs_all = bool(wanted.metrics or wanted.predicts or METRICS.keys() - {Accuracy.name})
            self._watch = Scores(objective.module, batch, needs_all=needs_all)
        elif wanted.counts:
            self._watch = Denominators(objective.module, batch)

    def __call__(self) -> None:
        with self._watch.watching() if self._watch else nullcontext():
            self._outputs = self._objective(self._batch.batch)

    @torch.no_grad()
    def results(self, share: float, first: Counts | None = None) -> Results:
        """On the last stage. `share` is the weight that the step has assumed for the microbatch.

        `first` is of the step's first microbatch on this replica. A short one is weighed against it.
        """
        wanted, loss, watch = self._wanted, self._outputs["loss"], self._watch
        weighing, weight, factor = Weighing(Counts(self._batch.samples, (), (Count(share),))), share, share
        if watch and wanted.counts:
            weighing = watch.weigh(loss, expects_count=wanted.has_count)
            weight = weighing.counts.weight(first or wanted.example)
            factor = weighing.counts.factor(weight)
        outputs = {name[7:]: at for name, at in self._outputs.items() if name.startswith("output.")}
        compared = watch.compared(self._outputs) if isinstance(watch, Scores) else None
        has_loss_op = bool(compared and compared.loss)
        results = Results(loss, weight, factor, weighing, {}, list(outputs), {}, has_loss_op)
        if isinstance(watch, Scores) and wanted.predicts:
            return self._with_predictions(results, watch, compared)

        # A model may skip its loss op, and return 0, for a microbatch in which no label counts.
        is_empty = not factor or (wanted.has_loss_op and not (self._training or has_loss_op or loss.any()))
        inputs = self._metric_inputs(outputs, loss.new_tensor(factor, dtype=torch.float64), compared)
        totals: dict[str, Tensor | float] = {"loss": loss.double() * factor if factor else 0.0}
        totals |= {"weight": weight} if wanted.counts else {}
        metrics = {}
        for metric in select_metrics(outputs, wanted.metrics, training=self._training):
            if (sums := metric.update(inputs)) is not None:
                totals |= {metric.total(name): sums[name] for name in metric.sums if factor}
                metrics[metric.name] = metric.higher_is_better
            totals[metric.total(COVERED)] = share * (is_empty or sums is not None)
        results = results._replace(totals=totals, metrics=metrics)
        if self._training or wanted.metrics.keys() <= metrics.keys() or (is_empty and wanted.example):
            return results
        if compared is None:
            raise no_scores()
        return _fetching(results, compared, {"scores": compared.scores, "labels": compared.labels})

    def _metric_inputs(self, outputs: Mapping[str, Tensor], weight: Tensor, compared: Compared | None) -> MetricInputs:
        if not (compared and compared.loss and compared.problem is Problem.MULTICLASS):
            return MetricInputs(outputs, weight)
        scores, labels, ignored = compared.scores, compared.labels, compared.ignore_index
        inputs = MetricInputs(outputs, weight, scores, labels, ignored, labels.shape == (self._batch.samples,))
        if compared.loss.kwargs.get("weight") is not None:
            return inputs
        entropies = functional.nll_loss(scores, labels.long(), ignore_index=ignored, reduction="none")
        return replace(inputs, cross_entropy=entropies.double().sum())

    def _with_predictions(self, results: Results, watch: Scores, compared: Compared | None) -> Results:
        rows, known = watch.with_rows(self._outputs, compared), self._wanted.predicted
        tensors = watch.predictions(self._outputs, compared, rows if known is None else rows & known)
        if tensors or known is not None:
            check_predictions({name: at.shape for name, at in tensors.items()}, has_tokens=self._batch.tokens() > 0)
        rows = frozenset(name for name in rows if name == "loss" or self._outputs[name].dim())
        return _fetching(results._replace(rows=rows), compared, tensors)


def _fetching(results: Results, compared: Compared | None, tensors: Mapping[str, Tensor]) -> Results:
    fetched = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    return results._replace(fetched=fetched, fetch_spec=fetch_spec(compared, tensors))
