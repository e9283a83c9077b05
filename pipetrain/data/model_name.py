"""What `model.name` and `model.revision` lead to: a whole model, or a peft adapter and its base."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pipetrain.config.schema import ModelConfig
from pipetrain.utils.errors import RefusedError, refusing

ADAPTER_CONFIG = "adapter_config.json"
BASE = "base"  # the folder in which a run saves a base that is not the named one
_WEIGHTS = [file + index for file in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]


class Location(NamedTuple):
    """A folder, or a repository on the hub."""

    name: str
    revision: str | None = None

    def fetch(self, key: str, file: str, *, download: bool = True) -> Path | None:
        """None if it has no such file. `key` is the setting that names it."""
        from transformers.utils import cached_file

        try:
            path = cached_file(
                os.path.expanduser(self.name),
                file,
                revision=self.revision,
                local_files_only=not download,
                _raise_exceptions_for_missing_entries=False,
            )
        except (OSError, ValueError) as error:
            raise RefusedError(f"{key}: {file} could not be fetched: {error}") from error
        return Path(path) if path else None

    def is_folder(self) -> bool:
        return os.path.isdir(os.path.expanduser(self.name))


class NamedModel(NamedTuple):
    base: Location  # has the config and the weights
    adapter: Location | None = None

    @property
    def tokenizer(self) -> Location:
        return self._with_any("tokenizer_config.json", "tokenizer.json")

    @property
    def processor(self) -> Location:
        return self._with_any("preprocessor_config.json", "processor_config.json")

    def _with_any(self, *files: str) -> Location:
        from huggingface_hub import is_offline_mode

        own = self.adapter
        for file in files:
            if own and (found := own.fetch(f"model.name={own.name}", file)):
                # Offline, transformers cannot tell that the repository has no config.json, and fails to fetch one.
                return Location(str(found.parent)) if is_offline_mode() else own
        return self.base


def resolve_name(model: ModelConfig) -> NamedModel:
    assert model.name
    named, key = Location(model.name, model.revision), f"model.name={model.name}"
    if (file := _adapter_config(named, key)) is None:
        return NamedModel(_pinned(named, key))
    adapter = named if named.is_folder() else Location(named.name, file.parent.name)
    if named.is_folder() and (file.parent / BASE / "config.json").is_file():  # the config has its path before any move
        return NamedModel(Location(str(file.parent / BASE)), adapter)
    settings = read_adapter_config(key, adapter)
    advice = "Name its base in model.name or model._target_, and the adapter's folder in train.init_from."
    if not (name := settings.get("base_model_name_or_path")):
        raise RefusedError(f"{key} is an adapter that does not name its base. {advice}")
    base = Location(str(name), settings.get("revision"))
    try:
        if base.fetch(base.name, "config.json"):
            return NamedModel(Location(base.name) if base.is_folder() else _pinned(base, key), adapter)
        cause = ""
    except RefusedError as error:
        cause = f"\n{error}"
    raise RefusedError(f"{key} is an adapter for {name}, but no whole model is found there. {advice}{cause}")


def stored_config(model: Location) -> dict[str, Any]:
    """The config.json of a transformers model."""
    from transformers import PreTrainedConfig

    try:
        return PreTrainedConfig.get_config_dict(os.path.expanduser(model.name), revision=model.revision)[0]
    except (OSError, ValueError) as error:
        raise RefusedError(f"model.name={model.name} could not be opened: {error}") from error


def classes_in(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of a model's outputs, in order."""
    names = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    return tuple(names[number] for number in sorted(names))


def saved_classes(path: str) -> tuple[str, ...] | None:
    """Those that a config.json names in a folder of weights, or beside a file of them."""
    named = Path(path).expanduser()
    file = (named.parent if named.is_file() else named) / "config.json"
    if not file.is_file():
        return None
    with refusing(f"{file} is not a model's config"):
        return classes_in(json.loads(file.read_bytes())) or None


def read_adapter_config(key: str, adapter: Location) -> dict[str, Any]:
    file = adapter.fetch(key, ADAPTER_CONFIG)
    assert file
    try:
        return {**json.loads(file.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise RefusedError(f"{key}: {file} is not a peft adapter's config ({error}).") from error


def _adapter_config(named: Location, key: str) -> Path | None:
    from transformers.utils import has_file

    try:
        file = named.fetch(key, ADAPTER_CONFIG)
    except RefusedError:  # opening its config.json says why
        return None
    # On the hub, a merged model often has its adapter's files too.
    if file and not named.is_folder() and (config := named.fetch(key, "config.json")):
        is_runs_folder = b'"transformers_weights"' in config.read_bytes()
        if not is_runs_folder and any(has_file(named.name, each, named.revision) for each in _WEIGHTS):
            return None
    return file


def _pinned(model: Location, key: str) -> Location:
    """With the commit in place of a branch or tag, which may move."""
    if not model.revision:
        return model
    if (config := model.fetch(key, "config.json")) is None:
        raise RefusedError(f"model.revision={model.revision}: no config.json of {model.name} is found there.")
    return Location(model.name, config.parent.name)  # as the hub's cache names its folders
