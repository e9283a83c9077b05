"""A model's folder from a checkpoint, one tensor at a time: a run's model/, and `pipetrain export`."""

import copy
import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pipetrain.checkpoint.index import DamagedError
from pipetrain.checkpoint.reader import Checkpoint, candidates
from pipetrain.checkpoint.saved_model import SAVED_MODEL, saved_model
from pipetrain.checkpoint.weights import bases_of, read_bases, trained_model
from pipetrain.data import Data
from pipetrain.data.class_labels import are_named
from pipetrain.models.export.model_folder import replace_model, rivals
from pipetrain.models.export.saved_model import SavedModel, unpack
from pipetrain.models.export.weight_file import Tensors
from pipetrain.models.model import Model
from pipetrain.models.module_tensors import named_tensors, state_keys
from pipetrain.models.saved_adapter import START_SETTINGS
from pipetrain.models.weights import WEIGHTS_FILE
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.run_folder import notice


def describe(model: Model, data: Data) -> dict[str, Any]:
    """What an export needs besides the tensors. A checkpoint keeps rank 0's in its `state`."""
    if dist.is_initialized() and dist.get_rank() != 0:
        return {}
    keys = state_keys(model.module)
    state: dict[str, Any] = {
        "unsaved_buffers": [name for name in named_tensors(model.module) if name not in keys],
        "tied": {alias: name for name, aliases in keys.items() for alias in aliases[1:]},
    }
    if stored := getattr(model.module, START_SETTINGS, None):
        state[START_SETTINGS] = stored
    try:
        state[SAVED_MODEL] = _saved(model, data).to_json()
    except Exception as error:  # which must not cost the run its checkpoint
        notice(f"This checkpoint lacks the model's config and tokenizer: {type(error).__name__}: {error}")
    return state


def write_model(model: Model, data: Data, tensors: Tensors, folder: Path, progress: Callable[[], None]) -> None:
    """A run's model/ folder."""
    saved = _saved(model, data)
    replace_model(folder, lambda new: saved.write(new, folder, tensors), progress)


def export(checkpoint: Path, out: Path) -> Path:
    """Write the weights to `out` if it is named `*.safetensors`, else the whole model into that folder.

    Returns the file of the weights.
    """
    out = Path(out).expanduser()
    file = out if out.suffix == ".safetensors" and not out.is_dir() else out / WEIGHTS_FILE
    _refuse_if_taken(file if out.is_dir() else out)
    source = _newest_usable(Path(checkpoint).expanduser())
    bases = read_bases(bases_of(source), lambda: None)
    saved, tensors = saved_model(source), trained_model(source, bases, torch.device("cpu"), lambda: None)
    try:
        if file == out:
            out.parent.mkdir(parents=True, exist_ok=True)
            count = saved.write_weights(out, tensors)
        else:
            count = _write_folder(saved, tensors, out)
    except OSError as error:
        raise RunError(f"Could not export {source.path} to {file}: {error}.") from error
    print(f"Exported step {source.step} of {source.path} to {out} ({count} tensors).")
    return file


def _saved(model: Model, data: Data) -> SavedModel:
    if model.saved is None:
        model.saved = SavedModel.of(_with_classes(model, data), data.save_tokenizer, data.info.end_token_ids)
    return model.saved


def _with_classes(model: Model, data: Data) -> Model:
    """A builder makes its classifier without the data, so its config may not say what each output was trained for."""
    names, known = data.info.class_names or (), getattr(model.hf_config, "id2label", None) or {}
    # Names that the model has give way only to words by which a built-in source numbered the classes.
    are_words = data.digest is not None and not all(name.lstrip("-").isdigit() for name in names)
    if not names or len(names) != len(known) or (are_named(known.values()) and not are_words):
        return model
    config = copy.deepcopy(model.hf_config)
    config.id2label, config.label2id = dict(enumerate(names)), {name: number for number, name in enumerate(names)}
    return dataclasses.replace(model, hf_config=config)


def _write_folder(saved: SavedModel, tensors: Tensors, out: Path) -> int:
    paths = saved.paths()
    # A file that is already as it would be written, such as a copy of the tokenizer, is in nobody's way.
    present = {name for name, packed in saved.files.items() if _holds(out / name, unpack(packed))}
    wanted = [name for name in paths if name not in present]
    for name in (*wanted, *rivals(out, paths)):
        _refuse_if_taken(out / name)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial_", dir=out) as temporary:
        count = saved.write(Path(temporary), out, tensors)
        for name in reversed(wanted):  # the weights last, so that a folder which has them is whole
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            Path(temporary, name).rename(out / name)
    return count


def _holds(path: Path, contents: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(contents) and path.read_bytes() == contents


def _refuse_if_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise RefusedError(
            f"{path} already exists, and export neither replaces files nor mixes two models. "
            "Remove it or name another path."
        )


def _newest_usable(path: Path) -> Checkpoint:
    *newer, oldest = candidates(path)
    for each in newer:
        try:
            return _verified(each)
        except DamagedError as error:
            notice(f"{error} Using the previous checkpoint instead.")
    return _verified(oldest)


def _verified(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.verify()
    return checkpoint
