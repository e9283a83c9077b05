"""The checks that the schema cannot express, and that need no model and no data."""

import math
import os
import re
from typing import Any

from pipetrain.config import limits
from pipetrain.config.data_sources import check_source, has_only_shapes
from pipetrain.config.metric_names import asked_metrics
from pipetrain.config.objective_rules import check_objective
from pipetrain.config.schema import Config
from pipetrain.config.typed import SettingError

_CARD_FIGURES = "device_memory_gib", "tflops", "memory_gb_per_s", "link_gb_per_s"


def check(config: Config) -> None:
    for rule in (
        _targets,
        _model,
        _mesh,
        _hardware,
        _pipeline,
        _precision,
        _optimizer,
        _training,
        _launch,
        asked_metrics,
    ):
        rule(config)


def check_trainable(config: Config, command: str = "train") -> None:
    """What every command but `simulate` needs."""
    model, data = config.model, config.data
    if model.kind == "hf" and not model.name and "model_type" not in model.config:
        raise SettingError("model", "none is given. Set model.name, model.config.model_type or model._target_.")
    if not (command == "plan" and has_only_shapes(data) and model.task != "image_classification"):
        check_source(data, model, command)
    if command != "data":
        check_objective(config)


def _require(holds: Any, key: str, problem: str) -> None:
    if not holds:
        raise SettingError(key, problem)


def _targets(config: Config) -> None:
    targets = {
        "model": config.model.target,
        "loss": config.loss.target,
        "objective": config.objective.target,
        "objective.teacher": config.objective.teacher if isinstance(config.objective.teacher, dict) else None,
        "optim": config.optim.target,
        "lr_schedule": config.lr_schedule.target,
        "data.train": config.data.train,
        "data.eval": config.data.eval,
        "data.collate": config.data.collate,
    }
    for key, listed in (("log.loggers", config.log.loggers), ("train.callbacks", config.train.callbacks)):
        targets |= {f"{key}.{index}": target for index, target in enumerate(listed)}
    for key, target in targets.items():
        if target is not None:
            name = target.get("_target_")
            dotted = isinstance(name, str) and "." in name and all(map(str.isidentifier, name.split(".")))
            found = "it is missing" if name is None else f"found {name!r}"
            _require(dotted, f"{key}._target_", f"{found}, but it must be a dotted name such as my_module.build.")


def _model(config: Config) -> None:
    model, lora = config.model, config.model.lora
    folders = [os.path.expanduser(name) for name in (model.name, config.train.init_from) if name]
    is_on = lora.rank or any(os.path.isfile(os.path.join(folder, "adapter_config.json")) for folder in folders)
    for key, value in ({"alpha": lora.alpha, "targets": lora.targets} | lora.options).items():
        _require(value is None or is_on, f"model.lora.{key}", "LoRA is off. Set model.lora.rank too.")
    is_on_hub = model.name and not os.path.isdir(os.path.expanduser(model.name))
    problem = "only a model on the hub has revisions, and model.name is not one. Set model.revision=null."
    _require(is_on_hub or not model.revision, "model.revision", problem)


def _mesh(config: Config) -> None:
    mesh = config.mesh
    if isinstance(mesh.placements, dict):
        for glob, placement in mesh.placements.items():
            problem = f"found {placement!r}, but it must be replicate or shard:DIM, such as shard:0."
            _require(re.fullmatch(r"replicate|shard:-?\d+", placement), f"mesh.placements.{glob}", problem)


