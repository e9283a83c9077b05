"""How long a command takes to get going, with an empty cache and with the one that it has left."""

import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.throughput import ours
from benchmarks.throughput.results import Results
from benchmarks.throughput.series import Series, say
from benchmarks.throughput.tables import Table
from benchmarks.throughput.workloads import WORKLOADS, Cell
from pipetrain.utils.run_folder import METRICS

TRAINING, PLAN = "command line", "plan recipe=llama_70b"
CACHES = ("empty", "warm")


def table(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    if series and cells:
        for _ in range(series.rounds):
            for cell in cells:
                if series.admits(cell, TRAINING, 0):
                    arguments = ours.overrides(ours.NAME, cell, series.model_folder(cell), _steps(cell))
                    _measure(series, cell.name, TRAINING, arguments, _steps(cell), series.log(cell, TRAINING))
        if series.admits(cells[0], PLAN, 0):
            _measure(series, PLAN, PLAN, PLAN.split(), None, series.log(cells[0], PLAN))
    table = Table("From starting the command", ["Cell", "Until", "Seconds with an empty cache", "With a warm one"])
    for cell in cells:
        if seconds := _medians(results, cell.name, TRAINING):
            table.add(cell.name, f"the end of step {_steps(cell)}", *_shown(seconds, ".1f"))
    for cell in (cell for cell in cells if cell.workload == "deep"):
        shallow = WORKLOADS["shallow"].but(precision=cell.precision)
        if ratios := [a / b for a, b in zip(*(_medians(results, at.name, TRAINING) for at in (cell, shallow)))]:
            table.add(f"{cell.name} over {shallow.name}", "", *_shown(ratios, ".2f"))
    if seconds := _medians(results, PLAN, PLAN):
        table.add(PLAN, "its end", *_shown(seconds, ".1f"))
    return table


def _steps(cell: Cell) -> int:
    """Where lengths change, the steps after the first may have to be planned too."""
    return 3 if cell.is_padded else 1


def _medians(results: Results, cell: str, contender: str) -> list[float]:
    """For each of CACHES. NaN if a run failed."""
    columns = zip(*(run["seconds_by_cache"] for run in results.latest(cell, contender) if "seconds_by_cache" in run))
    return [math.nan if None in column else statistics.median(column) for column in columns]


def _shown(figures: Sequence[float], form: str) -> list[str]:
    return ["failed" if math.isnan(figure) else format(figure, form) for figure in figures]


def _measure(series: Series, cell: str, label: str, arguments: Sequence[str], steps: int | None, log: Path) -> None:
    with tempfile.TemporaryDirectory(dir=series.scratch) as folder:
        seconds = [seconds_until(steps, arguments, Path(folder), log) for _ in CACHES]
    series.record(cell, label, {"seconds_by_cache": seconds})
    say(f"{cell}: " + ", ".join(f"{name} cache {own and round(own, 1)} s" for name, own in zip(CACHES, seconds)))


def seconds_until(step: int | None, arguments: Sequence[str], folder: Path, log: Path) -> float | None:
    """Until that step's line of metrics, or else the command's end. None if it fails. `folder` keeps its cache."""
    run_dir, environment = folder / "run", os.environ | {"PIPETRAIN_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "pipetrain", *arguments, f"hydra.run.dir='{run_dir}'"]
    metrics, start = run_dir / METRICS, time.perf_counter()
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        while process.poll() is None and not (step and metrics.exists() and metrics.read_text().count("\n") >= step):
            time.sleep(0.02)
        seconds = time.perf_counter() - start
    shutil.rmtree(run_dir, ignore_errors=True)  # or the next run would resume it
    return None if process.returncode else seconds
