"""Calls the unedited model and its backward pass on fake tensors, while a tracer writes down each op.

Autograd itself is traced, so custom functions, hooks, `no_grad` and autocast do what they do in plain PyTorch.
"""

import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.distributions import Distribution
from torch.fx import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain.compiler.capture.activation_checkpoint import CheckpointCalls
from pipetrain.compiler.capture.causal_mask import is_causal_mask
from pipetrain.compiler.capture.recurrent import RECURRENT, by_layers
from pipetrain.compiler.capture.repeated_blocks.repeats import Repeats
from pipetrain.compiler.capture.tracer import Tracer, Uncapturable, refuse_higher_order
from pipetrain.compiler.capture.untraceable import Functionalization, sizes_as_numbers, with_numbers
from pipetrain.ir.batch import FlatBatch, Path, rebuild
from pipetrain.ir.graph import Origin, ancestors, origin
from pipetrain.ir.nodes import Source, is_random, reads_only_shape, source, storage_owner, value
from pipetrain.ir.program import gradient_dtype
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private, user_code
from pipetrain.utils.errors import NoGraph, RefusedError
from pipetrain.utils.torch_private import DisableTorchFunction, FakeTensor, FunctionalTensor

aten = torch.ops.aten

ON_VALUE = (
    "branches on a tensor's value, or needs that value in Python. A graph would keep one outcome for every batch. "
    "Compute both sides and choose with torch.where or a mask, or decide in the collate function. "
    "For a size, use .item() in place of int()"
)


class ModelCall(NamedTuple):
    batch: FlatBatch
    training: bool


class CallResults(NamedTuple):
    outputs: dict[str, Node]
    gradients: dict[str, Node]
    stores: dict[str, Node]  # the new value of each buffer that changed
    kept: dict[str, Node]  # the tensors in buffers and plain attributes


class EntryRead(BaseException):
    """Not an Exception, so that the model cannot swallow it."""

    def __init__(self, path: Path) -> None:
        self.path = path


def _unread(path: Path) -> Any:
    """Stands in for an entry such as a list of ids. If the model never looks, one graph serves all its values."""

    def report(*_: Any, **__: Any) -> Any:
        raise EntryRead(path)

    looks = "getattribute eq ne lt le gt ge hash bool len iter contains getitem str repr format int float index call"
    return type("Unread", (), {f"__{name}__": report for name in looks.split()})()


class StateRef(NamedTuple):
    """Where a module holds a parameter or buffer. A tied one has several."""

    table: dict[str, Any]  # the module's `_parameters` or `_buffers`
    attribute: str
    name: str  # the tensor's first name in the model


