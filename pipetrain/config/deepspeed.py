"""Taking settings from a DeepSpeed JSON config, with DeepSpeed's own defaults where it is silent."""

import inspect
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pipetrain.config.deepspeed_file import AUTO, DeepSpeedFile
from pipetrain.config.precedence import option
from pipetrain.config.schema import Config
from pipetrain.config.search import open_keys
from pipetrain.config.typed import OPTIMIZERS, to_config

_SCHEDULES = {"WarmupLR": "deepspeed_warmup", "WarmupDecayLR": "deepspeed_decay", "WarmupCosineLR": "deepspeed_cosine"}
_TORCH_SCHEDULERS = (
    *("ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR", "ExponentialLR", "LinearLR"),
    *("MultiStepLR", "OneCycleLR", "PolynomialLR", "StepLR"),
)
# Each key of a schedule, with its type and its names in DeepSpeed's schedulers and in torch's, which it also takes.
_SCHEDULE_KEYS: dict[str, tuple[type, tuple[str, ...]]] = {
    "warmup_steps": (int, ("warmup_num_steps",)),
    "warmup_type": (str, ("warmup_type",)),
    "total_steps": (int, ("total_num_steps", "total_steps", "T_max")),
    "min_lr": (float, ("warmup_min_lr", "cycle_min_lr", "eta_min")),
    "warmup_min_ratio": (float, ("warmup_min_ratio",)),
    "cos_min_ratio": (float, ("cos_min_ratio",)),
}
_PEAK_RATES = ("warmup_max_lr", "cycle_max_lr", "max_lr")
_TORCH_OPTIMIZERS = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
# The default rates of DeepSpeed's own optimizers. None of them decays the weights unless told to.
_OWN_RATES = dict.fromkeys(("adam", "adamw", "lamb", "onebitadam", "onebitlamb", "zerooneadam"), 1e-3) | {"lion": 1e-4}
# These change what is learned, so ignoring them would train something else.
_UNSUPPORTED_SECTIONS = (
    *("amp", "compression_training", "curriculum_learning", "data_efficiency"),
    *("progressive_layer_drop", "quantization", "quantize_training"),
)
_UNSUPPORTED_FLAGS = (
    *("dataloader_drop_last", "zero_optimization.zero_quantized_gradients"),
    *("zero_optimization.zero_quantized_weights", "zero_optimization.zero_quantized_nontrainable_weights"),
)
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def translate(settings: dict[str, Any], chosen: Collection[str], folders: list[str]) -> "Translation":
    """`settings` are those without the file, and `chosen` the keys and groups that the user set, which will win."""
    whole = {group: settings[group] for group in ("mesh", "deepspeed", "train", "amp")}
    # The other keys of these two may belong to the option that the file chooses.
    kinds = {group: settings[group].keys() & {"kind", "_target_"} for group in ("optim", "lr_schedule")}
    draft = to_config(whole | {group: {key: settings[group][key] for key in kinds[group]} for group in kinds})
    draft.import_paths = folders
    reader = Translation(Path(str(draft.deepspeed.config)).expanduser(), draft, chosen)
    reader.unsupported()
    reader.batch_sizes()
    reader.optimizer()
    reader.scheduler()
    reader.precision()
    reader.zero()
    reader.parallelism()
    reader.recomputation()
    if reader.values.get("gradient_clipping", 0) is None:
        reader.obstacle("train.clip_norm", "gradient_clipping", "found null. Write 0 for no clipping, or a norm.")
    clipping = reader.take("gradient_clipping", float)
    if clipping is not None:  # both default to 1.0
        reader.settings["train.clip_norm"] = clipping or None
    reader.carry("log.tensorboard", "tensorboard.enabled", bool)
    reader.carry("compile.enabled", "compile.deepcompile", bool)
    if ignored := [*reader.ignored, *reader.leftovers()]:
        reader.notes.append(f"These keys of {reader.path} have no effect: {', '.join(ignored)}.")
    return reader


