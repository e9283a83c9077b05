"""The hardware to plan for: what the config names, and what this machine tells of the rest."""

import dataclasses
import math
import re
from typing import Any

import psutil
import torch

from pipetrain.config.schema import Config, HardwareConfig
from pipetrain.config.search import open_keys
from pipetrain.distributed import links
from pipetrain.distributed.devices import external_assignment, resolve_device
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.ir.hardware import Hardware
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import size

_GIB = 1 << 30
# For the CUDA context, NCCL's buffers, the kernels' workspaces and the allocator's fragmentation.
_LEAST_RESERVE, _RESERVE_SHARE = 2 * _GIB, 0.05
_SAME_MEMORY = 0.9  # of a named card's; drivers and ECC take a few percent
# An A100 on PCIe stands in for a GPU that is neither named nor at hand, and for what a card's file leaves out.
_UNKNOWN_GPU = Hardware("cuda", "GPU", 312, 0.78, 19.5, 2039, 108, 32)
# A multiprocessor's flops in a clock, for half-precision matmuls that add up in fp32, from each compute capability on.
_TENSOR_FLOPS = {(0, 0): 256, (7, 0): 1024, (8, 0): 2048, (8, 6): 1024, (9, 0): 4096, (10, 0): 8192, (12, 0): 1024}


def resolve_hardware(config: Config, ranks: int, device: torch.device, world: World | None) -> Hardware:
    """`device` is the one that is traced for. Collective with a `world`, whose ranks all get the same."""
    given, is_gpu = config.hardware, resolve_device(config) == "cuda"
    is_detected = device.type == "cuda" and not given.gpu
    hardware = _local_gpu(device) if is_detected else _UNKNOWN_GPU if is_gpu else Hardware("cpu")
    per_node = _devices_per_node(config, ranks, is_detected)
    figures: dict[str, Any] = {name: at for name, at in vars(given).items() if at and name in vars(hardware)}
    detected: dict[str, float | None] = {}
    if is_detected and per_node > 1 and not given.link_gb_per_s:
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        detected["link_gb_per_s"] = links.between_gpus([f"GPU-{card.uuid}" for card in cards])
    if ranks > per_node and not given.network_gb_per_s:
        network = None if given.gpu else links.to_other_nodes()
        detected["network_gb_per_s"] = network and network / per_node
    figures |= {name: rate for name, rate in detected.items() if rate}
    notes = [
        f"hardware.{name} is not known, so the plan takes it to be {getattr(hardware, name):g}."
        for name, rate in detected.items()
        if not rate
    ]
    if ranks < (given.devices or 0):
        notes.append(f"The mesh uses only {ranks} of hardware.devices={given.devices}.")
    if per_node % config.mesh.tp and not world:
        notes.append(f"mesh.tp={config.mesh.tp} spans nodes of {per_node}, which training refuses.")
    figures["notes"] = tuple(notes)
    figures |= {"name": given.gpu or hardware.name, "devices": ranks, "devices_per_node": per_node}
    hardware = dataclasses.replace(hardware, **figures, memory=_memory_limit(config, per_node, device, world))
    if world and ranks > 1:
        everyone = all_gather_json(hardware, world.control, Hardware)
        least: dict[str, Any] = {name: min(vars(each)[name] for each in everyone) for name in vars(hardware)}
        hardware = Hardware(**least | {"notes": max(each.notes for each in everyone)})
    if hardware.memory == math.inf and (open_keys(config) or config.pipeline.recomputes_to_fit):
        asked = "mesh=search" if config.mesh.search else f"pipeline.recompute={config.pipeline.recompute}"
        asked = "train.microbatch_size=auto" if config.train.microbatch_size == "auto" else asked
        raise RefusedError(
            f"{asked} needs to know the GPU's memory, and this machine has no GPU. "
            "Name one, as in hardware=h100, or set hardware.memory_gib."
        )
    return hardware


def _devices_per_node(config: Config, ranks: int, is_detected: bool) -> int:
    if config.hardware.devices_per_node:
        most = config.hardware.devices_per_node
    elif outside := external_assignment():
        most = outside.local_size
    elif config.launch.nodes > 1 or resolve_device(config) == "cpu":
        most = math.ceil(ranks / config.launch.nodes)
    else:  # a plan for more GPUs than this machine has is likely for the usual nodes
        most = max(_UNKNOWN_GPU.devices_per_node, torch.cuda.device_count() if is_detected else 0)
    return max(count for count in range(1, min(ranks, most) + 1) if ranks % count == 0)


def _local_gpu(device: torch.device) -> Hardware:
    card: Any = torch.cuda.get_device_properties(device)
    capability, teraclocks = (card.major, card.minor), card.multi_processor_count * card.clock_rate / 1e9
    tensor_flops = _TENSOR_FLOPS[max(since for since in _TENSOR_FLOPS if since <= capability)]
    return dataclasses.replace(
        _UNKNOWN_GPU,
        name=card.name,
        tflops=teraclocks * tensor_flops / (2 if "GeForce" in card.name else 1),
        fp32_tflops=teraclocks * (128 if capability <= (8, 0) else 256),
        memory_gb_per_s=2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e6,
        multiprocessors=card.multi_processor_count,
    )


def _memory_limit(config: Config, per_node: int, device: torch.device, world: World | None) -> float:
    hardware = config.hardware
    if hardware.memory_gib:
        return hardware.memory_gib * _GIB
    limit = _usable(hardware.device_memory_gib * _GIB) if hardware.device_memory_gib else math.inf
    if resolve_device(config) == "cpu":
        return min(limit, psutil.virtual_memory().total / (world.local_size if world else per_node))
    if world or (device.type == "cuda" and not hardware.gpu):
        sharers = math.ceil(world.local_size / torch.cuda.device_count()) if world else 1
        return min(limit, _usable(torch.cuda.get_device_properties(device).total_memory / sharers))
    return limit


def _usable(total: float) -> float:
    return max(total / 2, total - max(_LEAST_RESERVE, _RESERVE_SHARE * total))


def check_card(hardware: HardwareConfig, device: torch.device) -> None:
    """Refuses to train on another card than the named one. A size in the name is compared as memory."""
    if not hardware.gpu:
        return
    card = torch.cuda.get_device_properties(device)
    wanted, found = (
        set(re.findall(r"[a-z]+|\d+", re.sub(r"\d+ ?gb", "", at.lower()))) for at in (hardware.gpu, card.name)
    )
    if not wanted <= found or card.total_memory < _SAME_MEMORY * (hardware.device_memory_gib or 0) * _GIB:
        raise RefusedError(
            f"hardware names the {hardware.gpu}, but this machine has the {card.name}, with {size(card.total_memory)}. "
            "To train on it, add hardware=local. `pipetrain plan` takes any card."
        )


def has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def check_precision(config: Config, device: torch.device) -> None:
    if config.amp.kind == "bf16" and device.type == "cuda" and not has_bf16():
        raise RefusedError(f"amp=bf16: the {torch.cuda.get_device_name(device)} has no bf16. Use amp=fp16.")
