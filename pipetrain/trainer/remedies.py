"""For a job that is predicted not to fit, settings that would. Each is planned before it is offered."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch

from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.distributed.devices import resolve_device
from pipetrain.distributed.world import World
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.plan import Plan
from pipetrain.models import Model, build_model
from pipetrain.report.memory import fits
from pipetrain.trainer.build import plan_job
from pipetrain.trainer.hardware import has_bf16
from pipetrain.utils.errors import RefusedError

Settings = dict[str, Any]

SEARCHING = "Planning other settings to find some that fit, which can take minutes."
_LORA_RANK = 16
_NF4_BYTES = 0.5


def fitting_settings(
    config: Config, data: Data, model: Model, plan: Plan, device: torch.device, world: World | None = None
) -> str:
    """A sentence. With a `world`, all ranks call it, so that they all read the same samples."""
    parameters = list(model.module.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    frozen = sum(parameter.numel() for parameter in parameters) - trained
    held = sum(stage.memory.gradients + stage.memory.optimizer for stage in plan.stages)

    def would_fit(settings: Settings) -> bool:
        trial = _changed(config, settings | {"hardware.memory_gib": plan.memory_limit / 2**30})
        trial.pipeline.cost_model = "estimate"
        mesh = Mesh({"pp": settings.get("mesh.pp", len(plan.jobs)), "dp": plan.dp, "tp": plan.tp})
        # Planning takes long, so what the weights alone rule out is not tried.
        each, adapts = 2 if trial.amp.level == "O2" else 4, "model.lora.rank" in settings
        least = (frozen + trained * adapts) * (_NF4_BYTES if trial.model.quantize else each) / plan.tp
        least += 0 if adapts else trained * each / plan.tp
        least /= plan.dp if bucket_policy(mesh, trial.mesh.zero).shard_weights else 1
        least += 0 if adapts else held / (plan.dp if "mesh.zero" in settings else 1)
        if least > mesh.size("pp") * plan.memory_limit:
            return False
        try:
            built = data, build_model(trial.model, trial.train, data.info) if adapts else model
            return fits(plan_job(trial, mesh, device, world, built=built)[2].compiled.plan)
        except RefusedError:
            return False

    offers = [next(filter(would_fit, _on_these_devices(config, plan, device, frozen > trained)), None)]
    if resolve_device(config) == "cuda":  # more ranks on a CPU would share the same memory
        more = ({"mesh.pp": len(plan.jobs) << doublings} | _recomputing(config) for doublings in range(1, 5))
        offers.append(next(filter(would_fit, more), None))
    lines = [" ".join(f"{key}={value}" for key, value in settings.items()) for settings in offers if settings]
    if not lines:
        return "No setting that was tried fits: use more or larger devices, or shorter samples."
    return f"It is predicted to fit with {', or with '.join(f'`{line}`' for line in lines)}."


def _recomputing(config: Config) -> Settings:
    settings: Settings = {} if config.pipeline.split == "auto" else {"pipeline.split": "auto"}
    return settings | ({} if config.pipeline.recompute in ("auto", "full") else {"pipeline.recompute": "auto"})


def _on_these_devices(config: Config, plan: Plan, device: torch.device, is_mostly_frozen: bool) -> Iterator[Settings]:
    """Each has the settings of the one before. Those that change the result least come first."""
    half = "fp16" if device.type == "cuda" and not has_bf16() else "bf16"
    steps: list[tuple[Any, Settings]] = [
        (_recomputing(config), _recomputing(config)),
        (plan.dp > 1 and not plan.zero, {"mesh.zero": 1}),
        (plan.dp > 1 and plan.zero < 3 and not config.cuda_graph.enabled, {"mesh.zero": 3}),
        (plan.schedule != "1f1b", {"pipeline.schedule": "1f1b", "pipeline.chunks": "null"}),
        (config.train.microbatch_size > 1, {"train.microbatch_size": 1}),
        (config.amp.level != "O2", ({"amp": half} if config.amp.kind == "fp32" else {}) | {"amp.level": "O2"}),
        # A user's builder may return the very model that is to be trained, which peft would change.
        (not is_mostly_frozen and config.model.kind == "hf", {"model.lora.rank": _LORA_RANK}),
        (not config.model.quantize, {"model.quantize": "nf4"}),
    ]
    settings: Settings = {}
    for applies, more in steps:
        if applies:
            yield (settings := settings | more)


def _changed(config: Config, settings: Settings) -> Config:
    changed = copy.deepcopy(config)
    for key, value in settings.items():
        *sections, name = ("amp.kind" if key == "amp" else key).split(".")
        setattr(functools.reduce(getattr, sections, changed), name, None if value == "null" else value)
    return changed
