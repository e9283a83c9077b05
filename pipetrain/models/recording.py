"""Running a builder without computing its weights.

The builder gets ordinary CPU tensors, so `.data`, tying, deep copies and device checks all behave as usual. An op
that is random, or large, or reads the result of such an op is put on the tape instead of being run, and its result
is *pending*: its memory is reserved but never touched. Whatever asks for a pending value gets it by replay.
"""

import ctypes
import gc
import hashlib
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from pipetrain.errors import RefusedError
from pipetrain.models.tape import Block, Step, View, contents, evaluate, state_at
from pipetrain.torch_private import (
    DisableTorchFunction,
    TorchDispatchMode,
    schema_of,
    tree_leaves,
    tree_map_only,
    trunc_normal_kernel,
)

SMALL_BYTES = 1 << 16  # results up to this size are computed at once unless they are random
MARK_SEED = 0x5EED << 40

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


class Recorder:
    def __init__(self) -> None:
        self.pending: WeakKeyDictionary[UntypedStorage, Block] = WeakKeyDictionary()
        self.samples: dict[Block, bytes] = {}  # of pending memory, which changes only by a write that went unseen
        self.own: WeakSet[UntypedStorage] = WeakSet()  # real memory that is cheap, or is in `outside_bytes` already
        self.outside_bytes = 0  # of values that the builder loaded or computed for real, which every rank then holds
        self.written_unseen = False
        self.paused = False
        self.indices = count()
        self.marks: dict[bytes, Step] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            patch.object(torch.nn.init, trunc_normal_kernel.__name__, self._trunc_normal),
            _Ops(self),
            _RawAccess(self),
        ):
            yield

    def lazy(self, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Tensor:
        """A pending tensor whose value is `read()`."""
        with self.pause():
            return self._reserve(torch.empty(shape, dtype=dtype, device="meta"), self._step(read, (), {}, []))

    def view(self, tensor: Tensor) -> View | None:
        """How to replay the tensor as it is now; None if it is real."""
        block = self.pending.get(tensor.untyped_storage())
        if block is None:
            return None
        if tensor.is_conj() or tensor.is_neg():
            raise CannotDefer("it conjugates a tensor lazily")
        self.written_unseen |= _sample(tensor.untyped_storage()) != self.samples[block]
        return View.of(tensor, block)

    def count_outside(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self.pending and storage not in self.own:
            self.own.add(storage)
            self.outside_bytes += tensor.nbytes

    def make_real(self, storage: UntypedStorage) -> None:
        if block := self.pending.pop(storage, None):
            self.written_unseen |= _sample(storage) != self.samples[block]
            self.own.discard(storage)
            storage.copy_(contents(block))

    def finish(self) -> None:
        """Fill whatever is still in use: plain attributes, closures, caches."""
        if self.pending:
            gc.collect()
        for storage in list(self.pending):
            self.make_real(storage)

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            with DisableTorchFunction():
                yield
        finally:
            self.paused = before

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = _tensors((args, kwargs))
        device = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        if device.type == "meta":
            return op(*args, **kwargs)
        if op.overloadpacket.__name__.endswith("_like") and args[0].is_meta:  # only its layout is used
            args = (self._reserve(args[0], None), *args[1:])
            inputs = _tensors((args, kwargs))
        if device.type != "cpu" or kwargs.get("layout") not in (None, torch.strided) or not all(map(_plain, inputs)):
            raise CannotDefer(f"it runs {op} on something other than dense CPU tensors")
        if op.is_view or (torch.Tag.inplace_view in op.tags and op.overloadpacket not in RESIZES):
            return self._run_view(op, args, kwargs)

        written = _written(op, args, kwargs)
        random = torch.Tag.nondeterministic_seeded in op.tags
        if op.overloadpacket in UNINITIALISED:
            result = _infer(op, args, kwargs)
            if result is not None and result.nbytes > SMALL_BYTES:
                return self._reserve(result, None)
            return self._keep(op(*args, **kwargs).zero_())
        overwrites = op.overloadpacket in OVERWRITES
        for tensor in inputs[1:] if overwrites else inputs:
            self.count_outside(tensor)
        if overwrites and len(inputs) == 1:
            result = args[0]
        elif op.namespace != "aten" or op.overloadpacket in RESIZES or (result := _infer(op, args, kwargs)) is None:
            return self._run_now(op, args, kwargs, written, random)
        made = [tensor for tensor in _tensors(result) if tensor.is_meta]
        large = any(tensor.nbytes > SMALL_BYTES for tensor in made)
        if not (random or large or any(map(self.view, inputs))):
            return self._keep(op(*args, **kwargs))
        step = self._record(op, args, kwargs, written, overwrites=overwrites, random=random)
        result = tree_map_only(Tensor, lambda tensor: self._reserve(tensor, step) if tensor.is_meta else tensor, result)
        fresh = [
            leaf if isinstance(leaf, Tensor) and not _among(leaf, inputs) else None for leaf in tree_leaves(result)
        ]
        step.outputs = [None if tensor is None else self.view(tensor) for tensor in fresh]
        return result

    def _run_view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op.is_view and self.view(args[0]) and not all(map(self.view, _tensors(result))):
            raise CannotDefer(f"it copies a tensor through {op}")
        return result

    def _run_now(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor], random: bool
    ) -> Any:
        """For an op whose result cannot be described without its inputs' values."""
        for tensor in written:
            self.make_real(tensor.untyped_storage())
        if random:
            generator = _generator(args, kwargs)
            generator.set_state(state_at(self._source(generator)))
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
        replaced = overwrites and _fills_storage(written[0])
        blocks = [self._make_pending(tensor, keep_value=not replaced) for tensor in written]
        read = _tensors((args, kwargs))[1 if replaced else 0 :]
        needs = [view.block.writer for view in map(self.view, read) if view and view.block.writer]
        # Real inputs are copied, as the builder may change them later. Replay draws from the default generator.
        saved = tree_map_only(Tensor, lambda x: self.view(x) or x.detach().clone(), (args, kwargs))
        saved_args, saved_kwargs = tree_map_only(torch.Generator, lambda _: None, saved)
        step = self._step(function, saved_args, saved_kwargs, needs)
        for block in blocks:
            block.writer = step
        if random:
            self._chain(step, _generator(args, kwargs))
        return step

    def _step(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], needs: list[Step]
    ) -> Step:
        return Step(next(self.indices), function, args, kwargs, needs)

    def _make_pending(self, tensor: Tensor, keep_value: bool) -> Block:
        storage = tensor.untyped_storage()
        if storage not in self.pending:
            if not storage.resizable():
                raise CannotDefer("it initialises memory that it also uses directly, through NumPy or a file")
            block = self._track(storage, None)
            if keep_value:
                whole = View(block, torch.uint8, (block.nbytes,), (1,), 0)
                block.writer = self._step(Tensor.copy_, (whole, whole.on(storage).clone()), {}, [])
        return self.pending[storage]

    def _reserve(self, like: Tensor, writer: Step | None) -> Tensor:
        """A pending tensor laid out like a meta one."""
        storage = _untouched_memory(like.untyped_storage().nbytes())
        view = View.of(like, self._track(storage, writer))
        if writer:
            writer.outputs.append(view)
        return view.on(storage)

    def _track(self, storage: UntypedStorage, writer: Step | None) -> Block:
        block = self.pending[storage] = Block(storage.nbytes(), writer)
        self.samples[block] = _sample(storage)
        return block

    def _keep(self, result: Any) -> Any:
        self.own.update(tensor.untyped_storage() for tensor in _tensors(result) if _plain(tensor))
        return result

    def _source(self, generator: torch.Generator) -> Step | Tensor:
        state = generator.get_state()
        return self.marks.get(_digest(state), state)

    def _chain(self, step: Step, generator: torch.Generator) -> None:
        """Leave the generator in a state that stands for "after `step`".

        The builder may then reseed it, or save and restore its state, and the next draw still knows where it starts.
        """
        step.draws_from = self._source(generator)
        mark = torch.Generator().manual_seed(MARK_SEED + step.index).get_state()
        mark[:8] = generator.get_state()[:8]  # what `initial_seed` reports
        generator.set_state(mark)
        self.marks[_digest(generator.get_state())] = step

    def _trunc_normal(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Recorded as one step: it samples by rejection, so following its ops would mean computing every weight."""
        if self.paused or not _plain(tensor):
            return trunc_normal_kernel(tensor, *args, **kwargs)
        with self.pause():
            self._record(trunc_normal_kernel, (tensor, *args), kwargs, [tensor], overwrites=True, random=True)
        return tensor


class _Ops(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.recorder.paused:
            return func(*args, **(kwargs or {}))
        with self.recorder.pause():
            return self.recorder.dispatch(func, args, kwargs or {})


class _RawAccess(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.recorder.paused:
            with self.recorder.pause():
                if getattr(func, "__name__", "") in RAW_ACCESS:
                    exposed = _tensors(args)
                else:  # single values in a list, as in `torch.tensor([a, b])`, are read directly too
                    lists = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, list | tuple)]
                    exposed = [tensor for tensor in _tensors(lists) if tensor.numel() == 1]
                for tensor in filter(_plain, exposed):
                    self.recorder.make_real(tensor.untyped_storage())
        return func(*args, **(kwargs or {}))


def _infer(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's result with meta tensors for the new ones; None if that takes the inputs' values."""
    twins: list[tuple[Tensor, Tensor]] = []

    def twin(tensor: Tensor) -> Tensor:
        twins.append((torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"), tensor))
        return twins[-1][0]

    meta_args, meta_kwargs = tree_map_only(Tensor, twin, (args, kwargs))
    if any(argument.name == "device" for argument in schema_of(op).arguments):
        meta_kwargs["device"] = torch.device("meta")
    try:
        result = op(*meta_args, **meta_kwargs)
    except Exception:  # if the op is at fault, running it for real gives the user the usual error
        return None
    if not all(
        isinstance(leaf, Tensor) and leaf.is_meta and leaf.layout == torch.strided for leaf in tree_leaves(result)
    ):
        return None
    if any(meta.shape != tensor.shape for meta, tensor in twins):  # an `out=` tensor was resized
        return None
    originals = {id(meta): tensor for meta, tensor in twins}
    return tree_map_only(Tensor, lambda meta: originals.get(id(meta), meta), result)


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    arguments = schema_of(op).arguments
    values = dict(zip((argument.name for argument in arguments), args)) | kwargs
    # Batch norm updates its running statistics without declaring it.
    names = [a.name for a in arguments if (a.alias_info and a.alias_info.is_write) or a.name.startswith("running_")]
    return _tensors([values.get(name) for name in names])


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


def _sample(storage: UntypedStorage) -> bytes:
    size = min(storage.nbytes(), 64)
    room = storage.nbytes() - size
    return b"".join(ctypes.string_at(storage.data_ptr() + start, size) for start in (0, room // 2, room))


def _fills_storage(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.detach().permute(order).is_contiguous()


def _generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), torch.default_generator)


def _digest(state: Tensor) -> bytes:
    return hashlib.sha256(state.numpy().tobytes()).digest()


def _plain(tensor: Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return ordinary and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_quantized


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)
