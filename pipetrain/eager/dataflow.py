"""Records which op made each tensor of an eager call from which others, with shapes and almost no values.

Every stage makes the same record, since it follows from the ops and their shapes alone. Its nodes hold no tensor of
the model's, which would then cross the cuts, but only copies of the scalars that may be counts.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from pipetrain.eager.nodes import (
    ACTIVATIONS,
    BATCH,
    PARTS,
    PICKED,
    RANDOM,
    SUMS,
    TRAINED,
    UNKNOWN,
    VIEWS,
    WEIGHTS,
    Node,
)
from pipetrain.eager.ops import Function, OpMode, name_of, tensors_in, uncompiled
from pipetrain.eager.picks import PICKS, follow_pick
from pipetrain.utils import torch_private, user_code

_PLAIN = frozenset((int, float, bool, str, type(None), type(...), torch.dtype))
_SYNONYMS = {
    "alias": "to type type_as float double half bfloat16 long int bool cpu cuda contiguous clone to_copy positive",
    "view": "reshape reshape_as view_as flatten unflatten ravel squeeze unsqueeze unsafe_view",
    "expand": "expand_as broadcast_to",
    "detach": "data",
    "add": "radd iadd",
    "sub": "subtract isub",
    "mul": "multiply rmul imul",
    "div": "divide true_divide truediv itruediv idiv",
    "rdiv": "rtruediv",
    "neg": "negative",
    "clamp": "clip clamp_min",
    "cat": "concat concatenate hstack",
    "dot": "inner vdot",
    "nll_loss": "nll_loss_forward nll_loss2d_forward",
}
_NAMES = {other: name for name, others in _SYNONYMS.items() for other in others.split()}
_READS = frozenset(("item", "tolist", "numpy", "__array__", "__int__", "__float__", "__index__"))
_DRAWS = ("rand", "bernoulli", "multinomial", "normal", "uniform", "poisson", "exponential")
_SPECIAL = frozenset((*PICKS, *PARTS, "detach", "tensor", "as_tensor", "div"))
_METADATA = frozenset((torch.Size, torch.dtype, torch.device, bool))
_NO_NAMES: Mapping[str, Any] = {}
_SCRIPTS = (torch.ScriptFunction, torch.ScriptMethod)  # type: ignore[attr-defined]
_REDUCTIONS = ("none", "mean", "sum")  # as ATen numbers them


class _Op:
    """What a function's name tells."""

    def __init__(self, function: Function) -> None:
        own = name_of(function).partition(".")[0]
        self.kernel = function if hasattr(function, "overloadpacket") else None  # if it is one of ATen's
        self.name = name = _NAMES.get(own.strip("_"), own.strip("_"))
        self.writes = own in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
        self.writes |= own.endswith("_") and not own.endswith("__")
        self.reads = own in _READS
        self.reads_first = name in ("alias", "view", "expand")  # as in `mask.to(logits)`
        self.reads_shape = name.startswith("new_") or name.endswith("_like")
        self.flags = BATCH | RANDOM if name.startswith(_DRAWS) else 0
        self.is_loss = "loss" in name or "entropy" in name or name == "nanmean"
        # Most ops only pass on what their inputs follow from, and no rule asks for their other arguments.
        is_special = self.writes or self.reads_shape or self.is_loss or self.flags or name in _SPECIAL
        self.is_plain = not is_special


_op_of = functools.lru_cache(maxsize=4096)(_Op)


