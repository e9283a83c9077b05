"""The generation settings of a saved model: those it came with, and the special tokens that it was trained with."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig

from pipetrain.models.pretrained import base_file

GENERATION_FILE = "generation_config.json"


def stored_settings(name: str) -> Any:
    """As `from_pretrained` finds them. An older model keeps them in its config.json."""
    if base_file(name, GENERATION_FILE):
        with suppress(OSError):
            return GenerationConfig.from_pretrained(name)
    return GenerationConfig.from_pretrained(name, config_file_name="config.json", _from_model_config=True)


def trained_settings(module: Any, config: Any, folder: Path, ends: Sequence[int]) -> Any:
    """The settings to save. `folder` has the run's tokenizer, if any; `config` is brought into line."""
    settings = copy.deepcopy(module.generation_config)
    for key, value in config._get_generation_parameters().items():  # transformers no longer saves these in a config
        setattr(settings, key, value)
        delattr(config, key)
    text = config.get_text_config(decoder=True)
    tokenizer = _open_tokenizer(str(folder))
    original = _open_tokenizer(module.name_or_path) if tokenizer is not None and module.name_or_path else None

    def still_valid(key: str, value: int | list[int] | None) -> list[int]:
        """Those of the model's ids that mean the same with the run's tokenizer."""
        ids = _as_list(value)
        if tokenizer is None:
            return ids
        if not module.name_or_path:  # a family's defaults are for its own tokenizer
            return [] if value == getattr(type(text), key, None) else ids
        if original is None:
            return [each for each in ids if each in tokenizer.added_tokens_decoder]
        return [each for each in ids if _token(tokenizer, each) == _token(original, each)]

    for key in ("bos_token_id", "pad_token_id", "eos_token_id", "forced_eos_token_id"):
        own = getattr(settings, key)
        trained = list(ends) if key == "eos_token_id" else []
        ids = list(dict.fromkeys(trained + still_valid(key, own)))
        if not ids and (own is not None or (not module.name_or_path and key != "forced_eos_token_id")):
            is_forced = key == "forced_eos_token_id"
            ids = _as_list(settings.eos_token_id if is_forced else getattr(tokenizer, key, None))[:1]
        if set(ids) != set(_as_list(own)):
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


def _open_tokenizer(name: str) -> Any:
    """None where there is none, or it needs code of its own."""
    opener: Any = transformers.AutoTokenizer
    if base_file(name, "tokenizer.json"):  # as it is, whatever class the family usually has
        opener = transformers.PreTrainedTokenizerFast
    try:
        tokenizer = opener.from_pretrained(name, trust_remote_code=False)
    except Exception:
        return None
    # Without vocabulary files, transformers makes up a tokenizer that has only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
