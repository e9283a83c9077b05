"""A table of runs or of a sweep's jobs."""

import sys
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipetrain.report.metrics_file import is_number
from pipetrain.utils.run_log import plain

_UNLIMITED = 10_000  # columns, so that a file gets a line for each row
MOST_SETTINGS = 6  # more are listed below the table
_LEAST_FOLDED = 14  # columns for the names and for the settings, below which a terminal's own wrapping reads better


class Row(NamedTuple):
    name: str
    settings: Sequence[str]
    status: str
    figures: Mapping[str, Any]


def print_table(titles: Sequence[str], rows: Sequence[Row], formats: Mapping[str, tuple[str, str]]) -> None:
    """`titles` stand over the names and the settings, and `formats` gives each figure's title and format."""
    widths = [max(map(len, column)) for column in zip_longest(*(row.settings for row in rows), fillvalue="")]
    columns = [(titles[0], [row.name for row in rows])]
    if 0 < len(widths) <= MOST_SETTINGS:
        columns.append((titles[1], [" ".join(map(str.ljust, row.settings, widths)).rstrip() for row in rows]))
    table, least_width = Table(box=None, pad_edge=False), _LEAST_FOLDED * len(columns)
    for title, _ in columns:
        table.add_column(title, overflow="fold")
    fixed = [("status", [row.status for row in rows])]
    fixed += [
        (title, [_figure(row.figures.get(name), style) for row in rows]) for name, (title, style) in formats.items()
    ]
    for title, cells in fixed:
        table.add_column(Text(plain(title)), no_wrap=True, justify="left" if title == "status" else "right")
        least_width += max(map(len, [title, *cells])) + 2
    for line in zip(*(cells for _, cells in [*columns, *fixed])):
        table.add_row(*(Text(plain(cell)) for cell in line))
    console = Console()
    if not sys.stdout.isatty() or console.width < least_width:  # rich would cut figures short
        console = Console(width=_UNLIMITED)
    console.print(table)
    if len(widths) > MOST_SETTINGS:
        print(f"\n{titles[1].capitalize()}:")
        for row in rows:
            print(plain(f"  {row.name}: {' '.join(filter(None, row.settings))}"))


def _figure(value: Any, style: str) -> str:
    if not is_number(value):
        return "-"
    return format(value, style if value == 0 or 1e-3 <= abs(value) < 1e9 else ".3e")
