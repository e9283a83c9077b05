"""Traces each metric into the step graph, with ops that add its sums to the step's totals."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.passes.loss_terms import CROSS_ENTROPIES
from pipetrain.ir.graph import Origin, StepGraph, ancestors, origin, same_sizes
from pipetrain.ir.nodes import Source, argument, source, value
from pipetrain.metrics.metric import MetricInputs
from pipetrain.metrics.selection import COVERED, select_metrics
from pipetrain.utils.errors import refusing
from pipetrain.utils.torch_private import TorchDispatchMode, schema_of, tree_map_only

aten = torch.ops.aten

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def add_metrics(step: StepGraph, late_weight: Node | None) -> None:
    """`late_weight` is the loss weight, if the graph computes it."""
    loss, share = step.outputs["loss"], step.input(Source.SCALAR, "share", step.empty((), torch.float64))
    tracer = _MetricTracer(step)
    weighted = tracer.append(aten.mul.Tensor, loss, late_weight or share)
    if late_weight is not None:
        weighted = tracer.append(aten.masked_fill.Scalar, weighted, tracer.append(aten.eq.Scalar, late_weight, 0), 0)
        tracer.add_to_total("weight", late_weight)
    tracer.add_to_total("loss", weighted)

    outputs = {name.removeprefix("output."): tracer.tensor(at) for name, at in step.outputs.items() if name != "loss"}
    inputs, behind_loss = MetricInputs(outputs, tracer.tensor(late_weight or share)), ancestors([loss])
    if len(entropies := [node for node in step.find(*CROSS_ENTROPIES) if node in behind_loss]) == 1:
        scores, labels = (tracer.tensor(node) for node in entropies[0].args[:2])
        ignored, is_classifier = argument(entropies[0], "ignore_index"), same_sizes(labels.shape, [step.batch.samples])
        inputs = replace(inputs, scores=scores, labels=labels, ignore_index=ignored, is_classifier=is_classifier)
    for metric in select_metrics(outputs, training=step.training):
        with refusing(f"The metric {metric.name} cannot be traced"):
            with torch.no_grad(), tracer:
                sums = metric.update(inputs)
            if sums is not None:
                for name in metric.sums:
                    tracer.add_to_total(metric.total(name), tracer.node(sums[name]))
                tracer.add_to_total(metric.total(COVERED), share)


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
