"""The model's state, of which each stage has its own copy: its Python values, its buffers, its mode and its draws."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pipetrain.eager.draws import Draws, Streams
from pipetrain.eager.placeholder import Placeholder
from pipetrain.objectives.objective import Objective
from pipetrain.utils.errors import RefusedError


class ModelState:
    """For the `stages` of one rank. Make it once the model's tensors have their final memory."""

    def __init__(
        self, objective: Objective, stages: Sequence[int], seed: int, device: torch.device, streams: Streams | None
    ) -> None:
        self._objective, self._is_training = objective, True
        self._draws = {stage: Draws(seed, device, streams) for stage in stages}
        roots = [root for root in (objective.module, objective.loss) if isinstance(root, nn.Module)]
        self._modes = {member: member.training for root in roots for member in root.modules()}
        self._buffers: Mapping[str, tuple[dict[str, Tensor | None], str, Tensor]] = {
            f"{prefix}.{name}".lstrip("."): (member._buffers, name, tensor)
            for prefix, member in objective.module.named_modules()
            for name, tensor in member._buffers.items()
            if tensor is not None
        }

    @contextmanager
    def for_call(self, stage: int, step: int, microbatch: int, *, training: bool) -> Iterator[None]:
        self._set_mode(training)
        with self._draws[stage].for_call(step, microbatch):
            yield
        self._store_assigned_buffers()

    def _set_mode(self, training: bool) -> None:
        if training and not self._is_training:
            for member, mode in self._modes.items():  # parents first: a frozen one may stay in eval mode
                if member.training != mode:
                    member.train(mode)
        elif self._is_training and not training:
            self._objective.eval()
        self._is_training = training

    @torch.no_grad()
    def _store_assigned_buffers(self) -> None:
        """A buffer's memory is the one that checkpoints read, so a new value moves there."""
        assigned = []
        for name, (table, key, original) in self._buffers.items():
            if (now := table.get(key)) is not original:
                if now is None or (now.shape, now.dtype) != (original.shape, original.dtype):
                    raise RefusedError(
                        f"The model changes the shape or type of the buffer {name}. Give it its final form at first."
                    )
                table[key] = original
                assigned += [(original, now.clone())] if type(now) is not Placeholder else []
        for original, new in assigned:
            if original.untyped_storage().nbytes() >= original.nbytes:  # otherwise another stage holds it
                original.data.copy_(new)
