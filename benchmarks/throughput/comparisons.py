"""The main comparisons: pipetrain against the fastest peers, cell by cell."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.throughput import ours, peers
from benchmarks.throughput.results import Result, Results
from benchmarks.throughput.series import MATMUL, Series
from benchmarks.throughput.tables import Table, megabytes, ratio
from benchmarks.throughput.workloads import Cell

TORCH_1F1B = "torch 1F1B"
PEER_1F1B = [TORCH_1F1B, "DeepSpeed pipeline"]
COMPILED_PEERS = [name + peers.COMPILED for name in peers.COMPILABLE]

CLOSE = 1.15  # a contender further than this behind the fastest of its kind is not run again
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}
COMPARED_STEPS = 3  # later, AdamW has amplified the rounding


def screening_cell(series: Series, cell: Cell) -> Cell:
    """Where peers are ranked: the cell itself or, if its steps are long, the same with a shorter sequence."""
    screened = [cell.but(sequence=cell.sequence >> shift) for shift in range(4)]
    known = [shorter for shorter in screened if series.results.get(shorter.name, "torch GPipe")]
    slowness = series.estimate(cell, TORCH_1F1B) / series.seconds
    return known[-1] if known else screened[min(3, math.ceil(math.log2(slowness))) if slowness > 2 else 0]


def measure_peers(series: Series, cell: Cell, extra: Sequence[str], finalists: int, compiled: int) -> None:
    """Screen every contender once; those that could win get more rounds. A peer's screening is kept between series.

    Compiling takes minutes in all, so only the `compiled` fastest peers are compiled, and one fewer of our settings.
    """
    results, screening = series.results, screening_cell(series, cell)

    def screen(names: Sequence[str]) -> list[str]:
        series.pair(screening, [name for name in names if not results.latest(screening.name, name)], 1)
        return _close(results.ranked(screening.name, names))[: finalists if screening == cell else 1]

    best = screen(peers.UNCOMPILED)
    best += [result.contender for result in results.ranked(screening.name, PEER_1F1B)[:1]]
    if compiled:
        ranked = results.ranked(screening.name, peers.COMPILABLE)[:compiled]
        best += screen([result.contender + peers.COMPILED for result in ranked])
    own = [ours.NAME, *ours.SETTINGS, *(f"{ours.NAME} {overrides}" for overrides in extra)]
    series.pair(cell, own, 1)
    own += [result.contender + ours.COMPILED for result in results.ranked(cell.name, own)[: max(0, compiled - 1)]]
    series.pair(cell, own, 1)
    our_best = _close(results.ranked(cell.name, [name for name in own if series.runs(cell, name)]))[:1]
    series.pair(cell, [*best, *our_best])
    series.alternate([(cell, TORCH_1F1B + peers.ALONE)], 1)


def _close(ranked: Sequence[Result]) -> list[str]:
    return [result.contender for result in ranked if result.seconds <= CLOSE * ranked[0].seconds]


def peer_tables(results: Results, cells: Sequence[Cell]) -> Iterator[Table]:
    # Profiling, saving more often or leaving a pass out is a study and not a setting to choose.
    names = {record["contender"] for record in results.records}
    ours_all = [
        name for name in names if name.startswith(ours.NAME) and not re.search("cost_model|checkpoint|disabled", name)
    ]
    all_peers = peers.UNCOMPILED + COMPILED_PEERS
    yield _speed("Our best settings against the fastest peer", results, cells, ours_all, all_peers)
    yield _speed("Our defaults against the fastest uncompiled peer", results, cells, [ours.NAME], peers.UNCOMPILED)
    yield _speed("Our default 1F1B against the faster of the peers' 1F1B", results, cells, [ours.NAME], PEER_1F1B)
    memory = Table("Peak memory of the heaviest rank, both on 1F1B", ["Cell", "pipetrain", "torch", "Ratio"])
    share = Table("Share of the cores' matmul peak", ["Cell", "Peak, GFLOP/s", "Our best", "Fastest peer"])
    for cell in cells:
        if (own := results.get(cell.name, ours.NAME)) and (peer := results.get(cell.name, TORCH_1F1B + peers.ALONE)):
            memory.add(cell.name, megabytes(own.memory), megabytes(peer.memory), f"{own.memory / peer.memory:.2f}")
        sides = [results.fastest(cell.name, ours_all), results.fastest(cell.name, all_peers)]
        if any(sides):
            peak = max(
                run["peak"] for run in results.records if (run["cell"], run["contender"]) == (cell.precision, MATMUL)
            )
            shares = (f"{cell.flops / side.seconds / peak:.0%}" if side else "-" for side in sides)
            share.add(cell.name, f"{peak / 1e9:.0f}", *shares)
    yield from (memory, share)


def _speed(title: str, results: Results, cells: Sequence[Cell], own: Sequence[str], others: Sequence[str]) -> Table:
    table, ratios = Table(title, ["Cell", "Ours", "s/step", "Peer", "s/step", "Times as fast"]), []
    for cell in cells:
        if (best := results.fastest(cell.name, own)) and (peer := results.fastest(cell.name, others)):
            ratios.append(peer.seconds / best.seconds)
            settings = best.contender.removeprefix(ours.NAME).strip() or "defaults"
            table.add(
                cell.name, settings, f"{best.seconds:.3f}", peer.contender, f"{peer.seconds:.3f}", ratio(peer, best)
            )
    if ratios:
        table.add(f"Geometric mean of {len(ratios)}", *[""] * 4, f"{statistics.geometric_mean(ratios):.2f}")
    return table


def every_run(results: Results) -> tuple[Table, bool]:
    """All contenders, and whether their losses agree."""
    table = Table("Every contender", ["Cell", "Contender", "s/step", "Runs", "Loss difference"])
    agree = True
    for cell in sorted({record["cell"] for record in results.records if "losses" in record or "error" in record}):
        names = [name for name in results.contenders(cell) if {"losses", "error"} & set(results.latest(cell, name)[-1])]
        ranked = results.ranked(cell, names)
        reference = results.fastest(cell, peers.UNCOMPILED) or next(iter(ranked), None)
        for result in ranked:
            difference = max(
                loss_difference(run["losses"], (reference or result).runs[0]["losses"]) for run in result.runs
            )
            close = difference <= LOSS_TOLERANCE[cell.split("/")[1].split()[0]]
            agree &= close
            verdict = "reference" if result == reference else f"{difference:.0e}{'' if close else ' DISAGREES'}"
            table.add(cell, result.contender, f"{result.seconds:.3f}", len(result.runs), verdict)
        for name in names:
            if error := results.latest(cell, name)[-1].get("error"):
                table.add(cell, name, "-", "-", f"failed: {error}")
    return table, agree


def loss_difference(losses: Sequence[float | None], reference: Sequence[float | None]) -> float:
    pairs = list(zip(losses, reference))[:COMPARED_STEPS]
    return max(abs(a - b) / abs(b) if a is not None and b and math.isfinite(a - b) else math.inf for a, b in pairs)
