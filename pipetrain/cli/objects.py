"""A run whose model, data or functions are the calling program's own objects."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from pipetrain.checkpoint import Checkpoint
from pipetrain.cli import commands
from pipetrain.config import given
from pipetrain.config.composition import Composition
from pipetrain.config.data_sources import reads
from pipetrain.config.schema import Config, DataConfig, ModelConfig
from pipetrain.distributed.devices import owns_run_folder
from pipetrain.distributed.world import World
from pipetrain.launch import launch, object_file
from pipetrain.launch.launcher import caught_signals
from pipetrain.launch.object_file import ObjectFile
from pipetrain.trainer import given_model
from pipetrain.trainer.summary import Summary
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import CHECKPOINTS

_OTHER_LABELS = ("token_classification", "regression", "multi_label")
_OF_FILES = ("path", "columns")  # besides the keys that a source declares


def with_objects(config: Config, objects: Mapping[str, Any]) -> Config:
    """Each object takes the place of what the config says of it. Callbacks are added to the config's."""
    _check_types(objects)
    model, data, loss = config.model, config.data, config.loss
    if "model" in objects:
        model = ModelConfig("custom", given.target("model"), lora=model.lora, quantize=model.quantize)
    if "train_data" in objects:
        unread = {
            key: value for key, value in vars(DataConfig()).items() if key in _OF_FILES or not reads("custom", key)
        }
        data = replace(replace(data, **unread), kind="custom", train=given.target("train_data"))
    if "model" in objects and data.kind == "labelled" and config.model.task in _OTHER_LABELS:
        raise RefusedError(
            f"model.task={config.model.task} needs a model from model.name: data=labelled gives a model object one "
            "class for each text. Name the model, or give the samples as train_data."
        )
    if "eval_data" in objects:
        if data.kind != "custom":
            raise RefusedError("eval_data needs train_data. Where the training data is in files, set data.eval_path.")
        data = replace(data, eval=given.target("eval_data"))
    if "collate" in objects:
        data = replace(data, collate=given.target("collate"))
    if "loss" in objects:
        loss = replace(loss, target=given.target("loss"))
    callbacks = [given.target("callbacks", index=index) for index in range(len(objects.get("callbacks", ())))]
    train = replace(config.train, callbacks=[*config.train.callbacks, *callbacks])
    return replace(config, model=model, data=data, loss=loss, train=train)


def _check_types(objects: Mapping[str, Any]) -> None:
    for name, item in objects.items():
        found = f"{name} is {'the class ' + item.__name__ if isinstance(item, type) else 'a ' + type(item).__name__}"
        if name == "model" and not isinstance(item, nn.Module):
            raise RefusedError(f"{found}, but it must be an nn.Module. A name or folder goes in model.name.")
        if isinstance(item, DataLoader):
            raise RefusedError(
                f"{found}, but pipetrain makes the batches. Give its dataset, and any collate_fn as collate."
            )
        if name.endswith("_data") and isinstance(item, str | Path | type):
            raise RefusedError(f"{found}, but it must be a dataset. Files go in data.path and data.eval_path.")
        if name in ("collate", "loss") and not callable(item):
            raise RefusedError(f"{found}, which cannot be called.")
        if name == "callbacks" and not isinstance(item, list | tuple):
            raise RefusedError(f"{found}, but it must be a list.")


def train(config: Config, composition: Composition, objects: Mapping[str, Any]) -> Summary:
    """`config` is that of `with_objects`."""
    model = objects.get("model")
    checksums = None if model is None else given_model.checksums(model)
    merges = model is not None and given_model.gets_adapters(model, config)
    with object_file.written(objects) as path:
        task = partial(_train_rank, path, checksums, merges)
        return commands.train(config, composition, partial(_run_ranks, task, model))


def _run_ranks(task: Any, model: nn.Module | None, config: Config, folder: Path) -> Summary:
    summary, folder = launch(task, config, folder, preload=["pipetrain.trainer.loop"])  # rank 0's folder
    if model is not None:
        with caught_signals():  # or the model would be left half trained
            checkpoint = Checkpoint(folder / CHECKPOINTS / f"step_{summary.best_step or summary.steps}")
            given_model.load_trained(model, checkpoint, folder if owns_run_folder(config) else None)
    return summary


def _train_rank(
    path: str, checksums: dict[str, str] | None, merges: bool, config: Config, world: World
) -> tuple[Summary, Path]:
    from pipetrain.trainer import loop

    world.activity, weights = "loading the objects", None
    if checksums is not None:
        differing, weights = given_model.differing_weights(checksums, world)
        if differing:
            given_model.broadcast_weights(object_file.read(path, writes_through=True)["model"], differing, world)
    given.supply(given.Supply(ObjectFile(path).take, weights))
    if merges:
        given_model.check_mergeable(given.model(), config)
    return loop.train(config, world), world.run_dir
