"""pipetrain as a contender: ordinary overrides, its own trainer, and the files that a run leaves."""

import contextlib
import gc
import itertools
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.throughput import finetune_data, workloads
from benchmarks.throughput.results import DEFAULTS
from benchmarks.throughput.workloads import CLIP_NORM, LR, RANKS, WEIGHT_DECAY, Cell
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World
from pipetrain.report.metrics_file import read_lines
from pipetrain.utils.run_folder import METRICS

NAME = DEFAULTS  # followed by its overrides, if any
SEARCH = f"{NAME} mesh=search"
ZERO = f"{NAME} mesh.pp=1 mesh.dp=2 mesh.zero=1"
ZERO_3 = f"{NAME} mesh.pp=1 mesh.dp=2 mesh.zero=3"

# "Our best settings" is the fastest of these and the defaults. The best of them is also tried compiled.
SETTINGS = [f"{NAME} pipeline.schedule=zb_v", f"{NAME} pipeline.schedule=auto", ZERO]
MESHES = [
    *(NAME, *(f"{NAME} pipeline.schedule={name}" for name in ("eager_1f1b", "zb_h1", "interleaved", "zb_v"))),
    *(f"{NAME} mesh.pp=1 mesh.dp=2{zero}" for zero in ("", " mesh.zero=1", " mesh.zero=2")),
    f"{NAME} mesh.pp=1 mesh.tp=2",
]
COMPILED = " compile.enabled=true"

_ends: list[float] = []


class Stopwatch:
    """A logger. The time from one step's line to the next covers all that the loop does, loading and saving too."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        _ends.append(time_when_idle())


def time_when_idle() -> float:
    """A GPU may still be at work on the update when the host has ended its step."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def overrides(contender: str, cell: Cell, folder: Path, steps: int) -> list[str]:
    rows = f"vocabulary:{cell.model['vocab_size']},sequence:{cell.sequence},samples:{steps * cell.samples}"
    source = (finetune_data if cell.is_padded else workloads).__name__
    settings = [
        "model=hf",
        f"model.name='{folder}'",
        f"+data.train={{_target_:{source}.dataset,{rows}}}",
        *[f"+data.collate={{_target_:{source}.pad,_partial_:true}}"] * cell.is_padded,
        *[f"model.lora.rank={cell.lora_rank}"] * bool(cell.lora_rank),
        "data.shuffle=false",
        f"hardware.devices={RANKS}" if "mesh=search" in contender else f"mesh.pp={RANKS}",
        "launch.device=cpu",
        *(["amp=bf16", "amp.level=O2"] if cell.precision == "O2" else [f"amp={cell.precision}"]),
        f"optim.lr={LR}",
        f"optim.weight_decay={WEIGHT_DECAY}",
        f"train.clip_norm={CLIP_NORM}",
        f"train.steps={steps}",
        f"train.batch_size={cell.samples}",
        f"train.microbatch_size={cell.microbatch_size}",
        f"log.loggers=[{{_target_:{__name__}.Stopwatch}}]",
        *contender.split()[1:],
    ]
    return list({setting.partition("=")[0]: setting for setting in settings}.values())


def train(config: Config, world: World) -> dict[str, Any]:
    from pipetrain.trainer import loop

    weigh = config.pipeline.cost_model == "profile"
    with _weighing_last_step(config) if weigh else contextlib.nullcontext([]) as weights:
        loop.train(config, world)
    tensor_bytes: list[Any] = [None] * world.mesh.size()
    dist.all_gather_object(tensor_bytes, max(weights, default=None), group=world.control)
    if world.rank:
        return {}
    lines = list(read_lines(world.run_dir / METRICS))
    plan = json.loads((world.run_dir / "plan.json").read_text())
    return {
        "ends": _ends[:-1] if weigh else _ends,
        "tensor_bytes": tensor_bytes,
        "losses": [line["loss"] for line in lines],
        "predicted_seconds": plan["step_seconds"],
        "predicted_bytes": [memory["total"] for memory in plan["memory"]],
    }


def choice(config: Config, world: World) -> dict[str, Any]:
    """What a search picks, as a contender: the settings that differ from our defaults'."""
    from pipetrain.config.search import as_overrides
    from pipetrain.trainer.build import plan_job

    chosen = plan_job(config, world.mesh, world.device, world)[2].compiled.plan.choice
    assert chosen
    usual = chosen._replace(pp=RANKS, dp=1, tp=1, zero=0, schedule="1f1b", chunks=min(2, chosen.chunks or 1)).settings
    return {
        "choice": " ".join([NAME, *as_overrides({at: own for at, own in chosen.settings.items() if own != usual[at]})])
    }


def shares_of_step(config: Config, world: World) -> dict[str, Any]:
    """Where the time goes, as the mean over ranks and steps. Uncompiled only, as it times each kernel's call."""
    from pipetrain.codegen import op_calls
    from pipetrain.compiler.cost.work import flops
    from pipetrain.ir.nodes import op_name
    from pipetrain.ir.plan import Kind
    from pipetrain.trainer.engine import TrainEngine

    seconds: Counter[str] = Counter()

    def timed_call(node: Any) -> op_calls.OpCall:
        call, part = op_calls.quickest_call(node), "attention" if "attention" in op_name(node) else "matmuls"

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), call.function(*args, **kwargs)
            seconds[part] += time.perf_counter() - start
            return result

        return call._replace(function=timed) if flops(node) else call

    training = TrainEngine(config, world)
    training.start_afresh()
    clock = training.runner.clock
    with mock.patch("pipetrain.codegen.codegen.quickest_call", timed_call):
        for step, batch in zip(range(1, training.loader.total_steps() + 1), training.loader):
            clock.begin(step, detailed=False)
            training.step(step, batch, LR)
            clock.end()
            (measured,) = clock.collect(wait=True)
            seconds["step"] += measured.seconds
            for job, start, end in measured.computing:
                seconds[job.kind if job.stage is None else "jobs"] += end - start
            if step <= 2:
                seconds.clear()
    totals = torch.tensor([seconds[name] for name in ("matmuls", "attention", "jobs", Kind.OPTIMIZE, "step")])
    dist.all_reduce(totals)
    matmuls, attention, jobs, update, _ = (totals / totals[-1]).tolist()
    return {"shares": [matmuls, attention, jobs - matmuls - attention, update, 1 - jobs - update]}


@contextlib.contextmanager
def _weighing_last_step(config: Config) -> Iterator[list[int]]:
    """Yields the bytes in tensors over the last step: those alive before it, plus what the allocator reports."""
    from pipetrain.trainer.engine import TrainEngine

    weights: list[int] = []
    plain_step = TrainEngine.step

    def step(training: TrainEngine, number: int, *arguments: Any) -> Any:
        if number != config.train.steps:
            return plain_step(training, number, *arguments)
        gc.unfreeze()
        gc.collect()
        tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        del tensors, storages
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            outcome = plain_step(training, number, *arguments)
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        weights.extend(itertools.accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=held))
        return outcome

    with mock.patch.object(TrainEngine, "step", step):
        yield weights
