"""From overrides to a checked `Config`: defaults, then `deepspeed.config`, the recipe and the command line."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pipetrain.config import deepspeed, interpolation, rules
from pipetrain.config.layers import Layers, option
from pipetrain.config.overrides import Override
from pipetrain.config.recipe import Recipe, read_recipes
from pipetrain.config.schema import Config, LrScheduleConfig
from pipetrain.config.typed import SettingError, fields, to_config, to_settings
from pipetrain.errors import RefusedError

_MODEL_KEYS = ("model", "model.kind", "model.name", "model._target_", "model.config.model_type")


@dataclass(frozen=True)
class Loaded:
    config: Config
    notes: list[str]  # for the user, to be printed once


def load_config(overrides: Sequence[str] = ()) -> Config:
    """The config that `pipetrain OVERRIDES` would run. Raises `RefusedError` for one that it would refuse."""
    return load(overrides).config


def load(arguments: Sequence[str]) -> Loaded:
    parsed = [Override.parse(argument) for argument in arguments]
    overrides = [override for override in parsed if not override.for_hydra and override.key != "recipe"]
    recipes = chosen_recipes(parsed)
    # Nobody asked for the quickstart's settings, so they yield to a DeepSpeed config's.
    quickstart = [] if recipes or any(map(_names_model, overrides)) else read_recipes("quickstart")

    layers = _stack(quickstart, None, recipes, overrides)
    notes: list[str] = []
    if layers.values["deepspeed"].get("config") is not None:
        layers = _with_deepspeed(quickstart, recipes, overrides, layers, notes)
    with _locating(layers):
        config = _typed(layers)
        rules.check(config)
    folders = [*config.import_paths, *(str(recipe.path.parent) for recipe in reversed(recipes)), os.getcwd()]
    config.import_paths = list(dict.fromkeys(os.path.abspath(folder) for folder in folders))
    return Loaded(config, notes)


def chosen_recipes(overrides: Sequence[Override]) -> list[Recipe]:
    names = [override.value() for override in overrides if override.key == "recipe"]
    return read_recipes(str(names[-1])) if names and names[-1] is not None else []


def as_recipe(config: Config) -> dict[str, Any]:
    """Every setting, in the form of a recipe that loads to the same config."""
    settings = to_settings(config)
    known = option("lr_schedule", config.lr_schedule.kind)
    settings["lr_schedule"] = {key: value for key, value in settings["lr_schedule"].items() if key in known}
    return settings


def _names_model(override: Override) -> bool:
    if override.key == "model.config" and override.prefix != "~":
        value = override.value()
        return isinstance(value, dict) and "model_type" in value
    return override.key in _MODEL_KEYS


def _stack(
    quickstart: list[Recipe], translated: Recipe | None, recipes: list[Recipe], overrides: list[Override]
) -> Layers:
    layers = Layers()
    with _locating(layers):
        for recipe in [*quickstart, *([translated] if translated else []), *recipes]:
            layers.add_file(recipe.options, partial(_place, recipe))
            layers.add_file(recipe.settings, partial(_place, recipe))
            if recipe is translated:
                layers.chosen.clear()
        layers.add_overrides(overrides)
    return layers


def _place(recipe: Recipe, key: str) -> str:
    return f"{recipe.path}, line {recipe.lines[key]}" if key in recipe.lines else str(recipe.path)


def _with_deepspeed(
    quickstart: list[Recipe], recipes: list[Recipe], overrides: list[Override], draft: Layers, notes: list[str]
) -> Layers:
    """`draft` is the stack without the DeepSpeed config, which tells where that is and how many replicas there are."""
    with _locating(draft):
        settings = _resolved(draft)
        partial_config = to_config({key: settings[key] for key in ("mesh", "deepspeed")} | {"optim": {"kind": "sgd"}})
    path = Path(os.path.expanduser(str(partial_config.deepspeed.config)))
    translation = deepspeed.translate(path, max(1, partial_config.mesh.dp))
    layers = _stack(quickstart, Recipe(path, translation.settings, {}), recipes, overrides)
    for key, problem in translation.obstacles.items():
        if key not in layers.chosen:
            raise RefusedError(problem)
    offload = "deepspeed.offload_optimizer"
    if layers.values["train"].get("engine") == "native" and layers.origin(offload) == str(path):
        layers.values["deepspeed"].pop("offload_optimizer", None)
        translation.ignored.append("zero_optimization.offload_optimizer")
    notes += translation.notes
    if translation.ignored:
        notes.append(f"These keys of {path} have no effect: {', '.join(translation.ignored)}.")
    return layers


def _resolved(layers: Layers) -> dict[str, Any]:
    return interpolation.resolve(layers.merged(), dataclasses.asdict(Config()))


def _typed(layers: Layers) -> Config:
    settings = _resolved(layers)
    config = to_config(settings)
    kind = config.lr_schedule.kind
    known = option("lr_schedule", kind)
    for key in fields(LrScheduleConfig):
        if key in settings["lr_schedule"] and key not in known:
            raise SettingError(f"lr_schedule.{key}", f"lr_schedule={kind} has only {', '.join(list(known)[1:])}.")
    return config


@contextmanager
def _locating(layers: Layers) -> Iterator[None]:
    """Adds to a refusal where its key was set."""
    try:
        yield
    except SettingError as error:
        origin = layers.origin(error.key)
        raise RefusedError(f"{error} ({origin})" if origin else str(error)) from None
