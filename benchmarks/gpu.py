"""Runs the tests marked `gpu`, then times CUDA graphs on, graphs off and plain PyTorch: python -m benchmarks.gpu"""

import argparse
import functools
import itertools
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.throughput import ours
from benchmarks.throughput.workloads import CLIP_NORM, LR, WEIGHT_DECAY, WORKLOADS, Cell, save_model, step_tokens
from pipetrain.config.load import load_config
from pipetrain.config.schema import Config
from pipetrain.launch import launch
from pipetrain.launch.world import World
from pipetrain.snapshots import Snapshots

PLAIN = "plain PyTorch, 1 device"
UNTIMED_STEPS = 5  # the graphs' warm-up, their capture, and one more
TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}


def plain(cell: Cell, folder: Path, config: Config, world: World) -> dict[str, Any]:
    """An ordinary loop, which like pipetrain waits for the device once a step."""
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    parameters = list(model.to(world.device).train().parameters())
    optimizer = torch.optim.AdamW(parameters, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)
    model = torch.compile(model) if config.compile.enabled else model
    ends, losses = [], []
    for tokens in [step_tokens(cell, step) for step in range(config.train.steps or 0)]:
        world.activity = f"step {len(ends) + 1}"
        total = torch.zeros((), device=world.device)
        for microbatch in tokens.to(world.device).split(cell.microbatch_size):
            with torch.autocast(world.device.type, torch.bfloat16, enabled=cell.precision == "bf16"):
                loss = model(microbatch, labels=microbatch).loss / cell.microbatches
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
        ends.append(time.perf_counter())
    return {"ends": ends, "losses": losses}


def weighed(task: Callable[[Config, World], dict[str, Any]], config: Config, world: World) -> dict[str, Any]:
    """Adds rank 0's reserved memory, which counts the graphs' pools. The untimed save at the end is left out."""
    with mock.patch.object(Snapshots, "save"):
        record = task(config, world)
    return record | {"bytes": torch.cuda.max_memory_reserved() if world.device.type == "cuda" else 0}


def contenders(cards: int, options: argparse.Namespace) -> dict[str, str]:
    """Each one's overrides."""
    found = {PLAIN: "mesh.pp=1"}
    for ranks, graphs in itertools.product((1, 2) if cards > 1 else (1,), ("off", "on")):
        found[f"graphs {graphs}, pp={ranks}"] = f"mesh.pp={ranks} cuda_graph.enabled={graphs == 'on'}"
    if options.compiled:
        found |= {f"{name}, compiled": at + ours.COMPILED for name, at in found.items() if "graphs off" not in name}
    return found | {settings: f"mesh.pp=1 {settings}" for settings in options.extra}


def compare(cell: Cell, scratch: Path, options: argparse.Namespace) -> tuple[list[str], bool]:
    """The table's rows, and whether all contenders had the same losses."""
    folder, steps = scratch / "model", UNTIMED_STEPS + options.steps
    entries = contenders(torch.cuda.device_count(), options)
    seconds: dict[str, list[float]] = {name: [] for name in entries}
    records: dict[str, dict[str, Any]] = {}
    for _, (name, settings) in itertools.product(range(options.rounds), entries.items()):
        contender = f"{ours.NAME} launch.device={options.device} {settings}"
        task = functools.partial(plain, cell, folder) if name.startswith(PLAIN) else ours.train
        config = load_config(ours.overrides(contender, cell, folder, steps))
        run_dir = Path(tempfile.mkdtemp(dir=scratch))
        records[name] = record = launch(
            functools.partial(weighed, task), config, run_dir, preload=[ours.__name__, Snapshots.__module__]
        )
        seconds[name] += [end - start for start, end in itertools.pairwise(record["ends"][UNTIMED_STEPS - 1 :])]
        print(f"{cell.name}, {name}: {1000 * statistics.median(seconds[name]):.1f} ms a step", flush=True)
    is_close = functools.partial(math.isclose, rel_tol=TOLERANCES[cell.precision])
    expected = records[PLAIN]["losses"][: UNTIMED_STEPS + 2]  # later ones drift apart by rounding
    equal = {name: all(map(is_close, records[name]["losses"], expected)) for name in entries}
    typical = {name: statistics.median(times) for name, times in seconds.items()}
    rows = [
        f"| {cell.name} | {name} | {1000 * typical[name]:.1f} | {typical[PLAIN] / typical[name]:.2f} "
        f"| {records[name]['bytes'] / 2**20:.0f} | {'equal' if equal[name] else 'DIFFERENT'} |"
        for name in entries
    ]
    return rows, all(equal.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--rounds", type=int, default=2, help="runs of each contender, in turn")
    parser.add_argument("--steps", type=int, default=20, help="timed steps in a run")
    parser.add_argument("--compiled", action="store_true", help="also plain PyTorch and graphs, both compiled")
    parser.add_argument("--try", dest="extra", action="append", default=[], metavar="OVERRIDES", help="a contender")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out this script")
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("torch sees no GPU, so nothing was tested or timed")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-rs"]
    passed = options.skip_tests or subprocess.run(tests, cwd=Path(__file__).parent.parent).returncode == 0
    rows = ["| Cell | Contender | ms a step | Times plain PyTorch | MiB | Losses |", "|---" * 6 + "|"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        save_model(options.workload, scratch / "model")
        results = [
            compare(WORKLOADS[options.workload].but(precision=at), scratch, options) for at in options.precisions
        ]
    hardware = torch.cuda.get_device_name(0) if options.device == "cuda" else "the CPU, where graphs are off"
    print(
        f"\ntorch {torch.__version__} on {hardware}\n", *rows, *(row for part, _ in results for row in part), sep="\n"
    )
    print(f"\nThe gpu tests {'were skipped' if options.skip_tests else 'passed' if passed else 'FAILED'}.")
    return 0 if passed and all(equal for _, equal in results) else 1


if __name__ == "__main__":
    sys.exit(main())
