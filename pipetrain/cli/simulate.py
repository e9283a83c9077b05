"""A plan from given job times, with no model."""

import math

from pipetrain.config.schema import Config
from pipetrain.ir.plan import Cost, Plan, Stage
from pipetrain.schedule import choose, lower, verify
from pipetrain.schedule.search import MAX_CHUNKS
from pipetrain.utils.errors import RefusedError


def simulate(config: Config) -> Plan:
    """Times keep the user's unit. Memory is counted in one rank's activations for one microbatch."""
    given, pipeline = config.simulate, config.pipeline
    if pipeline.split != "auto":
        raise RefusedError("pipeline.split names modules, but simulate has no model. Set pipeline.split=auto.")
    ranks = 2 if config.mesh.pp == "auto" else config.mesh.pp
    if not 1e-100 < sum(given.costs) <= sum(given.costs) + given.latency < 1e100:
        raise RefusedError(
            f"simulate.costs is {given.costs} and simulate.latency is {given.latency}. "
            "Give times whose sum lies between 1e-100 and 1e100."
        )
    # Enough units on a rank for every chunk count that may be tried to share them equally.
    shares = math.lcm(*range(1, MAX_CHUNKS + 1), pipeline.chunks or 1)
    forward, backward_input, backward_weight = (cost / shares for cost in given.costs)
    unit = Cost(forward, backward_input, backward_weight, 1 / shares, given.weight_memory / shares, given.latency)
    units = (unit,) * (ranks * shares)
    layout = choose(units, pipeline, ranks, given.microbatches, "equal")
    stages = tuple(Stage(rank, cost) for rank, cost in zip(layout.placement, layout.costs, strict=True))
    plan = Plan(layout.schedule, given.microbatches, stages, lower(layout, stages), units=units, cuts=layout.cuts)
    verify(plan)
    return plan
