"""Writes down every op that reaches fake tensors, below autograd, autocast and functionalization."""

import bisect
import hashlib
import operator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipetrain.compiler.capture.assertions import CheckingShapeEnv, required_outcome
from pipetrain.compiler.capture.guards import decide_by_sizes
from pipetrain.compiler.capture.untraceable import FAKE_RESULTS
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.fake_cache import CachingFakeMode
from pipetrain.ir.graph import Origin, StepGraph, ancestors, evaluate, reads
from pipetrain.ir.nodes import Source, is_random, leaves, symbols, typical
from pipetrain.utils.torch_private import (
    FakeTensor,
    FunctionalTensor,
    LeanGraph,
    disable_current_modes,
    in_autograd_function,
    next_autograd_sequence,
    running_autograd_sequence,
)
from pipetrain.utils.user_code import current_line

aten = torch.ops.aten


class Uncapturable(Exception):
    """The model does something that a graph cannot repeat. The message says what, and a way forward."""


def refuse_higher_order(op: Any) -> None:
    if getattr(op, "namespace", None) == "higher_order":
        raise Uncapturable(f"uses {op.name()}, whose insides cannot be cut. Write it with plain ops and masks")


class Timeline(NamedTuple):
    """Both have an entry for each forward op."""

    places: list[Origin]
    sequences: list[int]  # the number that autograd would have given its next node


