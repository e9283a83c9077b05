"""Parameters and gradients as views into flat buffers, which are reduced and gathered whole."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from pipetrain.distributed import local_memory
from pipetrain.distributed.groups import Group, Wait
from pipetrain.ir.bucket_policy import BucketPolicy
from pipetrain.ir.nodes import Source
from pipetrain.ir.program import gradient_dtype
from pipetrain.runtime.messages import round_up

_ALIGNMENT = 64  # elements
_NORM_CHUNK = 1 << 18  # a longer sum in fp32 loses digits

Gathered = Callable[[], torch.Tensor]  # waits for a bucket's whole weights


class LocalShape(NamedTuple):
    """Where tp does not divide a parameter's rows, the last ranks' are padded with zeros, which no update touches."""

    padded: tuple[int, ...]
    real: tuple[int, ...]


class FlatWeights:
    """One rank's weights of a bucket. `group` are the ranks that hold it."""

    def __init__(
        self,
        shapes: Mapping[str, LocalShape],
        dtype: torch.dtype,
        device: torch.device,
        group: Group,
        resident: dict[str, torch.Tensor],
        policy: BucketPolicy,
    ) -> None:
        self.shapes, self.group, self.policy = shapes, group, policy
        self._resident = resident
        self.spans: dict[str, range] = {}
        end = 0
        for name, shape in shapes.items():
            self.spans[name] = range(end, end + math.prod(shape.real))
            end = round_up(end + math.prod(shape.padded), _ALIGNMENT)
        self._size = round_up(max(end, 1), _ALIGNMENT * len(group.ranks))
        part = self._size // len(group.ranks)
        self._part = range(group.index * part, (group.index + 1) * part)
        self._held = self._part if policy.shard_weights else range(self._size)
        self.weights = local_memory.zeros(len(self._held), dtype, device)
        if not policy.shard_weights:
            self.publish(Source.PARAMETER, self.weights)

    def publish(self, kind: Source, flat: torch.Tensor) -> None:
        """Lets programs find the tensors in a whole buffer."""
        for name, span in self.spans.items():
            shape = self.shapes[name].padded
            self._resident[kind.key(name)] = flat[span.start : span.start + math.prod(shape)].view(shape)

    def withdraw(self, kind: Source) -> None:
        for name in self.spans:
            self._resident.pop(kind.key(name), None)

    def held(self, name: str) -> tuple[torch.Tensor, int]:
        """What this rank keeps of a parameter, and its first element."""
        piece = _common(self.spans[name], self._held)
        weights = _cut(self.weights, piece, self._held)
        if self.policy.shard_weights:
            return weights, piece.start - self.spans[name].start if piece else 0
        return weights.view(self.shapes[name].real), 0

    def gather(self) -> Gathered:
        """Starts to collect the sharded weights in new memory."""
        whole = self.weights.new_empty(self._size)
        wait = self.group.gather(self.weights, whole)
        return cache(lambda: (wait(), whole)[1])


class FlatBucket(FlatWeights):
    """With the gradients, for parameters that are trained."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.owned = self._part if self.policy.shard_optimizer else range(self._size)
        self._updated = self._owned_weights = _cut(self.weights, self.owned, self._held)
        self._gradient_dtype = dtype = gradient_dtype(self.weights.dtype)
        self._gradients: torch.Tensor | None = None
        self._reducing: Wait | None = None
        if self.policy.shard_gradients:
            self.owned_gradients = local_memory.zeros(len(self.owned), dtype, self.weights.device)
        else:
            self._gradients = local_memory.zeros(self._size, dtype, self.weights.device)
            self.publish(Source.GRADIENT, self._gradients)
            self.owned_gradients = _cut(self._gradients, self.owned)

    def keep_masters(self) -> None:
        """Gives the half-precision weights that this rank updates a copy in fp32, to be updated in their place."""
        if self.weights.dtype != self._gradient_dtype:
            self._updated = local_memory.zeros(len(self.owned), self._gradient_dtype, self.weights.device)

    def round_masters(self) -> None:
        if self._updated.dtype != self.weights.dtype:
            self._owned_weights.copy_(self._updated)

    def new_gradients(self) -> torch.Tensor:
        return self.weights.new_zeros(self._size, dtype=self._gradient_dtype)

    def open(self) -> torch.Tensor:
        """Makes sure that there are whole gradients for a job to add to."""
        assert self._reducing is None
        if self._gradients is None:
            self._gradients = self.new_gradients()
            self.publish(Source.GRADIENT, self._gradients)
        return self._gradients

    def start_reduction(self) -> None:
        reduce = self.group.reduce_scatter if self.policy.shard_optimizer else self.group.all_reduce
        self._reducing = reduce(self.open())

    def finish_reduction(self) -> None:
        if self._reducing is None:
            return
        self._reducing()
        self._reducing = None
        if self.policy.shard_gradients:
            assert self._gradients is not None
            self.owned_gradients += _cut(self._gradients, self.owned)
            self._gradients = None
            self.withdraw(Source.GRADIENT)

    def squared_norms(self) -> Iterator[torch.Tensor]:
        """Of this rank's part of the reduced gradients. The parts of all copies make up the bucket once."""
        own = _cut(self.owned_gradients, self._part, self.owned)
        own = torch.view_as_real(own).flatten() if own.is_complex() else own
        if own.is_cpu:
            return (torch.dot(chunk, chunk) for chunk in own.split(_NORM_CHUNK))
        return iter([torch.linalg.vector_norm(own).square()])

    def pieces(self) -> Iterator[tuple[str, int, torch.Tensor, torch.Tensor]]:
        """What this rank updates of each parameter: its name, first element, weights and gradient."""
        for name, span in self.spans.items():
            piece = _common(span, self.owned)
            if piece or (not math.prod(self.shapes[name].padded) and self.group.index == 0):
                shape = (len(piece),) if self.policy.shard_optimizer else self.shapes[name].real
                weights, gradient = (_cut(at, piece, self.owned) for at in (self._updated, self.owned_gradients))
                yield name, piece.start - span.start, weights.view(shape), gradient.view(shape)

    def clear_gradients(self) -> None:
        (self.owned_gradients if self._gradients is None else self._gradients).zero_()


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _cut(flat: torch.Tensor, span: range, within: range = range(0)) -> torch.Tensor:
    """`flat` has the elements `within` of the whole bucket."""
    return flat[span.start - within.start :][: len(span)]
