"""A stand-in for torch.cuda.CUDAGraph that works on the CPU, and is as strict as CUDA.

- Capture computes nothing: results are filled with NaN, and nothing that exists is changed.
- Capture fails on an op that needs a value on the host, and on reseeding the generator.
- Replay runs the recorded ops on the addresses seen at capture, with the Python numbers seen at capture.
- A pool hands memory that was freed during one capture to the next, so graphs that share it can ruin each other.
- Replay fails if memory outside the pool has been freed.
- Random ops draw from the generator as it stands at replay.
"""

import ctypes
import weakref
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch

from pipetrain.runtime import cuda_graph
from pipetrain.utils import torch_private
from pipetrain.utils.torch_private import FakeTensorMode, TorchDispatchMode, tree_leaves, tree_map_only


class Pool:
    def __init__(self):
        self.blocks, self.free = {}, {}

    def allocate(self, like):
        span = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride())) + 1
        size = span * like.element_size() if like.numel() else 8
        free = self.free.setdefault(size, [])
        block = free.pop() if free else torch.full([size], 255, dtype=torch.uint8)  # NaN, or -1
        self.blocks[block.data_ptr()] = block
        tensor = _at(block.data_ptr(), size, like, 0)
        weakref.finalize(tensor.untyped_storage(), free.append, block)
        return tensor


def _at(address, size, like, offset):
    """A tensor on memory that it does not own."""
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    return torch.empty(0, dtype=like.dtype).set_(flat.untyped_storage(), offset, like.shape, like.stride())


class Launch(NamedTuple):
    kernel: Any
    args: Any
    kwargs: Any
    results: Any


class Graph:
    made: ClassVar[list] = []  # by this process
    capturing: ClassVar[Any] = None

    def __init__(self):
        self.launches, self.outside, self.replays = [], [], 0
        Graph.made.append(self)

    def replay(self):
        assert not Graph.capturing
        if any(storage() is None for storage in self.outside):
            raise RuntimeError("The graph uses memory that has been freed.")
        self.replays += 1
        for kernel, args, kwargs, results in self.launches:
            for place, result in zip(tree_leaves(results), tree_leaves(kernel(*args, **kwargs))):
                if isinstance(place, torch.Tensor):
                    cuda_graph.copy_into(place, result)


class _Capture(TorchDispatchMode):
    def __init__(self, graph, pool):
        super().__init__()
        self.graph, self.pool, self.fake = graph, pool, FakeTensorMode()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # `reshape`, for one, is a view or a copy
                return op.decompose(*args, **kwargs)
        if op.is_view or "unsafe_view" in op.name():
            return op(*args, **kwargs)
        if torch_private.schema_of(op).is_mutable:
            self.graph.launches.append(Launch(op, *self.frozen((args, kwargs)), None))
            return kwargs.get("out", args[0])
        return self.launch(op, op, args, kwargs)

    def launch(self, kernel, shapes_from, args, kwargs):
        with self.fake:
            fake_args, fake_kwargs = tree_map_only(torch.Tensor, _without_values, (args, kwargs))
            try:
                fakes = shapes_from(*fake_args, **fake_kwargs)
            except RuntimeError as error:
                raise RuntimeError(f"{kernel}: operation not permitted when stream is capturing") from error
        results = tree_map_only(torch.Tensor, self.pool.allocate, fakes)
        self.graph.launches.append(Launch(kernel, *self.frozen((args, kwargs, results))))
        return results

    def frozen(self, nested):
        def address(tensor):
            storage = tensor.untyped_storage()
            if not storage.nbytes():
                return torch.empty_like(tensor)
            if storage.data_ptr() not in self.pool.blocks:
                self.graph.outside.append(weakref.ref(storage))
            return _at(storage.data_ptr(), storage.nbytes(), tensor, tensor.storage_offset())

        return tree_map_only(torch.Tensor, address, nested)


def _without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


@contextmanager
def capture(graph, pool=None, capture_error_mode="global"):
    assert not Graph.capturing
    before, graph.pool = torch.get_rng_state(), pool or Pool()
    try:
        with _Capture(graph, graph.pool) as Graph.capturing:
            yield
    finally:
        Graph.capturing = None
    if not torch.equal(before, torch.get_rng_state()):
        raise RuntimeError("The generator was set during capture.")


def _capturable(compile_graph):
    """Inductor's kernels do not pass through the dispatcher, so a compiled piece is recorded as one launch."""

    def compile_capturably(module, *arguments):
        assert not Graph.capturing, "compiling would wait for the device"
        compiled = compile_graph(module, *arguments)

        def call(*args):
            if not Graph.capturing:
                return compiled(*args)
            with torch_private.disable_current_modes():
                return Graph.capturing.launch(compiled, module, args, {})

        return call

    return compile_capturably


@contextmanager
def installed():
    Graph.made.clear()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture, graph_pool_handle=Pool))
        stack.enter_context(mock.patch.object(cuda_graph, "can_capture", lambda device: True))
        compile_graph = _capturable(torch_private.inductor_compile)
        stack.enter_context(mock.patch.object(torch_private, "inductor_compile", compile_graph))
        yield
