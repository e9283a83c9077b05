"""What a plan may assume of the devices: their memory, and the precisions that they have."""

import math

import psutil
import torch
import torch.distributed as dist

from pipetrain.config.schema import Config
from pipetrain.distributed.devices import resolve_device
from pipetrain.distributed.world import World
from pipetrain.ir.mesh import Mesh
from pipetrain.utils.errors import RefusedError

_GIB = 1 << 30
# For the CUDA context, NCCL's buffers, the kernels' workspaces and the allocator's fragmentation.
_LEAST_RESERVE, _RESERVE_SHARE = 2 * _GIB, 0.05


def memory_limit(config: Config, mesh: Mesh, device: torch.device, world: World | None) -> float:
    """The bytes that a plan may use on each device. Collective with a `world`, whose smallest device counts."""
    hardware = config.hardware
    if hardware.memory_gib:
        return hardware.memory_gib * _GIB
    limit = _usable(hardware.device_memory_gib * _GIB) if hardware.device_memory_gib else math.inf
    if resolve_device(config) == "cpu":
        ranks = world.local_size if world else math.ceil(mesh.size() / config.launch.nodes)
        limit = min(limit, psutil.virtual_memory().total / ranks)
    elif world or (device.type == "cuda" and not hardware.gpu):
        sharers = math.ceil(world.local_size / torch.cuda.device_count()) if world else 1
        limit = min(limit, _usable(torch.cuda.get_device_properties(device).total_memory / sharers))
    if world and mesh.size() > 1:
        dist.all_reduce(least := torch.tensor(limit, dtype=torch.float64), dist.ReduceOp.MIN, world.control)
        limit = float(least)
    if limit == math.inf and config.pipeline.recompute == "auto":
        raise RefusedError(
            "pipeline.recompute=auto needs to know the GPU's memory, and this machine has no GPU. "
            "Name one, as in hardware=h100, or set hardware.memory_gib."
        )
    return limit


def _usable(total: float) -> float:
    return max(total / 2, total - max(_LEAST_RESERVE, _RESERVE_SHARE * total))


def has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def check_precision(config: Config, device: torch.device) -> None:
    if config.amp.kind == "bf16" and device.type == "cuda" and not has_bf16():
        raise RefusedError(f"amp=bf16: the {torch.cuda.get_device_name(device)} has no bf16. Use amp=fp16.")