class FakeRun(TorchFunctionMode):
    def __init__(
        self,
        objective: Objective,
        calls: Sequence[ModelCall],
        device: torch.device,
        symbolic: Collection[tuple[int, int]] = (),
        hidden: Collection[Path] = (),
        blocks: Mapping[nn.Module, Hashable] = {},
        traced: Collection[nn.Module] = (),
        *,
        copy_arrays: bool,
        fold_masks: bool,
    ) -> None:
        super().__init__()
        self.objective, self.module, self.symbolic, self.hidden = objective, objective.module, symbolic, hidden
        self.batch, self.training = calls[0].batch, True
        self.fold_masks = fold_masks
        self.parameters = dict(self.module.named_parameters())
        self.originals: dict[str, torch.Tensor] = {**self.parameters, **dict(self.module.named_buffers())}
        self.tracer = tracer = Tracer(self.module, *calls[0], device)
        self.inputs: dict[Any, Node] = {}
        for name, tensor in self.originals.items():
            kind = Source.PARAMETER if name in self.parameters else Source.BUFFER
            dtype = objective.precision.dtype_of(tensor) if name in self.parameters else tensor.dtype
            self.inputs[name] = tracer.input(kind, name, tensor.shape, dtype)
        self.batches: dict[int, dict[Path, Node]] = {}  # the inputs for each, by its id
        for batch in {id(batch): batch for batch, _ in calls}.values():
            self.add_batch(batch)
        self.seed = tracer.input(Source.SCALAR, "seed", (), torch.float32)
        names = {id(tensor): name for name, tensor in self.originals.items()}
        self.state_refs = [
            StateRef(table, attribute, names[id(tensor)])
            for member in self.module.modules()
            for table in (member._parameters, member._buffers)
            for attribute, tensor in table.items()
            if tensor is not None
        ]
        self.stand_ins: dict[int, torch.Tensor] = {}  # by the id of the original
        self.stored: set[str] = set()  # the buffers that any call has changed
        self.checkpoints = CheckpointCalls(tracer, self.buffers)
        self.repeats = Repeats(tracer, self.apply, blocks, traced)
        roots = [root for root in (self.module, objective.loss) if isinstance(root, nn.Module)]
        self.in_training = {member: member.training for root in roots for member in root.modules()}
        self.start = PythonState.of_model(self.module, objective.loss, copy_arrays=copy_arrays)

    def add_batch(self, batch: FlatBatch) -> None:
        tracer, inputs, prefix = self.tracer, {}, "'" * len(self.batches)
        for index, (path, tensor) in enumerate(batch.tensors.items()):
            shape: list[Any] = list(tensor.shape)
            for dimension in (dimension for dimension in range(tensor.dim()) if (index, dimension) in self.symbolic):
                shape[dimension] = torch_private.new_size(tracer.shape_env, shape[dimension], f"{index}_{dimension}")
                tracer.step.sizes[index, dimension] = str(shape[dimension].node.expr)
            inputs[path] = tracer.input(Source.BATCH, f"{prefix}{index}", shape, tensor.dtype)
        self.batches[id(batch)] = inputs

    @contextmanager
    def modes(self) -> Iterator[None]:
        tracer, names = self.tracer, {member: name for name, member in self.module.named_modules()}

        def enter(member: nn.Module, _: Any) -> None:
            tracer.enter_module(names.get(member, tracer.modules[-1]))

        def leave(*_: Any) -> None:
            tracer.modules.pop()

        with ExitStack() as stack:
            stack.callback(self.start.restore)  # no fake tensor may stay behind
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())  # a refusal may end the call early
            stack.enter_context(self.start.arrays_locked())
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
            stack.enter_context(nn.modules.module.register_module_forward_hook(leave, always_call=True))
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            # As torch.compile does, because some checks of a distribution's arguments branch on values.
            stack.enter_context(patch.object(Distribution, "_validate_args", False))
            log = logging.getLogger(FakeTensor.__module__)  # it prints the traceback of each error that we explain
            stack.enter_context(patch.object(log, "disabled", True))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # for parts that the user compiled
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self.checkpoints.marked())
            if self.symbolic:
                stack.enter_context(sizes_as_numbers())
            for mode in (torch_private.tracing(), tracer, Functionalization(), patch.object(tracer, "recording", True)):
                stack.enter_context(mode)
            yield

    def begin(self, call: ModelCall) -> None:
        if call.training and not self.training:
            with self:  # each module gets its own mode back, parents first: a frozen one may stay in eval mode
                for member, mode in self.in_training.items():
                    if member.training != mode:
                        member.train(mode)
        self.batch, self.training = call
        torch.set_grad_enabled(call.training)
        self.place_stand_ins()
        if not call.training:
            with self:  # some modules merge or cache weights as they leave training
                self.objective.eval()

    def call(self, *, backward: bool = True) -> CallResults:
        with self.repeats.one_call():
            return self._call(backward)

    def _call(self, backward: bool) -> CallResults:
        outputs = self.forward()
        nodes = {name: self.node(output) for name, output in outputs.items()}
        if not self.training:  # what evaluation changes is dropped
            return CallResults(nodes, {}, {}, {})
        kept = {
            f"{prefix}.{name}".lstrip("."): self.node(item)
            for prefix, member in self.module.named_modules()
            for name, item in (vars(member) | member._buffers).items()
            if isinstance(item, FunctionalTensor)
        }
        stores = self.changed_buffers()
        self.refuse_counting_on_parameters()
        gradients = self.backward(outputs["loss"]) if backward else {}
        if self.changed_buffers() != stores:
            raise Uncapturable("changes a buffer during backward. Change it in the forward pass")
        return CallResults(nodes, gradients, stores, kept)

    def call_again(self, *, backward: bool) -> CallResults:
        if self.training:
            self.place_stand_ins()
        return self.call(backward=backward)

    def first_line(self, observe: Callable[[], Any]) -> str:
        """Makes the first call again, to find the user's line that changes what `observe` gives."""
        self.start.restore()
        self.begin(ModelCall(self.batch, self.training))
        return self.next_line(observe)

    def next_line(self, observe: Callable[[], Any]) -> str:
        self.repeats.stop()  # `observe` must not meet a placeholder

        def call() -> None:
            loss = self.forward()["loss"]
            if self.training:
                self.backward(loss)

        return user_code.changing_line(call, observe)

    def place_stand_ins(self) -> None:
        self.stand_ins = {id(tensor): self.stand_in(name, tensor) for name, tensor in self.originals.items()}
        for table, attribute, name in self.state_refs:
            table[attribute] = self.stand_ins[id(self.originals[name])]

    def forward(self) -> dict[str, torch.Tensor]:
        self.tracer.backward = False

        def fake(path: Path, leaf: Any) -> Any:
            if path in self.batch.tensors:
                return FunctionalTensor.to_functional(value(self.batches[id(self.batch)][path]))
            return _unread(path) if path in self.hidden else leaf

        with self:
            outputs = self.objective(rebuild(dict(self.batch.batch), fake))
        self.checkpoints.end_forward()
        return outputs

    def stand_in(self, name: str, original: torch.Tensor) -> torch.Tensor:
        tensor = FunctionalTensor.to_functional(value(self.inputs[name]))
        if name in self.parameters:
            if original._post_accumulate_grad_hooks:
                raise RefusedError(f"The model has a post-accumulate hook on {name}. Use Tensor.register_hook.")
            vars(tensor).update(vars(original), _is_param=True)
            tensor.requires_grad_(original.requires_grad)
            for hook in (original._backward_hooks or {}).values():
                tensor.register_hook(hook)
        return tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def swap(item: Any) -> Any:
            """A model may hold its parameters in a plain list or a closure too."""
            if type(item) in (list, tuple):
                return type(item)(map(swap, item))
            return self.checkpoints.outside(self.stand_ins.get(id(item), item))

        kwargs = {name: swap(item) for name, item in (kwargs or {}).items()}
        return self.repeats.call_function(function, swap(args), kwargs)

    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            if args[0].requires_grad or not any(args[0] is tensor for tensor in self.stand_ins.values()):
                raise Uncapturable("assigns to `.data`, which autograd cannot see. Use x + (y - x).detach()")
            return args[0].copy_(args[1].detach())
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise Uncapturable(ON_VALUE)
        refuse_higher_order(function)
        if function in RECURRENT and isinstance(args[3], bool):  # not the form for packed sequences
            return by_layers(function, *args, **kwargs)
        if function is functional.scaled_dot_product_attention and self.fold_masks:
            named: Any = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)) | kwargs
            lengths, mask = (named["query"].shape[-2], named["key"].shape[-2]), named.get("attn_mask")
            if mask is not None and is_causal_mask(self.tracer.step, self.node(mask), *lengths):
                return function(**named | {"attn_mask": None, "is_causal": True})
        return function(*with_numbers(function, args), **kwargs)

    def backward(self, loss: torch.Tensor) -> dict[str, Node]:
        if not loss.requires_grad:
            raise RefusedError("The loss depends on no trainable parameter, so there is nothing to train.")
        seed = FunctionalTensor.to_functional(value(self.seed))
        self.tracer.backward = True
        loss.backward(seed.to(loss.dtype))
        gradients = {name: self.stand_ins[id(parameter)].grad for name, parameter in self.parameters.items()}
        return {name: self.node(gradient) for name, gradient in gradients.items() if gradient is not None}

    def node(self, tensor: torch.Tensor) -> Node:
        return self.tracer.node(tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor)

    def changed_buffers(self) -> dict[str, Node]:
        """The new value of each buffer that was changed in place or assigned."""
        stores = {}
        for ref in self.state_refs:
            name, before, now = ref.name, self.inputs[ref.name], ref.table.get(ref.attribute)
            if now is not None and self.node(now) is before:
                continue
            if name in self.parameters:
                cause = f"{self.first_line(partial(self.held, ref))} changes the parameter {name} while it runs"
                if now is not None and _only_clamps(self.node(now), before):  # eager stages see whether it does
                    raise NoGraph(cause, "Use a buffer or a parametrization.")
                raise RefusedError(f"{cause}. Use a buffer or a parametrization.")
            if now is None or now.shape != value(before).shape or now.dtype != value(before).dtype:
                cause = f"{self.first_line(partial(self.held, ref))} changes the shape or type of the buffer {name}"
                raise NoGraph(cause, "Give it its final form at first.")
            stores[name] = self.node(now)
        self.stored.update(stores)
        return stores

    def refuse_counting_on_parameters(self) -> None:
        """Their stand-ins are new for each call, so no comparison of calls would show it."""
        for name, original in self.parameters.items():
            for key, item in vars(self.stand_ins[id(original)]).items():
                if type(item) in (int, float) and item != vars(original).get(key):
                    place = self.first_line(partial(self.attribute, original, key))
                    raise NoGraph(f"{place} carries state in {name}.{key}", "Keep it in a buffer (register_buffer).")

    def attribute(self, parameter: torch.Tensor, key: str) -> Any:
        return vars(self.stand_ins[id(parameter)]).get(key)

    def buffers(self) -> dict[str, Node | None]:
        return {ref.name: self.held(ref) for ref in self.state_refs if ref.name not in self.parameters}

    def has_changed_weights(self) -> bool:
        weights = (ref for ref in self.state_refs if ref.name in self.parameters)
        return any(self.held(ref) is not self.inputs[ref.name] for ref in weights)

    def held(self, ref: StateRef) -> Node | None:
        with DisableTorchFunction():
            tensor = ref.table.get(ref.attribute)
            return self.node(tensor) if isinstance(tensor, FunctionalTensor) else None

    def reuses_changing_value(self, results: Iterable[Node], earlier: set[Node], training: bool) -> bool:
        """Whether a call reads what an `earlier` one worked out from random numbers or from inputs that change."""
        trained = [name for name, parameter in self.parameters.items() if training and parameter.requires_grad]
        changing = {self.inputs[name] for name in (*self.stored, *trained)}
        changing.update(*(inputs.values() for inputs in self.batches.values()))
        own = [node for node in ancestors(results) if node not in earlier]
        reused = [item for node in own for item in node.all_input_nodes if item in earlier and not source(item)]
        # A view of a parameter or buffer follows it as it changes.
        reused = [item for item in reused if source(storage_owner(item)) not in (Source.PARAMETER, Source.BUFFER)]
        read = ancestors(reused, lambda node, _: not reads_only_shape(node))
        return any(node in changing or is_random(node) for node in read)

    def add_stores(self, stores: dict[str, Node], gradients: dict[str, Node], changing: Collection[str]) -> None:
        step, stores = self.tracer.step, dict(stores)
        for name, new in stores.items():
            if source(new):  # another buffer, which may be stored first
                stores[name] = step.append(Origin(0, "", backward=False), aten.clone.default, new)
        for name in dict.fromkeys([*stores, *changing]):
            buffer = self.inputs[name]
            # Later microbatches change the buffer while this one's backward pass still needs it.
            if buffer.users:
                with step.before(min(buffer.users)):
                    copy = step.add(aten.clone.default, buffer)
                buffer.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
                stores.setdefault(name, copy)  # even if only read here, it is not the same all through the step
            if name in stores:
                step.append(origin(stores[name]), aten.copy_.default, buffer, stores[name])
        for name, gradient in gradients.items():
            parameter = value(self.inputs[name])
            total = step.input(Source.GRADIENT, name, step.empty(parameter.shape, gradient_dtype(parameter.dtype)))
            step.append(Origin(None, name.rpartition(".")[0], backward=True), aten.add_.Tensor, total, gradient)


def _only_clamps(node: Node, source: Node) -> bool:
    """Whether `node` is `source` with nothing done to it but clamping."""
    names = set()
    while node is not source and len(node.all_input_nodes) == 1:
        names.add(getattr(node.target, "__name__", "").partition(".")[0])
        node = node.all_input_nodes[0]
    rest = names - {"alias", "detach"}
    return node is source and bool(rest) and rest <= {"clamp", "clamp_min", "clamp_max"}
