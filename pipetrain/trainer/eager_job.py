"""Plans a job in eager stages, or refuses the settings that only a graph can serve."""

import dataclasses
import functools
from contextlib import suppress

import torch

from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.eager.placement import UnitChain
from pipetrain.compiler.eager.planning import EagerStep, ProbedStep, plan_eager
from pipetrain.compiler.eager.probe import MOST_CALLS, ProbedCall, ProbeJob, probe
from pipetrain.compiler.search.eager import EagerSearch
from pipetrain.compiler.search.search import SearchJob
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.distributed.world import World
from pipetrain.eager.results import Wanted
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.metrics.fetchable import no_rows
from pipetrain.models import Model
from pipetrain.objectives.dpo import check_pairs
from pipetrain.objectives.objective import Objective
from pipetrain.trainer.examples import (
    example_microbatches,
    may_survey,
    spread_microbatches,
    unusual_microbatches,
    with_one_more,
)
from pipetrain.trainer.graph_job import SearchRequest
from pipetrain.utils.errors import RefusedError, RunError

_COSTS = (
    "Each stage replays the Python of those before it, a zero-bubble schedule gains nothing, and there is no tensor "
    "parallelism, ZeRO-3, packing, compilation, CUDA graph or graph pass."
)


def plan_eager_job(
    config: Config,
    data: Data,
    model: Model,
    objective: Objective,
    context: PlanContext,
    device: torch.device,
    world: World | None,
    request: SearchRequest,
    cause: str | None,
    *,
    training: bool,
) -> EagerStep:
    """`cause` is why no graph holds the model, unless the user has asked for eager stages."""
    settings = context.settings
    wanted = Wanted(settings.train.loss_weight == "auto" and not settings.predicts, settings.metrics, settings.predicts)

    @functools.cache
    def probe_size(size: int) -> ProbedStep:
        example, largest = example_microbatches(config, data, world, may_survey(config, device, world), size)
        given_weight(example.batch, config.train.loss_weight)  # refuses a wrong key before the model does
        if config.objective.kind == "dpo":
            check_pairs(example.batch, example.samples)
        first = [example, *unusual_microbatches(config, data), *([largest] if largest else [])]

        @functools.cache
        def batch(number: int) -> FlatBatch:
            if number < len(first):
                return first[number]
            # A step of 5 visits all twelve parts of the data, and spreads the first few.
            return (spread_microbatches(config, data, size, [5 * number % MOST_CALLS], MOST_CALLS) or [example])[0]

        given = training, data.has_eval, wanted, device, config.train.seed, context.estimate
        for_replicas = context.mesh.size("dp") > 1 or "mesh.dp" in request.keys
        job = ProbeJob(objective, model, batch, *given, for_replicas, context.settings.quantized)
        probed = probe(job, world)
        chain = UnitChain(objective.module, probed.paths, finest=config.pipeline.split != "auto")
        predicted = _predicted(config, data, job, probed.calls[0]) if settings.predicts else None
        return ProbedStep(objective, wanted._replace(predicted=predicted), probed, chain)

    if refusal := _needs_graph(config, context, request, cause):
        if cause:  # a model that simply fails has such a cause too, and no setting would help it
            probe_size(config.train.microbatch_samples)
        raise refusal
    if request.keys:
        job = SearchJob(probe_size, request.check, request.progress, request.takes_any)
        step, _ = EagerSearch(job, context.hardware, context.mesh, settings, request.keys).run(request.earlier)
    else:
        step = plan_eager(probe_size(config.train.microbatch_samples), context)
    notes = [f"The model runs in eager stages, because {cause}. {_COSTS}"] if cause else []
    notes += step.plan.notes
    if config.cuda_graph.enabled:
        notes.append("cuda_graph.enabled: CUDA graphs are off, because this run is not on a CUDA device.")
    return dataclasses.replace(step, plan=dataclasses.replace(step.plan, notes=tuple(notes)))


def _predicted(config: Config, data: Data, job: ProbeJob, first: ProbedCall) -> frozenset[str]:
    """A dimension may have the microbatch's size by chance, so only what calls of two sizes agree on is certain."""
    names = first.results.rows
    if first.batch.samples > 1:
        with suppress(RefusedError, RunError):  # a model may take only one size
            other = with_one_more(config, data, first.batch)
            names &= probe(job._replace(batch=lambda _: other, for_replicas=False)).calls[0].results.rows
    if not names:
        raise no_rows()
    return names


def _needs_graph(
    config: Config, context: PlanContext, request: SearchRequest, cause: str | None
) -> RefusedError | None:
    mesh, is_open = context.mesh, "mesh.dp" in request.keys
    same_ranks = "" if "mesh.pp" in request.keys else f" mesh.pp={mesh.size('pp', 'tp')}"
    shards_weights = bucket_policy(mesh, config.mesh.zero).shard_weights or (is_open and config.mesh.zero == 3)
    needs_graph = (
        (mesh.size("tp") > 1, "tensor parallelism", f"mesh.tp=1{same_ranks}"),
        (shards_weights, "ZeRO-3", "mesh.zero=2"),
        (config.data.packing, "packing", "data.packing=false"),
        (config.compile.enabled, "compilation", "compile.enabled=false"),
        (config.cuda_graph.enabled and context.hardware.device == "cuda", "CUDA graphs", "cuda_graph.enabled=false"),
    )
    if found := [(feature, setting) for applies, feature, setting in needs_graph if applies]:
        features, settings = zip(*found)
        why = f"The model needs eager stages, because {cause}." if cause else "pipeline.capture is eager."
        other = "" if cause else ", or pipeline.capture=auto"
        return RefusedError(f"{why}\nOnly a graph allows {' and '.join(features)}. Set {' '.join(settings)}{other}.")
    return None
