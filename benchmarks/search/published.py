"""Plans published GPU runs of other trainers, and compares the predictions with their measurements.

python -m benchmarks.search.published [--own-passes] [--rows] [GROUP ...]
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.search.groups import GROUPS, OUTLIER, Run, overrides, read_runs


class Outcome(NamedTuple):
    run: Run
    predicted: float  # tokens a second on each GPU
    fits: bool
    peak_gib: float

    @property
    def measured(self) -> float:
        """Zero for a run that ran out of memory."""
        return float(self.run["tokens_per_s_per_gpu"] or 0)


def predict_runs(runs: Sequence[Run], own_passes: bool) -> list[Outcome]:
    """They share a model and a microbatch size, and so one capture."""
    from pipetrain import load_config, schedule
    from pipetrain.compiler.compile import plan
    from pipetrain.distributed.devices import resolve_mesh
    from pipetrain.trainer.build import build_objective, plan_settings
    from pipetrain.trainer.graph_job import capture_step
    from pipetrain.trainer.hardware import resolve_hardware
    from pipetrain.trainer.preview import outline_job, tracing_device

    configs, outcomes = [load_config(overrides(run, own_passes=own_passes)) for run in runs], []
    data, model = outline_job(first := configs[0])
    with tracing_device(first) as device:
        objective = build_objective(model.module, first, device)
        graph = capture_step(first, data, objective, device, None, False, first.train.microbatch_samples).graph
    for run, config in zip(runs, configs):
        mesh = resolve_mesh(config)
        hardware = resolve_hardware(config, mesh.size(), device, None)
        prediction = schedule.predict(plan(graph, hardware, mesh, plan_settings(config, state_ratio=2.0)).plan)
        tokens, peak = config.train.batch_size * GROUPS[run["group"]].sequence, max(prediction.peak_bytes)
        outcomes.append(
            Outcome(run, tokens / prediction.step_seconds / mesh.size(), peak <= hardware.memory, peak / 2**30)
        )
    return outcomes


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Spearman's. Ties share the mean of their ranks."""
    ranks = [[sum((at < value) + (at == value) / 2 for at in values) for value in values] for values in (first, second)]
    return float(np.corrcoef(ranks)[0, 1])


def measures(outcomes: Sequence[Outcome]) -> list[float]:
    """The rank correlation, our first run's share of the best, the median error, and the share of right verdicts."""
    ran = [each for each in outcomes if each.measured]
    measured, predicted = [each.measured for each in ran], [each.predicted for each in ran]
    return [
        rank_correlation(predicted, measured),
        max(ran, key=lambda each: each.predicted).measured / max(measured),
        statistics.median(abs(each.predicted / each.measured - 1) for each in ran),
        statistics.mean(each.fits == bool(each.measured) for each in outcomes),
    ]


def table(outcomes: Sequence[Outcome]) -> str:
    def by_group(some: Sequence[Outcome]) -> dict[str, list[Outcome]]:
        groups = {name: [each for each in some if each.run["group"] == name] for name in GROUPS}
        return {name: members for name, members in groups.items() if members}

    def medians(some: Sequence[Outcome]) -> list[float]:
        return list(map(statistics.median, zip(*map(measures, by_group(some).values()))))

    rows = {f"{name} | {len(members)}": measures(members) for name, members in by_group(outcomes).items()}
    rows["Median of the groups | "] = medians(outcomes)
    usual = [each for each in outcomes if (each.run["group"], each.measured) != OUTLIER]
    if len(usual) < len(outcomes):
        members = by_group(usual)[OUTLIER[0]]
        rows[f"{OUTLIER[0]} without its outlier | {len(members)}"] = measures(members)
        rows["Median of the groups without it | "] = medians(usual)
    lines = [
        "| Group | Runs | Rank correlation | Our first over the best | Median error | Fit told right |",
        "|---|---|---|---|---|---|",
        *(
            f"| {name} | {rank:.2f} | {first:.2f} | {error:.0%} | {right:.0%} |"
            for name, (rank, first, error, right) in rows.items()
        ),
        "| All runs | {} | | | {:.0%} | {:.0%} |".format(len(outcomes), *measures(outcomes)[2:]),
    ]
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search.published", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"the start of a name among {', '.join(GROUPS)}")
    parser.add_argument("--own-passes", action="store_true", help="plan with pipetrain's own passes and cuts")
    parser.add_argument("--rows", action="store_true", help="print every run")
    options = parser.parse_args(arguments)
    if not (runs := [run for run in read_runs() if run["group"].startswith(tuple(options.groups or GROUPS))]):
        parser.error(f"no group is named {' or '.join(options.groups)}")

    def captured_alike(run: Run) -> tuple[str, str]:
        return run["group"], run["microbatch"]

    batches = [list(alike) for _, alike in itertools.groupby(sorted(runs, key=captured_alike), captured_alike)]
    with multiprocessing.get_context("spawn").Pool(min(len(batches), len(os.sched_getaffinity(0)))) as pool:
        found = pool.map(partial(predict_runs, own_passes=options.own_passes), batches, chunksize=1)
    outcomes = sorted(itertools.chain(*found), key=lambda each: (each.run["group"], -each.measured))
    for each in outcomes if options.rows else ():
        print(*each.run.values(), f"predicted {each.predicted:.0f} in {each.peak_gib:.1f} GiB", sep=",")
    print(table(outcomes))


if __name__ == "__main__":
    main()
