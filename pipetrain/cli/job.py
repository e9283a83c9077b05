"""A job's checked config, and how `--cfg` shows it."""

import copy
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from omegaconf import OmegaConf

from pipetrain import schedule
from pipetrain.config import recipe, references
from pipetrain.config.composer import Composer
from pipetrain.config.composition import Composition, resolved
from pipetrain.config.load import as_recipe, checked
from pipetrain.config.mapping import plain_mapping
from pipetrain.config.overrides import Override
from pipetrain.config.schema import Config
from pipetrain.config.search import changed, open_keys
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.redaction import concealing

_LOADED_FROM = "_loaded_from"  # an attribute of a config that has the quickstart's settings


def load_config(
    overrides: Sequence[str] | Mapping[str, Any] = (), config_dir: str | os.PathLike[str] | None = None
) -> Config:
    """The config that `pipetrain OVERRIDES` would run, or that a mapping gives as a recipe.

    Raises `RefusedError` for one that the command would refuse.
    """
    if isinstance(overrides, Mapping):
        return _load_over(plain_mapping(overrides), (), config_dir)
    if isinstance(overrides, str | os.PathLike):
        raise RefusedError(f"load_config takes a mapping, or a list such as ['recipe=mine.yaml'], not {overrides!r}.")
    composer = Composer(config_dir)
    composition = composer.compose(overrides)
    config = validated(composition)
    if composition.is_quickstart:
        vars(config)[_LOADED_FROM] = [*overrides], composer.config_dir, copy.deepcopy(config)
    return config


def _load_over(content: dict[str, Any], overrides: Sequence[str], config_dir: Any) -> Config:
    with recipe.from_mapping(content):
        first = str(Override.literal("recipe", str(recipe.MAPPING)))
        return validated(Composer(config_dir).compose([first, *overrides]))


def without_quickstart(config: Config) -> Config:
    """The quickstart applies only where no model is given, and loading could not know of a model object."""
    if _LOADED_FROM not in vars(config):
        return config
    overrides, config_dir, loaded = vars(config)[_LOADED_FROM]
    return _with_edits(_load_over({}, overrides, config_dir), loaded, config)


def _with_edits(base: Any, loaded: Any, edited: Any) -> Any:
    """`base`, with what the program has changed since it loaded the config."""
    if edited == loaded:
        return base
    if isinstance(base, dict) and isinstance(loaded, dict) and isinstance(edited, dict):
        return {key: item for key, item in base.items() if key in edited or key not in loaded} | {
            key: _with_edits(base.get(key), loaded.get(key), item)
            for key, item in edited.items()
            if item != loaded.get(key)
        }
    if is_dataclass(base) and not isinstance(base, type) and type(base) is type(loaded) is type(edited):
        names = [field.name for field in fields(base)]
        return replace(
            base, **{name: _with_edits(*(getattr(at, name) for at in (base, loaded, edited))) for name in names}
        )
    return edited


def validated(composition: Composition) -> Config:
    """The schedules register themselves in a layer above the config's own rules."""
    config = checked(composition)
    with concealing(references.hidden(config.from_environment)), composition.resolving():
        check_schedule(config)
    return config


def check_schedule(config: Config) -> None:
    """What a search will pick need not agree with the rest yet."""
    given = changed(config, {key: "auto" for key in ("mesh.pp", "pipeline.schedule") if key in open_keys(config)})
    schedule.check_settings(given.pipeline, given.mesh.pp)


def as_text(config: Config, composition: Composition, flags: Namespace) -> str:
    """What `--cfg` prints. Even when resolved, a value from the environment stays a reference."""
    written = composition.written | {"import_paths": [*map(references.escaped, config.import_paths)]}
    names = [name for name in written if flags.cfg == "all" or (name == "hydra") == (flags.cfg == "hydra")]
    shown = {name: written[name] for name in names}
    if flags.resolve:
        with composition.resolving():
            if "hydra" in names:  # unlike `resolved`, this passes over references to a sweep's `job.num`
                OmegaConf.resolve(composition.config.hydra)
            values = {name: resolved(composition.config[name]) for name in names}
            values |= {} if flags.cfg == "hydra" else as_recipe(config)
            shown = references.as_written(values, references.find(written, values))
    if flags.package in (None, "_global_"):
        return OmegaConf.to_yaml(shown)
    try:
        part = references.value_at(shown, flags.package.split("."))
    except KeyError:
        raise RefusedError(f"--package: the {flags.cfg} config has no {flags.package}.") from None
    return f"# @package {flags.package}\n{OmegaConf.to_yaml(part)}" if isinstance(part, dict | list) else f"{part}\n"
