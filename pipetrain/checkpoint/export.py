"""`pipetrain export`: a checkpoint's weights as safetensors, holding one tensor in memory at a time."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from pipetrain.checkpoint.index import DamagedError
from pipetrain.checkpoint.reader import Checkpoint, candidates
from pipetrain.data import Data
from pipetrain.errors import RefusedError, RunError
from pipetrain.models.model import Model
from pipetrain.models.names import named_tensors, state_keys
from pipetrain.models.save import save_model
from pipetrain.models.weights import WEIGHTS_FILE, open_weights, write_safetensors
from pipetrain.run_folder import MODEL, notice

Layout = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


def describe(model: Model, data: Data) -> dict[str, Any]:
    """What an export needs besides the tensors. A checkpoint keeps it in its `state`."""
    keys = state_keys(model.module)
    return {
        "unsaved_buffers": [name for name in named_tensors(model.module) if name not in keys],
        "tied": {alias: name for name, aliases in keys.items() for alias in aliases[1:]},
    }


def write_model(model: Model, data: Data, checkpoint: Checkpoint, folder: Path, progress: Callable[[], None]) -> None:
    """A run's model/ folder, from its last checkpoint."""

    def read(name: str) -> torch.Tensor:
        progress()
        return checkpoint.read_result(name)

    save_model(model, folder, read, data.save_tokenizer)


def export(checkpoint: Path, out: Path) -> Path:
    """Write to `out` if it is named `*.safetensors`, else into that folder. Returns the file."""
    out = Path(out).expanduser()
    file = out if out.suffix == ".safetensors" and not out.is_dir() else out / WEIGHTS_FILE
    taken = file if out.is_dir() else out
    if os.path.lexists(taken):
        raise RefusedError(f"{taken} already exists, and export replaces nothing. Remove it or name another path.")
    source = _newest_usable(Path(checkpoint).expanduser())
    unsaved = set(source.state.get("unsaved_buffers", ()))
    layout = {name: (each.shape, each.dtype) for name, each in source.model_tensors().items() if name not in unsaved}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_safetensors(file, layout, source.read_result, source.state.get("tied"))
        if file != out:
            _copy_description(source.path.resolve().parent.parent / MODEL, layout, out)
    except OSError as error:
        raise RunError(f"Could not export {source.path} to {file}: {error}.") from error
    print(f"Exported step {source.step} of {source.path} to {file} ({len(layout)} tensors).")
    return file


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


def _copy_description(model: Path, layout: Layout, out: Path) -> None:
    """Take the config and tokenizer from the run's model/, if it has the same tensors, for `from_pretrained`."""
    try:
        final = open_weights(MODEL, model / WEIGHTS_FILE)
    except RefusedError:  # the run has not finished, or the checkpoint was moved out of it
        return
    if {name: (each.shape, each.dtype) for name, each in final.items()} == layout:
        for path in model.iterdir():
            if path.is_file() and path.suffix != ".safetensors" and not os.path.lexists(out / path.name):
                shutil.copyfile(path, out / path.name)
