"""From overrides to a checked `Config`: defaults, then `deepspeed.config`, the recipe and the command line."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pipetrain.config import deepspeed, interpolation, references, rules
from pipetrain.config.layers import Layers, option
from pipetrain.config.overrides import Override
from pipetrain.config.recipe import Recipe, read_recipes
from pipetrain.config.schema import Config, LrScheduleConfig
from pipetrain.config.typed import SettingError, fields, to_config, to_settings
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.redaction import concealing, hidden_values, variables_in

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
    folders = [*(str(recipe.path.parent) for recipe in reversed(recipes)), os.getcwd()]

    layers = _stack(quickstart, recipes, overrides)
    notes: list[str] = []
    with concealing(hidden_values(variables_in(layers.values))):
        if layers.values["deepspeed"].get("config") is not None:
            layers = _stack([*quickstart, _translated(layers, folders, notes)], recipes, overrides)
        with _locating(layers):
            config = _typed(layers)
            config.from_environment = references.find(layers.merged(), to_settings(config))
            rules.check(config)
    config.import_paths = list(dict.fromkeys(os.path.abspath(folder) for folder in [*config.import_paths, *folders]))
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


def _stack(defaults: list[Recipe], recipes: list[Recipe], overrides: list[Override]) -> Layers:
    """Only what `recipes` and `overrides` set counts as chosen by the user."""
    layers = Layers()
    with _locating(layers):
        for files in (defaults, recipes):
            layers.chosen.clear()
            for recipe in files:
                layers.add_file(recipe.options, partial(_place, recipe))
                layers.add_file(recipe.settings, partial(_place, recipe))
        layers.add_overrides(overrides)
    return layers


def _place(recipe: Recipe, key: str) -> str:
    return f"{recipe.path}, line {recipe.lines[key]}" if key in recipe.lines else str(recipe.path)


def _translated(draft: Layers, folders: list[str], notes: list[str]) -> Recipe:
    """`draft` is the stack without the DeepSpeed config, which tells where that is and what will win over it."""
    with _locating(draft):
        settings = _resolved(draft)
        whole = {group: settings[group] for group in ("mesh", "deepspeed", "train", "amp")}
        # The other keys of these two may belong to the option that the file chooses.
        picks = {group: settings[group].keys() & {"kind", "_target_"} for group in ("optim", "lr_schedule")}
        config = to_config(whole | {group: {key: settings[group][key] for key in picks[group]} for group in picks})
    config.import_paths = folders
    path = Path(os.path.expanduser(str(config.deepspeed.config)))
    translation = deepspeed.translate(path, config, draft.chosen)
    notes += translation.notes
    if translation.ignored:
        notes.append(f"These keys of {path} have no effect: {', '.join(translation.ignored)}.")
    return Recipe(path, translation.settings, {})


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
