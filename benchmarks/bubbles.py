"""Bubble rates of the schedules on twelve real GPU setups, beside the published ones.

    python benchmarks/bubbles.py [FILE.csv]

The job times and the first three rates are from Qi et al., "Zero Bubble Pipeline Parallelism" (arXiv 2401.10241),
Tables 1, 3, 5 and 9. Those rates are 1 - work / the longest span of one rank from its first job to its last.
`zb_v_step` is the authors' V scheduler at 1F1B's memory, replayed on the same times, as 1 - work / the whole step.
A CSV file with a column for each field of `Setup` replaces the built-in setups. Exits with 1 if a target is missed.
"""

import argparse
import csv
import time
from pathlib import Path
from typing import NamedTuple

from pipetrain.cli.simulate import simulate
from pipetrain.config.schema import Config, MeshConfig, PipelineConfig, SimulateConfig
from pipetrain.schedule import Prediction, predict

TOLERANCE = 0.0005


class Setup(NamedTuple):
    model: str
    ranks: int
    microbatches: int
    forward: float
    backward_input: float
    backward_weight: float
    latency: float
    weight_memory: float
    one_f_one_b: float  # the column `1f1b`
    zb_h1: float
    zb_1p: float
    zb_v_step: float


SETUPS = [
    Setup("1.5B", 8, 24, 18.522, 18.086, 9.337, 0.601, 0.3664, 0.2431, 0.1585, 0.1585, 0.0722),
    Setup("1.5B", 8, 32, 18.513, 18.086, 9.331, 0.626, 0.3664, 0.1985, 0.1242, 0.1242, 0.0557),
    Setup("1.5B", 8, 64, 18.546, 18.097, 9.321, 0.762, 0.3664, 0.1240, 0.0674, 0.0674, 0.0302),
    Setup("6.2B", 8, 24, 29.718, 29.444, 19.927, 0.527, 0.4324, 0.2347, 0.1323, 0.1323, 0.0606),
    Setup("6.2B", 8, 32, 29.802, 29.428, 19.530, 0.577, 0.4324, 0.1898, 0.1045, 0.1045, 0.0471),
    Setup("6.2B", 8, 64, 29.935, 29.621, 19.388, 0.535, 0.4324, 0.1091, 0.0554, 0.0554, 0.0239),
    Setup("14.6B", 16, 48, 11.347, 11.248, 8.132, 0.377, 0.4324, 0.2552, 0.1397, 0.1397, 0.0714),
    Setup("14.6B", 16, 64, 11.307, 11.254, 8.101, 0.379, 0.4324, 0.2082, 0.1088, 0.1088, 0.0546),
    Setup("14.6B", 16, 128, 11.325, 11.308, 8.109, 0.378, 0.4324, 0.1251, 0.0576, 0.0576, 0.0280),
    Setup("28.3B", 32, 96, 10.419, 10.207, 7.715, 0.408, 0.4324, 0.2646, 0.1421, 0.1421, 0.0763),
    Setup("28.3B", 32, 128, 10.408, 10.204, 7.703, 0.408, 0.4324, 0.2168, 0.1106, 0.1106, 0.0583),
    Setup("28.3B", 32, 256, 10.402, 10.248, 7.698, 0.460, 0.4324, 0.1352, 0.0594, 0.0594, 0.0310),
]


def read_setups(path: Path) -> list[Setup]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    columns = {"1f1b" if name == "one_f_one_b" else name: kind for name, kind in Setup.__annotations__.items()}
    try:
        setups = [Setup(*(kind(row[name]) for name, kind in columns.items())) for row in rows]
    except (KeyError, TypeError, ValueError) as error:
        raise SystemExit(
            f"{path}: every row needs a comma-separated value for {', '.join(columns)} ({error!r})."
        ) from None
    if not setups:
        raise SystemExit(f"{path} has no rows.")
    return setups


def run(setup: Setup, schedule: str, chunks: int | None = None) -> Prediction:
    costs = [setup.forward, setup.backward_input, setup.backward_weight]
    config = Config(
        mesh=MeshConfig(pp=setup.ranks),
        pipeline=PipelineConfig(schedule=schedule, chunks=chunks),
        simulate=SimulateConfig(setup.microbatches, costs, setup.latency, setup.weight_memory),
    )
    return predict(simulate(config))


def paper_rate(prediction: Prediction) -> float:
    longest = max(spans[-1].end - spans[0].start for spans in prediction.spans)
    return 1 - sum(prediction.stage_seconds) / len(prediction.spans) / longest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", nargs="?", type=Path)
    path = parser.parse_args().csv
    setups = read_setups(path) if path else SETUPS
    print("| Model | Ranks x microbatches | 1f1b | zb_h1 | auto, one chunk | auto | Chunks | CPU seconds |")
    print("|---" * 8 + "|")
    missed = better = 0
    for setup in setups:
        plain, split = (paper_rate(run(setup, name)) for name in ("1f1b", "zb_h1"))
        single = run(setup, "auto", chunks=1).bubble
        started = time.process_time()
        free = run(setup, "auto")
        seconds = time.process_time() - started
        pairs = [
            (plain, setup.one_f_one_b),
            (split, setup.zb_h1),
            (single, setup.zb_1p),
            (free.bubble, setup.zb_v_step),
        ]
        missed += any(abs(ours - theirs) > TOLERANCE for ours, theirs in pairs[:2])
        missed += any(ours - theirs > TOLERANCE for ours, theirs in pairs[2:])
        better += free.bubble < setup.zb_v_step - TOLERANCE
        rates = " | ".join(f"{ours:.4f} ({theirs:.4f})" for ours, theirs in pairs)
        chunks = len(free.stage_seconds) // setup.ranks
        print(
            f"| {setup.model} | {setup.ranks} x {setup.microbatches} | {rates} | {chunks} | {seconds:.1f} |", flush=True
        )
    print(f"\nPublished rates are in brackets. Targets missed: {missed}.")
    print(f"auto beats the V scheduler on {better} of {len(setups)}.")
    return int(missed > 0 or 2 * better < len(setups))


if __name__ == "__main__":
    raise SystemExit(main())