def _is_enabled(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if "enabled" in value:
        return str(value["enabled"]).lower() not in ("false", "0", "none", AUTO)
    return any(map(_is_enabled, value.values()))


def _arguments(config: Config) -> Collection[str]:
    """The names that the constructor of the config's optimizer takes."""
    if config.optim.kind != "custom":
        return OPTIMIZERS[config.optim.kind][1]
    from hydra.utils import get_object

    before = sys.path[:]
    sys.path[:0] = config.import_paths
    try:
        parameters = inspect.signature(get_object(config.optim.target["_target_"])).parameters
    except Exception:  # building it will say what is wrong
        return ("lr", "weight_decay")
    finally:
        sys.path[:] = before
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [*list(parameters)[1:], *(("lr", "weight_decay") if takes_any else ())]


class Translation(DeepSpeedFile):
    def __init__(self, path: Path, draft: Config, chosen: Collection[str]) -> None:
        super().__init__(path)
        self.draft, self.chosen = draft, chosen
        self.settings: dict[str, Any] = {}  # under dotted keys
        self.notes: list[str] = []
        self.ignored: list[str] = []

    def carry(self, key: str, source: str, wanted: type, default: Any = None) -> None:
        value = self.take(source, wanted, default)
        if value is not None:
            self.settings[key] = value

    def obstacle(self, key: str, source: str, problem: str) -> None:
        """Refuses `source`, unless the user has set the pipetrain `key` that replaces it."""
        if key not in self.chosen:
            raise self.refusal(source, problem)

    def unsupported(self) -> None:
        found = [key for key in _UNSUPPORTED_SECTIONS if _is_enabled(self.values.get(key))]
        found += ["sparse_attention"] if self.values.get("sparse_attention") else []
        if isinstance(self.values.get("zero_optimization"), bool):  # the oldest form
            self.values["zero_optimization"] = {"stage": int(self.values["zero_optimization"])}
        found += [key for key in _UNSUPPORTED_FLAGS if self.take(key, bool)]
        if self.take("zero_optimization.zenflow", object) is not None:
            found.append("zero_optimization.zenflow")
        if self.take("gradient_allreduce_op", str) not in (None, "mean"):
            found.append("gradient_allreduce_op")
        if found:
            raise self.refusal(found[0], "pipetrain cannot do this, and training without it would differ. Remove it.")
        if _is_enabled(self.values.get("elasticity")):
            problem = "it picks the batch size, which pipetrain keeps on any mesh. Set train.batch_size."
            self.obstacle("train.batch_size", "elasticity", problem)

    def batch_sizes(self) -> None:
        keys, replicas, train = _BATCH_KEYS, max(1, self.draft.mesh.dp), self.draft.train
        any_auto = any(map(self.is_auto, keys))
        batch, size, count = given = [self.take(key, int) for key in keys]
        for key, value in zip(keys, given):
            if value is not None and value < 1:
                raise self.refusal(key, f"found {value}, but it must be at least 1.")
        if count and not (batch or size):  # the user's sizes, or else ours, are what it multiplies or divides
            if "train.batch_size" not in self.chosen:
                size = max(1, train.microbatch_samples)
            elif "train.microbatch_size" not in self.chosen:
                batch = train.batch_size
            elif train.batch_size != train.microbatch_samples * count * replicas:
                self.ignored.append(keys[2])
        if count is None and not any_auto and not (batch and size):
            count = 1
        if batch and size and count:
            if batch % (size * count):
                raise self.refusal(keys[0], f"{batch} is not a multiple of {keys[1]} x {keys[2]} = {size * count}.")
            if batch != size * count * replicas:
                self.notes.append(
                    f"{self.path} was written for {batch // (size * count)} replica(s) and mesh.dp is {replicas}: "
                    f"a step still takes {batch} samples."
                )
        elif count and (batch or size) and "mesh.dp" in open_keys(self.draft) and "mesh.dp" not in self.chosen:
            key = "train.microbatch_size" if batch else "train.batch_size"
            problem = f"{key} would follow from it and from mesh.dp, which mesh=search picks. Set one of those two."
            self.obstacle(key, keys[0] if given[0] else keys[1] if given[1] else keys[2], problem)
        elif batch and count:
            size, rest = divmod(batch, count * replicas)
            if rest:
                problem = f"{batch} does not divide into {count} microbatch(es) on each of {replicas} replica(s)."
                source = keys[0] if given[0] else keys[2]
                self.obstacle("train.microbatch_size", source, f"{problem} Set train.microbatch_size.")
        elif size and count:
            batch = size * count * replicas
        for key, value in (("train.batch_size", batch), ("train.microbatch_size", size)):
            if value:
                self.settings[key] = value

    def optimizer(self) -> None:
        if not self.section("optimizer"):
            return
        name = self.take("optimizer.type", str, "")
        name = "AdamW" if name is None else name
        known = {known.lower(): known for known in ("Adam", "AdamW", *_TORCH_OPTIMIZERS)}
        kind = known.get(name.lower())
        if kind is None:
            problem = f"{name!r} has no equal in torch.optim, which has {', '.join(known.values())}."
            advice = "Choose with optim=adamw or optim._target_."
            self.obstacle("optim", "optimizer.type", f"{problem if name else 'it is missing.'} {advice}")
        if self.take("optimizer.params.max_grad_norm", float):
            problem = "DeepSpeed has replaced it by gradient_clipping. Write that, or set train.clip_norm."
            self.obstacle("train.clip_norm", "optimizer.params.max_grad_norm", problem)
        defaults = {"lr": _OWN_RATES[name.lower()], "weight_decay": 0.0} if name.lower() in _OWN_RATES else {}
        if kind in ("Adam", "AdamW"):
            # DeepSpeed's "Adam" decouples the decay unless told otherwise.
            coupled = self.take("optimizer.params.adam_w_mode", bool) is False and kind == "Adam"
            kind = "Adam" if coupled else "AdamW"
            if self.take("optimizer.params.torch_adam", bool) and not coupled:
                defaults["weight_decay"] = 0.01
        if "optim" in self.chosen:  # what the user's optimizer shares with the file's is kept
            optim, arguments = self.draft.optim, _arguments(self.draft)
            choice = ("_target_", optim.target["_target_"]) if optim.kind == "custom" else ("kind", optim.kind)
        else:
            choice = ("kind", kind.lower()) if kind in ("AdamW", "SGD") else ("_target_", f"torch.optim.{kind}")
            if self.take("optimizer.params.bias_correction", bool) is False:
                raise self.refusal("optimizer.params.bias_correction", "torch's Adam always corrects. Remove it.")
            inert = {"set_grad_none", "fp32_optimizer_states"}
            arguments = [*defaults, *(key for key in self.section("optimizer.params") if key not in inert)]
        self.settings[f"optim.{choice[0]}"] = choice[1]
        for key in dict.fromkeys(arguments):
            wanted = float if key in ("lr", "weight_decay") else object
            self.carry(f"optim.{key}", f"optimizer.params.{key}", wanted, defaults.get(key))

    def scheduler(self) -> None:
        if not self.section("scheduler"):
            return
        name = self.take("scheduler.type", str, "")
        if name in _TORCH_SCHEDULERS and "lr_schedule" not in self.chosen:
            self.settings["lr_schedule._target_"] = f"torch.optim.lr_scheduler.{name}"
            for key in list(self.section("scheduler.params")):
                self.carry(f"lr_schedule.{key}", f"scheduler.params.{key}", object)
            return
        if name not in _SCHEDULES:
            problem = f"{name!r} is not one of {', '.join(_SCHEDULES)}, or a torch scheduler that JSON can describe."
            problem += " Choose a schedule, such as lr_schedule=cosine, or set lr_schedule._target_."
            self.obstacle("lr_schedule", "scheduler.type", problem)
        if self.take("scheduler.params.last_batch_iteration", int) not in (None, -1):
            problem = "a schedule starts at step 1. Remove it; checkpoint.resume continues a run."
            self.obstacle("lr_schedule", "scheduler.params.last_batch_iteration", problem)
        kind = self.draft.lr_schedule.kind if "lr_schedule" in self.chosen else _SCHEDULES[name]
        keys = {} if kind == "custom" else option("lr_schedule", kind)
        if keys:
            self.settings["lr_schedule.kind"] = kind
        if keys and name in _SCHEDULES:
            self.settings["lr_schedule.warmup_steps"] = 0 if self.is_auto("scheduler.params.warmup_num_steps") else 1000
        for key in _SCHEDULE_KEYS.keys() & keys:
            wanted, sources = _SCHEDULE_KEYS[key]
            for source in sources[:1] if name in _SCHEDULES else sources:
                self.carry(f"lr_schedule.{key}", f"scheduler.params.{source}", wanted)
        # The scheduler's peak replaces the optimizer's rate, and WarmupDecayLR has one even if none is written.
        if name != "WarmupCosineLR":
            for source in _PEAK_RATES[:1] if name in _SCHEDULES else _PEAK_RATES:
                self.carry("optim.lr", f"scheduler.params.{source}", float, 1e-3 if name == "WarmupDecayLR" else None)
        for key, value in self.section("scheduler.params").items():
            if value not in (None, AUTO) and key != "total_num_steps":  # which only tells WarmupLR the run's length
                self.obstacle("lr_schedule", f"scheduler.params.{key}", f"{name} has no such key. Remove or rename it.")

    def precision(self) -> None:
        fp16 = self.take("fp16.enabled", bool, False)
        bf16 = True in (self.take("bf16.enabled", bool), self.take("bfloat16.enabled", bool))
        if fp16 and bf16:
            self.obstacle("amp", "fp16.enabled", "bf16 is enabled too. Choose with amp=bf16 or amp=fp16.")
        elif fp16 or bf16:
            self.settings["amp.kind"] = "fp16" if fp16 else "bf16"
        if self.take("torch_autocast.enabled", bool):
            dtype = self.take("torch_autocast.dtype", str) or ""
            if not dtype.endswith(("float16", "fp16", "bf16", "half")):
                self.obstacle("amp", "torch_autocast.dtype", f"found {dtype!r}. Choose with amp=bf16 or amp=fp16.")
            self.settings["amp.kind"] = "bf16" if dtype.endswith(("bfloat16", "bf16")) else "fp16"
        if fp16 is not False:  # with "auto", these apply once amp=fp16 is chosen
            self._loss_scaling()

    def _loss_scaling(self) -> None:
        fixed = self.take("fp16.loss_scale", float)
        if fixed:
            constant = {"init_scale": fixed, "min_scale": fixed, "growth_factor": 1.0, "backoff_factor": 1.0}
            self.settings |= {f"amp.{key}": value for key, value in constant.items()}
            return
        power = self.take("fp16.initial_scale_power", int)
        if power is not None:
            if not -126 <= power <= 127:
                raise self.refusal("fp16.initial_scale_power", f"found {power}, but 2 to that power must fit in fp32.")
            self.settings["amp.init_scale"] = 2.0**power
        self.carry("amp.growth_interval", "fp16.loss_scale_window", int, 1000)
        self.carry("amp.hysteresis", "fp16.hysteresis", int, 2)
        self.carry("amp.min_scale", "fp16.min_loss_scale", float)
        amp = self.settings
        kind = self.draft.amp.kind if "amp" in self.chosen else amp.get("amp.kind")
        if self.take("fp16.consecutive_hysteresis", bool) and kind == "fp16" and amp.get("amp.hysteresis", 1) > 1:
            problem = "pipetrain counts overflows until the scale grows. Remove it, or set amp.hysteresis."
            self.obstacle("amp.hysteresis", "fp16.consecutive_hysteresis", problem)

    def zero(self) -> None:
        is_on = self.is_auto("zero_optimization.stage")
        stage = self.take("zero_optimization.stage", int)
        if stage is not None:
            self.settings["mesh.zero"] = stage
        if not (stage or is_on):
            return
        if elements := self.take("zero_optimization.reduce_bucket_size", int):
            self.settings["mesh.bucket_mb"] = elements * 4 / 2**20  # gradients add up in fp32
        if "train.engine" in self.chosen and self.draft.train.engine == "native":
            return
        device = self.take("zero_optimization.offload_optimizer.device", str)
        if self.take("zero_optimization.cpu_offload", bool) or device == "cpu":
            self.settings["deepspeed.offload_optimizer"] = True
            self.settings["train.engine"] = "deepspeed"
        elif device not in (None, "none"):
            problem = f"found {device!r}, but only cpu is supported. Set deepspeed.offload_optimizer."
            self.obstacle("deepspeed.offload_optimizer", "zero_optimization.offload_optimizer.device", problem)
            if self.draft.deepspeed.offload_optimizer:
                self.settings["train.engine"] = "deepspeed"

    def parallelism(self) -> None:
        self.carry("mesh.pp", "pipeline.stages", int)
        sizes = [self.take(f"tensor_parallel.{key}", int) for key in ("autotp_size", "tp.tp_size")]
        if size := sizes[0] or sizes[1]:  # 0 is DeepSpeed's "off"
            self.settings["mesh.tp"] = size

    def recomputation(self) -> None:
        """`activation_checkpointing` only tunes a model's own checkpointing, so setting any of it shows the wish."""
        flags = ("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization")
        signs = [self.take(f"activation_checkpointing.{flag}", bool) for flag in flags]
        signs.append(self.take("activation_checkpointing.number_checkpoints", int))
        signs.append(self.take("pipeline.activation_checkpoint_interval", int))
        if any(signs):
            self.settings["pipeline.recompute"] = "full"
