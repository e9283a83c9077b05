"""Parameters and gradients as views into flat buffers, which are reduced and gathered whole."""

import math
from collections.abc import Iterator, Mapping

import torch

from pipetrain.distributed import local_memory
from pipetrain.distributed.groups import Group, Wait
from pipetrain.ir.bucket_policy import BucketPolicy
from pipetrain.ir.nodes import Source
from pipetrain.ir.program import gradient_dtype

_ALIGNMENT = 64  # elements
_NORM_CHUNK = 1 << 18  # a longer sum in fp32 loses digits


class FlatBucket:
    """One rank's copy of a bucket. `group` are the ranks that hold one."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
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
            self.spans[name] = range(end, end + math.prod(shape))
            end = _round_up(self.spans[name].stop, _ALIGNMENT)
        size = _round_up(max(end, 1), _ALIGNMENT * len(group.ranks))
        part = size // len(group.ranks)
        self._part = range(group.index * part, (group.index + 1) * part)
        self.owned = self._part if policy.shard_optimizer else range(size)
        self.weights = local_memory.zeros(size, dtype, device)
        self._publish(Source.PARAMETER, self.weights)
        self._updated = _cut(self.weights, self.owned)
        self._gradient_dtype = dtype = gradient_dtype(dtype)
        self._gradients: torch.Tensor | None = None
        self._lasting: torch.Tensor | None = None
        self._reducing: Wait | None = None
        if policy.shard_gradients:
            self.owned_gradients = torch.zeros(part, dtype=dtype, device=device)
        else:
            self._gradients = local_memory.zeros(size, dtype, device)
            self._publish(Source.GRADIENT, self._gradients)
            self.owned_gradients = _cut(self._gradients, self.owned)

    def _publish(self, kind: Source, flat: torch.Tensor) -> None:
        for name, span in self.spans.items():
            self._resident[kind.key(name)] = _cut(flat, span).view(self.shapes[name])

    def keep_masters(self) -> None:
        """Gives the half-precision weights that this rank updates a copy in fp32, to be updated in their place."""
        if self.weights.dtype != self._gradient_dtype:
            self._updated = local_memory.zeros(len(self.owned), self._gradient_dtype, self.weights.device)

    def round_masters(self) -> None:
        if self._updated.dtype != self.weights.dtype:
            _cut(self.weights, self.owned).copy_(self._updated)

    def new_gradients(self) -> torch.Tensor:
        return torch.zeros_like(self.weights, dtype=self._gradient_dtype)

    def fix_addresses(self) -> None:
        """Gives the whole gradients of a sharded bucket the same memory for every job, which CUDA graphs need."""
        if self.policy.shard_gradients:
            self._lasting = self.new_gradients()

    def open(self) -> torch.Tensor:
        """Makes sure that there are whole gradients for a job to add to."""
        self.finish_reduction()
        if self._gradients is None:
            self._gradients = self.new_gradients() if self._lasting is None else self._lasting.zero_()
            self._publish(Source.GRADIENT, self._gradients)
        return self._gradients

    def start_reduction(self) -> None:
        if self.policy.shard_optimizer:
            self._reducing = self.group.reduce_scatter(self.open(), together=not self.policy.shard_gradients)
        else:
            self._reducing = self.group.all_reduce(self.open())

    def finish_reduction(self) -> None:
        if self._reducing is None:
            return
        self._reducing()
        self._reducing = None
        if self.policy.shard_gradients:
            assert self._gradients is not None
            self.owned_gradients += _cut(self._gradients, self.owned)
            self._gradients = None
            for name in self.spans:
                del self._resident[Source.GRADIENT.key(name)]

    def squared_norms(self) -> Iterator[torch.Tensor]:
        """Of this rank's part of the reduced gradients. The parts of all copies make up the bucket once."""
        own = self.owned_gradients if self.policy.shard_optimizer else _cut(self.owned_gradients, self._part)
        own = torch.view_as_real(own).flatten() if own.is_complex() else own
        if own.is_cpu:
            return (torch.dot(chunk, chunk) for chunk in own.split(_NORM_CHUNK))
        return iter([torch.linalg.vector_norm(own).square()])

    def pieces(self) -> Iterator[tuple[str, int, torch.Tensor, torch.Tensor]]:
        """What this rank updates of each parameter: its name, first element, weights and gradient."""
        for name, span in self.spans.items():
            piece = range(max(span.start, self.owned.start), min(span.stop, self.owned.stop))
            if piece or (not span and self.group.index == 0):
                shape = (len(piece),) if self.policy.shard_optimizer else self.shapes[name]
                flats = self._updated, self.owned_gradients
                weights, gradient = (flat[piece.start - self.owned.start :][: len(piece)].view(shape) for flat in flats)
                yield name, piece.start - span.start, weights, gradient

    def clear_gradients(self) -> None:
        (self.owned_gradients if self._gradients is None else self._gradients).zero_()


def _cut(flat: torch.Tensor, span: range) -> torch.Tensor:
    return flat[span.start : span.stop]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
