"""Writing a run's model/ folder."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipetrain.errors import RunError
from pipetrain.models.hf_modules import is_peft
from pipetrain.models.lora import save_adapters
from pipetrain.models.model import Model
from pipetrain.models.names import named_tensors, state_keys
from pipetrain.models.weights import WEIGHTS_FILE, write_safetensors


def save_model(
    model: Model, folder: Path, read: Callable[[str], Tensor], add_files: Callable[[Path], object] | None = None
) -> None:
    """Write the model to `folder`, one tensor at a time. What was there is replaced only once the new one is whole.

    `read` takes a name from `named_parameters()` or `named_buffers()`, and may be asked for one more than once.
    `add_files` may put more, such as a tokenizer, into the folder before it appears.
    """
    new, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "replaced"))
    try:
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir(parents=True)
        _write_weights(model, new / WEIGHTS_FILE, read)
        if is_peft(model.module):
            save_adapters(model.module, new, read)
        elif model.hf_config is not None:
            _write_configs(model.module, copy.deepcopy(model.hf_config), new)
        if add_files:
            add_files(new)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise RunError(f"The model could not be written to {folder}: {error}") from error
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _write_weights(model: Model, path: Path, read: Callable[[str], Tensor]) -> None:
    tensors = named_tensors(model.module)
    # from_pretrained restores only the ties that its config declares; any other needs a copy under each name.
    restored = None if model.hf_config is None else getattr(model.module, "all_tied_weights_keys", {})
    sources: dict[str, str] = {}
    tied: dict[str, str] = {}
    for name, keys in state_keys(model.module).items():
        stored = keys[:1] if restored is None else [key for key in keys if key not in restored] or keys[:1]
        sources |= dict.fromkeys(stored, name)
        tied |= {key: stored[0] for key in keys if key not in stored}
    state = model.module.state_dict(keep_vars=True)
    extra = {key: value for key, value in state.items() if key.endswith("_extra_state") and isinstance(value, Tensor)}
    contents = {key: tensors[name] for key, name in sources.items()} | extra
    layout = {key: (tensor.shape, tensor.dtype) for key, tensor in contents.items()}
    write_safetensors(path, layout, lambda key: extra[key] if key in extra else read(sources[key]), tied)


def _write_configs(module: Any, config: Any, folder: Path) -> None:
    config.architectures = [type(module).__name__]
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = torch.float32
    if module.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(module, folder, config=config)
    config.save_pretrained(folder)
    if module.can_generate():
        # Its save_pretrained refuses settings that loading accepts, which must not cost a finished run its weights.
        module.generation_config.to_json_file(folder / "generation_config.json")
