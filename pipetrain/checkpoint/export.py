"""A model's folder from a checkpoint, one tensor at a time: a run's model/, and `pipetrain export`."""

import copy
import dataclasses
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pipetrain.checkpoint.best import BEST
from pipetrain.checkpoint.index import DamagedError, read_index
from pipetrain.checkpoint.older_model import add_structure
from pipetrain.checkpoint.reader import Checkpoint, candidates
from pipetrain.checkpoint.saved_model import SAVED_MODEL, saved_model
from pipetrain.checkpoint.weights import bases_of, read_bases, trained_model
from pipetrain.config.schema import ExportConfig
from pipetrain.data import Data
from pipetrain.data.class_labels import are_named
from pipetrain.models.export.contents import Contents, Export
from pipetrain.models.export.model_folder import replace_model, rivals
from pipetrain.models.export.saved_model import SavedModel
from pipetrain.models.export.weight_file import Tensors
from pipetrain.models.model import Model
from pipetrain.models.module_tensors import named_tensors, state_keys
from pipetrain.models.saved_adapter import START_SETTINGS
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.formatting import counted, size
from pipetrain.utils.phases import phase
from pipetrain.utils.run_folder import CHECKPOINTS, notice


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


def write_model(
    model: Model,
    data: Data,
    tensors: Tensors,
    settings: ExportConfig,
    step: int,
    folder: Path,
    progress: Callable[[], None],
) -> None:
    """A run's model/ folder."""
    replace_model(folder, Export(_saved(model, data), tensors, settings, step).folder(folder).write, progress)


def export(checkpoint: Path, out: Path, **changes: Any) -> Path:
    """Write the weights to `out` if it is named `*.safetensors`, else the whole model into that folder.

    `changes` replace the run's own export settings. Returns the file of the weights, or the index of their shards.
    """
    out = Path(out).expanduser()
    is_file = out.suffix == ".safetensors" and not out.is_dir()
    if is_file and changes.get("shard_gb"):
        raise RefusedError(f"export.shard_gb: {out} is one file. Name a folder for the shards.")
    if not out.is_dir():
        _refuse_if_taken(out)
    source = _chosen(Path(checkpoint).expanduser())
    settings = ExportConfig(**source.state.get("export", {}) | ({"shard_gb": None} if is_file else {}) | changes)
    saved = saved_model(source)
    if saved.structure.frozen is None and (settings.dtype != "fp32" or settings.merge_lora or settings.module):
        add_structure(saved, source)
    if settings.dtype != "fp32" and not saved.structure.unrounded:
        notice(f"{source.path} does not record which tensors need fp32, so all take {settings.dtype}, buffers too.")
    saved.structure.select(settings)  # it may refuse them, and reading the base takes long
    tensors = trained_model(source, read_bases(bases_of(source), lambda: None), torch.device("cpu"), lambda: None)
    result, folder = Export(saved, tensors, settings, source.step), out.parent if is_file else out
    try:
        contents = result.file(out.name) if is_file else result.folder(out)
        _write_new(contents, folder, [] if is_file else rivals(out, contents.paths()))
    except OSError as error:
        raise RunError(f"Could not export {source.path} to {out}: {error}.") from error
    shown = [f"export.{key}={json.dumps(at)}" for key, at in vars(settings).items() if at != getattr(ExportConfig, key)]
    amount = f"{size(contents.size())} of weights in {counted(len(contents.weights), 'file')}"
    with_settings = f", with {' '.join(shown)}".replace('"', "") if shown else ""
    print(f"Exported step {source.step} of {source.path} to {out}: {amount}{with_settings}.")
    return folder / contents.paths()[-1]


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


def _write_new(contents: Contents, folder: Path, in_the_way: list[str]) -> None:
    """Add the files to `folder`, all or none."""
    # A file that is already as it would be written, such as a copy of the tokenizer, is in nobody's way.
    wanted = [at for at in contents.paths() if not (at in contents.files and _holds(folder / at, contents.files[at]))]
    for name in (*wanted, *in_the_way):
        _refuse_if_taken(folder / name)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())  # on the same file system
    if not nearest.is_dir():
        _refuse_if_taken(nearest)
    with tempfile.TemporaryDirectory(prefix=".partial_", dir=nearest) as temporary, ExitStack() as undo:
        contents.write(new := Path(temporary, "model"))
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            new.rename(folder)
            return
        for name in wanted:
            _refuse_if_taken(folder / name)  # it may have appeared meanwhile
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            undo.callback((new / name).rename(folder / name).unlink)
        undo.pop_all()


def _holds(path: Path, contents: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(contents) and path.read_bytes() == contents


def _refuse_if_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise RefusedError(
            f"{path} already exists, and export neither replaces files nor mixes two models. "
            "Remove it or name another path."
        )


def _chosen(path: Path) -> Checkpoint:
    """Of a run's checkpoints, its best, or else its newest that is not damaged."""
    best = (path / CHECKPOINTS if (path / CHECKPOINTS).is_dir() else path) / BEST
    if os.path.lexists(best):
        return _verified(best)
    *newer, oldest = found = candidates(path)
    if found != [path] and (step := _best_step(found)):  # a copy may have lost the link, and some disks have none
        return _verified(oldest.with_name(f"step_{step}"))
    for each in newer:
        try:
            return _verified(each)
        except DamagedError as error:
            notice(f"{error} Using the previous checkpoint instead.")
    return _verified(oldest)


def _best_step(checkpoints: list[Path]) -> int | None:
    """As the newest one that can be read records it."""
    for path in checkpoints:
        with suppress(DamagedError):
            return read_index(path).best_step
    return None


def _verified(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    with phase("verifying the checkpoint"):
        checkpoint.verify()
    return checkpoint
