"""The profiled plan's step time and tensor memory against a run's."""

import dataclasses
import functools
import gc
import statistics
from collections.abc import Sequence

from benchmarks.throughput import ours, pairs
from benchmarks.throughput.results import Record, Results
from benchmarks.throughput.series import Series
from benchmarks.throughput.tables import Table, megabytes
from benchmarks.throughput.workloads import Cell
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World

PROFILED, LABEL = f"{ours.NAME} pipeline.cost_model=profile", "profiles and steps in turn"
WARM_UP = 2


def in_turn(profiles: int, config: Config, world: World) -> Record:
    """Each profile makes a plan, which then takes its steps."""
    from pipetrain.schedule import predict

    def predicted_and_measured(number: int) -> tuple[float, float]:
        folder = world.run_dir / str(number)  # with no profile to reuse
        folder.mkdir(exist_ok=True)
        engine, turns = pairs.engine(config, dataclasses.replace(world, run_dir=folder)), pairs.Turns(world)
        steps = {PROFILED: pairs.started(engine)}
        for _ in range(config.train.steps or 0):
            turns.take(steps)
        return predict(engine.plan).step_seconds, statistics.median(turns.seconds[PROFILED][WARM_UP:])

    rounds = []
    for number in range(profiles):
        rounds.append(predicted_and_measured(number))
        gc.collect()
    return {"predicted_and_measured": rounds}


def table(results: Results, cells: Sequence[Cell], series: Series | None) -> Table:
    header = ["Cell", "Predicted s/step", "Measured", "Error", "Its range", "Predicted tensors", "Measured", "Error"]
    table = Table("The profiled prediction", header)
    for cell in cells:
        if series:
            series.alternate([(cell, PROFILED)], 1, steps=4)  # the last is weighed
            task = functools.partial(in_turn, series.profiles)
            series.study(cell, LABEL, PROFILED, task, WARM_UP + series.step_counts(cell, PROFILED)[1])
        rounds = [pair for run in results.latest(cell.name, LABEL) for pair in run.get("predicted_and_measured", ())]
        if rounds and (weighed := results.get(cell.name, PROFILED)):
            errors = [predicted / measured - 1 for predicted, measured in rounds]
            seconds = (f"{statistics.median(column):.3f}" for column in zip(*rounds))
            error = f"{statistics.median(errors):+.0%}", f"{min(errors):+.0%} to {max(errors):+.0%}"
            size, held = max(weighed.runs[-1]["predicted_bytes"]), max(weighed.runs[-1]["tensor_bytes"])
            table.add(cell.name, *seconds, *error, megabytes(size), megabytes(held), f"{size / held - 1:+.0%}")
    return table