class Dataflow(TorchFunctionMode):
    """Enter it with `watching`. `batch` has the microbatch's tensors."""

    holds_products = False

    def __init__(self, batch: Iterable[Tensor], *, training: bool) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._latest: dict[int, Node] = {}  # by the tensor's id, which a later tensor may get again
        self._outer: dict[int, Node] = {}  # the same from before the whole call that is running
        self._sees_no_grad = training  # an evaluation has no gradients anywhere
        self._is_paused = self._is_inside = False
        self._has_read = False  # so that a number in Python may be a count
        for place, tensor in enumerate(batch):
            self._source(tensor, "batch", BATCH).args = (place,)

    def node_of(self, tensor: Tensor) -> Node:
        node = self._latest.get(id(tensor)) or self._outer.get(id(tensor))
        return node if node is not None and node.tensor() is tensor else self._source(tensor, "given", 0)

    def hold(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Is told of each loss function, and of each product if it `holds_products`. It may add to `node.held`."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        handle = functools.partial(self._whole_call, threading.get_ident())
        with uncompiled(), self, torch_private.whole_calls_sent_to(handle):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs) if kwargs else function(*args)
        if type(result) in _METADATA or self._is_paused or (OpMode.is_inside and not self._is_inside):
            return result
        op = _op_of(function)
        if isinstance(result, Tensor):
            if not (op.is_plain and self._record_plain(op, args, kwargs, result)):
                self._record(op, args, kwargs, (result,))
        elif op.reads:
            self._read(args[0], result)
        elif op.writes and args and isinstance(args[0], Tensor):
            self._record(op, args, kwargs, args[:1])
        elif isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
            self._record(op, args, kwargs, tensors_in(result))
        return result

    def _record_plain(self, op: _Op, args: Any, kwargs: Any, result: Tensor) -> bool:
        """The short way of `_record`, if it serves. It runs for nearly every op on every stage, so it calls little."""
        if args and result is args[0]:
            return True
        with torch_private.DisableTorchFunction():
            shape, dtype = result.shape, result.dtype
        if shape.numel() == 1 or ((self.holds_products or self._has_read) and op.name == "mul"):
            return False
        latest, inputs, flags = self._latest, [], 0
        for item in (*args, *kwargs.values()) if kwargs else args:
            if type(item) in _PLAIN:
                continue
            for tensor in (item,) if isinstance(item, Tensor) else tensors_in((item,)):
                if (node := latest.get(id(tensor))) is None or node.tensor() is not tensor:
                    node = self.node_of(tensor)
                inputs.append(node)
                flags |= node.flags
            if op.reads_first:
                break
        if flags & PICKED:
            return False
        if not (dtype.is_floating_point or dtype.is_complex):
            flags &= ~(WEIGHTS | TRAINED)
        elif self._sees_no_grad and not (torch.is_grad_enabled() or self._is_inside):
            flags &= ~TRAINED
        latest[id(result)] = node = Node(op.name, (), _NO_NAMES, inputs, shape, dtype, flags)
        node.index, node.tensor = len(self.nodes), weakref.ref(result)
        self.nodes.append(node)
        return True

    def _add(self, node: Node, tensor: Tensor | None = None) -> Node:
        node.index = len(self.nodes)
        self.nodes.append(node)
        if tensor is not None:
            node.tensor, self._latest[id(tensor)] = weakref.ref(tensor), node
        return node

    def _source(self, tensor: Tensor, name: str, flags: int) -> Node:
        with torch_private.DisableTorchFunction():
            node = Node(name, (), {}, [], tensor.shape, tensor.dtype, flags)
            if isinstance(tensor, nn.Parameter):
                node.flags = WEIGHTS | ACTIVATIONS | TRAINED * tensor.requires_grad
            elif tensor.numel() == 1:
                node.held = {"value": tensor} if flags or not self._is_inside else {}
            elif not flags:
                node.flags = UNKNOWN
        return self._add(node, tensor)

    def _described(self, items: Iterable[Any], inputs: list[Node]) -> list[Any]:
        """Arguments with nodes for their tensors, and without any object that may hold one."""
        described = []
        for item in items:
            if type(item) in _PLAIN:
                pass
            elif isinstance(item, Tensor):
                inputs.append(item := self.node_of(item))
            elif isinstance(item, tuple):
                item = tuple(self._described(item, inputs))
            elif isinstance(item, list):
                item = self._described(item, inputs)
            elif type(item) is slice:
                item = slice(*self._described((item.start, item.stop, item.step), inputs))
            else:
                item = item.item() if isinstance(item, numpy.generic) else None
            described.append(item)
        return described

    def _record(self, op: _Op, args: Any, kwargs: Any, results: Sequence[Tensor]) -> None:
        if args and results[0] is args[0] and not op.writes:
            return
        inputs: list[Node] = []
        described = self._described(args, inputs)
        named = dict(zip(kwargs, self._described(kwargs.values(), inputs))) if kwargs else {}
        if op.reads_first:
            del inputs[1:]
        flags = op.flags
        for node in inputs:
            flags |= node.flags
        if self._sees_no_grad and not (torch.is_grad_enabled() or self._is_inside):
            flags &= ~TRAINED
        for output, result in enumerate(results):
            with torch_private.DisableTorchFunction():
                shape, dtype = result.shape, result.dtype
            node = self._add(Node(op.name, described, named, inputs, shape, dtype, flags), result)
            node.output = output
            if not (dtype.is_floating_point or dtype.is_complex):
                node.flags &= ~(WEIGHTS | TRAINED)
            self._refine(op, node, args, kwargs or {})
            if shape.numel() == 1:
                self._note_scalar(node, result)
            elif self._has_read and op.name in ("mul", "div") and len(inputs) == 1:
                _note_place(node)

    def _refine(self, op: _Op, node: Node, args: Any, kwargs: Any) -> None:
        if op.reads_shape:
            node.inputs, node.flags = [], op.flags | (0 if node.is_single else node.flags & (BATCH | PICKED))
        elif op.name == "detach":
            node.flags &= ~TRAINED
        elif op.name in ("tensor", "as_tensor") and not (node.inputs or node.is_single):
            node.flags = UNKNOWN
        if op.writes and node.inputs:
            node.writes = True
            if not self._is_inside:
                _write_through(node)
        if (node.flags & PICKED or op.name in PICKS) and (size := follow_pick(node)):
            self._add(size)
            self._has_read = True
        if op.is_loss and op.kernel:
            kwargs = _by_name(op.kernel, args, kwargs)
            node.kwargs = dict(zip(kwargs, self._described(kwargs.values(), [])))
        if (op.is_loss or (self.holds_products and op.name == "mul")) and not node.output:
            self.hold(node, args, kwargs)

    def _note_scalar(self, node: Node, result: Tensor) -> None:
        if node.name == "matmul" and all(len(at.shape) == 1 for at in node.inputs):
            node.name = "dot"
        if node.flags & WEIGHTS:
            _note_place(node)
        is_derived = not node.inputs or any("value" in at.held for at in node.inputs)
        is_derived |= node.name == "unbind"  # Python's `sum` adds up the rows of a tensor
        if (node.name in (*SUMS, "mean") or (is_derived and not node.flags & TRAINED)) and node.dtype != torch.bool:
            node.held = {**node.held, "value": result.detach().clone()}  # the model may go on in place

    def _read(self, tensor: Tensor, result: Any) -> None:
        """Python may divide by a count that it has read, or by the sum of a mask or of lengths."""
        source = self.node_of(tensor)
        if source.is_single or not source.flags & WEIGHTS:
            total = numpy.sum(result).item() if isinstance(result, list | numpy.ndarray) else result
            if isinstance(total, int | float):
                read = self._add(Node("read", (source, total), {}, [source], torch.Size(), torch.float64, source.flags))
                read.line, self._has_read = user_code.current_line(), True

    def _whole_call(self, thread: int, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Only the stage that runs it sees inside. If it gives a scalar, all stages get that record from the log."""
        if OpMode.is_inside or self._is_inside or self._is_paused or threading.get_ident() != thread:
            return function(*args, **kwargs)
        inputs, start = [self.node_of(tensor) for tensor in tensors_in((args, kwargs))], len(self.nodes)
        is_script = isinstance(next(iter(getattr(function, "args", ())), None), _SCRIPTS)
        self._outer, self._latest = self._latest, {}
        self._is_inside, self._is_paused = True, name == "vmap"
        try:
            with _ShowingKernels() if is_script else nullcontext():
                results = tensors_in((result := function(*args, **kwargs),))
            inner = [self._latest.get(id(tensor)) for tensor in results]
        finally:
            self._latest, self._outer, self._is_inside, self._is_paused = self._outer, {}, False, False
            inside, self.nodes[start:] = self.nodes[start:], []
        with torch_private.DisableTorchFunction():
            forms = [(tensor.shape, tensor.dtype) for tensor in results]
        made: list[int | None] = [
            node.index if node and node.tensor() is at else None for node, at in zip(inner, results)
        ]
        if any(shape.numel() == 1 for shape, _ in forms):
            rows, made = _logged(lambda: [[node.to_log() for node in inside], made])
            for row in rows:
                self._add(Node.from_log(row, self.nodes))
        else:
            made = [None] * len(results)
        for tensor, (shape, dtype), index in zip(results, forms, made):
            own = inputs if index is None else [self.nodes[index]]
            is_alias = index is not None or (name == "Variable" and len(inputs) == 1)
            flags = functools.reduce(operator.or_, (node.flags for node in (*own, *inputs)), 0) & ~PICKED
            flags &= ~0 if dtype.is_floating_point or dtype.is_complex else ~(WEIGHTS | TRAINED)
            self._add(Node("alias" if is_alias else "custom", own, {}, own, shape, dtype, flags), tensor)
        return result


class _ShowingKernels(torch_private.TorchDispatchMode):
    """TorchScript's ops pass through Python again, and so through the torch function modes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def _note_place(node: Node) -> None:
    node.line = user_code.current_line()
    node.constants = user_code.current_constants() if node.name == "mul" else ()


def _logged(make: Callable[[], Any]) -> Any:
    """An op of our own. A stage that replays it gets what `make` gave on the stage that ran it."""
    return handle_torch_function(_logged, (), make) if has_torch_function_unary(make) else make()


def _by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of one of ATen's losses, as `torch.nn.functional` passes them."""
    declared = torch_private.schema_of(op).arguments
    named = (
        {at.name: at.default_value for at in declared} | dict(zip((at.name for at in declared), args)) | dict(kwargs)
    )
    return named | ({"reduction": _REDUCTIONS[named["reduction"]]} if "reduction" in named else {})


def _write_through(node: Node) -> None:
    """What is written to a view reaches its base too."""
    view = node.inputs[0]
    while view.inputs and (view.name in VIEWS or view.writes):
        view, is_base = view.inputs[0], not view.writes
        if is_base:
            view.inputs, view.flags = [*view.inputs, node], view.flags | (node.flags & ~PICKED)
