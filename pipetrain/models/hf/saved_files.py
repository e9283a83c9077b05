"""The files of a saved transformers model, besides its weights and its vocabulary."""

import copy
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pipetrain.data.model_name import Location
from pipetrain.models.export.files import GENERATION_FILE
from pipetrain.models.hf.generation_config import stored_settings, trained_settings
from pipetrain.models.hf.modules import location_of
from pipetrain.models.hf.pretrained import base_file

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# How a model was stored or trained, which says nothing of what it computes in use.
_INCIDENTAL = ("_", "architectures", "dtype", "quantization_config", "transformers_version", "use_cache")
TOKENIZER_CONFIG = "tokenizer_config.json"
_PLAIN_TOKENIZER = '''"""Reads tokenizer.json as it is, whatever tokenizer the model's family usually has."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def write_configs(module: Any, config: Any, folder: Path, beside: Path, ends: Sequence[int]) -> set[str]:
    """Write the config, generation settings and any remote code. `beside` has the run's tokenizer.

    Returns the settings for which the model's name or folder gives other values.
    """
    config = _config_to_save(module, config)
    settings = trained_settings(module, config, beside, ends) if module.can_generate() else None
    _write(module, config, settings, folder)
    return _changes(location_of(module), config, settings)


def write_own_configs(module: Any, folder: Path) -> None:
    """As a submodule has them. Its name may be one that it had long ago, so nothing is looked up."""
    config = _config_to_save(module, module.config)
    for key in config._get_generation_parameters():  # transformers no longer saves these in a config
        delattr(config, key)
    for part in _with_sub_configs(config):
        if hasattr(type(part), "use_cache"):  # which training switched off
            part.use_cache = type(part).use_cache
    _write(module, config, module.generation_config if module.can_generate() else None, folder)


def _with_sub_configs(config: Any) -> list[Any]:
    return [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]


def _config_to_save(module: Any, config: Any) -> Any:
    config = copy.deepcopy(config)
    config.architectures = [type(module).__name__]
    for part in _with_sub_configs(config):
        part.dtype = torch.float32
    return config


def _write(module: Any, config: Any, settings: Any, folder: Path) -> None:
    if module.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(module, folder, config=config)
    config.save_pretrained(folder)
    if settings is not None:
        # Its save_pretrained refuses settings that loading accepts, which must not cost a finished run its weights.
        settings.to_json_file(folder / GENERATION_FILE)


def copy_processor(module: Any, folder: Path) -> None:
    """What prepares the base model's images or sound, unless the run's data has saved its own."""
    is_text_only = module.main_input_name == "input_ids" and not module.config.sub_configs
    if is_text_only or any((folder / file).exists() for file in PROCESSOR_FILES):
        return
    # A processor reads its chat template from this older file, in preference to the tokenizer's.
    template = () if (folder / "chat_template.jinja").exists() else ("chat_template.json",)
    for file in (*PROCESSOR_FILES, *template):
        if found := base_file(location_of(module), file):
            shutil.copyfile(found, folder / file)


def keep_tokenizer_class(folder: Path) -> None:
    """Stops AutoTokenizer from opening the saved tokenizer as the class of the model's family.

    For a few families it overrides `tokenizer_class`, unless the tokenizer has an `auto_map`. It then uses
    `tokenizer_class`, and runs the code that the map names only under `trust_remote_code=True`.
    """
    if not all((folder / name).is_file() for name in ("config.json", TOKENIZER_CONFIG)):
        return
    from transformers.models.auto.tokenization_auto import (
        MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
        TOKENIZER_MAPPING_NAMES,
    )

    family = json.loads((folder / "config.json").read_text(encoding="utf-8")).get("model_type")
    settings = json.loads((folder / TOKENIZER_CONFIG).read_text(encoding="utf-8"))
    is_generic = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    is_forced = family in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    if is_generic and is_forced and TOKENIZER_MAPPING_NAMES[family] != "TokenizersBackend":
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
        (folder / "tokenization_plain.py").write_text(_PLAIN_TOKENIZER)
        (folder / TOKENIZER_CONFIG).write_text(json.dumps(settings, indent=2))


def _changes(model: Location, config: Any, settings: Any) -> set[str]:
    if not (file := base_file(model, "config.json")):
        return set(config.to_dict())
    changes = _differing(type(config).from_pretrained(file.parent).to_dict(), config.to_dict())
    return changes if settings is None else changes | _differing(stored_settings(model).to_dict(), settings.to_dict())


def _differing(stored: dict[str, Any], ours: dict[str, Any]) -> set[str]:
    keys: set[str] = set()
    for key in stored | ours:
        old, new = stored.get(key), ours.get(key)
        if key.endswith("_config") and isinstance(old, dict) and isinstance(new, dict):
            keys |= _differing(old, new)
        elif json.dumps(old, default=str) != json.dumps(new, default=str) and old != new:
            keys.add(key)
    return {key for key in keys if not key.startswith(_INCIDENTAL) and not key.endswith(("dropout", "pdrop"))}
