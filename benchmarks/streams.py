"""How a run's memory grows with the samples that it takes from a stream.

    python benchmarks/streams.py [--samples 20000 200000] [--stream plain] [OVERRIDES]

A small model trains on two pipeline ranks for one epoch of a stream of unknown length. `plain` makes its samples up.
`hf` is a Hugging Face stream over JSON Lines files, with a shuffle buffer. Memory is the peak of the anonymous
resident pages (Linux) of the launcher, the ranks and their loading processes. A page that they share counts once.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import IterableDataset

MEMORY_LIMIT = 1.1
WIDTH = 512  # numbers in a sample. Keeping 200,000 samples would take gigabytes.
FILE_ROWS = 1000  # `shuffle` reads from ten files at a time, so both runs must have at least ten


def rows(count: int) -> Iterator[dict[str, Any]]:
    draw = random.Random(0)
    return ({"x": list(draw.randbytes(WIDTH)), "y": index % 2} for index in range(count))


class Plain(IterableDataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return rows(self.count)


def hf_stream(folder: str) -> Any:
    from datasets import load_dataset

    stream = load_dataset("json", data_files=f"{folder}/*.jsonl", split="train", streaming=True)
    return stream.shuffle(seed=0, buffer_size=1000)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(x / 256), y)


def write_files(folder: Path, count: int) -> None:
    for index, row in enumerate(rows(count)):
        with (folder / f"{index // FILE_ROWS}.jsonl").open("a") as file:
            print(json.dumps(row), file=file)


def megabytes(launcher: psutil.Process) -> float:
    total = 0
    for process in (launcher, *launcher.children(recursive=True)):
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss_Anon:"))
    return total / 1e6


def peak_megabytes(*arguments: str) -> float:
    """Of `pipetrain ARGUMENTS`, run beside the benchmarks' modules."""
    command, peak = [sys.executable, "-m", "pipetrain", *arguments], 0.0
    with psutil.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, megabytes(launcher))
            time.sleep(0.2)
    if launcher.returncode:
        sys.exit(f"The run failed: pipetrain {' '.join(arguments)}")
    return peak


def measure(count: int, stream: str, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        data = ["data.train._target_=streams.Plain", f"+data.train.count={count}"]
        if stream == "hf":
            write_files(Path(folder), count)
            data = ["data.train._target_=streams.hf_stream", f"+data.train.folder={folder}"]
        sizes = "mesh.pp=2", "train.batch_size=64", "train.microbatch_size=32", f"hydra.run.dir={folder}/run"
        peak = peak_megabytes("model._target_=streams.Classifier", *data, *sizes, *overrides)
        steps = len(Path(folder, "run", "metrics.jsonl").read_text().splitlines())
        print(f"{count:,} samples: {steps:,} steps, {peak:.0f} MB")
        return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, nargs=2, default=[20_000, 200_000])
    parser.add_argument("--stream", choices=["plain", "hf"], default="plain")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    small, large = (measure(count, args.stream, args.overrides) for count in args.samples)
    print(f"memory x{large / small:.2f} (limit {MEMORY_LIMIT})")
    sys.exit(large / small >= MEMORY_LIMIT)


if __name__ == "__main__":
    main()
