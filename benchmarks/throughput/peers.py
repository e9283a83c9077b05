"""The other ways to train the same model. Each runs on ranks from pipetrain's launcher, so all get its tuning."""

import contextlib
import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from benchmarks.throughput import surgery
from benchmarks.throughput.workloads import CLIP_NORM, LR, RANKS, WEIGHT_DECAY, Cell, step_tokens
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World

Step = Callable[[torch.Tensor], float]  # a step's tokens to this rank's share of its loss

# The rank of each stage.
SCHEDULES = {
    "1F1B": (0, 1),
    "GPipe": (0, 1),
    "Interleaved1F1B": (0, 1, 0, 1),
    "LoopedBFS": (0, 1, 0, 1),
    "InterleavedZeroBubble": (0, 1, 0, 1),
    "ZBVZeroBubble": (0, 1, 1, 0),
    "DualPipeV": (0, 1, 1, 0),
}
PIPELINES = [f"torch {schedule}" for schedule in SCHEDULES]
UNCOMPILED = [*PIPELINES, "DDP", "one process", "DeepSpeed pipeline", "DeepSpeed ZeRO-1"]
SHARDED = ["FSDP2", "DeepSpeed ZeRO-3"]  # compared only with our ZeRO-3
# torch refuses compiled stages under the schedules that split backward.
COMPILABLE = [name for name in UNCOMPILED if not re.search("ZeroBubble|DualPipe|DeepSpeed", name)]
COMPILED = " compiled"
ALONE = " alone"  # a run with no pipetrain beside it, for its memory


@dataclass(frozen=True)
class Peer:
    name: str  # one of UNCOMPILED or SHARDED, perhaps followed by ALONE, or of COMPILABLE followed by COMPILED

    @property
    def base(self) -> str:
        return self.name.removesuffix(COMPILED).removesuffix(ALONE)

    @property
    def ranks(self) -> int:
        return 1 if self.base == "one process" else RANKS

    def compile(self, function: Any) -> Any:
        return torch.compile(function, dynamic=False) if self.name.endswith(COMPILED) else function


def train(peer: Peer, cell: Cell, folder: Path, steps: int, config: Config, world: World) -> dict[str, Any]:
    step = build(peer, cell, folder, world.rank)
    _forget_set_up()
    ends, losses = [], torch.zeros(steps, dtype=torch.float64)
    batches = [step_tokens(cell, index) for index in range(steps)]
    for index, tokens in enumerate(batches):
        world.activity = f"step {index + 1}"
        losses[index] = step(tokens)
        ends.append(time.perf_counter())  # every peer's step ends in a collective, so this needs no barrier
    dist.all_reduce(losses)
    return {"ends": ends, "losses": losses.tolist()}


def load(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False).train()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # off the memory-mapped file, into aligned memory
    return model


def build(peer: Peer, cell: Cell, folder: Path, rank: int) -> Step:
    model = load(folder)
    if peer.base in PIPELINES:
        return _torch_pipeline(peer, cell, surgery.take_apart(model, cell.sequence), rank)
    if peer.base == "DeepSpeed pipeline":
        return _deepspeed_pipeline(cell, surgery.take_apart(model, cell.sequence))
    if peer.base.startswith("DeepSpeed ZeRO-"):
        return _deepspeed_zero(cell, model, rank, int(peer.base[-1]))
    if peer.base == "FSDP2":
        return _fsdp(cell, model, rank)
    return _whole_model(peer, cell, model, rank)


