"""The results file, which has a line of JSON for each trial, and the table made from it."""

import collections
import enum
import json
import re
import textwrap
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Outcome(enum.StrEnum):
    EQUAL = "equal"
    DIFFERS = "differs"
    FAILED = "failed"  # pipetrain refused it, crashed or hung
    BUILT = "built"  # only the plain loop has run
    NOT_BUILT = "not built"
    NO_LOSS = "no loss"


FAILURES = (Outcome.DIFFERS, Outcome.FAILED)


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, family: str, outcome: Outcome, cause: str = "", /, **facts: Any) -> None:
        with self.path.open("a") as file:
            print(json.dumps({"family": family, "outcome": outcome, "cause": cause, **facts}), file=file)
        if outcome is not Outcome.NO_LOSS:
            print(f"{family}: {outcome}", facts.get("stages", ""), cause.partition("\n")[0], flush=True)

    def records(self) -> list[Record]:
        return [json.loads(line) for line in self.path.read_text().splitlines()] if self.path.exists() else []

    def latest(self) -> dict[str, Record]:
        return dict(sorted({record["family"]: record for record in self.records()}.items()))


def _having(records: dict[str, Record], *outcomes: Outcome) -> list[Record]:
    return [record for record in records.values() if record["outcome"] in outcomes]


def summary(records: dict[str, Record], model_types: int) -> str:
    equal, failed = _having(records, Outcome.EQUAL), _having(records, *FAILURES)
    lines = []
    if tried := len(equal) + len(failed):
        eager = sum(record["stages"] == "eager" for record in equal)
        lines.append(
            f"{len(equal)} of {tried} families ({len(equal) / tried:.1%}) equal plain PyTorch at pp=2: "
            f"{len(equal) - eager} as a graph and {eager} in eager stages."
        )
    others = {
        "Trained only in plain PyTorch": len(_having(records, Outcome.BUILT)),
        "Not built": len(_having(records, Outcome.NOT_BUILT)),
        "Model types without a training loss": len(_having(records, Outcome.NO_LOSS)),
        "Model types not tried": model_types - len(records),
    }
    return " ".join(lines + [f"{name}: {count}." for name, count in others.items() if count])


def tables(records: dict[str, Record]) -> str:
    groups = collections.defaultdict(list)
    for record in _having(records, Outcome.EQUAL):
        marks = "†" * record["text_only"] + "‡" * record["seeds_itself"]
        groups[record["task"], record["stages"]].append(record["family"] + marks)
    equal = [(task[0].upper() + task[1:], stages, ", ".join(names)) for (task, stages), names in groups.items()]
    parts = [_table(("Task", "Stages", "Families that equal plain PyTorch"), sorted(equal))]
    for title, outcomes in (("Not equal", FAILURES), ("Not built", (Outcome.NOT_BUILT,))):
        causes = collections.defaultdict(list)
        for record in _having(records, *outcomes):
            line = re.sub(r"\S*/site-packages/", "", record["cause"].partition("\n")[0])
            causes[textwrap.shorten(line, 160, placeholder=" ...").replace("|", "\\|")].append(record["family"])
        parts.append(_table((title, "Cause"), [(", ".join(names), cause) for cause, names in causes.items()]))
    return "\n\n".join(filter(None, parts))


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if rows else ""
