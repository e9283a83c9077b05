"""The measurements besides the main comparison. Each makes the runs that it needs, if given a series, and a table."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.throughput import finetune, ours, pairs, peers, prediction, start
from benchmarks.throughput.results import Results
from benchmarks.throughput.series import Series
from benchmarks.throughput.tables import Table, megabytes, ratio
from benchmarks.throughput.workloads import Cell

SAVE_EVERY = 10
PEER_1F1B = "torch 1F1B"
PROFILE_OF = "profile of "


def zero(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    table = Table("dp=2 with ZeRO-1", ["Cell", "s/step", "Times as fast as DDP", "As DeepSpeed ZeRO-1"])
    names = ["DDP", ours.ZERO, "DeepSpeed ZeRO-1"]
    for cell in cells:
        if series:
            series.pair(cell, names)
        ddp, own, deepspeed = (results.get(cell.name, name) for name in names)
        if own:
            table.add(
                cell.name, f"{own.seconds:.3f}", *(ratio(peer, own) if peer else "-" for peer in (ddp, deepspeed))
            )
    return table


def zero_3(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    table = Table("dp=2 with ZeRO-3", ["Cell", "Contender", "s/step", "Ours is as fast, times", "Peak memory"])
    # A setting that changes nothing gives our run alone a name of its own.
    alone = {ours.ZERO_3: f"{ours.ZERO_3} mesh.keep_gathered=auto"} | {at: at + peers.ALONE for at in peers.SHARDED}
    for cell in cells:
        if series:
            series.pair(cell, alone)
            series.alternate([(cell, name) for name in alone.values()], 1)
        for name, for_memory in alone.items():
            own, timed, weighed = (results.get(cell.name, at) for at in (ours.ZERO_3, name, for_memory))
            if own and timed and weighed:
                table.add(cell.name, name, f"{timed.seconds:.3f}", ratio(timed, own), megabytes(weighed.memory))
    return table


def search(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    table = Table("mesh=search on two ranks", ["Cell", "Its choice", "The fastest by measurement", "Times as long"])
    for cell in cells:
        if series:
            series.study(cell, "choice of mesh=search", ours.SEARCH, ours.choice, 1)
        for run in results.latest(cell.name, "choice of mesh=search"):
            if series:
                series.pair(cell, [*ours.MESHES, run["choice"]])
            chosen, best = (
                results.get(cell.name, run["choice"]),
                results.fastest(cell.name, [*ours.MESHES, run["choice"]]),
            )
            if chosen and best:
                names = (at.contender.removeprefix(ours.NAME) or "the defaults" for at in (chosen, best))
                table.add(cell.name, *names, ratio(chosen, best))
    return table


def eager(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    header = ["Cell", "Times as fast as torch's 1F1B", "As a graph", "Peak memory", "With four times the microbatches"]
    table, name = Table("Eager stages", header), f"{ours.NAME} pipeline.capture=eager"
    alone = f"{name} mesh.keep_gathered=auto"  # a setting that changes nothing gives this run a name of its own
    for cell in cells:
        longer = cell.but(microbatches=4 * cell.microbatches)
        if series:
            series.pair(cell, [name, PEER_1F1B])
            series.alternate([(cell, alone), (longer, alone)], 1, steps=3)
        own, peer, graph = (results.get(cell.name, at) for at in (name, PEER_1F1B, ours.NAME))
        weighed = [results.get(at.name, alone) for at in (cell, longer)]
        if own and peer and graph and all(weighed):
            table.add(cell.name, ratio(peer, own), ratio(graph, own), *(megabytes(at.memory) for at in weighed if at))
    return table


def saving(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    """Within one run, as drift between runs is larger than the effect: the steps after a save against those before."""
    table = Table(f"Saving every {SAVE_EVERY} steps", ["Cell", "Before a save, s/step", "With one", "Slower by"])
    name = f"{ours.NAME} checkpoint.every={SAVE_EVERY}"
    for cell in cells:
        if series:
            series.alternate([(cell, name)], 1, steps=2 * SAVE_EVERY)
        if result := results.get(cell.name, name):
            seconds = result.runs[-1]["seconds"]
            before, after = statistics.mean(seconds[:-SAVE_EVERY]), statistics.mean(seconds[-SAVE_EVERY:])
            table.add(cell.name, f"{before:.3f}", f"{after:.3f}", f"{after / before - 1:.1%}")
    return table


def memory(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    table = Table(
        "Peak memory above the imports, loading and saving included", ["Cell", "pp=1", "pp=4", "Largest share"]
    )
    names = [f"{ours.NAME} mesh.pp={pp}" for pp in (1, 4)]
    for cell in cells:
        if series:
            series.alternate([(cell, name) for name in names], 1, steps=3)
        if (whole := results.get(cell.name, names[0])) and (cut := results.get(cell.name, names[1])):
            ranks = ", ".join(map(megabytes, cut.runs[-1]["peak_bytes"]))
            table.add(cell.name, megabytes(whole.memory), ranks, f"{cut.memory / whole.memory:.0%}")
    return table


def scaling(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    table = Table("Ten times the microbatches", ["Cell", "Times the step time", "Peak memory", "With ten times"])
    label, steps = "against a tenth", 9
    for cell in cells:
        longer = cell.but(microbatches=10 * cell.microbatches)
        if series:
            series.alternate([(cell, ours.NAME), (longer, ours.NAME)], 1)  # for their memory
            shorter = series.our_config(cell, ours.NAME, 10 * steps)
            series.study(longer, label, ours.NAME, partial(pairs.against_shorter, shorter, 10), steps)
        if (usual := results.get(cell.name, ours.NAME)) and (long := results.get(longer.name, ours.NAME)):
            times = [f"{run['times']:.1f}" for run in results.latest(longer.name, label) if "times" in run]
            table.add(cell.name, " ".join(times), megabytes(usual.memory), megabytes(long.memory))
    return table


def passes(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    from pipetrain.compiler.passes.registry import optional_passes

    table = Table("What each pass contributes", ["Cell", "Without", "Times the step time", "Predicted peak memory"])
    contenders = {name: f"{ours.NAME} pipeline.disabled_passes=[{name}]" for name in optional_passes()}
    for cell in cells:
        if series:
            series.pair(cell, contenders.values())
        for name, contender in contenders.items():
            if result := results.get(cell.name, contender):
                memory = result.runs[0]["predicted_memory"]
                table.add(cell.name, name, f"{result.seconds / result.unit:.2f}", f"{memory:.2f}")
    return table


def profile(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    header = ["Cell", "Settings", "Matmuls", "Attention kernel", "Other ops", "Update", "Waiting and messages"]
    table = Table("Where a step goes, uncompiled", header)
    for cell in cells:
        if series:
            tried = {overrides: f"{ours.NAME} {overrides}" for overrides in series.extra}
            for settings, contender in ({"defaults": ours.NAME, "ZeRO-1": ours.ZERO} | tried).items():
                series.study(cell, PROFILE_OF + settings, contender, ours.shares_of_step, 8)
        for name in results.contenders(cell.name):
            for run in (run for run in results.latest(cell.name, name) if "shares" in run):
                table.add(cell.name, name.removeprefix(PROFILE_OF), *(f"{share:.0%}" for share in run["shares"]))
    return table


class Study(NamedTuple):
    function: Callable[[Results, Sequence[Cell], Series | None], Table]
    cells: list[str]  # unless others are asked for


STUDIES = {
    "finetune": Study(finetune.table, ["finetune/fp32", "finetune-lora/fp32"]),
    "zero": Study(zero, ["medium/fp32", "medium/bf16"]),
    "zero3": Study(zero_3, ["medium/fp32", "medium/bf16"]),
    "search": Study(search, ["small", "medium", "head"]),
    "eager": Study(eager, ["medium/fp32", "medium/bf16"]),
    "start": Study(start.table, ["small/fp32", "shallow/fp32", "deep/fp32"]),
    "scaling": Study(scaling, ["small/fp32"]),
    "saving": Study(saving, ["medium/fp32"]),
    "prediction": Study(prediction.table, ["small/fp32", "medium/fp32", "head/fp32"]),
    "passes": Study(passes, ["small/fp32", "medium/fp32", "head/fp32", "wide-head/fp32"]),
    "profile": Study(profile, ["small/fp32", "medium/fp32", "head/fp32"]),
    "memory": Study(memory, ["large/fp32"]),
}
