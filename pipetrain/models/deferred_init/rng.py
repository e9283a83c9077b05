"""Following a random generator through draws that are recorded but not made.

Such a draw leaves the generator in a made-up state that stands for "after this step". The builder may then reseed it,
or save and restore its state, and the next draw still knows where it starts.
"""

import hashlib

import torch
from torch import Tensor

from pipetrain.models.deferred_init.tape import Step, state_at

_MARK_SEED = 0x5EED << 40


class Draws:
    def __init__(self) -> None:
        self._marks: dict[bytes, Step] = {}

    def add(self, step: Step, generator: torch.Generator) -> None:
        step.draws_from = self._source(generator)
        mark = torch.Generator().manual_seed(_MARK_SEED + step.index).get_state()
        mark[:8] = generator.get_state()[:8]  # what `initial_seed` reports
        generator.set_state(mark)
        self._marks[_digest(generator.get_state())] = step

    def catch_up(self, generator: torch.Generator) -> None:
        """Give the generator its true state, for a draw that has to be made now."""
        generator.set_state(state_at(self._source(generator)))

    def _source(self, generator: torch.Generator) -> Step | Tensor:
        state = generator.get_state()
        return self._marks.get(_digest(state), state)


def _digest(state: Tensor) -> bytes:
    return hashlib.sha256(state.numpy().tobytes()).digest()
