"""Markdown tables."""

from dataclasses import dataclass, field

from benchmarks.throughput.results import Result

APART = "*"


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def add(self, *cells: object) -> None:
        self.rows.append([str(cell).replace("|", "/") for cell in cells])

    def __str__(self) -> str:
        widths = [min(48, max(map(len, column))) for column in zip(self.header, *self.rows)]
        rows = [self.header, ["-" * width for width in widths], *self.rows]
        lines = ["| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |" for row in rows]
        if any(cell.endswith(APART) for row in self.rows for cell in row):
            lines += ["", f"{APART} The two were timed in different series, not alternately."]
        return "\n".join([f"### {self.title}", "", *lines, ""])


def ratio(slow: Result, fast: Result) -> str:
    return f"{slow.seconds / fast.seconds:.2f}{'' if slow.series == fast.series else APART}"


def megabytes(count: float) -> str:
    return f"{count / 2**20:.0f} MB"
