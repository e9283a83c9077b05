"""A plan from given job times, with no model."""

import math

from pipetrain.config.schema import Config, SimulateConfig
from pipetrain.errors import RefusedError
from pipetrain.plan import Cost, Plan, Stage
from pipetrain.schedule import choose, lower, stage_costs, verify
from pipetrain.schedule.search import MAX_CHUNKS


def simulate(config: Config) -> Plan:
    """Times keep the user's unit. Memory is counted in one rank's activations for one microbatch."""
    given, pipeline = config.simulate, config.pipeline
    _check(given)
    if pipeline.split != "auto":
        raise RefusedError("pipeline.split names modules, but simulate has no model. Set pipeline.split=auto.")
    ranks = 2 if config.mesh.pp == "auto" else config.mesh.pp
    # Enough units on a rank for every chunk count that may be tried to share them equally.
    shares = math.lcm(*range(1, MAX_CHUNKS + 1), max(1, pipeline.chunks or 1))
    forward, backward_input, backward_weight = (cost / shares for cost in given.costs)
    unit = Cost(forward, backward_input, backward_weight, 1 / shares, given.weight_memory / shares, given.latency)
    units = (unit,) * (ranks * shares)
    layout = choose(
        units,
        schedule=pipeline.schedule,
        ranks=ranks,
        microbatches=given.microbatches,
        chunks=pipeline.chunks,
        activation_ratio=pipeline.activation_ratio,
        equal_shares=True,
    )
    costs = stage_costs(units, layout.cuts)
    stages = tuple(Stage(rank, cost) for rank, cost in zip(layout.placement, costs, strict=True))
    plan = Plan(layout.schedule, given.microbatches, stages, lower(layout, costs), units=units)
    verify(plan)
    return plan


def _check(given: SimulateConfig) -> None:
    if len(given.costs) != 3 or not all(cost >= 0 for cost in given.costs) or not 0 < sum(given.costs) < math.inf:
        raise RefusedError(
            f"simulate.costs is {given.costs}. Give one rank's [forward, backward_input, backward_weight] times: "
            "three finite numbers, none negative and not all zero."
        )
    for key, value in (("latency", given.latency), ("weight_memory", given.weight_memory)):
        if not 0 <= value < math.inf:
            raise RefusedError(f"simulate.{key} is {value}; it must be a finite number, 0 or more.")
    if given.microbatches < 1:
        raise RefusedError(f"simulate.microbatches is {given.microbatches}; it must be at least 1.")
