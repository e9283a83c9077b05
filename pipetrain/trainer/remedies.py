"""For a job that is predicted not to fit, settings that would. Each is planned before it is offered."""

from collections.abc import Iterator
from typing import Any

import torch

from pipetrain.config.data_sources import has_only_shapes, paths_of
from pipetrain.config.schema import Config
from pipetrain.config.search import as_overrides, changed, open_keys
from pipetrain.data import Data
from pipetrain.distributed.devices import resolve_device
from pipetrain.distributed.world import World
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.mesh import AXES, Mesh
from pipetrain.ir.plan import Plan
from pipetrain.models import Model, build_model
from pipetrain.models.hf.modules import has_adapters
from pipetrain.optim.optimizer import state_ratio
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.report import search_text
from pipetrain.report.memory import fits, memory_warning
from pipetrain.schedule import predict
from pipetrain.trainer.build import KnownCause, plan_job
from pipetrain.trainer.hardware import has_bf16
from pipetrain.trainer.preview import outline_job
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import notice

Settings = dict[str, Any]

SEARCHING = "Planning other settings to find some that fit, which can take minutes."
_LORA_RANK = 16
_NF4_BYTES = 0.5
_SHORTEST = 64  # tokens


def nothing_fits(
    config: Config, data: Data, model: Model, plan: Plan, device: torch.device, world: World | None = None
) -> RefusedError:
    """`plan` is a search's nearest miss."""
    assert plan.hardware and plan.choice and plan.search
    if not (world and world.rank):
        notice(f"No mesh fits. {SEARCHING}")
    lines = [
        f"mesh=search finds nothing that fits {search_text.devices(plan.hardware)}.",
        f"The nearest miss is {search_text.describe(plan.choice, plan)}. {memory_warning(plan)}",
        *search_text.fixed_line(plan),
        *plan.search.notes,
        fitting_settings(config, data, model, plan, device, world),
    ]
    return RefusedError("\n".join(lines))


def fitting_settings(
    config: Config, data: Data, model: Model, plan: Plan, device: torch.device, world: World | None = None
) -> str:
    """A sentence. With a `world`, all ranks call it, so that they all read the same samples."""
    parameters = list(model.module.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    frozen = sum(parameter.numel() for parameter in parameters) - trained
    states = 0 if config.deepspeed.offload_optimizer else state_ratio(OptimizerSettings.of(config))
    searched = open_keys(config)
    growing = next((axis for axis in AXES if f"mesh.{axis}" in searched), "pp")
    degrees = {"pp": len(plan.jobs), "dp": plan.dp, "tp": plan.tp}

    def would_fit(settings: Settings, times_the_devices: int = 1) -> bool:
        memory = {"hardware.memory_gib": plan.memory_limit / 2**30, "pipeline.cost_model": "estimate"}
        trial = changed(config, settings | memory)
        mesh = Mesh(degrees | {growing: degrees[growing] * times_the_devices})
        # Planning takes long, so what the weights alone rule out is not tried.
        each, adapts = 2 if trial.amp.level == "O2" else 4, "model.lora.rank" in settings
        policy, is_open = bucket_policy(mesh, trial.mesh.zero), bool({"mesh.dp", "mesh.zero"}.intersection(searched))
        weights = (frozen + trained * adapts) * (_NF4_BYTES if trial.model.quantize else each)
        weights += 0 if adapts else trained * each
        least = weights * (1 if is_open or policy.shard_weights else plan.dp)
        least += 0 if adapts else 4 * trained * (1 + states) * (1 if is_open or policy.shard_optimizer else plan.dp)
        if least > mesh.size() * plan.memory_limit:
            return False
        try:
            built = data, build_model(trial.model, trial.train, data.info) if adapts else model
            built = outline_job(trial) if "data.seq_len" in settings else built
            cause = KnownCause(plan.no_graph) if plan.no_graph else None
            planned = plan_job(trial, mesh, device, world, built=built, takes_any=True, no_graph=cause)
            return fits(planned[2].compiled.plan)
        except RefusedError:
            return False

    def on_more_devices() -> Iterator[Settings]:
        for times in (2, 4, 8, 16):
            settings = _recomputing(config) | (
                {} if f"mesh.{growing}" in searched else {"mesh.pp": degrees["pp"] * times}
            )
            if config.mesh.search or config.hardware.devices:
                settings = {"hardware.devices": Mesh(degrees).size() * times} | settings
            if would_fit(settings, times):
                yield settings

    may_adapt = frozen <= trained and not has_adapters(model.module)
    offers = [next(filter(would_fit, _on_these_devices(config, plan, device, may_adapt)), None)]
    if resolve_device(config) == "cuda":  # more ranks on a CPU would share the same memory
        offers.append(next(on_more_devices(), None))
    offers.append(next(filter(would_fit, _shorter(config, plan)), None))
    lines = [" ".join(as_overrides(settings)) for settings in offers if settings]
    if not lines:
        return "No setting that was tried fits: use more or larger devices, or shorter samples."
    return f"It is predicted to fit with {', or with '.join(f'`{line}`' for line in lines)}."


def _recomputing(config: Config) -> Settings:
    settings: Settings = {} if config.pipeline.split == "auto" else {"pipeline.split": "auto"}
    may_recompute = config.pipeline.recompute not in ("none", "selective") or "pipeline.recompute" in open_keys(config)
    return settings | ({} if may_recompute else {"pipeline.recompute": "auto"})


def _on_these_devices(config: Config, plan: Plan, device: torch.device, may_adapt: bool) -> Iterator[Settings]:
    """Each has the settings of the one before. Those that change the result least come first."""
    half = "fp16" if device.type == "cuda" and not has_bf16() else "bf16"
    has_graph = plan.capture != "eager"
    steps: list[tuple[Any, Settings]] = [
        (_recomputing(config), _recomputing(config)),
        (plan.dp > 1 and not plan.zero, {"mesh.zero": 1}),
        (plan.dp > 1 and plan.zero < 3 and not config.cuda_graph.enabled and has_graph, {"mesh.zero": 3}),
        (plan.schedule != "1f1b", {"pipeline.schedule": "1f1b", "pipeline.chunks": None}),
        (config.train.microbatch_samples > 1, {"train.microbatch_size": 1}),
        (config.amp.level != "O2", ({"amp": half} if config.amp.kind == "fp32" else {}) | {"amp.level": "O2"}),
        # A user's builder may return the very model that is to be trained, which peft would change.
        (may_adapt and config.model.kind == "hf", {"model.lora.rank": _LORA_RANK}),
        (not config.model.quantize, {"model.quantize": "nf4"}),
    ]
    settings: Settings = {}
    for applies, more in steps:
        if applies and not more.keys() <= set(open_keys(config)):
            yield (settings := settings | more)


def _shorter(config: Config, plan: Plan) -> Iterator[Settings]:
    """From the length at which the activations, taken to shrink in proportion, would fit."""
    if not (plan.run and plan.run.tokens and (paths_of(config.data) or has_only_shapes(config.data))):
        return
    memory = max(predict(plan).memory, key=lambda at: at.total)
    activations = memory.activations + memory.working
    length = config.data.seq_len or plan.run.tokens // plan.run.samples
    fitting = int(length * (1 - (memory.total - plan.memory_limit) / (activations or 1)))
    for halvings in (0, 1):
        if fitting >> halvings >= _SHORTEST:
            yield {"data.seq_len": 1 << (fitting >> halvings).bit_length() - 1}
