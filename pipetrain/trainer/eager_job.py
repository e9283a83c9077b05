"""Plans a job in eager stages, or refuses the settings that only a graph can serve."""

import dataclasses
import itertools

import torch

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.eager.planning import EagerStep, plan_eager
from pipetrain.compiler.eager.probe import probe
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.eager.results import Wanted
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.models import Model
from pipetrain.objectives.objective import Objective
from pipetrain.trainer.examples import first_microbatches
from pipetrain.utils.errors import RefusedError

_PROBED_CALLS = 4


def plan_eager_job(
    config: Config,
    data: Data,
    model: Model,
    objective: Objective,
    context: PlanContext,
    device: torch.device,
    cause: str | None,
    *,
    training: bool,
) -> EagerStep:
    """`cause` is why no graph holds the model, unless the user has asked for eager stages."""
    _check_settings(config, context, cause)
    settings = context.settings
    examples = first_microbatches(config, data, _PROBED_CALLS)
    batches: list[tuple[FlatBatch, bool]] = [
        (batch, training) for batch in itertools.islice(itertools.cycle(examples), _PROBED_CALLS)
    ]
    batches += [(examples[0], False)] * (training and data.has_eval)
    wanted = Wanted(settings.train.loss_weight == "auto" and not settings.predicts, settings.metrics, settings.predicts)
    for_replicas = context.mesh.size("dp") > 1
    probed = probe(objective, model, batches, wanted, device, config.train.seed, for_replicas=for_replicas)
    probed.state.check(context.mesh)
    step = plan_eager(objective, probed, wanted, context)
    notes = (f"The model runs in eager stages, because {cause}",) if cause else ()
    notes += probed.state.notes(context.mesh)
    return dataclasses.replace(step, plan=dataclasses.replace(step.plan, notes=notes))


def _check_settings(config: Config, context: PlanContext, cause: str | None) -> None:
    needs_graph = {
        "mesh.tp=1": context.mesh.size("tp") > 1,
        "mesh.zero=2": bucket_policy(context.mesh, config.mesh.zero).shard_weights,
        "data.packing=false": config.data.packing,
        "compile.enabled=false": config.compile.enabled,
        "cuda_graph.enabled=false": config.cuda_graph.enabled,
    }
    if settings := [setting for setting, applies in needs_graph.items() if applies]:
        why = f"The model needs eager stages, because {cause}" if cause else "pipeline.capture is eager."
        raise RefusedError(f"{why}\nSome of this job's settings need a graph. Set {' '.join(settings)}.")
