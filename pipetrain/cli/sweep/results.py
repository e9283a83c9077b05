"""A sweep's results, as a table, results.csv and a picture."""

import csv
import dataclasses
import io
import json
import re
from pathlib import Path
from typing import Any

from pipetrain.cli.runs.comparison import Entry, compare, draw
from pipetrain.cli.runs.folders import Run
from pipetrain.cli.runs.table import Row, print_table
from pipetrain.config.overrides import Override
from pipetrain.utils import run_folder, run_log
from pipetrain.utils.files import write_whole, writing

RESULTS = "results.csv"
FIGURES = ("steps", "loss", "eval_loss", "samples_per_second", "tokens_per_second")
_FILES = {"train": run_folder.SUMMARY, "simulate": run_folder.PLAN}
_FORMULA = re.compile(r"(?![-+][\d.]+(e[-+]?\d+)?\Z)([\t\r]|\s*[-+=@])", re.IGNORECASE)


def figures_in(folder: Path, command: str) -> dict[str, Any]:
    """The numbers at the top of the JSON file that the command wrote, if it writes one."""
    path = folder / _FILES.get(command, f"{command}.json")
    values = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if peaks := [rank["total"] for rank in values.get("memory") or [] if command == "plan"]:
        values["memory_gib"] = max(peaks) / 2**30
    return {name: value for name, value in values.items() if isinstance(value, int | float | None) and name != "format"}


def training_figures(summary: dict[str, Any]) -> dict[str, Any]:
    """Its columns of results.csv."""
    names = (*FIGURES, *(name for name in summary if name.startswith(("eval_", "best_"))))
    return {name: summary.get(name) for name in names}


def report(rows: list[dict[str, Any]], folder: Path, command: str = "train") -> None:
    """The table comes first, as a full disk must not lose it too."""
    if not rows:
        return
    names, titles = list(dict.fromkeys(name for row in rows for name in row["figures"])), ("job", "overrides")
    ranked = []
    print()
    if command in ("train", "eval"):
        ranked = compare([Entry(str(row["job"]), _run_of(row, command), row["overrides"]) for row in rows], *titles)
    else:
        shown = [Row(str(row["job"]), row["overrides"], row["status"], row["figures"]) for row in rows]
        print_table(titles, shown, {name: (name.replace("_", " "), ".4g") for name in names})
    for row in rows:
        if row["error"]:
            print(f"Job {row['job']} {row['status']}: {row['error']}\n  See {run_log.find(Path(row['folder']))}")
    _write(_as_csv(rows, names), folder / RESULTS)
    print(f"Results: {folder / RESULTS}")
    draw(ranked, folder)


def _run_of(row: dict[str, Any], command: str) -> Run:
    if command != "train":
        return Run(Path(row["folder"]), row["status"], {}, row["figures"], {})
    run = Run.read(Path(row["folder"]))
    return run if row["status"] == "done" else dataclasses.replace(run, status=row["status"])


def _as_csv(rows: list[dict[str, Any]], figures: list[str]) -> str:
    values = [{item.key: item.text for item in map(Override.parse, row["overrides"])} for row in rows]
    keys = dict.fromkeys(key for row in values for key in row)
    columns = list(dict.fromkeys(["job", "overrides", *keys, "status", *figures, "folder", "error"]))
    lines = [own | row | row["figures"] | {"overrides": " ".join(row["overrides"])} for row, own in zip(rows, values)]
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, line) for line in [columns, *(map(line.get, columns) for line in lines)])
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run `+model.depth=4` as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _write(text: str, path: Path) -> None:
    """The earlier file moves only once the new one is whole."""
    new = path.with_name(f".{path.name}.new")
    with writing(path):
        write_whole(new, text)
        if path.exists():
            print(f"The earlier {RESULTS} is now {path.rename(run_folder.place_aside(path.parent, RESULTS))}.")
        new.rename(path)
