"""What the worker process runs: making a model, a contender's steps, and the tests."""

import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.rows import PLAIN, UNTIMED_STEPS, Row
from benchmarks.throughput import finetune_data, ours
from benchmarks.throughput.workloads import CLIP_NORM, LR, WEIGHT_DECAY, WORKLOADS, Cell, save_model, step_tokens
from pipetrain import load_config
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World
from pipetrain.launch import launch
from pipetrain.trainer.state import TrainState

Task = Callable[[Config, World], dict[str, Any]]


def describe_machine(device: str, scratch: Path) -> dict[str, Any]:
    return _on_ranks(_machine, [f"launch.device={device}", "mesh.pp=1"], scratch)


def measure(row: Row, steps: int, device: str, scratch: Path) -> dict[str, Any]:
    """Every run has fresh ranks, so none inherits another's CUDA memory or errors."""
    workload, _, precision = row.cell.partition("/")
    if workload not in WORKLOADS:
        raise ValueError(f"there is no workload '{workload}', only {', '.join(WORKLOADS)}")
    cell, folder = WORKLOADS[workload].but(precision=precision), scratch / workload
    if cell.lora_rank:
        raise ValueError(f"the plain loop has no adapters, which '{workload}' needs")
    if not folder.exists():
        _on_ranks(functools.partial(_make_model, workload, folder), [f"launch.device={device}", "mesh.pp=1"], scratch)
    # At the full rate a wide model's losses jump about, and rounding alone would part the contenders.
    rate = LR * min(1, 256 / cell.model["hidden_size"])
    contender = f"{ours.NAME} mesh.pp=1 launch.device={device} optim.lr={rate} {row.overrides}"
    task = functools.partial(_plain, cell, folder, rate) if row.trainer == PLAIN else ours.train
    overrides = ours.overrides(contender, cell, folder, UNTIMED_STEPS + steps)
    record = _on_ranks(functools.partial(_without_saving, task), overrides, scratch)
    seconds = [end - start for start, end in itertools.pairwise(record["ends"][UNTIMED_STEPS - 1 :])]
    kept = (
        "losses",
        "reserved_bytes",
        "allocated_bytes",
        "seconds_to_first_step",
        "predicted_seconds",
        "predicted_bytes",
    )
    tokens = [cell.samples * cell.sequence] * steps
    if cell.is_padded:  # the padding is not counted
        timed = finetune_data.rows_by_step(cell, UNTIMED_STEPS + steps)[UNTIMED_STEPS:]
        tokens = [sum(map(finetune_data.length, rows)) for rows in timed]
    return {"seconds": seconds, "tokens": tokens} | {name: record.get(name) for name in kept}


def run_tests(log: Path) -> int:
    """Only files with such tests are collected, as the others may need packages that this machine lacks."""
    files = sorted(str(path) for path in Path("tests").rglob("test_*.py") if "on_gpu(" in path.read_text())
    command = [sys.executable, "-u", "-m", "pytest", "-m", "gpu", "-v", "--continue-on-collection-errors", *files]
    with log.open("w") as output:
        return subprocess.run(command, stdout=output, stderr=output).returncode


def _on_ranks(task: Task, overrides: list[str], scratch: Path) -> dict[str, Any]:
    run_dir = Path(tempfile.mkdtemp(dir=scratch))
    try:
        return launch(task, load_config(overrides), run_dir, preload=["pipetrain.trainer.loop"])
    finally:
        shutil.rmtree(run_dir, ignore_errors=True)


def _machine(config: Config, world: World) -> dict[str, Any]:
    import transformers

    name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "the CPU"
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    return {"device": name, "cards": torch.cuda.device_count() if world.device.type == "cuda" else 0, **versions}


def _make_model(workload: str, folder: Path, config: Config, world: World) -> dict[str, Any]:
    partial = world.run_dir / "model"  # so that no later run finds half a model
    with world.device:  # a rank's cores would take many seconds to draw the weights
        save_model(workload, partial)
    partial.rename(folder)
    return {}


def _without_saving(task: Task, config: Config, world: World) -> dict[str, Any]:
    """Adds rank 0's reserved memory, which counts the graphs' pools."""
    start = time.perf_counter()
    with mock.patch.object(TrainState, "save"), mock.patch.object(TrainState, "write_model"):
        record = task(config, world)
    if world.rank == 0:
        record["reserved_bytes"] = torch.cuda.max_memory_reserved() if world.device.type == "cuda" else None
        record["allocated_bytes"] = torch.cuda.max_memory_allocated() if world.device.type == "cuda" else None
        record["seconds_to_first_step"] = record["ends"][0] - start
    return record


def _microbatches(cell: Cell, steps: int) -> list[list[dict[str, torch.Tensor]]]:
    """Each step's. With padding they carry the step's count of labels, which the model divides its loss by."""
    size = cell.microbatch_size
    if not cell.is_padded:
        by_step = (step_tokens(cell, step).split(size) for step in range(steps))
        return [[{"input_ids": ids, "labels": ids} for ids in microbatches] for microbatches in by_step]
    return [
        [
            finetune_data.pad(microbatch) | {"num_items_in_batch": torch.tensor(finetune_data.counted(rows))}
            for microbatch in finetune_data.split(rows, size)
        ]
        for rows in finetune_data.rows_by_step(cell, steps)
    ]


def _plain(cell: Cell, folder: Path, rate: float, config: Config, world: World) -> dict[str, Any]:
    """An ordinary loop, which like pipetrain waits for the device once a step. At O2 it keeps fp32 masters."""
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    parameters = list(model.to(world.device).train().parameters())
    halves = parameters if cell.precision == "O2" else []
    if halves:
        parameters = [half.detach().clone().requires_grad_() for half in halves]
        for half, master in zip(halves, parameters):
            half.data, master.grad = half.data.bfloat16(), torch.zeros_like(master)
    optimizer = torch.optim.AdamW(parameters, lr=rate, weight_decay=WEIGHT_DECAY, fused=True)
    model = torch.compile(model, dynamic=cell.is_padded or None) if config.compile.enabled else model
    ends, losses = [], []
    for microbatches in _microbatches(cell, config.train.steps or 0):
        world.activity = f"step {len(ends) + 1}"
        total = torch.zeros((), device=world.device)
        # All at once, since a copy waits for the device.
        for microbatch in [{key: item.to(world.device) for key, item in each.items()} for each in microbatches]:
            with torch.autocast(world.device.type, torch.bfloat16, enabled=cell.precision == "bf16"):
                loss = model(**microbatch).loss / (1 if cell.is_padded else cell.microbatches)
            loss.backward()
            for half, master in zip(halves, parameters):
                master.grad += half.grad
                half.grad = None
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad(set_to_none=not halves)
        for half, master in zip(halves, parameters):
            half.data.copy_(master.detach())
        ends.append(ours.time_when_idle())
        losses.append(total.item())
    return {"ends": ends, "losses": losses}
