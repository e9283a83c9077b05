"""The tensor ops that a builder ran, and replaying just those that one tensor needs.

A `DeferredStorage` stands for one storage and a `View` for a tensor on it. Each `Step` knows the steps that last wrote
what it reads. Random steps are also chained in the order that they drew from their generator, so a replayed tensor has
the very bits that the builder would have given it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pipetrain.models.weights import Stored
from pipetrain.utils.torch_private import tree_leaves, tree_map_only

SKIP_CHUNK = 1 << 18  # elements drawn at a time to pass over a tensor that is not wanted; a multiple of 16
_WIDENINGS = ((torch.bfloat16, torch.float32), (torch.float16, torch.float32))


@dataclass(eq=False)
class DeferredStorage:
    nbytes: int
    writer: "Step | None" = None  # the latest step to write it


@dataclass(frozen=True)
class View:
    block: DeferredStorage
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, block: DeferredStorage) -> "View":
        return cls(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Step:
    index: int
    function: Callable[..., Any]
    args: tuple[Any, ...]  # pending tensors appear as views
    kwargs: dict[str, Any]
    needs: list["Step"]
    outputs: list[View | None] = field(default_factory=list)  # per flattened result; None unless newly made
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    draws_from: "Step | Tensor | None" = None  # the previous draw, or a generator state; None unless random
    state_after: Tensor | None = None  # the generator's, once known
    stored: Stored | None = None  # what it reads from a file

    def blocks(self) -> list[DeferredStorage]:
        return [leaf.block for leaf in tree_leaves((self.args, self.kwargs, self.outputs)) if isinstance(leaf, View)]


def evaluate(view: View) -> Tensor:
    """The tensor's present value, in new memory."""
    return view.on(contents(view.block))


def stored_source(view: View) -> Stored | None:
    """The tensor in a file that this one is, value for value, though perhaps copied into a wider dtype."""
    aten, step = torch.ops.aten, view.block.writer
    while step and not step.stored:
        if step.function in (aten._to_copy.default, aten.clone.default) and step.outputs == [view]:
            given = step.args[0]
        elif step.function is aten.copy_.default and step.args[0] == view:
            given = step.args[1]
        else:
            return None
        if not isinstance(given, View) or given.shape != view.shape or len(step.needs) != 1:
            return None
        if given.dtype != view.dtype and (given.dtype, view.dtype) not in _WIDENINGS:
            return None
        view, step = given, step.needs[0]
    return step.stored if step and step.outputs == [view] else None


def contents(block: DeferredStorage) -> UntypedStorage:
    storage = _run([block.writer] if block.writer else [], keep=block).get(block)
    return _allocate(block) if storage is None else storage


def state_at(source: Step | Tensor) -> Tensor:
    """The generator's state after `source`, found by making every earlier draw that has not been made yet."""
    unknown = []
    earlier: Step | Tensor | None = source
    while isinstance(earlier, Step) and earlier.state_after is None:
        unknown.append(earlier)
        earlier = earlier.draws_from
    for step in reversed(unknown):
        if not _skip_in_chunks(step):
            _run([step])
    state = source.state_after if isinstance(source, Step) else source
    assert state is not None
    return state


def _run(targets: Iterable[Step], keep: DeferredStorage | None = None) -> dict[DeferredStorage, UntypedStorage]:
    """Run the targets and what they need, in the builder's order, freeing each block after its last use."""
    steps, waiting = set(), list(targets)
    while waiting:
        if (step := waiting.pop()) not in steps:
            steps.add(step)
            waiting += step.needs
    ordered = sorted(steps, key=lambda step: step.index)
    last_use = {block: step for step in ordered for block in step.blocks()}
    memory: dict[DeferredStorage, UntypedStorage] = {}
    for step in ordered:
        _execute(step, memory)
        for block in step.blocks():
            if last_use[block] is step and block is not keep:
                memory.pop(block, None)
    return memory


def _execute(step: Step, memory: dict[DeferredStorage, UntypedStorage]) -> None:
    def tensor(view: View) -> Tensor:
        if view.block not in memory:
            memory[view.block] = _allocate(view.block)
        return view.on(memory[view.block])

    with _as_recorded(step):
        args, kwargs = tree_map_only(View, tensor, (step.args, step.kwargs))
        results = step.function(*args, **kwargs)
    for view, result in zip(step.outputs, tree_leaves(results)):
        if view is None or result is None:
            continue
        storage = result.untyped_storage()
        is_input = any(isinstance(x, Tensor) and x.untyped_storage() is storage for x in tree_leaves((args, kwargs)))
        if View.of(result, view.block) == view and storage.nbytes() == view.block.nbytes and not is_input:
            memory[view.block] = storage
        elif result.shape == view.shape:  # the real kernel chose another layout than shape inference did
            tensor(view).copy_(result)


def _skip_in_chunks(step: Step) -> bool:
    """Pass over a large fp32 `uniform_` or `normal_` in a small buffer. False if the step is of another kind.

    Both take one draw per element of a contiguous tensor. `normal_` takes 16 more when the count is no multiple of
    16, and works differently below 16 elements, so the last chunk takes the remainder along with a whole chunk.
    """
    if step.function not in (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default):
        return False
    target = step.args[0].on(UntypedStorage(step.args[0].block.nbytes, device="meta"))
    chunks, remainder = divmod(target.numel(), SKIP_CHUNK)
    if chunks < 2 or target.dtype != torch.float32 or not target.is_contiguous():
        return False
    scratch = torch.empty(SKIP_CHUNK + remainder, dtype=torch.float32, device="cpu")
    with _as_recorded(step):
        for _ in range(chunks - 1):
            step.function(scratch[:SKIP_CHUNK])
        step.function(scratch)
    return True


@contextmanager
def _as_recorded(step: Step) -> Iterator[None]:
    """Give the step the default dtype and the generator state that it had in the builder."""
    start = None if step.draws_from is None else state_at(step.draws_from)
    dtype, state = torch.get_default_dtype(), torch.get_rng_state()
    try:
        torch.set_default_dtype(step.default_dtype)
        if start is not None:
            torch.set_rng_state(start)
        with torch.no_grad():
            yield
        if start is not None:
            step.state_after = torch.get_rng_state()
    finally:
        torch.set_default_dtype(dtype)
        torch.set_rng_state(state)


def _allocate(block: DeferredStorage) -> UntypedStorage:
    # Zeros, so that a weight which the builder never initialises is at least the same on every rank.
    return torch.zeros(block.nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
