"""From a composition to a checked `Config`."""

import os
import re
from typing import Any

from omegaconf import OmegaConf

from pipetrain.config import references, rules
from pipetrain.config.composition import COMMAND_LINE, Composition, unresolved
from pipetrain.config.precedence import OWN_KEYS, option
from pipetrain.config.schema import Config, SearchKey
from pipetrain.config.search import SEARCH_KEYS
from pipetrain.config.typed import SECTIONS, SettingError, fields, leaves, to_config, to_settings, unknown_key


def checked(composition: Composition) -> Config:
    with composition.resolving():
        _check_users_keys(composition)
        config = _typed(composition)
        if composition.uses_run_dir:  # whose name may have changed with the types
            config = _typed(composition)
        config.mesh.search = _keys_to_search(config, composition)
        rules.check(config)
    config.import_paths = list(dict.fromkeys(map(os.path.abspath, [*config.import_paths, *composition.folders])))
    return config


def _typed(composition: Composition) -> Config:
    """Also gives the composed values their types, so a folder named after `optim.lr=1` or `1.0` is the same one."""
    settings = composition.settings()
    config = to_config(settings)
    for section, known in _keys_of_kinds(config).items():
        for name in (name for name in settings[section] if name not in known):
            has = f"has only {', '.join(known[1:])}" if known[1:] else "has no keys"
            raise SettingError(f"{section}.{name}", f"{section}={getattr(config, section).kind} {has}.")
    sources = {name: value for name, value in composition.written.items() if name != "hydra"}
    if "${hydra" in str(sources):
        sources["hydra"] = unresolved(composition.config.hydra)
    typed, given = to_settings(config), dict(leaves(settings))
    config.from_environment = references.find(sources, typed)
    for key, value in leaves(typed):
        is_converted = ".".join(key) in composition.origins and type(given.get(key, value)) is not type(value)
        if is_converted and key not in config.from_environment.references:
            OmegaConf.update(composition.config, ".".join(key), value)
    return config


def _keys_to_search(config: Config, composition: Composition) -> bool | list[SearchKey]:
    """A run folder records every key, so it needs the list to tell which of them were left to the planner."""
    asked = config.mesh.search

    def is_fixed(key: str) -> bool:
        if key == "mesh.pp" and config.mesh.pp == "auto":
            return False
        return composition.sets(key) and (asked is True or composition.origins.get(key) == COMMAND_LINE)

    return asked and [key for key in (SEARCH_KEYS if asked is True else asked) if not is_fixed(key)]


def as_recipe(config: Config) -> dict[str, Any]:
    """Every setting, in the form of a recipe that loads to the same config."""
    settings = to_settings(config)
    for section, known in _keys_of_kinds(config).items():
        settings[section] = {key: value for key, value in settings[section].items() if key in known}
    return settings


def _keys_of_kinds(config: Config) -> dict[str, list[str]]:
    kinds = {section: getattr(config, section).kind for section in OWN_KEYS}
    return {section: list(option(section, kind)) for section, kind in kinds.items() if kind != "custom"}


def _check_users_keys(composition: Composition) -> None:
    """A top-level key of the user's own acts only through `${...}`. One that nothing refers to is likely a slip."""
    written = composition.written
    referred = re.findall(r"\$\{\s*(?:[\w.]+:\s*'?)?\.*([\w-]+)(?![\w-]*:|\.\w+:)", composition.layers + str(written))
    groups = {part for group in written["hydra"]["runtime"]["choices"] for part in re.split("[/@.]", group)}
    for name, value in written.items():
        if name in (*fields(Config), "hydra", *referred):
            continue
        if name not in groups:
            advice = f" A key of your own must be used somewhere, as ${{{name}}}, and a group needs --config-dir."
            raise unknown_key(name, [*fields(Config), "defaults"], advice, value)
        if isinstance(value, dict) and any(str(key).partition(".")[0] in SECTIONS for key in value):
            raise SettingError(name, "to set pipetrain's keys, the file must begin with `# @package _global_`.")
        composition.notes.append(f"Nothing refers to ${{{name}}}, so that group has no effect.")
