"""Saving `bytes` and `char` as a tokenizer that transformers opens."""

import json
from collections.abc import Sequence
from pathlib import Path

OWN_MARK = "made_by_pipetrain"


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
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
