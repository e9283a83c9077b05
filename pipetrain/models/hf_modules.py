"""What is read from, or set on, a transformers model, whoever built it. Imports neither transformers nor peft."""

import sys
from typing import Any

from torch import nn


def is_transformers(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    library = sys.modules.get("peft.peft_model")
    return library is not None and isinstance(module, library.PeftModel)


def switch_cache_off(module: nn.Module) -> None:
    """A key-value cache is of no use in training, and cannot be captured."""
    for part in filter(is_transformers, module.modules()):
        configs: list[Any] = [part.config]
        while configs:
            config = configs.pop()
            if getattr(config, "use_cache", False):
                config.use_cache = False
            configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))


def pretrained_names(module: nn.Module) -> tuple[str, ...]:
    """The hub names or folders that the transformers models inside `module` came from."""
    # A loaded model's parts may carry the names that they had before its author joined them.
    if is_transformers(module) and module.name_or_path:
        return (str(module.name_or_path),)
    return tuple(dict.fromkeys(name for child in module.children() for name in pretrained_names(child)))


def text_limits(module: Any) -> tuple[int | None, int | None]:
    """The vocabulary size and the longest sequence, where the model declares them.

    A user's wrapper declares none: it may embed ids of its own, or cut a long text into windows.
    """
    model = module.get_base_model() if is_peft(module) else module
    if not is_transformers(model):
        return None, None
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None)
    for name, table in model.named_modules():
        # Some models number positions from after a padding row.
        is_positions = isinstance(table, nn.Embedding) and "position" in name and table.num_embeddings == length
        if is_positions and table.padding_idx is not None:
            length -= table.padding_idx + 1
    return getattr(config, "vocab_size", None), length if length and length > 0 else None
