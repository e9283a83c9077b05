"""`train.init_from`: starting weights from safetensors, under the model's own names or those of `save_pretrained`."""

from collections.abc import Mapping

import torch
from torch import nn

from pipetrain.models.hf.modules import is_transformers, unsaved_keys
from pipetrain.models.module_tensors import named_tensors, state_keys
from pipetrain.models.weights import Load, Stored
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.formatting import some


def load_into(module: nn.Module, stored: Mapping[str, Stored], load: Load, path: str) -> None:
    """Set every saved parameter and buffer. A tied one may be stored under any of its names."""
    where = f"train.init_from={path}"
    tensors, keys = named_tensors(module), state_keys(module)
    if is_transformers(module) and not stored.keys() <= module.state_dict(keep_vars=True).keys():
        stored = _converted(module, stored, where)
    unsaved = unsaved_keys(module) - stored.keys()
    keys = {name: aliases for name, aliases in keys.items() if not unsaved.issuperset(aliases)}
    _check_names(module, keys, stored, where)
    for name, aliases in keys.items():
        tensor = tensors[name]
        first, *others = (key for key in aliases if key in stored)
        for key in (first, *others):
            found = stored[key]
            if found.shape != tensor.shape:
                raise RefusedError(
                    f"{where}: {key} has shape {list(found.shape)} there and {list(tensor.shape)} in the model. "
                    "Build the model with the settings that the weights were saved with."
                )
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() != found.dtype.is_floating_point:
                raise RefusedError(f"{where}: {key} is {found.dtype} there and {tensor.dtype} in the model.")
        value = load(stored[first])
        for key in others:
            if not torch.equal(value.to(tensor.dtype), load(stored[key]).to(tensor.dtype)):
                raise RefusedError(
                    f"{where}: the model ties {first} to {key}, but they differ there. Untie them, or store only one."
                )
        with torch.no_grad():
            tensor.copy_(value)


def _converted(module: nn.Module, stored: Mapping[str, Stored], where: str) -> Mapping[str, Stored]:
    from pipetrain.models.hf.tensor_conversion import own_names

    try:
        return own_names(module, stored)
    except (RuntimeError, ValueError) as error:
        raise RefusedError(f"{where}: its tensors cannot be converted to the model's: {error}") from error


def _check_names(module: nn.Module, keys: dict[str, list[str]], stored: Mapping[str, Stored], where: str) -> None:
    known = {key for aliases in keys.values() for key in aliases}
    missing = [aliases[0] for aliases in keys.values() if not any(key in stored for key in aliases)]
    unexpected = sorted(stored.keys() - known - module.state_dict(keep_vars=True).keys())
    if not missing and not unexpected:
        return
    message = f"{where} does not match the model's state_dict."
    if missing:
        message += f" Missing: {some(missing)}."
    if unexpected:
        message += f" Not in the model: {some(unexpected)}.{suggest(unexpected[0], missing)}"
    if hasattr(module, "save_pretrained"):
        message += " To start a new head on a pretrained model, use model=hf model.name=FOLDER."
    raise RefusedError(message)
