"""From a composition to a checked `Config`."""

import os
import re
from typing import Any

from pipetrain.config import interpolation, references, rules
from pipetrain.config.composer import Composition
from pipetrain.config.interpolation import unresolved
from pipetrain.config.precedence import option
from pipetrain.config.schema import Config, LrScheduleConfig
from pipetrain.config.typed import SECTIONS, SettingError, fields, to_config, to_settings, unknown_key
from pipetrain.utils.redaction import concealing, hidden_values, variables_in


def checked(composition: Composition) -> Config:
    written = unresolved(composition.config)
    with concealing(hidden_values(variables_in(written))), composition.locating():
        _check_users_keys(composition, written)
        settings = interpolation.resolve(composition.config)
        config = to_config(settings)
        known = option("lr_schedule", kind := config.lr_schedule.kind)
        for key in fields(LrScheduleConfig):
            if key in settings["lr_schedule"] and key not in known:
                raise SettingError(f"lr_schedule.{key}", f"lr_schedule={kind} has only {', '.join(list(known)[1:])}.")
        hydra = written.pop("hydra")
        with interpolation.hydra_resolver(composition.config):
            sources = written | ({"hydra": hydra} if "${hydra" in str(written) else {})
            config.from_environment = references.find(sources, to_settings(config))
        rules.check(config)
    config.import_paths = list(dict.fromkeys(map(os.path.abspath, [*config.import_paths, *composition.folders])))
    return config


def as_recipe(config: Config) -> dict[str, Any]:
    """Every setting, in the form of a recipe that loads to the same config."""
    settings = to_settings(config)
    known = option("lr_schedule", config.lr_schedule.kind)
    settings["lr_schedule"] = {key: value for key, value in settings["lr_schedule"].items() if key in known}
    return settings


def _check_users_keys(composition: Composition, written: dict[str, Any]) -> None:
    """A top-level key of the user's own acts only through `${...}`. One that nothing refers to is likely a slip."""
    referred = re.findall(r"\$\{\s*(?:[\w.]+:\s*'?)?\.*([\w-]+)(?![\w-]*:|\.\w+:)", composition.written + str(written))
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
