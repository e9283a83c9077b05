"""Refuses an optimizer whose result would change when its parameters are spread over ranks.

It is tried on small tensors, whole and in pieces, so that this holds for optimizers that pipetrain has never seen.
"""

from collections.abc import Callable, Sequence

import torch

from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError
from pipetrain.mesh import Mesh
from pipetrain.runtime.optimizer import build_optimizer

_STEPS = 4


def check_optimizer(config: Config, mesh: Mesh) -> None:
    if config.optim.kind != "custom":
        return
    name = config.optim.target["_target_"]
    try:
        whole = _updates(config, lambda first, second: [[first, second]])
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError(f"{name} cannot take a plain step(): {type(error).__name__}: {error}") from error
    if mesh.size > mesh.dp and not _agrees(whole, config, lambda first, second: [[first], [second]]):
        raise RefusedError(f"{name} mixes all parameters in each update, so it needs mesh.pp=1 and mesh.tp=1.")
    is_cut = mesh.tp > 1 or (config.mesh.zero and mesh.dp > 1) or config.train.engine == "deepspeed"
    if is_cut and not _agrees(whole, config, lambda *both: [[half] for at in both for half in at.view(-1).chunk(2)]):
        raise RefusedError(
            f"{name} needs whole matrices, which ZeRO, tensor parallelism and DeepSpeed cut into pieces. "
            "Use mesh.zero=0, mesh.tp=1 and train.engine=native, or an elementwise optimizer such as AdamW."
        )


Division = Callable[[torch.Tensor, torch.Tensor], Sequence[Sequence[torch.Tensor]]]


def _updates(config: Config, divide: Division) -> torch.Tensor:
    """What a few steps do to two matrices, with an optimizer for each group that `divide` makes of them."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-2, 1, 2 * 8).view(2, 8, 1)  # unlike rows and matrices show any statistic taken over them
    start = torch.randn(2, 8, 6, generator=generator) * sizes / 100
    weights, gradients = start.clone(), torch.empty_like(start)
    optimizers = []
    for tensors, slopes in zip(divide(*weights), divide(*gradients)):
        parameters = [tensor.detach().requires_grad_() for tensor in tensors]
        optimizers.append((build_optimizer(config, parameters), parameters, slopes, tensors))
    drift = torch.randn(start.shape, generator=generator)
    for _ in range(_STEPS):
        gradients.copy_((drift + torch.randn(start.shape, generator=generator)) * sizes)
        for optimizer, parameters, slopes, tensors in optimizers:
            for parameter, slope in zip(parameters, slopes):
                parameter.grad = slope.detach()
            optimizer.step()
            for tensor, parameter in zip(tensors, parameters):
                tensor.copy_(parameter.detach())  # it may have assigned to `.data`
    return weights - start


def _agrees(whole: torch.Tensor, config: Config, divide: Division) -> bool:
    try:
        return bool((_updates(config, divide) - whole).norm() <= 1e-4 * whole.norm())
    except Exception:  # as Muon does on anything but a matrix
        return False
