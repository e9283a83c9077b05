"""What decides an op's result beside its arguments: grad mode, autocast, the generators and the attention kernels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

_KERNELS = (
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
)


class OpSettings(NamedTuple):
    grad: bool
    autocast: Sequence[tuple[bool, torch.dtype]]  # for each generator's device
    draws: Sequence[Tensor]  # each generator's state
    kernels: Sequence[bool]

    @classmethod
    def now(cls, generators: Sequence[torch.Generator], before: "OpSettings | None" = None) -> "OpSettings":
        """Most ops draw nothing, so they share the states of the op `before`."""
        devices, draws = [at.device.type for at in generators], [at.get_state() for at in generators]
        return cls(
            torch.is_grad_enabled(),
            [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices],
            before.draws if before and all(map(torch.equal, draws, before.draws)) else draws,
            [is_enabled() for is_enabled, _ in _KERNELS],
        )

    def apply(self, generators: Sequence[torch.Generator]) -> None:
        torch.set_grad_enabled(self.grad)
        for generator, (enabled, dtype), state in zip(generators, self.autocast, self.draws):
            generator.set_state(state)
            torch.set_autocast_enabled(generator.device.type, enabled)
            torch.set_autocast_dtype(generator.device.type, dtype)
        for (_, enable), enabled in zip(_KERNELS, self.kernels):
            enable(enabled)


@contextmanager
def settings_kept(generators: Sequence[torch.Generator]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(OpSettings.now(generators).apply, generators)
        stack.enter_context(torch.autocast("cpu", enabled=False, cache_enabled=False))
        yield
