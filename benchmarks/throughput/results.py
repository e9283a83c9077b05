"""The results file: a JSON line for each run."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]

DEFAULTS = "pipetrain"  # the contender that the others are paired with


@dataclass(frozen=True)
class Result:
    """A contender's runs in one cell, from the latest series that ran it."""

    contender: str
    runs: list[Record]
    unit: float = 1.0  # the seconds of a step at our defaults, which a paired run's ratios are of

    @property
    def seconds(self) -> float:
        if "ratios" in self.runs[0]:
            return self.unit * statistics.median(ratio for run in self.runs for ratio in run["ratios"])
        return statistics.median(statistics.median(run["seconds"]) for run in self.runs)

    @property
    def memory(self) -> float:
        """The heaviest rank's peak resident bytes, above what it held when its task began."""
        return statistics.median(max(run["peak_bytes"]) for run in self.runs)

    @property
    def series(self) -> str:
        return self.runs[-1]["series"]


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Record] = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def add(self, record: Record) -> None:
        self.records.append(record)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def latest(self, cell: str, contender: str) -> list[Record]:
        found = [record for record in self.records if (record["cell"], record["contender"]) == (cell, contender)]
        return [record for record in found if record["series"] == found[-1]["series"]]

    def get(self, cell: str, contender: str) -> Result | None:
        runs = [record for record in self.latest(cell, contender) if {"seconds", "ratios"} & set(record)]
        defaults = self.get(cell, DEFAULTS) if runs and "ratios" in runs[0] else None
        return Result(contender, runs, defaults.seconds if defaults else 1.0) if runs else None

    def contenders(self, cell: str) -> list[str]:
        return list(dict.fromkeys(record["contender"] for record in self.records if record["cell"] == cell))

    def ranked(self, cell: str, contenders: Iterable[str]) -> list[Result]:
        found = filter(None, (self.get(cell, contender) for contender in contenders))
        return sorted(found, key=lambda result: result.seconds)

    def fastest(self, cell: str, contenders: Iterable[str]) -> Result | None:
        return next(iter(self.ranked(cell, contenders)), None)
