"""What is read from, or set on, a transformers model, whoever built it. Imports neither transformers nor peft."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipetrain.data.model_name import Location

_WRAPPERS = ("base_layer", "original_module", "token_adapter")  # what peft puts into the base's keys
_REVISION = "_pipetrain_revision"


def is_transformers(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    library = sys.modules.get("peft.peft_model")
    return library is not None and isinstance(module, library.PeftModel)


def has_adapters(module: nn.Module) -> bool:
    """A peft model, or a transformers model that was given adapters by its own `add_adapter`."""
    return is_peft(module) or (is_transformers(module) and bool(getattr(module, "peft_config", None)))


def adapted_base(module: Any) -> Any:
    """The model inside peft's wrapper, or the module itself."""
    return module.get_base_model() if is_peft(module) else module


def unwrapped(key: str) -> str:
    """A key of the base, as it was before peft wrapped its layers."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def unsaved_keys(module: nn.Module) -> set[str]:
    """Fixed tables that `save_pretrained` leaves out, as loading computes them."""
    keys = getattr(module, "_keys_to_ignore_on_save", None) or ()
    return set(keys) - {name for name, tensor in module.named_parameters() if tensor.requires_grad} if keys else set()


def fp32_parameters(module: nn.Module, half: torch.dtype) -> set[nn.Parameter]:
    """Those that `from_pretrained(dtype=half)` would keep in fp32."""
    kept = set()
    for part in filter(is_transformers, module.modules()):
        only_for_fp16: Any = getattr(part, "_keep_in_fp32_modules", None) if half == torch.float16 else None
        globs = [*(getattr(part, "_keep_in_fp32_modules_strict", None) or ()), *(only_for_fp16 or ())]
        pattern = "|".join(glob.replace("*", ".*") for glob in globs)
        kept |= {parameter for name, parameter in part.named_parameters() if globs and re.search(pattern, name)}
    return kept


def locate(name: str) -> str:
    """A hub name as it is; a folder as an absolute path, so that what is saved can find it again."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if name and folder.is_dir() else name


def location_of(module: Any) -> Location:
    """Where a transformers model was loaded from. The name is empty for any other."""
    return Location(locate(getattr(module, "name_or_path", "")), getattr(module, _REVISION, None))


def set_location(module: Any, location: Location) -> None:
    module.name_or_path = module.config.name_or_path = location.name
    setattr(module, _REVISION, location.revision)  # transformers keeps only the name


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Unless told otherwise, `from_pretrained` makes a model that downloads and runs other code once it is on a GPU."""
    if "USE_HUB_KERNELS" in os.environ:
        yield
        return
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        del os.environ["USE_HUB_KERNELS"]


def switch_cache_off(module: nn.Module) -> None:
    """A key-value cache is of no use in training, and cannot be captured."""
    for part in filter(is_transformers, module.modules()):
        configs: list[Any] = [part.config]
        while configs:
            config = configs.pop()
            if getattr(config, "use_cache", False):
                config.use_cache = False
            configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))


def loaded_parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The transformers models with a name or folder, each with the start of its keys."""
    # A loaded model's own parts may carry the names that they had before its author joined them.
    if is_transformers(module) and module.name_or_path:
        yield path, module
    else:
        for name, child in module.named_children():
            yield from loaded_parts(child, f"{path}{name}.")


def text_limits(module: Any) -> tuple[int | None, int | None]:
    """The vocabulary size and the longest sequence, where the model declares them.

    A user's wrapper declares none: it may embed ids of its own, or cut a long text into windows.
    """
    model = adapted_base(module)
    if not is_transformers(model):
        return None, None
    try:
        config = model.config.get_text_config()
    except ValueError:  # its encoder and its decoder each have a vocabulary
        return None, None
    length = getattr(config, "max_position_embeddings", None)
    for name, table in model.named_modules():
        # Some models number positions from after a padding row.
        is_positions = isinstance(table, nn.Embedding) and "position" in name and table.num_embeddings == length
        if is_positions and table.padding_idx is not None:
            length -= table.padding_idx + 1
    return getattr(config, "vocab_size", None), length if length and length > 0 else None
