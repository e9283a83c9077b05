"""The fine-tuning table. Steps differ in cost, so all contenders take the same step in turn, on the same ranks."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.throughput import finetune_peers, ours, pairs
from benchmarks.throughput.finetune_peers import DDP, EDITED, PEFT, SINGLE_ROWS, SORTED, TRAINER
from benchmarks.throughput.results import Record, Results
from benchmarks.throughput.series import Series
from benchmarks.throughput.tables import Table
from benchmarks.throughput.workloads import Cell
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World

TARGETS = {DDP: 2.5, TRAINER: 2.5, EDITED: 1.1, PEFT: 2.5}  # times as fast, with mesh=search
WARM_UP = 2
LABEL = f"{ours.NAME} and its peers in turn"


def contenders(cell: Cell, extra: Sequence[str]) -> list[str]:
    """In the order of their turns, which keeps the peers that have a target close to `mesh=search`."""
    before, after = ([PEFT], []) if cell.lora_rank else ([TRAINER, DDP], [EDITED, SINGLE_ROWS, SORTED])
    tried = [f"{ours.NAME} {overrides}" for overrides in extra]
    return list(dict.fromkeys([*before, ours.SEARCH, *after, ours.NAME, *tried]))


def measure(series: Series, cell: Cell) -> None:
    steps = WARM_UP + series.steps
    names = [name for name in contenders(cell, series.extra) if series.admits(cell, name, 0)]
    configs = {name: series.our_config(cell, name, steps) for name in names if name.startswith(ours.NAME)}
    if not configs:
        return
    series.study(
        cell, LABEL, ours.NAME, functools.partial(in_turn, names, configs, cell, series.model_folder(cell)), steps
    )
    for run in series.runs(cell, LABEL)[-1:]:
        for name, own in run.get("contenders", {}).items():
            series.record(cell.name, name, own)


def in_turn(
    names: Sequence[str], configs: Mapping[str, Config], cell: Cell, folder: Path, config: Config, world: World
) -> Record:
    count, turns = config.train.steps or 0, pairs.Turns(world)
    engines = {name: pairs.engine(own, world) for name, own in configs.items()}
    load = functools.partial(finetune_peers.load, cell, folder, engines[ours.NAME].model.values)
    steps = {
        name: pairs.started(engines[name])
        if name in engines
        else finetune_peers.ddp_step(name, cell, load(), count, world.rank)
        for name in names
        if name != TRAINER
    }

    def after_trainer(loss: float) -> None:
        turns.end(TRAINER, loss)
        turns.take(steps)

    if TRAINER in names:
        finetune_peers.run_trainer(cell, load(), count, world, turns.begin, after_trainer)
    else:
        for _ in range(count):
            turns.take(steps)
    records: dict[str, Record] = {
        name: {"seconds": turns.seconds[name][WARM_UP:], "losses": turns.losses(name)} for name in names
    }
    for name, engine in engines.items():
        chosen = engine.plan.choice
        records[name]["mesh"] = f"pp={chosen.pp} dp={chosen.dp} tp={chosen.tp} zero={chosen.zero} {chosen.schedule}"
    return {"contenders": records}


def table(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    header = ["Cell", "Ours", "Mesh", "s/step", "Peer", "s/step", "Times as fast", "Over all steps", "Target"]
    table = Table("Fine-tuning, the same steps in turn", header)
    for cell in cells:
        if series:
            measure(series, cell)
        for run in results.latest(cell.name, LABEL)[-1:]:
            seconds = {name: own["seconds"] for name, own in run.get("contenders", {}).items()}
            own_names = [name for name in seconds if name.startswith(ours.NAME)]
            others = [name for name in seconds if name not in own_names] or [ours.NAME]
            for name, peer in ((name, peer) for name in own_names for peer in others):
                ratio, target = pairs.median_ratio(seconds[peer], seconds[name]), TARGETS.get(peer)
                own_mean, peer_mean = statistics.mean(seconds[name]), statistics.mean(seconds[peer])
                verdict = (
                    f"{target}: {'met' if ratio >= target else 'missed'}" if target and name == ours.SEARCH else ""
                )
                settings = name.removeprefix(ours.NAME).strip() or "defaults", run["contenders"][name]["mesh"]
                figures = f"{peer_mean:.3f}", f"{ratio:.2f}", f"{peer_mean / own_mean:.2f}"
                table.add(cell.name, *settings, f"{own_mean:.3f}", peer, *figures, verdict)
    return table
