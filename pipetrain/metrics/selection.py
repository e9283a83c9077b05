"""Which metrics a step records, and their values from the sums that the ranks have agreed on."""

import math
from collections.abc import Iterable, Mapping

from pipetrain.config.metric_names import Asked
from pipetrain.metrics.accuracy import Accuracy
from pipetrain.metrics.metric import METRICS, Metric
from pipetrain.metrics.output_mean import OutputMean
from pipetrain.metrics.perplexity import Perplexity

COVERED = "covered"  # beside a metric's own sums: the shares of the microbatches that it applied to


def select_metrics(outputs: Iterable[str], asked: Asked, *, training: bool) -> list[Metric]:
    """Those that the graph computes. One that is asked for, or an output, replaces a registered one of its name."""
    chosen = {name: metric for name, metric in METRICS.items() if name not in asked}
    chosen |= {name: Accuracy(name, of_tokens=True) for name, kind in asked.items() if kind == "accuracy"}
    chosen |= {name: Perplexity(name) for name, kind in asked.items() if kind == "perplexity"}
    return list((({} if training else chosen) | {name: OutputMean(name) for name in outputs}).values())


def total_names(metrics: Iterable[Metric]) -> list[str]:
    return [metric.total(name) for metric in metrics for name in (*metric.sums, COVERED)]


def compute(metrics: Iterable[Metric], totals: Mapping[str, float], weight: float, shares: float) -> dict[str, float]:
    """Only those that applied to every microbatch: a language model looks like a classifier on rows of one token."""
    values = {
        metric.name: metric.compute({"weight": weight} | {name: totals[metric.total(name)] for name in metric.sums})
        for metric in metrics
        if math.isclose(totals[metric.total(COVERED)], shares)
    }
    return {name: value for name, value in values.items() if value is not None}
