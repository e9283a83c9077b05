"""Finding run folders, and reading how far each run has come, even while it runs."""

import json
import os
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetrain.cli.run_record import recorded_settings
from pipetrain.report.curves import Series, series_of
from pipetrain.report.metrics_file import read_lines, strict
from pipetrain.utils import run_folder, run_log

_RECENT_STEPS = 100  # whose median speed is shown, as in summary.json
_HOLD_NO_RUNS = (run_folder.SET_ASIDE, run_folder.CHECKPOINTS)


@dataclass(frozen=True)
class Run:
    folder: Path
    status: str
    settings: dict[str, Any]  # under dotted keys; empty if it has no record
    figures: dict[str, Any]  # as in summary.json, which an unfinished run lacks
    series: Series

    @classmethod
    def read(cls, folder: Path) -> "Run":
        series: Series = {}
        with suppress(OSError):
            series = series_of(read_lines(folder / run_folder.METRICS))
        figures, summary = _figures_of(series), read_json(folder / run_folder.SUMMARY)
        if "steps" not in summary or figures.get("steps", summary["steps"]) != summary["steps"]:
            summary = {}  # a later start has trained on
        status = _status(folder, summary)
        if not run_folder.is_training_run(folder) and (evaluation := read_json(folder / run_folder.EVAL)):
            status, figures = "done", evaluation
        return cls(folder, status, recorded_settings(folder, {}) or {}, figures | summary, series)

    @property
    def best_mode(self) -> str | None:
        """Whether the metric of `checkpoint.best` is best at its min or max. Only the ranks can work out `auto`."""
        mode = self.figures.get("best_mode") or self.settings.get("checkpoint.best_mode")
        if mode == "auto":
            with suppress(LookupError, TypeError):  # the checkpoint's own reader would import torch
                newest = run_folder.checkpoint_paths(self.folder / run_folder.CHECKPOINTS)[0]
                mode = read_json(newest / "index.json")["state"]["best"]["mode"]
        return mode if mode in ("min", "max") else None

    def best(self, metric: str, mode: str) -> dict[str, Any]:
        """`best_value` and `best_step`, so far."""
        if self.figures.get("best_metric") == metric:
            return {name: self.figures.get(name) for name in ("best_value", "best_step")}
        values = {step: value for step, value in self.series.get(metric, {}).items() if value is not None}
        step = (max if mode == "max" else min)(values, key=values.__getitem__, default=None)
        return {"best_value": None if step is None else values[step], "best_step": step}


def find(top: Path) -> Iterator[Path]:
    """The runs at and below `top`."""
    seen = set()
    for parent, folders, files in os.walk(top, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        is_run = is_new and _is_run(Path(parent), files)
        skipped = _HOLD_NO_RUNS if is_run else (run_folder.SET_ASIDE,)
        folders[:] = sorted(name for name in folders if is_new and name not in skipped and not name.startswith("."))
        if is_run:
            yield Path(parent)


def _is_run(folder: Path, files: list[str]) -> bool:
    if run_folder.METRICS in files and run_folder.is_ours(folder / run_folder.METRICS):
        return True
    if run_folder.LOCK not in files and run_folder.EVAL not in files:
        return False
    return run_folder.is_training_run(folder) or "eval_loss" in read_json(folder / run_folder.EVAL)


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing or is no JSON object."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(values := json.loads(path.read_bytes()), dict):
            return strict(values)
    return {}


def _figures_of(series: Series) -> dict[str, Any]:
    steps = [step for values in series.values() for step in values]
    figures: dict[str, Any] = {"steps": max(steps)} if steps else {}
    for name, values in series.items():
        finite = [value for value in values.values() if value is not None]
        if name.startswith("eval_"):
            figures[name] = values[max(values)]
        elif name == "loss" and finite:
            figures[name] = finite[-1]
        elif name.endswith("_per_second") and finite:
            figures[name] = statistics.median(finite[-_RECENT_STEPS:])
    return figures


def _status(folder: Path, summary: dict[str, Any]) -> str:
    if run_folder.is_live(folder):
        return "running"
    if summary:
        return (
            "interrupted" if summary.get("stop_signal") else "stopped early" if summary.get("stopped_early") else "done"
        )
    return "failed" if run_log.has_failed(folder) else "unfinished"