def _hardware(config: Config) -> None:
    hardware, nodes = config.hardware, config.launch.nodes
    if hardware.gpu:
        missing = [f"hardware.{name}" for name in _CARD_FIGURES if getattr(hardware, name) is None]
        problem = f"a card needs its figures, and these are not set: {', '.join(missing)}."
        _require(not missing, "hardware.gpu", f"{problem} Add them, or pick a known card, as in hardware=h100.")
    devices, per_node = hardware.devices, hardware.devices_per_node
    if devices and nodes > 1:
        problem = f"launch.nodes={nodes} cannot share {devices} devices evenly. Change one of them."
        _require(devices % nodes == 0, "hardware.devices", problem)
        problem = f"found {per_node}, but {devices} devices on launch.nodes={nodes} are {devices // nodes} on each."
        _require(per_node in (None, devices // nodes), "hardware.devices_per_node", problem)
    if devices and per_node:
        problem = f"{devices} devices do not fill nodes of hardware.devices_per_node={per_node}. Change one of them."
        _require(devices < per_node or devices % per_node == 0, "hardware.devices", problem)


def _pipeline(config: Config) -> None:
    """What depends on the schedule is in `schedule.check_settings`."""
    names = config.pipeline.split
    _require(names == "auto" or len(set(names)) == len(names), "pipeline.split", f"{names} names a module twice.")
    costs = config.simulate.costs
    problem = f"found {costs}, but it must be [forward, backward_input, backward_weight], not all zero."
    _require(len(costs) == 3 and any(costs), "simulate.costs", problem)


def _precision(config: Config) -> None:
    problem = "O2 holds the weights in half precision, but amp is fp32. Choose amp=bf16 or amp=fp16."
    _require(config.amp.level == "O1" or config.amp.kind != "fp32", "amp.level", problem)


def _optimizer(config: Config) -> None:
    optim, schedule, amp = config.optim.target, config.lr_schedule, config.amp
    groups = {f"train.groups.{index}": optim | group for index, group in enumerate(config.train.groups)}
    for key, own in ({"optim": optim} | groups).items() if config.optim.kind != "custom" else ():
        _require(len(own.get("betas", (0, 0))) == 2, f"{key}.betas", "it must be two numbers, such as [0.9,0.999].")
        steady = own.get("momentum") and not own.get("dampening")
        _require(steady or not own.get("nesterov"), f"{key}.nesterov", f"it needs {key}.momentum and no dampening.")
    if "lr" in optim:
        number = type(optim["lr"]) in (int, float) and 0 <= optim["lr"] < math.inf
        _require(number, "optim.lr", f"found {optim['lr']!r}, but it must be a number, at least 0.")
        problem = f"{schedule.min_lr} is above optim.lr={optim['lr']}, so the rate would rise. Lower it."
        _require(schedule.kind == "constant" or schedule.min_lr <= optim["lr"], "lr_schedule.min_lr", problem)
    problem = f"{amp.init_scale} is below amp.min_scale={amp.min_scale}. Change one of them."
    _require(amp.init_scale >= amp.min_scale, "amp.init_scale", problem)
    offloads = config.deepspeed.offload_optimizer
    problem = "it needs train.engine=deepspeed."
    _require(not offloads or config.train.engine == "deepspeed", "deepspeed.offload_optimizer", problem)


def _training(config: Config) -> None:
    train = config.train
    problem = f"found {train.clip_norm}, but it must be above 0. For no clipping, write null."
    _require(train.clip_norm is None or train.clip_norm > 0, "train.clip_norm", problem)
    microbatches = -(-train.batch_size // train.microbatch_samples)
    problem = (
        f"{train.batch_size} samples in microbatches of {train.microbatch_size} make {microbatches} a step, "
        f"over the limit of {limits.MICROBATCHES}. Raise train.microbatch_size."
    )
    _require(microbatches <= limits.MICROBATCHES or train.microbatch_size == "auto", "train.batch_size", problem)
    if config.data.kind == "custom":
        _require(not config.data.path, "data.path", "data.train is set too. Keep one, or pick files with data=text.")


def _launch(config: Config) -> None:
    launch = config.launch
    problem = f"found {launch.node_rank}, but with launch.nodes={launch.nodes} the last is {launch.nodes - 1}."
    _require(launch.node_rank < launch.nodes, "launch.node_rank", problem)
    if launch.address is not None:
        host, _, port = launch.address.rpartition(":")
        valid = host and port.isdecimal() and 0 < int(port) < 65536
        _require(valid, "launch.address", f"found {launch.address!r}, but it must be node 0's host:port.")
    on_cpu = launch.device == "cpu" and launch.backend == "nccl"
    problem = f"the plan is for {config.hardware.gpu} cards, but launch.device=cpu. Add hardware=local."
    _require(not config.hardware.gpu or launch.device != "cpu", "hardware", problem)
    _require(not on_cpu, "launch.backend", "nccl needs GPUs, but launch.device=cpu. Use gloo.")
