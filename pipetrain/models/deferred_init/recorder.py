"""Running a builder without computing its weights.

The builder gets ordinary CPU tensors, so `.data`, tying, deep copies and device checks all behave as usual. An op
that is random, or large, or reads the result of such an op is put on the tape instead of being run, and its result
is *pending*: its memory is reserved but never touched. Whatever asks for a pending value gets it by replay.
"""

import ctypes
import gc
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from pipetrain.models.deferred_init.op_effects import (
    fills_storage,
    generator_of,
    is_plain,
    meta_result,
    tensors_in,
    written_tensors,
)
from pipetrain.models.deferred_init.rng import Draws
from pipetrain.models.deferred_init.tape import DeferredStorage, Step, View, contents, evaluate
from pipetrain.models.weights import Stored
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.torch_private import (
    DisableTorchFunction,
    TorchDispatchMode,
    tree_leaves,
    tree_map_only,
    trunc_normal_kernel,
)

SMALL_BYTES = 1 << 16  # results up to this size are computed at once unless they are random

aten = torch.ops.aten
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
OVERWRITES = {aten.uniform_, aten.normal_, aten.fill_, aten.zero_, aten.copy_}
RESIZES = {aten.resize_, aten.resize_as_}
# These reach a tensor's memory without passing through the dispatcher.
RAW_ACCESS = {
    *("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "tensor_split"),
    *("item", "__float__", "__int__", "__index__", "__complex__", "apply_", "map_", "map2_"),
    *("data_ptr", "storage", "untyped_storage", "share_memory_"),
}


class CannotDefer(BaseException):
    """Says what the builder did. Not an `Exception`, so that the builder's own handlers let it through."""


class InitRecorder:
    def __init__(self) -> None:
        self.pending: WeakKeyDictionary[UntypedStorage, DeferredStorage] = WeakKeyDictionary()
        self.fingerprints: dict[DeferredStorage, bytes] = {}  # pending memory changes only by a write that went unseen
        self.accounted: WeakSet[UntypedStorage] = WeakSet()  # real memory that is cheap, or is in `outside_bytes`
        self.outside_bytes = 0  # of values that the builder loaded or computed for real, which every rank then holds
        self.written_unseen = False
        self.paused = False
        self.indices = count()
        self.draws = Draws()

    @contextmanager
    def recording(self) -> Iterator[None]:
        trunc_normal = patch.object(torch.nn.init, trunc_normal_kernel.__name__, self._trunc_normal)
        with trunc_normal, _Ops(self), _RawAccess(self):
            yield

    def lazy(self, stored: Stored) -> Tensor:
        """A pending tensor that is read when its value is needed."""
        with self.pause():
            return self._reserve(stored.outline(), Step(next(self.indices), stored.read, (), {}, [], stored=stored))

    def view(self, tensor: Tensor) -> View | None:
        """How to replay the tensor as it is now; None if it is real."""
        block = self.pending.get(tensor.untyped_storage())
        if block is None:
            return None
        if tensor.is_conj() or tensor.is_neg():
            raise CannotDefer("it conjugates a tensor lazily")
        self.written_unseen |= _fingerprint(tensor.untyped_storage()) != self.fingerprints[block]
        return View.of(tensor, block)

    def count_outside(self, tensor: Tensor) -> None:
        """Add the tensor to `outside_bytes`, once, unless it is pending or cheap."""
        storage = tensor.untyped_storage()
        if storage not in self.pending and storage not in self.accounted:
            self.accounted.add(storage)
            self.outside_bytes += tensor.nbytes

    def make_real(self, storage: UntypedStorage) -> None:
        if block := self.pending.pop(storage, None):
            self.written_unseen |= _fingerprint(storage) != self.fingerprints[block]
            self.accounted.discard(storage)
            storage.copy_(contents(block))

    def finish(self) -> dict[DeferredStorage, UntypedStorage]:
        """Fill and return whatever is still in use: plain attributes, closures, caches."""
        if self.pending:
            gc.collect()
        in_use = {block: storage for storage, block in self.pending.items()}
        for storage in in_use.values():
            self.make_real(storage)
        return in_use

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            with DisableTorchFunction():
                yield
        finally:
            self.paused = before

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        device = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        if device.type == "meta":
            return op(*args, **kwargs)
        if op.overloadpacket.__name__.endswith("_like") and args[0].is_meta:  # only its layout is used
            args = (self._reserve(args[0], None), *args[1:])
            inputs = tensors_in((args, kwargs))
        if device.type != "cpu" or kwargs.get("layout") not in (None, torch.strided) or not all(map(is_plain, inputs)):
            raise CannotDefer(f"it runs {op} on something other than dense CPU tensors")
        if op.is_view or (torch.Tag.inplace_view in op.tags and op.overloadpacket not in RESIZES):
            return self._run_view(op, args, kwargs)

        written = written_tensors(op, args, kwargs)
        random = torch.Tag.nondeterministic_seeded in op.tags
        if op.overloadpacket in UNINITIALISED:
            result = meta_result(op, args, kwargs)
            if result is not None and result.nbytes > SMALL_BYTES:
                return self._reserve(result, None)
            return self._mark_cheap(op(*args, **kwargs).zero_())
        overwrites = op.overloadpacket in OVERWRITES
        for tensor in inputs[1:] if overwrites else inputs:
            self.count_outside(tensor)
        if overwrites and len(inputs) == 1:
            result = args[0]
        elif (
            op.namespace != "aten" or op.overloadpacket in RESIZES or (result := meta_result(op, args, kwargs)) is None
        ):
            return self._run_now(op, args, kwargs, written, random)
        made = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        large = any(tensor.nbytes > SMALL_BYTES for tensor in made)
        if not (random or large or any(map(self.view, inputs))):
            return self._mark_cheap(op(*args, **kwargs))
        step = self._record(op, args, kwargs, written, overwrites=overwrites, random=random)
        result = tree_map_only(Tensor, lambda tensor: self._reserve(tensor, step) if tensor.is_meta else tensor, result)
        given = set(map(id, inputs))
        step.outputs = [None if id(tensor) in given else self.view(tensor) for tensor in tree_leaves(result)]
        return result

    def _run_view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op.is_view and self.view(args[0]) and not all(map(self.view, tensors_in(result))):
            raise CannotDefer(f"it copies a tensor through {op}")
        return result

    def _run_now(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor], random: bool
    ) -> Any:
        """For an op whose result cannot be described without its inputs' values."""
        for tensor in written:
            self.make_real(tensor.untyped_storage())
        if random:
            self.draws.catch_up(generator_of(args, kwargs))
        args, kwargs = tree_map_only(Tensor, lambda x: evaluate(view) if (view := self.view(x)) else x, (args, kwargs))
        return op(*args, **kwargs)

    def _record(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        written: list[Tensor],
        *,
        overwrites: bool,
        random: bool,
    ) -> Step:
        replaced = overwrites and fills_storage(written[0])
        blocks = [self._make_pending(tensor, keep_value=not replaced) for tensor in written]
        read = tensors_in((args, kwargs))[1 if replaced else 0 :]
        needs = [view.block.writer for view in map(self.view, read) if view and view.block.writer]
        # Real inputs are copied, as the builder may change them later. Replay draws from the default generator.
        saved = tree_map_only(Tensor, lambda x: self.view(x) or x.detach().clone(), (args, kwargs))
        saved_args, saved_kwargs = tree_map_only(torch.Generator, lambda _: None, saved)
        step = Step(next(self.indices), function, saved_args, saved_kwargs, needs)
        for block in blocks:
            block.writer = step
        if random:
            self.draws.add(step, generator_of(args, kwargs))
        return step

    def _make_pending(self, tensor: Tensor, keep_value: bool) -> DeferredStorage:
        storage = tensor.untyped_storage()
        if storage not in self.pending:
            if not storage.resizable():
                raise CannotDefer("it initialises memory that it also uses directly, through NumPy or a file")
            block = self._track(storage, None)
            if keep_value:
                whole = View(block, torch.uint8, (block.nbytes,), (1,), 0)
                block.writer = Step(next(self.indices), Tensor.copy_, (whole, whole.on(storage).clone()), {}, [])
        return self.pending[storage]

    def _reserve(self, like: Tensor, writer: Step | None) -> Tensor:
        """A pending tensor laid out like a meta one."""
        storage = _untouched_memory(like.untyped_storage().nbytes())
        view = View.of(like, self._track(storage, writer))
        if writer:
            writer.outputs.append(view)
        return view.on(storage)

    def _track(self, storage: UntypedStorage, writer: Step | None) -> DeferredStorage:
        block = self.pending[storage] = DeferredStorage(storage.nbytes(), writer)
        self.fingerprints[block] = _fingerprint(storage)
        return block

    def _mark_cheap(self, result: Any) -> Any:
        self.accounted.update(tensor.untyped_storage() for tensor in tensors_in(result) if is_plain(tensor))
        return result

    def _trunc_normal(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Recorded as one step: it samples by rejection, so following its ops would mean computing every weight."""
        if self.paused or not is_plain(tensor):
            return trunc_normal_kernel(tensor, *args, **kwargs)
        with self.pause():
            self._record(trunc_normal_kernel, (tensor, *args), kwargs, [tensor], overwrites=True, random=True)
        return tensor


class _Ops(TorchDispatchMode):
    def __init__(self, recorder: InitRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.recorder.paused:
            return func(*args, **(kwargs or {}))
        with self.recorder.pause():
            return self.recorder.dispatch(func, args, kwargs or {})


class _RawAccess(TorchFunctionMode):
    def __init__(self, recorder: InitRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.recorder.paused:
            with self.recorder.pause():
                if getattr(func, "__name__", "") in RAW_ACCESS:
                    exposed = tensors_in(args)
                else:  # single values in a list, as in `torch.tensor([a, b])`, are read directly too
                    lists = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, list | tuple)]
                    exposed = [tensor for tensor in tensors_in(lists) if tensor.numel() == 1]
                for tensor in filter(is_plain, exposed):
                    self.recorder.make_real(tensor.untyped_storage())
        return func(*args, **(kwargs or {}))


def _untouched_memory(nbytes: int) -> UntypedStorage:
    if nbytes <= SMALL_BYTES:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
    # Straight from the kernel: the allocator would keep these addresses and spread later tensors over them.
    try:
        addresses = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise RefusedError(
            f"No addresses were left for a tensor of {nbytes >> 20} MB. Building a model takes address space, though "
            "not memory, for all its weights: check its sizes, `ulimit -v` and vm.overcommit_memory."
        ) from error
    return torch.frombuffer(addresses, dtype=torch.uint8).untyped_storage()


def _fingerprint(storage: UntypedStorage) -> bytes:
    """A few bytes from the start, the middle and the end."""
    size = min(storage.nbytes(), 64)
    room = storage.nbytes() - size
    return b"".join(ctypes.string_at(storage.data_ptr() + start, size) for start in (0, room // 2, room))
