"""The search for a model that runs in eager stages."""

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.eager.planning import EagerStep, ProbedStep, plan_eager
from pipetrain.compiler.search.search import MeshSearch
from pipetrain.compiler.search.trials import UnitFigures
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.search import Candidate
from pipetrain.utils.errors import RefusedError


class EagerSearch(MeshSearch[ProbedStep, EagerStep]):
    def _figures(self, captured: ProbedStep, context: PlanContext) -> UnitFigures:
        uncut = captured.uncut(context)
        costs, specs = uncut.costs, uncut.param_specs(uncut.chain.place(()), 1)
        return UnitFigures(
            *(specs, costs.holdings, [0] * len(costs.holdings), costs.crossing, costs.units()),
            unit_costs=lambda mode: costs.units(uncut.blocks(mode)),
            job_bytes=lambda mode: costs.working(uncut.blocks(mode)),
            cuts=uncut.given_cuts,
            blocks=1,  # no reduction overlaps backward
            reduces_by_block=False,
        )

    def _planned(self, captured: ProbedStep, context: PlanContext) -> EagerStep:
        return plan_eager(captured, context)

    def _count_ops(self, captured: ProbedStep) -> int:
        return sum(len(unit.ops) for unit in captured.probed.paths[0].units)

    def _check_replicas(self, captured: ProbedStep) -> None:
        if line := captured.probed.state.needs_one_replica:
            raise RefusedError(f"mesh.dp above 1 would change the result, as {line}.")

    def _allows(self, candidate: Candidate) -> bool:
        needs_graph = candidate.tp > 1 or bucket_policy(candidate.mesh, candidate.zero).shard_weights
        return not needs_graph and super()._allows(candidate)
