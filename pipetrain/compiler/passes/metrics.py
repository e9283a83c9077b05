"""Traces each metric into the step graph, with ops that add its sums to the step's totals."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanSettings
from pipetrain.compiler.passes.fetch import Compared, fetch_predictions, fetch_scores, find_compared, without_masked
from pipetrain.compiler.passes.loss_terms import MEAN
from pipetrain.ir.fetch import Problem
from pipetrain.ir.graph import Origin, StepGraph, origin, same_sizes
from pipetrain.ir.nodes import Source, argument, source, value
from pipetrain.metrics.metric import MetricInputs
from pipetrain.metrics.selection import COVERED, select_metrics
from pipetrain.utils.errors import refusing
from pipetrain.utils.torch_private import TorchDispatchMode, schema_of, tree_map_only

aten = torch.ops.aten

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def add_metrics(step: StepGraph, late_weight: Node | None, settings: PlanSettings) -> None:
    """`late_weight` is the loss weight, if the graph computes it."""
    loss, share = step.outputs["loss"], step.input(Source.SCALAR, "share", step.empty((), torch.float64))
    tracer = _MetricTracer(step)
    weighted = tracer.append(aten.mul.Tensor, loss, late_weight or share)
    if late_weight is not None:
        weighted = tracer.append(aten.masked_fill.Scalar, weighted, tracer.append(aten.eq.Scalar, late_weight, 0), 0)
        tracer.add_to_total("weight", late_weight)
    tracer.add_to_total("loss", weighted)

    compared = None if step.training else find_compared(step)
    if compared and (settings.predicts or settings.metrics):
        compared = without_masked(step, compared, tracer.append)
    if settings.predicts:
        return fetch_predictions(step, compared, settings.predicted, tracer.append)
    outputs = {name: tracer.tensor(step.outputs[f"output.{name}"]) for name in recorded_outputs(step)}
    inputs = MetricInputs(outputs, tracer.tensor(late_weight or share))
    if compared and compared.loss and compared.problem is Problem.MULTICLASS:
        scores, labels = tracer.tensor(compared.scores), tracer.tensor(compared.labels)
        inputs = replace(inputs, scores=scores, labels=labels, ignore_index=compared.ignore_index)
        inputs = replace(inputs, is_classifier=same_sizes(labels.shape, [step.batch.samples]))
        if argument(compared.loss, "weight") is None:
            inputs = replace(inputs, cross_entropy=tracer.tensor(_summed(compared, tracer)))
    for metric in select_metrics(outputs, settings.metrics, training=step.training):
        with refusing(f"The metric {metric.name} cannot be traced"):
            with torch.no_grad(), tracer:
                sums = metric.update(inputs)
            if sums is not None:
                for name in metric.sums:
                    tracer.add_to_total(metric.total(name), tracer.node(sums[name]))
                tracer.add_to_total(metric.total(COVERED), share)
                step.metrics[metric.name] = metric.higher_is_better
    if not step.training and settings.metrics.keys() - step.metrics.keys():
        fetch_scores(step, compared, tracer.append)


def recorded_outputs(step: StepGraph) -> list[str]:
    """The names of the scalars beside the loss."""
    return [name.removeprefix("output.") for name in step.outputs if name.startswith("output.")]


def _summed(compared: Compared, tracer: "_MetricTracer") -> Node:
    append, entropy = tracer.append, compared.loss
    loss = append(aten._to_copy.default, append(operator.getitem, entropy, 0), dtype=torch.float64)
    if compared.labels is not entropy.args[1]:
        loss = append(aten.masked_fill.Scalar, loss, append(aten.eq.Scalar, compared.labels, compared.ignore_index), 0)
    if argument(entropy, "reduction") != MEAN:
        return append(aten.sum.default, loss)
    count = append(aten.sum.default, append(aten.ne.Scalar, entropy.args[1], argument(entropy, "ignore_index")))
    return append(aten.masked_fill.Scalar, append(aten.mul.Tensor, loss, count), append(aten.eq.Scalar, count, 0), 0)


class _MetricTracer(TorchDispatchMode):
    """Appends to the graph each op that runs on its tensors."""

    def __init__(self, step: StepGraph) -> None:
        super().__init__()
        self._step, self._end = step, origin([node for node in step.ops() if not origin(node).backward][-1])
        self._nodes: dict[int, tuple[Node, torch.Tensor]] = {}  # the tensor is kept, so that its id stays its own

    def tensor(self, node: Any) -> torch.Tensor:
        with self._step.mode:
            tensor = value(node).detach()
        self._nodes[id(tensor)] = node, tensor
        return tensor

    def node(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            raise ValueError("it uses a tensor that does not follow from its inputs")
        return self._nodes[id(tensor)][0]

    def append(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """It runs where the last of its operands is made."""
        node = self._step.append(self._end, op, *args, **kwargs)
        places: list[Origin] = [origin(item) for item in node.all_input_nodes if not source(item)]
        node.meta["origin"] = max(places, key=lambda place: place.position or 0, default=self._end)
        return node

    def add_to_total(self, name: str, amount: Node) -> None:
        self.append(aten.add_.Tensor, self._step.input(Source.TOTAL, name, self._step.empty((), torch.float64)), amount)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # a question about the tensor, such as its device
            return op(*args, **kwargs or {})
        if schema_of(op).is_mutable or _READS_VALUES.intersection(op.tags):
            raise ValueError(f"{op} changes a tensor in place, or needs a tensor's values to tell its result's size")
        args, kwargs = tree_map_only(torch.Tensor, self.node, (args, kwargs or {}))
        node = self.append(op, *args, **kwargs)
        if isinstance(result := value(node), torch.Tensor):
            return self.tensor(node)
        return tuple(self.tensor(self.append(operator.getitem, node, index)) for index in range(len(result)))
