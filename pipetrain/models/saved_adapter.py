"""A peft adapter to train on from, named in `model.name` or `train.init_from`."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from pipetrain.config.lora_options import OPTIONS, PEFT_NAMES, STARTS
from pipetrain.config.schema import ModelConfig
from pipetrain.data.model_name import ADAPTER_CONFIG, BASE, Location, read_adapter_config
from pipetrain.models import lora
from pipetrain.models.hf.modules import is_transformers, locate, location_of, unwrapped
from pipetrain.models.weights import Load, Stored, WeightFiles, open_files
from pipetrain.utils.errors import RefusedError, refusing
from pipetrain.utils.formatting import some

ADAPTER_FILE = "adapter_model.safetensors"
NAMED_ADAPTER = "the adapter of model.name"  # as a `WeightFiles.setting`
ADAPTER_PICKLE = "adapter_model.bin"
# The adapter_config.json of train.init_from: an attribute of the model, a key of a checkpoint's `state`, and then of
# `model.lora.options` if the run is resumed once that folder is gone.
START_SETTINGS = "start_adapter_config"
_DESCRIPTIVE = ("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode")
_OF_THE_BASE = ("base_model_name_or_path", "revision")
_SCALING = ("peft_type", "lora_alpha", "use_rslora")  # which the tensors' names and shapes do not show


class SavedAdapter:
    def __init__(self, setting: str, location: Location, stored: dict[str, Any] | None = None) -> None:
        """`stored` stands in for its adapter_config.json."""
        self._setting, self._location = setting, location
        self.where = f"{'model.name' if setting == NAMED_ADAPTER else setting}={location.name}"
        self._stored = stored or read_adapter_config(self.where, location)

    def open_files(self) -> WeightFiles:
        for name in (ADAPTER_FILE, ADAPTER_PICKLE):
            if file := self._location.fetch(self.where, name):
                tensors = open_files(self.where, [file], allow_pickle=True)
                return WeightFiles(self._setting, str(file.parent.resolve() / name), tensors)
        raise RefusedError(f"{self.where} has {ADAPTER_CONFIG}, but neither {ADAPTER_FILE} nor {ADAPTER_PICKLE}.")

    def add_to(self, module: nn.Module, model: ModelConfig, notes: list[str]) -> nn.Module:
        """Adapters with this one's settings, but not yet its values."""
        settings = self._settings()
        self._refuse_conflicts(settings, model)
        if model.lora.targets is not None and _as_set(model.lora.targets) != _as_set(settings.target_modules):
            # peft saves all-linear as a list, so it is the tensors that tell whether the same modules are meant.
            settings.target_modules = lora.targets(module, model.lora.targets)
        if model.lora.dropout is not None:
            settings.lora_dropout = model.lora.dropout
        note = f"The adapters go on from {self._location.name}: rank {settings.r}, alpha {settings.lora_alpha:g}"
        notes.append(f"{note}, dropout {settings.lora_dropout:g}.")
        was, now = locate(settings.base_model_name_or_path or ""), location_of(module).name
        copy_of_base = locate(f"{self._location.name}/{BASE}")  # whose weights a run's folder brings with it
        if self._setting != NAMED_ADAPTER and now and was not in ("", now, copy_of_base):
            notes.append(f"They were saved for the base {was}, and are now put on {now}.")
        settings.inference_mode, settings.base_model_name_or_path, settings.revision = False, None, None
        adapted = lora.wrap(module, settings, self.where, trains_head=not settings.modules_to_save)
        if self._setting != NAMED_ADAPTER:
            setattr(adapted, START_SETTINGS, self._stored)
        return adapted

    def _check_scale(self, module: Any) -> None:
        """The model's builder may have given it adapters of its own."""
        own = module.peft_config.get("default")
        if own is None:
            raise RefusedError(f"{self.where} is an adapter, but none of the model's is named 'default'.")
        for key in _SCALING:
            if key in self._stored and (self._stored[key] or None) != (getattr(own, key, None) or None):
                raise RefusedError(
                    f"{self.where} has {key}={self._stored[key]}, but the model's builder gives its adapters "
                    f"{getattr(own, key, None)}. Let it return the model without adapters."
                )

    def load_into(self, module: nn.Module, stored: Mapping[str, Stored], load: Load) -> None:
        """peft itself maps the file's keys to the model's, and converts those of earlier versions."""
        peft = lora.import_peft()
        self._check_scale(module)
        advice = "Check that it is for this model, and leave model.lora.targets unset."
        try:
            report = peft.set_peft_model_state_dict(module, {key: load(each) for key, each in stored.items()})
        except KeyError as error:
            raise RefusedError(f"{self.where} lacks {error.args[0]}. {advice}") from error
        except (RuntimeError, ValueError) as error:
            lines = str(error).splitlines()
            raise RefusedError(f"{self.where} does not fit the model: {lines[:2][-1].strip()}") from error
        missing = [key for key in report.missing_keys if "default" in key.split(".") and "lora_" in key]
        # peft saves a resized embedding that is trained whole under a second key, which it never reads.
        unexpected = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
        if missing or unexpected:
            parts = {"Missing": missing, "Not in the model": unexpected}
            found = " ".join(f"{label}: {some(keys)}." for label, keys in parts.items() if keys)
            raise RefusedError(f"{self.where} does not match the model's adapters. {found} {advice}")

    def _settings(self) -> Any:
        peft, stored = lora.import_peft(), self._stored
        if stored.get("peft_type") != "LORA":
            raise RefusedError(
                f"{self.where} is an adapter of the type {stored.get('peft_type')}, and only LoRA's can be named. "
                "Open it with peft in a builder of your own, named in model._target_."
            )
        plain = peft.LoraConfig().to_dict()
        for key in stored.keys() - {*OPTIONS, *PEFT_NAMES.values(), *_DESCRIPTIVE, *_OF_THE_BASE, "eva_config"}:
            if stored[key] and stored[key] != plain.get(key):
                raise RefusedError(f"{self.where} sets {key}, with which pipetrain cannot train it.")
        if (start := stored.get("init_lora_weights", True)) not in (*STARTS, "eva"):
            raise RefusedError(
                f"{self.where} has init_lora_weights={start}, so it is not for its base as that is stored. Merge it "
                "with peft, or save it as plain LoRA with path_initial_model_for_weight_conversion."
            )
        with refusing(f"{self.where}: its {ADAPTER_CONFIG} is not valid"):
            settings = peft.PeftConfig.from_peft_type(**copy.deepcopy(stored))
        settings._peft_version_missing = "peft_version" not in stored  # as from_pretrained tells an old file
        if start == "eva":  # which has had its data
            settings.init_lora_weights, settings.eva_config = True, None
        return settings

    def _refuse_conflicts(self, settings: Any, model: ModelConfig) -> None:
        tasks = [task for task, kind in lora.TASK_TYPES.items() if kind == self._stored.get("task_type")]
        if model.kind == "hf" and model.task in lora.TASK_TYPES and tasks and model.task not in tasks:
            raise RefusedError(f"{self.where} is not an adapter for {model.task}. Set model.task={' or '.join(tasks)}.")
        options = {key: value for key, value in model.lora.options.items() if key in OPTIONS}
        for key, value in {"rank": model.lora.rank, "alpha": model.lora.alpha, **options}.items():
            own = getattr(settings, PEFT_NAMES.get(key, key))
            # A run adds the heads to those that were asked for.
            agrees = {*value} <= {*(own or ())} if key == "modules_to_save" else _as_set(value) == _as_set(own)
            if value is not None and not agrees and key not in ("init_lora_weights", "fan_in_fan_out"):
                raise RefusedError(
                    f"model.lora.{key} is {value}, but the adapter of {self.where} has {own}. "
                    f"It keeps its own settings, so set model.lora.{key}=null."
                )


def adapter_at(path: Path) -> SavedAdapter | None:
    """That of `train.init_from`, which may name its folder or its file of weights."""
    folder = path.parent if path.name in (ADAPTER_FILE, ADAPTER_PICKLE) else path
    return SavedAdapter("train.init_from", Location(str(folder))) if (folder / ADAPTER_CONFIG).is_file() else None


def fit_vocabulary(module: Any, stored: Mapping[str, Stored]) -> None:
    """An adapter that was trained with added tokens holds the whole of its larger embedding."""
    with suppress(NotImplementedError):  # a model of images
        if is_transformers(module) and isinstance(table := module.get_input_embeddings(), nn.Embedding):
            name = next(name for name, each in module.named_modules() if each is table)
            sizes = {at.shape[0] for key, at in stored.items() if unwrapped(key).endswith(f"model.{name}.weight")}
            if sizes - {table.num_embeddings}:
                module.resize_token_embeddings(max(sizes), mean_resizing=False)


def _as_set(value: Any) -> Any:
    """Lists of names or numbers are the same in any order."""
    return set(value) if isinstance(value, list | set) else value
