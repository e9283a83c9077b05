"""Traces a block while logging its calls of torch, or replays it against the logs of earlier blocks.

A replayed block runs all of its own Python, hooks included, but its calls return placeholders and trace nothing. It
gets copies of a template's ops only if it made the very same calls, on inputs of the same layouts, and did nothing else
with tensors. Otherwise the capture starts again, and traces that block.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch.fx import Node

from pipetrain.compiler.capture.repeated_blocks.call_log import (
    Call,
    CallLog,
    Modes,
    Slot,
    Slots,
    Unrepeatable,
    check_repeatable,
    describe_input,
    fixed_settings,
    substitute,
)
from pipetrain.compiler.capture.repeated_blocks.template import Apply, Template, tensor_for
from pipetrain.compiler.capture.tracer import Tracer
from pipetrain.ir.graph import Origin
from pipetrain.utils import torch_private
from pipetrain.utils.torch_private import DisableTorchFunction, FunctionalTensor


class Diverged(BaseException):
    """Not an Exception, so that the model cannot swallow it."""


class Placeholder(FunctionalTensor):
    """It has no `elem`, so it fails wherever it gets past the torch function mode."""


def _progress(tracer: Tracer) -> Hashable:
    """It moves between two calls if the block reaches torch in another way, as by a custom autograd function."""
    return tracer.last_node(), torch_private.next_autograd_sequence(), tracer.irregular


class LoggedCall:
    """A block's call that is traced in the ordinary way."""

    def __init__(self, tracer: Tracer, apply: Apply) -> None:
        self._tracer, self._apply, self._slots = tracer, apply, Slots(tracer)
        self._log: CallLog | None = CallLog(inputs=self._slots.inputs)
        self._settings, self._irregular = fixed_settings(), tracer.irregular
        self._progress = _progress(tracer)

    def __call__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        slots = self._slots
        if (self._progress, self._settings) != (_progress(self._tracer), fixed_settings()):
            self._log = None
        try:
            signature = self._log and slots.signature(function, args, kwargs)
        except Unrepeatable:
            self._log = None
        # Without a log meanwhile, since the block may catch the call's error.
        log, self._log = self._log, None
        result = self._apply(function, args, kwargs)
        try:
            if log:
                check_repeatable(function, result)
                arguments, made = (substitute(at, torch.Tensor, slots.of) for at in ((args, kwargs), result))
                log.calls.append(Call(signature, Modes.current(self._tracer), function, arguments, made))
                self._log, self._progress = log, _progress(self._tracer)
        except Unrepeatable:
            pass
        return result

    def finish(self, result: Any) -> CallLog | None:
        """None if copies of its ops would not be enough."""
        tracer, slots, log = self._tracer, self._slots, self._log
        if not log or (self._progress, self._irregular) != (_progress(tracer), tracer.irregular):
            return None
        log.returned = slots.made_among(result)
        try:
            is_kept = all(describe_input(tracer, slots.tensors[slot]) == given for slot, given in log.inputs.items())
        except Unrepeatable:
            return None
        return log if is_kept else None


class ReplayedCall:
    """`diverge` ends the capture. It is told whether the block merely made other calls than any template's."""

    def __init__(self, tracer: Tracer, templates: list[Template], diverge: Callable[[bool], NoReturn]) -> None:
        self._tracer, self._templates, self._diverge, self._slots = tracer, templates, diverge, Slots(tracer)
        self._progress, self._count = _progress(tracer), 0
        self._places: list[Origin] = []
        self._copies: dict[Node, Node] = {}
        self._outputs: list[torch.Tensor] = []
        self._versions: list[tuple[torch.Tensor, int]] = []

    def __call__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        at = self._count
        try:
            signature = self._slots.signature(function, args, kwargs)
        except Unrepeatable:
            self._diverge(True)
        self._go_on(lambda log: at < len(log.calls) and log.calls[at].signature == signature)
        return substitute(self._templates[0].log.calls[at].result, Slot, self._tensor)

    def finish(self, holder: list[Any]) -> Any:
        """The block's result, with traced tensors. It comes in a list, so that no caller holds its placeholders."""
        slots = self._slots
        returned = slots.made_among(holder)
        self._go_on(lambda log: len(log.calls) == self._count and log.returned == returned)
        if self._progress != _progress(self._tracer):
            self._diverge(True)
        made = [weakref.ref(tensor) for slot, tensor in slots.tensors.items() if slot not in slots.inputs]
        if any(vars(slots.tensors[slot]) for slot in returned):
            self._diverge(False)
        outputs = dict(zip(returned, self._copy_forward()))
        result = _with_outputs(holder.pop(), lambda placeholder: outputs[slots.of(placeholder)])
        slots.tensors.clear()
        if any(reference() is not None for reference in made):  # the block has kept one, or put it in some object
            self._diverge(False)
        return result

    def _go_on(self, matches: Callable[[CallLog], bool]) -> None:
        self._templates = [template for template in self._templates if matches(template.log)]
        if not self._templates:
            self._diverge(True)
        self._places += self._tracer.reserve(self._templates[0].op_counts[self._count])
        self._count += 1

    def _tensor(self, slot: Slot) -> torch.Tensor:
        if slot not in self._slots.tensors:
            self._slots.of(torch_private.wrapper_subclass(Placeholder, ()))
        return self._slots.tensors[slot]

    def _copy_forward(self) -> list[torch.Tensor]:
        tracer, slots, template = self._tracer, self._slots, self._templates[0]
        nodes = template.copy_forward([given.node for given in slots.inputs.values()], self._places, self._copies)
        trained = [slots.tensors[slot] for slot in template.trained]
        differentiable = [node for node, has_gradient in zip(nodes, template.differentiable) if has_gradient]
        backward = weakref.WeakMethod(self._backward)  # Python's collector cannot free a cycle through autograd
        joined = iter(_Copy.apply(tracer, differentiable, backward, *trained) if differentiable else ())
        outputs = [next(joined) if at else tensor_for(tracer, node) for node, at in zip(nodes, template.differentiable)]
        held = (*map(slots.tensors.__getitem__, slots.inputs), *outputs) if differentiable else ()
        self._versions = [(tensor, torch_private.version(tensor)) for tensor in held]
        self._outputs = outputs
        return outputs

    def _backward(self, gradients: tuple[torch.Tensor | None, ...]) -> list[Node]:
        tracer, template = self._tracer, self._templates[0]
        # Only autograd knows whether it needs what has changed in place.
        is_changed = any(torch_private.version(tensor) != version for tensor, version in self._versions)
        # A hook on one result must also see the gradient that reaches it from another.
        is_hooked = len(gradients) > 1 and any(map(torch_private.has_hooks, self._outputs))
        if is_changed or is_hooked or torch.is_grad_enabled() or not tracer.backward or template.is_erased():
            self._diverge(False)
        try:
            return template.copy_backward(gradients, self._places, self._copies)
        except Exception:  # the ordinary trace raises it too, if it is the model's fault
            self._diverge(False)


class _Copy(torch.autograd.Function):
    """Stands for a replayed block in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, tracer: Tracer, results: list[Node], backward: Any, *_: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.tracer, ctx.copy_backward = tracer, backward
        return tuple(tensor_for(tracer, node) for node in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        with DisableTorchFunction():
            return None, None, None, *(tensor_for(ctx.tracer, node) for node in ctx.copy_backward()(gradients))


def _with_outputs(item: Any, output: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Any other container keeps its placeholders, because the model may rely on its identity."""
    if type(item) is tuple:
        return tuple(_with_outputs(part, output) for part in item)
    return output(item) if type(item) is Placeholder else item
