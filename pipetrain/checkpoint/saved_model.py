"""What model a checkpoint holds. One of format 1 does not say, so its run folder is asked."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipetrain.checkpoint.index import DamagedError
from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.config.schema import Config
from pipetrain.data.model_name import ADAPTER_CONFIG
from pipetrain.models.export.adapters import Adapters
from pipetrain.models.export.files import pack
from pipetrain.models.export.saved_model import SavedModel
from pipetrain.models.export.structure import Structure
from pipetrain.models.export.weight_file import WeightFile
from pipetrain.models.hf.modules import unwrapped
from pipetrain.models.saved_adapter import START_SETTINGS
from pipetrain.models.weights import INDEX_SUFFIX, open_weights
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import MODEL, checkpoint_paths, notice

SAVED_MODEL = "saved_model"  # its key in a checkpoint's `state`


def saved_model(checkpoint: Checkpoint) -> SavedModel:
    folder = checkpoint.path.resolve().parent
    if SAVED_MODEL in checkpoint.state:
        return _recorded(checkpoint)
    for path in checkpoint_paths(folder):  # the run may have been continued since
        with suppress(RefusedError):
            if SAVED_MODEL in (later := Checkpoint(path)).state and later.model_shapes() == checkpoint.model_shapes():
                return _recorded(later)
    state, shapes = _state(checkpoint), checkpoint.model_shapes()
    saved = SavedModel(WeightFile.of_state(state), Structure.unknown(state))
    model = folder.parent / MODEL
    if _elements(model) != sum(math.prod(shapes[name]) for name in saved.weights.names):  # its names may differ
        notice(f"{checkpoint.path} holds no config or tokenizer, and no finished {MODEL}/ of its run does.")
        return saved
    for path in sorted(model.iterdir()):
        if path.is_file() and not path.name.endswith((".safetensors", ".bin", INDEX_SUFFIX)):
            saved.files[path.name] = pack(path.read_bytes())
    if ADAPTER_CONFIG in saved.files:
        _add_adapter(saved, model / ADAPTER_CONFIG)
    return saved


def without_start(config: Config, checkpoint: Checkpoint) -> Config:
    """For a run whose train.init_from is gone. If that was an adapter, the checkpoint knows its settings."""
    model = config.model
    if stored := checkpoint.state.get(START_SETTINGS):
        model = replace(model, lora=replace(model.lora, options=model.lora.options | {START_SETTINGS: stored}))
    return replace(config, model=model, train=replace(config.train, init_from=None))


def unused_copies(names: Iterable[str]) -> tuple[str, ...]:
    """The starts of tensor names that a LoRA run of format 1 may hold, though its model never called them.

    peft makes such a copy of a module that is to be trained whole and lies inside another such module.
    """
    copies = _copied(names)
    return tuple(path for path in copies if any(path != outer and path.startswith(outer) for outer in copies))


def _copied(names: Iterable[str]) -> set[str]:
    return {name.partition("modules_to_save.")[0] for name in names if "modules_to_save." in name}


def _state(checkpoint: Checkpoint) -> dict[str, str]:
    """Each key of the model's `state_dict`, with its tensor's name."""
    unsaved = checkpoint.state.get("unsaved_buffers", ())
    return {name: name for name in checkpoint.model_shapes() if name not in unsaved} | checkpoint.state.get("tied", {})


def _recorded(checkpoint: Checkpoint) -> SavedModel:
    try:
        return SavedModel.from_json(checkpoint.state[SAVED_MODEL], _state(checkpoint))
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(checkpoint.path, f"its {SAVED_MODEL} is not valid ({error})") from error


def _elements(model: Path) -> int | None:
    try:
        return sum(math.prod(each.shape) for each in open_weights(MODEL, model).values())
    except RefusedError:  # the run has not finished, or the checkpoint was moved out of it
        return None


def _add_adapter(saved: SavedModel, config: Path) -> None:
    """Tell the adapter's tensors from the base's by their names."""
    settings = json.loads(config.read_bytes())
    names = {**{name: name for name in saved.weights.names}, **saved.weights.tied}
    unused = unused_copies(names)
    if listed := settings.get("modules_to_save"):
        settings["modules_to_save"] = [name for name in listed if not f"base_model.model.{name}.".startswith(unused)]
    replaced = tuple(f"{path}original_module." for path in _copied(names))
    names = {key: name for key, name in names.items() if not key.startswith(unused + replaced)}
    own = {key: name for key, name in names.items() if "default" in key.split(".")}
    base = {key: name for key, name in names.items() if key not in own}
    adapter = {re.sub(r"(\.modules_to_save)?\.default\b", "", key): name for key, name in own.items()}
    stored = WeightFile({unwrapped(key).removeprefix("base_model.model."): key for key in base if key == base[key]})
    source = settings.get("base_model_name_or_path")
    saved.adapters = Adapters({".": adapter}, base, [(source, stored)] if source else [])
    saved.files.pop("config.json", None)  # transformers would take the folder for a whole model
    saved.files[ADAPTER_CONFIG] = pack(json.dumps(settings, indent=2).encode())
