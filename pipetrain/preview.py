"""From a config to a planner, which needs no ranks and no weights."""

import dataclasses
from pathlib import Path

import torch

from pipetrain.config.schema import Config
from pipetrain.data import VERSION, Data, load_data, loader
from pipetrain.data.facts import DataFacts
from pipetrain.launch.devices import resolve_device, resolve_mesh
from pipetrain.launch.world import World
from pipetrain.mesh import Mesh
from pipetrain.models import Model, build_model
from pipetrain.models.objective import Objective
from pipetrain.plan import Plan
from pipetrain.planner.batch import FlatBatch
from pipetrain.planner.costs import ESTIMATES
from pipetrain.planner.planner import Planner
from pipetrain.planner.profile import Profiler
from pipetrain.runtime.optimizer_probe import check_optimizer


def check_model_config(config: Config) -> None:
    """Refuses a slip in `model.config`. It runs before the fork, so must not download or run a model's own code."""
    model = config.model
    if model.config and not model.trust_remote_code and (not model.name or Path(model.name).expanduser().is_dir()):
        from pipetrain.models.hf_config import load_config

        load_config(model, DataFacts())


def plan_job(
    config: Config,
    mesh: Mesh,
    device: torch.device,
    world: World | None = None,
    *,
    dropout: bool = True,
    data_version: int = VERSION,
) -> tuple[Data, Model, Planner]:
    """`device` is the one to trace for. Without a `world`, no rank is spoken to."""

    def begin(activity: str) -> None:
        if world:
            world.activity = activity

    check_optimizer(config, mesh)
    begin("loading the data")
    data = load_data(config, version=data_version)
    begin("building the model")
    model = build_model(config, data.facts)
    data.check_fits(model.vocab_size, model.max_length)
    begin("planning")
    samples = min(config.train.microbatch_size, config.train.batch_size, len(data.train))
    example = FlatBatch.of(loader.example(data, config), samples)
    objective = Objective(model.module, config, device, dropout=dropout)
    microbatches = loader.microbatches_per_replica(config, mesh.dp)
    wanted = resolve_device(config)
    can_profile = config.pipeline.cost_model == "profile" and device.type == wanted
    costs = Profiler(config, mesh, world) if can_profile else lambda _: ESTIMATES[wanted]
    planner = Planner(objective, example, config, mesh, microbatches, device, costs)
    planner.plan = dataclasses.replace(planner.plan, notes=(*data.notes, *model.notes, *planner.plan.notes))
    return data, model, planner


def preview(config: Config) -> Plan:
    wanted = resolve_device(config)
    device = torch.device("cuda", 0) if wanted == "cuda" and torch.cuda.is_available() else torch.device("cpu")
    plan = plan_job(config, resolve_mesh(config), device)[2].plan
    if device.type != wanted:
        note = "This GPU plan is an estimate: without a GPU the model was traced for the CPU, whose ops differ."
        note += " Nothing could be timed." if config.pipeline.cost_model == "profile" else ""
        plan = dataclasses.replace(plan, notes=(*plan.notes, note))
    return plan
