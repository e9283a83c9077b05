"""How the memory of `pipetrain eval` and `pipetrain predict` grows with the samples.

    python benchmarks/evaluation.py [--samples 10000 100000] [OVERRIDES]

A classifier of 256 classes runs on two pipeline ranks, and `eval` computes F1 and the accuracy. Keeping the scores of
100,000 samples would take 100 MB as a tensor. Memory is measured as in streams.py.
"""

import argparse
import sys
import tempfile

import torch
from streams import MEMORY_LIMIT, peak_megabytes
from torch import nn

WIDTH, CLASSES = 64, 256


class Rows:
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor | int]:
        return {"x": torch.randn(WIDTH, generator=torch.Generator().manual_seed(index)), "y": index % CLASSES}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, CLASSES))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(x), y)


def measure(command: str, count: int, overrides: list[str]) -> float:
    data = [
        line
        for split in ("train", "eval")
        for line in (f"data.{split}._target_=evaluation.Rows", f"+data.{split}.count={count}")
    ]
    settings = "mesh.pp=2", "train.batch_size=256", "train.microbatch_size=64", "log.metrics=[f1,accuracy]"
    with tempfile.TemporaryDirectory() as folder:
        job = "model._target_=evaluation.Classifier", *data, *settings, f"hydra.run.dir={folder}"
        peak = peak_megabytes(command, *job, *overrides)
    print(f"{command}, {count:,} samples: {peak:.0f} MB")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    ratios = []
    for command in ("eval", "predict"):
        small, large = (measure(command, count, args.overrides) for count in args.samples)
        ratios.append(large / small)
        print(f"{command}: memory x{ratios[-1]:.2f} (limit {MEMORY_LIMIT})")
    sys.exit(max(ratios) >= MEMORY_LIMIT)


if __name__ == "__main__":
    main()