class Tracer(CachingFakeMode):
    """Unlike `make_fx`, it leaves symbolic sizes as expressions in the arguments, so no size crosses a cut."""

    supports_higher_order_operators = True  # so that they reach the refusal below

    def __init__(self, model: nn.Module, batch: FlatBatch, training: bool, device: torch.device) -> None:
        super().__init__(CheckingShapeEnv(self._require))
        self.step = StepGraph(LeanGraph(), self, device, model, batch, training)
        self.modules = [""]
        self.backward = False
        self.checkpoint = 0
        self.recording = False
        self.timeline = Timeline([], [])
        self.irregular = 0  # counts what no copy of ops would repeat, such as Python's reading of a value
        self.saved = 0  # the tensors that autograd has saved in the present `torch.utils.checkpoint` call
        self.literals: dict[Node, str | None] = {}  # what each input of a block computes, if it is made of constants
        self._calls, self._caller, self._default_dtype = 0, current_line(), torch.get_default_dtype()
        self._nodes: dict[int, Node] = {}
        self._further_fakes: list[torch.Tensor] = []  # kept, so that no id is used again
        self._bound: set[str] = set()
        self._sizes: dict[str, int] = {}  # each symbolic size in the batch that is being traced
        state = *model.named_parameters(), *model.named_buffers()
        self._state = {tensor.untyped_storage(): name for name, tensor in state}

    def input(self, kind: Source, name: str, shape: Any, dtype: torch.dtype) -> Node:
        node = self.step.input(kind, name, self.renew(self.step.empty(shape, dtype)))
        self._nodes[id(node.meta["val"])] = node
        self._sizes |= {name: typical(size) for size in shape for name in symbols(size)}
        self._bound.update(self._sizes)
        self.cache_enabled = not self._sizes  # torch's cache only slows symbolic sizes down
        return node

    def enter_module(self, name: str) -> None:
        self._calls += len(self.modules) == 1
        self.modules.append(name)
        self.step.module_starts.setdefault(name, len(self.timeline.places))

    def node(self, tensor: torch.Tensor) -> Node:
        if not isinstance(tensor, FakeTensor):
            return self._constant(tensor)
        if id(tensor) not in self._nodes:
            raise Uncapturable("uses a tensor kept from an earlier call. Register it as a buffer")
        return self._nodes[id(tensor)]

    def last_node(self) -> Node:
        return next(iter(reversed(self.step.graph.nodes)))

    def fake_for(self, node: Node) -> torch.Tensor:
        """A new fake tensor that stands for the node's result."""
        self._further_fakes.append(fake := self.renew(node.meta["val"]))
        self._nodes[id(fake)] = node
        return fake

    def reserve(self, count: int) -> list[Origin]:
        """The places of the next forward ops, for ops that are copied. One autograd node will stand for them."""
        return self._advance(count, next_autograd_sequence() + 1) if count else []

    def packing(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self.pack, lambda tensor: tensor)

    def pack(self, tensor: Any) -> torch.Tensor:
        """Saves a tensor for backward in a checkpointed call. Recomputing gives its value as it is now."""
        self.saved += 1
        is_traced = isinstance(tensor, FunctionalTensor)
        return FunctionalTensor.to_functional(tensor.from_functional()) if is_traced else tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.recording or op.namespace == "prim":
            return super().__torch_dispatch__(op, types, args, kwargs)
        refuse_higher_order(op)
        if op is aten._pack_padded_sequence.default:
            raise Uncapturable("packs sequences, whose lengths decide which ops run. Pass them padded, and mask")
        if torch.get_default_dtype() != self._default_dtype:  # the programs would run under the first one
            raise Uncapturable("computes under another default dtype. Give each tensor its dtype instead")
        self.recording = False
        self.irregular += torch.Tag.data_dependent_output in op.tags
        try:
            node_args, node_kwargs = map_aggregate((args, kwargs), self._argument)
            if op is aten._local_scalar_dense.default and (known := self._known(node_args[0])) is not None:
                return known
            if op is aten._local_scalar_dense.default and args[0].dtype == torch.bool and (check := required_outcome()):
                return self._require(node_args[0], *check)
            if op in FAKE_RESULTS:
                result = FAKE_RESULTS[op](*args, **kwargs)
            else:
                result = super().__torch_dispatch__(op, types, args, kwargs)
            has_results = any(isinstance(leaf, torch.Tensor) for leaf in leaves(result))
            if has_results or result is None or torch.Tag.data_dependent_output in op.tags:
                self._record(op, node_args, node_kwargs, result)
            return result
        finally:
            self.recording = True

    def _argument(self, item: Any) -> Any:
        if isinstance(item, torch.Generator):
            raise Uncapturable("draws from its own torch.Generator, which cannot be resumed. Drop `generator=`")
        return self.node(item) if isinstance(item, torch.Tensor) else item

    def _constant(self, tensor: torch.Tensor) -> Node:
        with disable_current_modes():
            if tensor.is_meta or tensor.untyped_storage() in self._state:
                name = self._state.get(tensor.untyped_storage(), "a parameter")
                raise Uncapturable(f"reaches {name} through a stored view or copy. Read it from its module each time")
            real = tensor.detach().clone(memory_format=torch.contiguous_format)
            content = hashlib.blake2b(f"{real.dtype}{real.shape}{real.device}".encode(), digest_size=10)
            content.update(real.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        self.step.constants[Source.CONSTANT.key(content.hexdigest())] = real
        with self:
            example = torch.empty(real.shape, dtype=real.dtype, device=real.device)
        return self.step.input(Source.CONSTANT, content.hexdigest(), example)

    def _known(self, node: Node) -> Any:
        """The Python value of a one-element tensor, if it is the same on every call."""
        if node.target is aten.lt.Scalar and node.all_input_nodes[0].target is aten.rand.default:
            return False if node.args[1] == 0 else None  # layer drop that is switched off
        from_nodes = ancestors([node])
        if not reads(from_nodes) <= {Source.CONSTANT} or any(map(is_random, from_nodes)):
            return None
        sizes = symbols([(member.args, member.kwargs) for member in from_nodes])
        with disable_current_modes():
            if not sizes:
                return evaluate(self.step, node).item()
            is_branch = node.meta["val"].dtype == torch.bool and sizes <= self._sizes.keys()
            return decide_by_sizes(self.step, node, self._sizes) if is_branch else None

    def _require(self, condition: Node | torch.SymBool, outcome: bool, message: str) -> bool:
        """Takes a branch's one outcome that raises no error, and checks it again for every microbatch."""
        place = self._origin()
        if isinstance(condition, Node):
            holds = condition if outcome else self.step.append(place, aten.logical_not.default, condition)
            self.step.append(place, aten._assert_async.msg, holds, message)
        else:
            arguments = condition if outcome else torch.sym_not(condition), message
            self._label(self.step.graph.call_function(aten._assert_scalar.default, arguments), None, place)
        return outcome

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            op = aten.alias.default
        if op.is_view and not isinstance(args[0], Node):  # autograd conjugates a Python number this way
            with disable_current_modes():
                number = torch.tensor(args[0], dtype=result.dtype)
            args = (self._constant(number), *args[1:])
        node = self.step.graph.call_function(op, args, kwargs)
        if op._schema.is_mutable:
            raise Uncapturable(f"changes a tensor in place ({op}) that is not a buffer. Register it as a buffer")
        if self.backward and is_random(node) and "backward" not in str(op):
            raise Uncapturable(
                "draws random numbers during backward. Draw them in the forward pass. To recompute dropout, "
                "use torch.utils.checkpoint or pipeline.recompute"
            )
        self._label(node, result, self._origin())

    def _label(self, node: Node, result: Any, place: Origin) -> None:
        node.meta.update(val=result, origin=place)
        if isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None:
                    self._label(self.step.graph.call_function(operator.getitem, (node, index)), item, place)
            return
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = node
        # A size or number that depends on values is read from the result that brings it in.
        numbers = dict(enumerate(result.shape)) if isinstance(result, torch.Tensor) else {None: result}
        for dimension, number in numbers.items():
            for name in symbols(number) - self._bound:
                node.meta.setdefault("binds", {})[name] = dimension
                self._bound.add(name)

    def _origin(self) -> Origin:
        if not self.backward:
            return self._advance(1, next_autograd_sequence())[0]
        # Autograd numbers its nodes as the forward pass creates them, just before their ops run.
        (places, sequences), sequence = self.timeline, running_autograd_sequence()
        position = len(places) if sequence is None else bisect.bisect_right(sequences, sequence)
        custom = "" if (line := current_line()) == self._caller else line
        if position == len(places):
            return Origin(None, "", backward=True, custom=custom)
        return places[position]._replace(backward=True, custom=custom)

    def _advance(self, count: int, sequence: int) -> list[Origin]:
        (places, sequences), call = self.timeline, self._calls if len(self.modules) > 1 else 0
        line = current_line()
        where = self.modules[-1], False, line, "", self.checkpoint, call, line * in_autograd_function()
        places += [Origin(position, *where) for position in range(len(places), len(places) + count)]
        sequences += [sequence] * count
        return places[-count:]
