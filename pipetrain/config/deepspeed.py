"""Taking settings from a DeepSpeed JSON config, with DeepSpeed's own defaults where it is silent."""

import difflib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipetrain.config.files import read_text
from pipetrain.errors import RefusedError, suggest

_AUTO = "auto"  # left to the caller, as in Hugging Face's configs: here the recipe, or pipetrain's default
_SCHEDULES = {"WarmupLR": "deepspeed_warmup", "WarmupDecayLR": "deepspeed_decay", "WarmupCosineLR": "deepspeed_cosine"}
_TORCH_OPTIMIZERS = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
# These change what is learned, so ignoring them would train something else.
_UNSUPPORTED = (
    *("amp", "compression_training", "curriculum_learning", "data_efficiency"),
    *("progressive_layer_drop", "quantize_training", "sparse_attention"),
)
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_MAIN_KEYS = (*_BATCH_KEYS, "gradient_clipping", "optimizer", "scheduler", "fp16", "bf16", "zero_optimization")


@dataclass
class Translation:
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What cannot be honoured, under the pipetrain key that replaces it if the user sets that.
    obstacles: dict[str, str] = field(default_factory=dict)


def translate(path: Path, replicas: int) -> Translation:
    reader = _Reader(path)
    reader.batch_sizes(replicas)
    reader.optimizer()
    reader.scheduler()
    reader.precision()
    reader.zero()
    reader.tensor_parallel()
    clipping = reader.take("gradient_clipping", float)
    if clipping is not None:  # both default to 1.0
        reader.put("train.clip_norm", clipping or None)
    reader.leftovers()
    return reader.result


