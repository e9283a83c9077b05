"""Saving `bytes` and `char` as a tokenizer that transformers opens."""

import json
from collections.abc import Sequence
from pathlib import Path

OWN_MARK = "made_by_pipetrain"
_SETTINGS = "tokenizer_config.json"
_MODULE = '''"""Reads tokenizer.json as it is, whatever tokenizer the model's family usually has."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def save_vocabulary(folder: Path, tokens: list[str], special_ids: Sequence[int], *, byte_fallback: bool) -> None:
    """`special_ids` are those of the padding, the end and the mask, or none."""
    import tokenizers
    from tokenizers import decoders

    # The unknown token is in no vocabulary, so an unseen character is an error, where BPE would drop it.
    vocabulary = {token: index for index, token in enumerate(tokens)}
    saved = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=byte_fallback))
    saved.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    saved.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        OWN_MARK: True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{role: tokens[index] for role, index in zip(("pad_token", "eos_token", "mask_token"), special_ids)},
    }
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=2))
    keep_class(folder)


def keep_class(folder: Path) -> None:
    """Stops AutoTokenizer from opening the saved tokenizer as the class of the model's family.

    For a few families it overrides `tokenizer_class`, unless the tokenizer has an `auto_map`. It then uses
    `tokenizer_class`, and runs the code that the map names only under `trust_remote_code=True`.
    """
    if not all((folder / name).is_file() for name in ("config.json", _SETTINGS)):
        return
    from transformers.models.auto.tokenization_auto import (
        MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
        TOKENIZER_MAPPING_NAMES,
    )

    family = json.loads((folder / "config.json").read_text(encoding="utf-8")).get("model_type")
    settings = json.loads((folder / _SETTINGS).read_text(encoding="utf-8"))
    is_generic = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    is_forced = family in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    if is_generic and is_forced and TOKENIZER_MAPPING_NAMES[family] != "TokenizersBackend":
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
        (folder / "tokenization_plain.py").write_text(_MODULE)
        (folder / _SETTINGS).write_text(json.dumps(settings, indent=2))
