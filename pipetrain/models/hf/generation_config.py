"""The generation settings of a saved model: those it came with, and the special tokens that it was trained with."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig

from pipetrain.data.model_name import Location
from pipetrain.models.export.files import GENERATION_FILE
from pipetrain.models.hf.modules import location_of
from pipetrain.models.hf.pretrained import base_file


def stored_settings(model: Location) -> Any:
    """As `from_pretrained` finds them. An older model keeps them in its config.json."""
    if file := base_file(model, GENERATION_FILE):
        with suppress(OSError):
            return GenerationConfig.from_pretrained(file.parent)
    name, revision = model.name, model.revision or "main"
    return GenerationConfig.from_pretrained(name, "config.json", revision=revision, _from_model_config=True)


def trained_settings(module: Any, config: Any, folder: Path, ends: Sequence[int]) -> Any:
    """The settings to save. `folder` has the run's tokenizer, if any; `config` is brought into line."""
    settings = copy.deepcopy(module.generation_config)
    for key, value in config._get_generation_parameters().items():  # transformers no longer saves these in a config
        setattr(settings, key, value)
        delattr(config, key)
    name, named, text = module.name_or_path, location_of(module), config.get_text_config(decoder=True)
    tokenizer = _open_tokenizer(Location(str(folder)))
    original = _open_tokenizer(named) if tokenizer is not None and name else None
    # The ids that came with the model, or with its family. Any other was set by the user, for this run's tokenizer.
    inherited = stored_settings(named) if base_file(named, "config.json") else type(text)

    def is_valid(key: str, index: int) -> bool:
        if tokenizer is None or index not in _as_list(getattr(inherited, key, None)):
            return True
        if original is not None:
            return _token(tokenizer, index) == _token(original, index)
        return bool(name) and index in tokenizer.added_tokens_decoder

    for key in ("bos_token_id", "pad_token_id", "eos_token_id", "forced_eos_token_id"):
        own = _as_list(getattr(settings, key))
        ids = [index for index in own if is_valid(key, index)]
        usual = _as_list(getattr(tokenizer, key, None))
        if key == "eos_token_id":
            # Where the data does not tell how it ends, the tokenizer's end may be what a chat variant writes.
            ids = list(dict.fromkeys([*(ends or (usual if name or not ids else ())), *ids]))
        elif key == "forced_eos_token_id":
            ids = ids or (_as_list(settings.eos_token_id)[:1] if own else [])
        elif own or not name:
            ids = ids or usual
        if set(ids) != set(own):
            setattr(settings, key, ids if len(ids) > 1 else next(iter(ids), None))
            settings._from_model_config = False
            # Some tools read only config.json. Its pad id is left alone, because the model computes with it.
            if key != "pad_token_id" and hasattr(text, key):
                setattr(text, key, next(iter(ids), None))
    return settings


def _as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _token(tokenizer: Any, index: int) -> str | None:
    return tokenizer.convert_ids_to_tokens(index) if 0 <= index < len(tokenizer) else None


def _open_tokenizer(model: Location) -> Any:
    """None where there is none, or it needs code of its own."""
    opener: Any = transformers.AutoTokenizer
    if file := base_file(model, "tokenizer.json"):  # as it is, whatever class the family usually has
        opener, model = transformers.PreTrainedTokenizerFast, Location(str(file.parent))
    try:
        tokenizer = opener.from_pretrained(model.name, revision=model.revision, trust_remote_code=False)
    except Exception:
        return None
    # Without vocabulary files, transformers makes up a tokenizer that has only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