def _read_json(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise RefusedError(f"{path}: {key} is given twice. Keep one.")
            values[key] = value
        return values

    # DeepSpeed reads Hjson, so its users' files may have comments and trailing commas.
    text, string = read_text(path), r'("(?:[^"\\\n]|\\.)*")'
    for extra in (r"(?://|#)[^\n]*|/\*.*?\*/", r",(?=\s*[}\]])"):
        text = re.sub(f"{string}|{extra}", lambda m: m[1] or "\n" * m[0].count("\n"), text, flags=re.DOTALL)
    try:
        values = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise RefusedError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise RefusedError(f"{path} is nested too deeply, or holds too long a number.") from None
    if not isinstance(values, dict):
        raise RefusedError(f"{path} holds a {type(values).__name__}, but a DeepSpeed config is a JSON object.")
    return values


def _is_enabled(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return value["enabled"] is True if "enabled" in value else any(map(_is_enabled, value.values()))


class _Reader:
    """Takes keys out of the file as it uses them; what remains has no effect."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = _read_json(path)
        self.result = Translation()

    def refusal(self, key: str, problem: str) -> RefusedError:
        return RefusedError(f"{self.path}: {key}: {problem}")

    def section(self, key: str) -> dict[str, Any]:
        node = self.values
        for name in filter(None, key.split(".")):
            node = node.get(name) or {}
            if not isinstance(node, dict):
                raise self.refusal(key, f"found {node!r}, but it must be a JSON object.")
        return node

    def is_auto(self, key: str) -> bool:
        parent, _, name = key.rpartition(".")
        return self.section(parent).get(name) == _AUTO

    def take(self, key: str, wanted: type, default: Any = None) -> Any:
        """`default` when the key is absent, and None when it is "auto"."""
        parent, _, name = key.rpartition(".")
        value = self.section(parent).pop(name, None)
        if value is None or value == _AUTO:
            return default if value is None else None
        if wanted is bool and str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        try:
            if wanted in (int, float) and not isinstance(value, bool) and float(value) == wanted(float(value)):
                return wanted(float(value))
        except (TypeError, ValueError, OverflowError):
            pass
        if wanted is str and isinstance(value, str):
            return value
        name = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[wanted]
        raise self.refusal(key, f'found {value!r}, but it must be {name} or "auto".')

    def put(self, key: str, value: Any) -> None:
        section, name = key.split(".")
        self.result.settings.setdefault(section, {})[name] = value

    def carry(self, key: str, source: str, wanted: type, default: Any = None) -> None:
        value = self.take(source, wanted, default)
        if value is not None:
            self.put(key, value)

    def obstacle(self, key: str, source: str, problem: str) -> None:
        self.result.obstacles[key] = str(self.refusal(source, problem))

    def batch_sizes(self, replicas: int) -> None:
        keys = _BATCH_KEYS
        any_auto = any(map(self.is_auto, keys))
        batch, size, count = given = [self.take(key, int) for key in keys]
        for key, value in zip(keys, given):
            if value is not None and value < 1:
                raise self.refusal(key, f"found {value}, but it must be at least 1.")
        if count is None and not any_auto and not (batch and size):
            count = 1
        if batch and size and count:
            if batch % (size * count):
                raise self.refusal(keys[0], f"{batch} is not a multiple of {keys[1]} x {keys[2]} = {size * count}.")
            if batch != size * count * replicas:
                self.result.notes.append(
                    f"{self.path} was written for {batch // (size * count)} replica(s) and mesh.dp is {replicas}: "
                    f"a step still takes {batch} samples."
                )
        elif batch and count:
            size, rest = divmod(batch, count * replicas)
            if rest:
                problem = f"{batch} does not divide into {count} microbatch(es) on each of {replicas} replica(s)."
                self.obstacle("train.microbatch_size", keys[0], f"{problem} Set train.microbatch_size.")
        elif size and count:
            batch = size * count * replicas
        elif given[2]:
            self.result.ignored.append(keys[2])
        for key, value in (("train.batch_size", batch), ("train.microbatch_size", size)):
            if value:
                self.put(key, value)

    def optimizer(self) -> None:
        if not self.section("optimizer"):
            return
        name = self.take("optimizer.type", str, "")
        if name is None:
            name = "AdamW"
        known = {known.lower(): known for known in ("Adam", "AdamW", *_TORCH_OPTIMIZERS)}
        kind = known.get(name.lower())
        if kind is None:
            problem = f"{name!r} has no equal in torch.optim, which has {', '.join(known.values())}."
            advice = "Choose with optim=adamw or optim._target_."
            self.obstacle("optim", "optimizer.type", f"{problem if name else 'it is missing.'} {advice}")
            del self.values["optimizer"]
            return
        if kind in ("Adam", "AdamW"):
            # DeepSpeed's "Adam" decouples the decay unless told otherwise.
            coupled = self.take("optimizer.params.adam_w_mode", bool) is False and kind == "Adam"
            kind = "Adam" if coupled else "AdamW"
            torch_decay = self.take("optimizer.params.torch_adam", bool) and not coupled
            self.carry("optim.lr", "optimizer.params.lr", float, 1e-3)
            self.carry("optim.weight_decay", "optimizer.params.weight_decay", float, 0.01 if torch_decay else 0.0)
            if self.take("optimizer.params.bias_correction", bool) is False:
                self.obstacle("optim", "optimizer.params.bias_correction", "torch's Adam always corrects. Remove it.")
            for key in ("set_grad_none", "fp32_optimizer_states"):
                if self.section("optimizer.params").pop(key, None) is not None:
                    self.result.ignored.append(f"optimizer.params.{key}")
        if kind in ("AdamW", "SGD"):
            self.put("optim.kind", kind.lower())
        else:
            self.put("optim._target_", f"torch.optim.{kind}")
        for key, value in self.section("optimizer.params").items():
            if value != _AUTO:
                self.result.settings["optim"][key] = value
        self.section("optimizer.params").clear()

    def scheduler(self) -> None:
        if not self.section("scheduler"):
            return
        name = self.take("scheduler.type", str, "")
        if name not in _SCHEDULES:
            problem = f"{name!r} is not one of {', '.join(_SCHEDULES)}. Choose a schedule, such as lr_schedule=cosine."
            self.obstacle("lr_schedule", "scheduler.type", problem)
            del self.values["scheduler"]
            return
        self.put("lr_schedule.kind", _SCHEDULES[name])
        warmup = self.take("scheduler.params.warmup_num_steps", int, 1000)
        self.put("lr_schedule.warmup_steps", warmup or 0)
        self.carry("lr_schedule.warmup_type", "scheduler.params.warmup_type", str)
        if name != "WarmupLR":
            self.carry("lr_schedule.total_steps", "scheduler.params.total_num_steps", int)
        if name == "WarmupCosineLR":
            for key in ("warmup_min_ratio", "cos_min_ratio"):
                self.carry(f"lr_schedule.{key}", f"scheduler.params.{key}", float)
        else:
            # The scheduler's peak replaces the optimizer's rate, and WarmupDecayLR has one even if none is written.
            self.carry("optim.lr", "scheduler.params.warmup_max_lr", float, None if name == "WarmupLR" else 1e-3)
            self.carry("lr_schedule.min_lr", "scheduler.params.warmup_min_lr", float)
        if self.take("scheduler.params.last_batch_iteration", int) not in (None, -1):
            problem = "a schedule starts at step 1. Remove it; checkpoint.resume continues a run."
            self.obstacle("lr_schedule", "scheduler.params.last_batch_iteration", problem)

    def precision(self) -> None:
        fp16 = self.take("fp16.enabled", bool, False)
        bf16 = True in (self.take("bf16.enabled", bool), self.take("bfloat16.enabled", bool))
        if fp16 and bf16:
            self.obstacle("amp", "fp16.enabled", "bf16 is enabled too. Choose with amp=bf16 or amp=fp16.")
        elif fp16 or bf16:
            self.put("amp.kind", "fp16" if fp16 else "bf16")
        if self.take("torch_autocast.enabled", bool):
            dtype = self.take("torch_autocast.dtype", str) or ""
            if not dtype.endswith(("float16", "fp16", "bf16", "half")):
                self.obstacle("amp", "torch_autocast.dtype", f"found {dtype!r}. Choose with amp=bf16 or amp=fp16.")
            self.put("amp.kind", "bf16" if dtype.endswith(("bfloat16", "bf16")) else "fp16")
        if fp16 is not False:  # with "auto", these apply once amp=fp16 is chosen
            self._loss_scaling()

    def _loss_scaling(self) -> None:
        fixed = self.take("fp16.loss_scale", float)
        if fixed:
            constant = {"init_scale": fixed, "min_scale": fixed, "growth_factor": 1.0, "backoff_factor": 1.0}
            self.result.settings.setdefault("amp", {}).update(constant)
            return
        power = self.take("fp16.initial_scale_power", int)
        if power is not None:
            if not -126 <= power <= 127:
                raise self.refusal("fp16.initial_scale_power", f"found {power}, but 2 to that power must fit in fp32.")
            self.put("amp.init_scale", 2.0**power)
        self.carry("amp.growth_interval", "fp16.loss_scale_window", int, 1000)
        self.carry("amp.hysteresis", "fp16.hysteresis", int, 2)
        self.carry("amp.min_scale", "fp16.min_loss_scale", float)

    def zero(self) -> None:
        if isinstance(self.values.get("zero_optimization"), bool):  # the oldest form
            self.values["zero_optimization"] = {"stage": int(self.values["zero_optimization"])}
        stage = self.take("zero_optimization.stage", int)
        if stage == 3:
            problem = "stage 3 is not supported: a pipeline already splits the parameters. Set mesh.zero=2."
            self.obstacle("mesh.zero", "zero_optimization.stage", problem)
        elif stage is not None:
            self.put("mesh.zero", stage)
        if stage:
            device = self.take("zero_optimization.offload_optimizer.device", str)
            if self.take("zero_optimization.cpu_offload", bool) or device == "cpu":
                self.put("deepspeed.offload_optimizer", True)
                self.put("train.engine", "deepspeed")
            elif device not in (None, "none"):
                problem = f"found {device!r}, but only cpu is supported. Set deepspeed.offload_optimizer."
                self.obstacle("deepspeed.offload_optimizer", "zero_optimization.offload_optimizer.device", problem)

    def tensor_parallel(self) -> None:
        if size := self.take("tensor_parallel.autotp_size", int):  # 0 is DeepSpeed's "off"
            self.put("mesh.tp", size)

    def leftovers(self) -> None:
        for key, value in self.values.items():
            if key in _UNSUPPORTED and (_is_enabled(value) or (key == "sparse_attention" and value)):
                raise self.refusal(key, "pipetrain cannot do this, and training without it would differ. Remove it.")
            if key not in _MAIN_KEYS and _is_misspelt(key):
                raise self.refusal(key, f"DeepSpeed has no such key.{suggest(key, _MAIN_KEYS)}")
            self._list_ignored(key, value, depth=0)

    def _list_ignored(self, key: str, value: Any, depth: int) -> None:
        if isinstance(value, dict) and depth < 2:
            for name, item in value.items():
                self._list_ignored(f"{key}.{name}", item, depth + 1)
        elif value is not None:
            self.result.ignored.append(key)


def _is_misspelt(key: str) -> bool:
    return bool(difflib.get_close_matches(key, _MAIN_KEYS, cutoff=0.9))
