"""Time pipetrain and its peers on two CPU ranks, with the same weights, tokens, optimizer, clipping and precision.

    python -m benchmarks.throughput                        everything
    python -m benchmarks.throughput peers --cells small    one table, for both precisions of one workload
    python -m benchmarks.throughput --report               the tables again, from the results file

Run it from the checkout, on an idle Linux machine. Exits with 1 if losses disagree or a pipetrain run fails.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.throughput import comparisons, ours
from benchmarks.throughput.results import Results
from benchmarks.throughput.series import Series, say
from benchmarks.throughput.studies import STUDIES
from benchmarks.throughput.workloads import WORKLOADS, Cell
from pipetrain.utils.errors import Interrupted

TABLES = ["peers", *STUDIES]
UNPADDED_ONLY = ["peers", "zero", "zero3", "eager"]  # their peers take rows of one length
PRECISIONS = ["fp32", "bf16"]
CELLS = [f"{workload}/{precision}" for precision in PRECISIONS for workload in ("small", "medium", "head")]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.throughput", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)} (all)")
    add("--cells", nargs="+", metavar="WORKLOAD[/PRECISION]", help=f"of {', '.join(WORKLOADS)} (each table's own)")
    add("--only", default="", metavar="REGEX", help="run only matching contenders, such as ^pipetrain")
    add("--try", dest="extra", action="append", default=[], metavar="OVERRIDES", help="more settings of ours to try")
    add("--rounds", type=int, default=2, help="paired runs of each finalist (2)")
    add("--seconds", type=float, default=3.0, help="of timed steps in a run, but two steps at least (3)")
    add("--steps", type=int, default=8, help="timed steps of each contender in the finetune table (8)")
    add("--profiles", type=int, default=5, help="profiles made in the prediction table (5)")
    add("--finalists", type=int, default=2, help="peers kept after screening, if close to the fastest (2)")
    add("--compiled", type=int, default=2, help="compile this many of the fastest peers, and one fewer of ours (2)")
    add("--minutes", type=float, default=float("inf"), help="start no run that would end later than this")
    add("--patience", type=float, default=180.0, help="seconds after which one step counts as a failure (180)")
    add("--results", type=Path, default=Path("outputs/throughput.jsonl"), help="appended to (%(default)s)")
    add("--report", action="store_true", help="run nothing")
    arguments = parser.parse_args(argv)
    for table in set(arguments.tables) - set(TABLES):
        parser.error(f"there is no table {table}; choose from {', '.join(TABLES)}")
    for name in arguments.cells or []:
        if name not in WORKLOADS and name not in [f"{w}/{p}" for w in WORKLOADS for p in PRECISIONS]:
            parser.error(f"there is no cell {name}; give a workload, as in small or small/bf16")
    for name in ("rounds", "seconds", "steps", "profiles", "finalists", "patience"):
        if getattr(arguments, name) <= 0:
            parser.error(f"--{name} must be above 0")
    for table in arguments.tables:
        if not cells_of(table, arguments):
            parser.error(f"the table {table} takes none of these cells; its own are {', '.join(usual_cells(table))}")
    return arguments


def cells_named(names: Sequence[str]) -> list[Cell]:
    parts = [name.split("/") for name in names]
    return [
        WORKLOADS[workload].but(precision=each) for workload, *precision in parts for each in precision or PRECISIONS
    ]


def usual_cells(table: str) -> list[str]:
    return CELLS if table == "peers" else STUDIES[table].cells


def cells_of(table: str, arguments: argparse.Namespace) -> list[Cell]:
    """Those that were asked for and that the table can run."""
    cells = cells_named(arguments.cells or usual_cells(table))
    return [cell for cell in cells if table not in (UNPADDED_ONLY if cell.is_padded else ["finetune"])]


def measure(arguments: argparse.Namespace, series: Series) -> None:
    for table in arguments.tables or TABLES:
        if table != "peers":
            STUDIES[table].function(series.results, cells_of(table, arguments), series)
            continue
        for cell in cells_of(table, arguments):
            comparisons.measure_peers(series, cell, arguments.extra, arguments.finalists, arguments.compiled)


def report(arguments: argparse.Namespace, results: Results) -> bool:
    details, agree = comparisons.every_run(results)
    tables = [details]
    for table in arguments.tables or TABLES:
        if table == "peers":
            tables += comparisons.peer_tables(results, cells_of(table, arguments))
        else:
            tables.append(STUDIES[table].function(results, cells_of(table, arguments), None))
    print("\n".join(str(table) for table in tables if table.rows))
    if details.rows:
        print("The losses agree." if agree else "THE LOSSES DISAGREE.")
    elif not any(table.rows for table in tables):
        print("No runs are recorded.")
    return agree


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    results, status = Results(arguments.results), 0
    earlier = len(results.records)
    if not arguments.report:
        with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as scratch:
            deadline = time.monotonic() + 60 * arguments.minutes
            series = Series(
                results,
                Path(scratch),
                arguments.rounds,
                arguments.seconds,
                arguments.patience,
                deadline,
                arguments.only,
                arguments.extra,
                arguments.steps,
                arguments.profiles,
            )
            try:
                measure(arguments, series)
            except (Interrupted, KeyboardInterrupt):
                say("Stopped. The finished runs are kept.")
                status = 130
    failed = any("error" in run and run["contender"].startswith(ours.NAME) for run in results.records[earlier:])
    return int(not report(arguments, results) or failed) or status


if __name__ == "__main__":
    os.environ.setdefault("GOMP_SPINCOUNT", "300000")  # OpenMP's default: best for one process on an idle machine
    sys.exit(main())
