"""What is timed, in what order, and the files that the results go to."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipetrain.utils.files import write_whole

PLAIN, OURS = "plain PyTorch", "pipetrain"
GRAPHS, COMPILED = "cuda_graph.enabled=true", "compile.enabled=true"
FINETUNE = "finetune"  # in the name of a workload whose rows have many lengths
UNTIMED_STEPS = 5  # compiling, the graphs' warm-up, their capture, and one more
TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "O2": 5e-2}  # O2 is in bf16
_COMPARED_STEPS = UNTIMED_STEPS + 2  # later losses drift apart by rounding
_HEADINGS = (
    *("Cell", "Contender", "ms a step", "Tokens/s", "Times plain PyTorch", "Times compiled PyTorch", "Predicted ms"),
    *("MiB", "Plan over allocated peak", "Outcome"),
)

Record = dict[str, Any]


class Row(NamedTuple):
    cell: str  # workload/precision
    trainer: str
    overrides: str = ""

    @property
    def contender(self) -> str:
        return f"{self.trainer} {self.overrides}".strip()


def in_order(cells: Sequence[str], extra: Sequence[str], cards: int, *, compiled: bool) -> list[Row]:
    """The most important first. Compiling comes last, because it is slow and its time is the least certain.

    The first cell and those that fine-tune are the exceptions: each runs whole before the others.
    """

    def groups(cell: str) -> list[list[tuple[str, str]]]:
        if FINETUNE in cell:  # a CUDA graph serves one shape, and here nearly every microbatch has its own
            return [
                [(PLAIN, ""), *((OURS, overrides) for overrides in ("", *extra))],
                [(OURS, "mesh.pp=2")] * (cards > 1),
                [(PLAIN, COMPILED), (OURS, COMPILED)] * compiled,
            ]
        return [
            [(PLAIN, ""), *((OURS, overrides) for overrides in ("", GRAPHS, *extra))],
            [(OURS, "mesh.pp=2"), (OURS, f"mesh.pp=2 {GRAPHS}")] * (cards > 1),
            [(OURS, f"{GRAPHS} {COMPILED}"), (PLAIN, COMPILED)] * compiled,
        ]

    whole = [cell for cell in cells if cell == cells[0] or FINETUNE in cell]
    return [
        Row(cell, *contender)
        for part in (*([cell] for cell in whole), [cell for cell in cells if cell not in whole])
        for alike in zip(*map(groups, part))
        for cell, group in zip(part, alike)
        for contender in group
    ]


class Results:
    """`rows.jsonl` gains a line for each row, and `table.md` is written again after each change."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.records: list[Record] = []
        self.heading, self.tests = "Nothing has run.", "The gpu tests have not run."

    def add(self, row: Row, figures: Record) -> None:
        """`figures` has `seconds` and `losses`, or else `failed` or `skipped` with the reason."""
        record = {"cell": row.cell, "contender": row.contender, **figures}
        if "losses" in record:
            record["losses"] = [loss if loss is not None and math.isfinite(loss) else None for loss in record["losses"]]
            if reference := self._reference(row.cell):
                record["losses_agree"] = _agree(record["losses"], reference["losses"], row.cell.partition("/")[2])
        self.records.append(record)
        with (self._folder / "rows.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")
        self.write()

    @property
    def is_sound(self) -> bool:
        """Whether something was timed, nothing failed and no losses differ."""
        has_faults = any("failed" in record or record.get("losses_agree") is False for record in self.records)
        return not has_faults and any("seconds" in record for record in self.records)

    def write(self) -> str:
        lines = [_HEADINGS, ["---"] * len(_HEADINGS), *map(self.columns, self.records)]
        table = "\n".join("| " + " | ".join(text.replace("|", r"\|") for text in line) + " |" for line in lines)
        text = f"{self.heading}\n\n{table}\n\n{self.tests}\n"
        write_whole(self._folder / "table.md", text)
        return text

    def columns(self, record: Record) -> list[str]:
        names = [record["cell"], record["contender"]]
        if "seconds" not in record:
            outcome = f"FAILED: {record['failed']}" if "failed" in record else f"skipped: {record['skipped']}"
            return [*names, *[""] * (len(_HEADINGS) - 3), outcome]
        seconds, reference = record["seconds"], self._reference(record["cell"])
        compiled = self._reference(record["cell"], f"{PLAIN} {COMPILED}")
        planned, allocated = record.get("predicted_bytes"), record.get("allocated_bytes")
        outcomes = {True: "losses agree", False: "LOSSES DIFFER", None: "losses not compared"}
        outcome = "the reference" if record is reference else outcomes[record.get("losses_agree")]
        return [
            *names,
            f"{1000 * statistics.median(seconds):.1f}",
            f"{_median_ratio(record['tokens'], seconds):,.0f}",
            *(f"{_median_ratio(peer['seconds'], seconds):.2f}" if peer else "" for peer in (reference, compiled)),
            f"{1000 * record['predicted_seconds']:.1f}" if record["predicted_seconds"] else "",
            f"{record['reserved_bytes'] / 2**20:,.0f}" if record["reserved_bytes"] else "",
            f"{planned[0] / allocated:.2f}" if planned and allocated else "",
            "; ".join([outcome, *record["warnings"]]),
        ]

    def _reference(self, cell: str, contender: str = PLAIN) -> Record | None:
        timed = (record for record in self.records if "seconds" in record)
        return next((record for record in timed if (record["cell"], record["contender"]) == (cell, contender)), None)


def _median_ratio(figures: Sequence[float], seconds: Sequence[float]) -> float:
    """Step by step, as steps may differ in their work."""
    return statistics.median(figure / own for figure, own in zip(figures, seconds, strict=True))


def _agree(losses: Sequence[float | None], expected: Sequence[float | None], precision: str) -> bool:
    return all(
        loss is not None and other is not None and math.isclose(loss, other, rel_tol=TOLERANCES[precision])
        for loss, other in zip(losses, expected[:_COMPARED_STEPS])
    )
