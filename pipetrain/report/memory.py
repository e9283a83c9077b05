"""Warning before launch that a plan will not fit, and saying what to change."""

import math

import psutil
import torch

from pipetrain.ir.plan import Plan
from pipetrain.schedule import predict
from pipetrain.schedule.prediction import RankMemory
from pipetrain.utils.formatting import ranges, size


def memory_per_rank(device: torch.device, ranks: int) -> float:
    """Each one's share when a machine like this one runs `ranks`, on its CPU or spread over its GPUs."""
    if device.type == "cpu":
        return psutil.virtual_memory().total / ranks
    sharers = math.ceil(ranks / torch.cuda.device_count())
    return torch.cuda.get_device_properties(device).total_memory / sharers


def memory_warning(plan: Plan, bytes_per_rank: float) -> str | None:
    """None if every rank should fit; else which do not, and what to change for the worst."""
    memories = predict(plan).memory
    over = [rank for rank, memory in enumerate(memories) if memory.total > bytes_per_rank]
    if not over:
        return None
    worst = max(over, key=lambda rank: memories[rank].total)
    memory = memories[worst]
    others = f" In all, ranks {ranges(over)} do not fit." if len(over) > 1 else ""
    return (
        f"Pipeline rank {worst} is predicted to need {size(memory.total)} but has {size(bytes_per_rank)}: "
        f"weights {size(memory.weights)}, gradients {size(memory.gradients)}, "
        f"optimizer state {size(memory.optimizer)}, activations {size(memory.activations + memory.working)}."
        f"{others} To fit: {'; or '.join(_remedies(plan, memory, bytes_per_rank))}."
    )


def _remedies(plan: Plan, memory: RankMemory, available: float) -> list[str]:
    """Those that act on enough memory to cover the shortfall, the largest part first."""
    activations = ["lower train.microbatch_size", "set pipeline.recompute to selective or full"]
    if plan.schedule == "auto":
        activations.append("lower pipeline.activation_ratio")
    elif plan.schedule in ("gpipe", "eager_1f1b", "interleaved"):
        activations.insert(0, "use pipeline.schedule=1f1b")
    state = ["train adapters only, with model.lora.rank"]
    if plan.zero < 2:
        state.insert(0, f"set mesh.zero={plan.zero + 1}" + (" with mesh.dp above 1" if plan.dp == 1 else ""))
    parts = [(memory.activations + memory.working, activations), (memory.gradients + memory.optimizer, state)]
    parts.sort(key=lambda part: -part[0])
    enough = [remedy for held, remedies in parts if held > memory.total - available for remedy in remedies]
    return [*enough, "spread the model over more devices with mesh.pp or mesh.tp"]