def _forget_set_up() -> None:
    """A pipeline peer loads the whole model before it is cut. That is not held against its peak memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)


def ddp(model: nn.Module) -> Any:
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)


def _targets(tokens: torch.Tensor) -> torch.Tensor:
    return functional.pad(tokens[:, 1:], (0, 1), value=-100)


def _loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def _torch_pipeline(peer: Peer, cell: Cell, parts: surgery.Parts, rank: int) -> Step:
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.pipelining.schedules import get_schedule_class

    name = peer.base.removeprefix("torch ")
    owners = SCHEDULES[name]
    modules = surgery.cut(parts, owners, cell.precision == "bf16")
    mine = {index: module for index, module in enumerate(modules) if owners[index] == rank}
    parameters = list(nn.ModuleList(mine.values()).parameters())
    optimizer = adamw(parameters)
    cpu = torch.device("cpu")
    stages = [PipelineStage(peer.compile(module), index, len(owners), cpu) for index, module in mine.items()]
    loss = peer.compile(_loss)
    schedule = get_schedule_class(name)(
        stages if len(stages) > 1 else stages[0],
        cell.microbatches,
        loss_fn=lambda logits, targets: loss(logits, targets) / cell.microbatches,
        scale_grads=False,  # it would divide a tied weight's gradient once for each local stage that holds it
    )
    # The library leaves tied weights and the global norm to its user.
    tied = parts.head.weight if parts.tied and owners[0] != owners[-1] else None
    counted = [parameter for parameter in parameters if rank == 0 or parameter is not tied]

    def step(tokens: torch.Tensor) -> float:
        losses: list[torch.Tensor] = []
        last = {"target": _targets(tokens), "losses": losses} if rank == owners[-1] else {}
        schedule.step(*([tokens] if rank == 0 else []), **last, return_outputs=False)
        if tied is not None:
            dist.all_reduce(tied.grad)
        squares = nn.utils.get_total_norm([parameter.grad for parameter in counted]).square()
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(parameters, CLIP_NORM, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses)

    return step


def _whole_model(peer: Peer, cell: Cell, model: Any, rank: int) -> Step:
    parameters = list(model.parameters())
    optimizer = adamw(parameters)
    model = peer.compile(model)
    if is_ddp := peer.ranks > 1:
        model = ddp(model)

    def step(tokens: torch.Tensor) -> float:
        mine, total = tokens.split(cell.microbatch_size)[rank :: peer.ranks], 0.0
        for count, microbatch in enumerate(mine, 1):
            with model.no_sync() if is_ddp and count < len(mine) else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=cell.precision == "bf16"):
                    loss = model(microbatch, labels=microbatch).loss / len(mine)
                loss.backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad(set_to_none=not is_ddp)  # DDP's gradients are views of its buckets
        return total / peer.ranks

    return step


def _fsdp(cell: Cell, model: Any, rank: int) -> Step:
    """A unit for each block, and one for the rest of the model."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    half = torch.bfloat16 if cell.precision == "bf16" else None
    settings: Any = {"mesh": init_device_mesh("cpu", (RANKS,)), "mp_policy": MixedPrecisionPolicy(half, torch.float32)}
    for block in next(member for member in model.modules() if isinstance(member, nn.ModuleList)):
        fully_shard(block, **settings)
    fully_shard(model, **settings)
    optimizer = adamw(model.parameters())

    def step(tokens: torch.Tensor) -> float:
        mine, total = tokens.split(cell.microbatch_size)[rank::RANKS], 0.0
        for microbatch in mine:
            loss = model(microbatch, labels=microbatch).loss / len(mine)
            loss.backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return total / RANKS

    return step


def _deepspeed() -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to build, and used only for inference
    deepspeed.init_distributed("gloo")
    return deepspeed


def _engine(cell: Cell, model: nn.Module, accumulation: int, **extra: Any) -> Any:
    settings = {
        "train_micro_batch_size_per_gpu": cell.microbatch_size,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": CLIP_NORM,
        "steps_per_print": 10**9,
        "torch_autocast": {"enabled": cell.precision == "bf16", "dtype": "bfloat16"},
    }
    return _deepspeed().initialize(model=model, optimizer=adamw(model.parameters()), config=settings | extra)[0]


def _deepspeed_pipeline(cell: Cell, parts: surgery.Parts) -> Step:
    pipe = _deepspeed().pipe
    first, last = parts.table, parts.head
    if parts.tied:
        shared = ("table", nn.Embedding, *parts.table.weight.shape)
        first = pipe.TiedLayerSpec(*shared, _weight=parts.table.weight)
        last = pipe.TiedLayerSpec(*shared, forward_fn=lambda table, x: x @ table.weight.T, _weight=parts.table.weight)
    layers = [first, *parts.positions, *parts.blocks, parts.norm, last]
    edges = [0, 1 + len(parts.positions) + surgery.balanced_edges(parts, (0, 1))[1], len(layers)]

    class Balanced(pipe.PipelineModule):  # type: ignore[name-defined]
        def _partition_layers(self, method: str) -> None:  # the constructor takes no boundaries
            self.parts = edges
            self._set_bounds(*edges[self.stage_id : self.stage_id + 2])

    module = Balanced(layers, num_stages=RANKS, loss_fn=_loss)
    module._layer_specs.clear()  # which would keep the other rank's weights alive
    engine = _engine(cell, module, cell.microbatches)

    def step(tokens: torch.Tensor) -> float:
        microbatches = zip(tokens.split(cell.microbatch_size), _targets(tokens).split(cell.microbatch_size))
        return engine.train_batch(microbatches).item() / RANKS

    return step


def _deepspeed_zero(cell: Cell, model: nn.Module, rank: int, stage: int) -> Step:
    engine = _engine(cell, model, cell.microbatches // RANKS, zero_optimization={"stage": stage})

    def step(tokens: torch.Tensor) -> float:
        total = 0.0
        for microbatch in tokens.split(cell.microbatch_size)[rank::RANKS]:
            loss = engine(microbatch, labels=microbatch).loss
            engine.backward(loss)
            engine.step()
            total += loss.item()
        return total / cell.microbatches

    return step
