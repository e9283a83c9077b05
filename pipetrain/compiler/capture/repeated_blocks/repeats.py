"""Decides for each call of a repeated block whether to trace it or to replay it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.fx import Node

from pipetrain.compiler.capture.repeated_blocks.block_calls import Diverged, LoggedCall, ReplayedCall
from pipetrain.compiler.capture.repeated_blocks.call_log import (
    CallLog,
    Modes,
    Unrepeatable,
    describe_input,
    fixed_settings,
)
from pipetrain.compiler.capture.repeated_blocks.template import Apply, Template
from pipetrain.compiler.capture.tracer import Tracer
from pipetrain.ir.nodes import leaves
from pipetrain.utils import torch_private
from pipetrain.utils.torch_private import DisableTorchFunction

_FEWEST_BLOCKS = 3  # the first is traced, and so is the template
# These could tell that one node stands for a block in autograd's graph.
_INTO_AUTOGRAD = (
    torch.Tensor.grad_fn.__get__,  # type: ignore[union-attr]
    *(torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward),
)


def repeated_blocks(model: nn.Module) -> dict[nn.Module, Hashable]:
    """The outermost modules that have parts and enough siblings of their structure, each with that structure."""
    alike: defaultdict[Hashable, list[nn.Module]] = defaultdict(list)
    inside: set[nn.Module] = set()
    for parent in (member for member in model.modules() if member not in inside):
        kinds = Counter(map(type, parent.children()))
        stacked = [at for at in parent.children() if kinds[type(at)] >= _FEWEST_BLOCKS and any(map(id, at.children()))]
        structures = {child: _structure(child) for child in stacked}
        counts = Counter(structures.values())
        for child in (child for child in stacked if counts[structures[child]] >= _FEWEST_BLOCKS):
            alike[structures[child]].append(child)
            inside.update(child.modules())
    return {member: number for number, members in enumerate(alike.values()) for member in members}


def _structure(block: nn.Module) -> tuple[Any, ...]:
    parameters = ((name, at.shape, at.dtype, at.requires_grad) for name, at in block.named_parameters())
    return *((type(member), member.training) for member in block.modules()), *parameters


class Repeats:
    """Of `blocks`, the `traced` are never replayed. After `Diverged`, it has grown, and the run is of no use."""

    def __init__(
        self, tracer: Tracer, apply: Apply, blocks: Mapping[nn.Module, Hashable], traced: Collection[nn.Module]
    ) -> None:
        self._tracer, self._apply, self._blocks, self.traced = tracer, apply, blocks, set(traced)
        self.replayed: list[tuple[nn.Module, ReplayedCall]] = []
        self._has_diverged = False
        self._current: LoggedCall | ReplayedCall | None = None
        self._logs: defaultdict[Hashable, list[CallLog]] = defaultdict(list)  # that have no template yet
        self._templates: defaultdict[Hashable, list[Template]] = defaultdict(list)
        self._hopeless: set[Hashable] = set()
        self._scratch: list[Node] = []

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Around a forward and backward pass. Each traces the same blocks, so that their graphs can be compared."""
        try:
            with torch_private.module_calls_sent_to(self._call_module):
                yield
        finally:
            if self._has_diverged:  # even if the model has caught it
                raise Diverged
        for node in reversed(self._scratch):
            self._tracer.step.graph.erase_node(node)
        for kept in (self._logs, self._templates, self._hopeless, self._scratch):
            kept.clear()
        self._scratch = []  # the templates keep the empty one

    def stop(self) -> None:
        self._blocks = {}

    def call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._blocks and self.replayed and function in _INTO_AUTOGRAD:
            self._diverge(self.replayed[-1][0], False)
        if self._current is None or function is torch_private.set_grad_enabled:  # `Modes` shows its effect
            return self._apply(function, args, kwargs)
        return self._current(function, args, kwargs)

    def _call_module(self, module: nn.Module, call: Callable[[], Any], arguments: Any) -> Any:
        if module not in self._blocks or self._current or self._tracer.backward or self._has_diverged:
            return call()
        with DisableTorchFunction():
            key = self._key(module, arguments)
            templates = [] if module in self.traced or key is None else self._templates_for(key)
        if templates:
            return self._replay(module, call, templates)
        if key is None or key in self._hopeless:
            return call()
        logged = LoggedCall(self._tracer, self._apply)
        result = self._within(logged, call)
        with DisableTorchFunction():
            self._logs[key] += filter(None, [logged.finish(result)])
        return result

    def _key(self, module: nn.Module, arguments: Any) -> Hashable | None:
        """Blocks with other keys would most likely diverge. Only the log proves that those with the same do not."""
        with suppress(Unrepeatable):
            given = [describe_input(self._tracer, at).kind for at in leaves(arguments) if isinstance(at, torch.Tensor)]
            return self._blocks[module], Modes.current(self._tracer), fixed_settings(), *given
        return None

    def _templates_for(self, key: Hashable) -> list[Template]:
        for log in self._logs.pop(key, ()):
            try:
                self._templates[key].append(Template(self._tracer, log, self._apply, self._scratch))
            except Exception:  # the ordinary trace raises it too, if it is the model's fault
                self._hopeless.add(key)
        return self._templates[key]

    def _replay(self, module: nn.Module, call: Callable[[], Any], templates: list[Template]) -> Any:
        replayed = ReplayedCall(self._tracer, templates, partial(self._diverge, module))
        self.replayed.append((module, replayed))
        try:
            holder = [self._within(replayed, call)]
        except Exception:  # the ordinary trace raises it too, unless a placeholder caused it
            self._diverge(module, False)
        with DisableTorchFunction():
            return replayed.finish(holder)

    def _within(self, block_call: LoggedCall | ReplayedCall, call: Callable[[], Any]) -> Any:
        self._current = block_call
        try:
            return call()
        finally:
            self._current = None

    def _diverge(self, module: nn.Module, made_other_calls: bool) -> NoReturn:
        """A stack may have two kinds of blocks. If a third turns up, each block is likely to differ."""
        if not self._has_diverged:
            alike = {other for other, structure in self._blocks.items() if structure == self._blocks[module]}
            self.traced |= {module} if made_other_calls and alike.isdisjoint(self.traced) else alike
        self._has_diverged = True
        raise Diverged
