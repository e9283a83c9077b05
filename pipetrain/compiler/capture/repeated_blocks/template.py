"""A block's forward and backward ops, traced apart from the model's own so that they can be copied.

The block's logged calls are made again, on tensors that no autograd graph leads to. So its backward pass can be traced
as soon as the last copy needs it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.capture.repeated_blocks.call_log import CallLog, Slot, Unrepeatable, describe_input, substitute
from pipetrain.compiler.capture.tracer import Timeline, Tracer
from pipetrain.ir.graph import Origin, origin
from pipetrain.ir.nodes import Source, has_side_effect, leaves, source, storage_owner, value
from pipetrain.utils.torch_private import FunctionalTensor

Apply = Callable[[Any, Any, dict[str, Any]], Any]  # traces a function's call, given its args and kwargs


class _Ops(NamedTuple):
    inputs: list[Node]
    nodes: list[Node]
    results: list[Node]


class Template:
    """`scratch` collects the nodes that it adds to the graph, which the caller must erase in the end."""

    def __init__(self, tracer: Tracer, log: CallLog, apply: Apply, scratch: list[Node]) -> None:
        self.log, self._tracer, self._scratch, self._timeline = log, tracer, scratch, Timeline([], [])
        self._backward: dict[Hashable, _Ops] = {}
        self.op_counts: list[int] = []  # for each call, and then for bringing the results up to date
        saved = tracer.saved
        with self._aside() as nodes:
            inputs = [self._alias(given.node) for given in log.inputs.values()]
            tensors = {
                slot: tensor_for(tracer, node).requires_grad_(given.requires_grad)
                for (slot, given), node in zip(log.inputs.items(), inputs)
            }
            for call in log.calls:
                with call.modes.applied(tracer):
                    result = apply(call.function, *substitute(call.arguments, Slot, tensors.__getitem__))
                for slot, tensor in zip(leaves(call.result), leaves(result), strict=True):
                    if isinstance(slot, Slot) and tensors.setdefault(slot, tensor) is not tensor:
                        raise Unrepeatable
                self.op_counts.append(len(self._timeline.places) - sum(self.op_counts))
            self._outputs = [tensors[slot] for slot in log.returned]
            results = [describe_input(tracer, output).node for output in self._outputs]
            self.op_counts.append(len(self._timeline.places) - sum(self.op_counts))
        self._saved, tracer.saved = tracer.saved - saved, saved
        self._forward = _Ops(inputs, nodes[len(inputs) :], results)
        _check_closed(self._forward, ())
        # A later change in place would have to reach all that shares the memory.
        owners = {storage_owner(node, inputs) for node in results}
        if len(owners) < len(results) or not owners.isdisjoint(inputs):
            raise Unrepeatable
        self.differentiable = [output.requires_grad for output in self._outputs]
        reached = _autograd_leaves(self._outputs)
        self._trained = {slot: tensors[slot] for slot in log.inputs if id(tensors[slot]) in reached}
        self.trained = list(self._trained)  # the inputs that get a gradient

    def is_erased(self) -> bool:
        return not self._scratch

    def copy_forward(self, inputs: Sequence[Node], places: Sequence[Origin], copies: dict[Node, Node]) -> list[Node]:
        """The results. `places` has one for each forward op, and `copies` is filled."""
        self._tracer.saved += self._saved
        return self._copy(self._forward, inputs, places, copies)

    def copy_backward(
        self, gradients: Sequence[torch.Tensor | None], places: Sequence[Origin], copies: dict[Node, Node]
    ) -> list[Node]:
        """From the gradients of the differentiable results, those of the trained inputs."""
        described = [None if at is None else describe_input(self._tracer, at) for at in gradients]
        kinds, inputs = tuple(at and at.kind for at in described), [at.node for at in described if at]
        if kinds not in self._backward:
            outputs = [output for output in self._outputs if output.requires_grad]
            self._backward[kinds] = self._trace_backward([at for at, kind in zip(outputs, kinds) if kind], inputs)
        return self._copy(self._backward[kinds], inputs, [at._replace(backward=True) for at in places], copies)

    def _trace_backward(self, outputs: list[torch.Tensor], like: list[Node]) -> _Ops:
        if not outputs:
            raise Unrepeatable
        with self._aside() as nodes:
            inputs = list(map(self._alias, like))
            seeds, trained = [tensor_for(self._tracer, node) for node in inputs], list(self._trained.values())
            gradients = torch.autograd.grad(outputs, trained, seeds, retain_graph=True, allow_unused=True)
            # A missing gradient is refused too: autograd would go on with zeros, where it should not go at all.
            results = [describe_input(self._tracer, gradient).node for gradient in gradients]
        found = _Ops(inputs, nodes[len(inputs) :], results)
        _check_closed(found, (*self._forward.inputs, *self._forward.nodes))
        return found

    def _copy(
        self, ops: _Ops, inputs: Sequence[Node], places: Sequence[Origin], copies: dict[Node, Node]
    ) -> list[Node]:
        def copy_of(node: Node) -> Node:
            return copies.get(node, node)  # constants are shared

        graph = self._tracer.step.graph
        copies.update(zip(ops.inputs, inputs, strict=True))
        for node in ops.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copy_of)
            copies[node] = copy = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
            copy.meta.update(val=value(node), origin=places[origin(node).position])  # type: ignore[call-overload]
        return list(map(copy_of, ops.results))

    @contextmanager
    def _aside(self) -> Iterator[list[Node]]:
        """Gives the ops that are traced meanwhile, which take none of the model's positions."""
        tracer, nodes = self._tracer, list[Node]()
        last, timeline, tracer.timeline = tracer.last_node(), tracer.timeline, self._timeline
        try:
            yield nodes
        finally:
            tracer.timeline = timeline
            while last is not tracer.last_node():
                nodes.append(last := last.next)
            self._scratch += nodes

    def _alias(self, node: Node) -> Node:
        alias = self._tracer.step.graph.call_function(torch.ops.aten.alias.default, (node,))
        alias.meta["val"] = value(node)
        return alias


def tensor_for(tracer: Tracer, node: Node) -> torch.Tensor:
    """A new one, as the model gets them."""
    return FunctionalTensor.to_functional(tracer.fake_for(node))


def _check_closed(ops: _Ops, earlier: Sequence[Node]) -> None:
    """Copies can take the place of ops that are pure, have known sizes, and read nothing that would not be copied."""
    own = {*earlier, *ops.inputs, *ops.nodes}
    read = {item for node in ops.nodes for item in node.all_input_nodes}.union(ops.results)
    if any(source(node) is not Source.CONSTANT for node in read - own):
        raise Unrepeatable
    if any(has_side_effect(node) or "binds" in node.meta or origin(node).position is None for node in ops.nodes):
        raise Unrepeatable


def _autograd_leaves(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The ids of those that gradients flow to."""
    found, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in found if hasattr(node, "variable")}
