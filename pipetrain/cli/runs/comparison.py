"""Runs in order of merit, as a table and a picture."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetrain.cli.runs import folders
from pipetrain.cli.runs.folders import Run
from pipetrain.cli.runs.table import MOST_SETTINGS, Row, print_table
from pipetrain.config import record
from pipetrain.config.paths import missing
from pipetrain.config.typed import leaves
from pipetrain.report import curves
from pipetrain.report.metrics_file import is_number
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.files import write_whole, writing
from pipetrain.utils.redaction import is_credential

PICTURE = "runs.svg"
_OF_THE_PLACE = ("import_paths", "launch.address")


@dataclass(frozen=True)
class Entry:
    name: str
    run: Run
    settings: list[str]  # those that tell it from the others, each as KEY=VALUE


def runs_command(arguments: Sequence[str]) -> None:
    if not arguments:
        raise RefusedError("runs takes folders of runs, as in: pipetrain runs outputs runs/first")
    found: dict[Path, Path] = {}
    for top in (Path(argument).expanduser() for argument in arguments):
        if not top.is_dir():
            raise RefusedError(f"runs: {top} is a file. Name a folder.") if top.exists() else missing("runs", top)
        if not (inside := [*folders.find(top)]):
            raise RefusedError(f"runs: there is no run in {top}, nor in any folder below it.")
        found = {folder.resolve(): folder for folder in inside} | found
    runs = [Run.read(folder) for folder in sorted(found.values())]
    entries = [Entry(str(run.folder), run, own) for run, own in zip(runs, _differing(runs))]
    draw(compare(entries, "run", "settings that differ"), Path())


def compare(entries: Sequence[Entry], *titles: str) -> list[Entry]:
    """Prints the table, with these titles over the names and the settings. Returns the entries best first."""
    runs = [entry.run for entry in entries]
    figures, formats = [dict(run.figures) for run in runs], {"steps": ("steps", ".0f")}
    metric, mode = _shared_best(runs)
    if metric and mode:
        figures = [own | run.best(metric, mode) for own, run in zip(figures, runs)]
        formats |= {"best_value": (f"best {metric.replace('_', ' ')}", ".4f"), "best_step": ("at step", ".0f")}
        key, basis = "best_value", f"the best {metric} (checkpoint.best)"
    else:
        key, mode = "eval_loss" if any("eval_loss" in own for own in figures) else "loss", "min"
        basis = f"the last {key}"

    def rank(index: int) -> list[float]:
        """Runs without the figure come last."""
        signs = {key: -1 if mode == "max" else 1, "loss": 1}
        values = ((sign, figures[index].get(name, math.inf)) for name, sign in signs.items())
        return [sign * value if is_number(value) else math.inf for sign, value in values]

    evaluated = dict.fromkeys(name for own in figures for name in own if name.startswith("eval_"))
    formats |= {name: (name.replace("_", " "), ".4f") for name in ("loss", "eval_loss", *evaluated)}
    formats["samples_per_second"] = "samples/s", ".1f"
    order = sorted(range(len(entries)), key=rank)
    rows = [Row(entries[at].name, entries[at].settings, runs[at].status, figures[at]) for at in order]
    print_table(titles, rows, {name: style for name, style in formats.items() if any(name in own for own in figures)})
    print(f"Ranked by {basis}, {'highest' if mode == 'max' else 'lowest'} first.")
    return [entries[at] for at in order]


def draw(entries: Sequence[Entry], folder: Path) -> None:
    drawn = {"  ".join([entry.name, *filter(None, entry.settings)]): entry.run.series for entry in entries}
    if any(drawn.values()):
        path = run_folder.own_path(folder / PICTURE, curves.is_comparison)
        with writing(path):
            write_whole(path, curves.draw_comparison(drawn).decode())
        print(f"Curves: {path}")


def _shared_best(runs: Sequence[Run]) -> tuple[str | None, str | None]:
    """The metric of `checkpoint.best` and its mode, if all the runs that have begun agree on them."""
    begun = [run for run in runs if run.series]
    metrics = {str(run.settings.get("checkpoint.best") or "") for run in begun}
    if len(metrics) != 1 or not (metric := metrics.pop()):
        return None, None
    modes = {run.best_mode for run in begun} - {None}
    return (metric, modes.pop()) if len(modes) == 1 else (None, None)


def _differing(runs: Sequence[Run]) -> list[list[str]]:
    """For each run, KEY=VALUE for each key that is not the same in all."""
    every_key = {key: None for run in runs for key in run.settings}
    records = [run.settings and record.with_defaults(run.settings, every_key) for run in runs]
    first, *others = [*filter(None, records)] or [{}]
    differing = {key for other in others for key, _, _ in record.differences(first, other)}
    keys = sorted(differing.difference(_OF_THE_PLACE))

    def shown(settings: Mapping[str, Any], key: str) -> str:
        value = settings.get(key)
        if not settings or (value is None and len(keys) > MOST_SETTINGS):  # as between two recipes
            return ""
        texts = [(path[-1], text) for path, text in leaves(value, tuple(key.split("."))) if isinstance(text, str)]
        if not record.has_reference(value) and any(is_credential(*each) for each in texts):
            return f"{key}={record.NOT_SHOWN}"
        return f"{key}={value if isinstance(value, str) and value.isprintable() else _compact(value)}"

    return [[shown(settings, key) for key in keys] for settings in records]


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
