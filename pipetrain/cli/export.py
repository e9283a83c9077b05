"""`pipetrain export CHECKPOINT OUT [export.KEY=VALUE ...]`."""

import signal
from pathlib import Path
from typing import Any, NoReturn

from pipetrain.config.overrides import Override
from pipetrain.config.schema import ExportConfig
from pipetrain.config.typed import SettingError, fields, unknown_key, validated_as
from pipetrain.utils.errors import Interrupted, RefusedError, suggest


def export_command(arguments: list[str]) -> None:
    overrides = [each for each in arguments if each.lstrip("+").startswith("export.") and "=" in each]
    paths = [each for each in arguments if each not in overrides]
    changes = export_settings([*overrides, *(each for each in paths[2:] if "=" in each)])
    if len(paths) != 2:
        raise RefusedError("export takes two paths: pipetrain export CHECKPOINT OUT [export.KEY=VALUE ...]")
    from pipetrain.checkpoint.export import export

    def stop(number: int, _: object) -> NoReturn:  # as an exception, so that what is half written is removed
        raise Interrupted(number)

    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        export(Path(paths[0]), Path(paths[1]), **changes)
    finally:
        signal.signal(signal.SIGTERM, earlier)


def export_settings(overrides: list[str]) -> dict[str, Any]:
    """The fields of `ExportConfig` that they set."""
    types, changes = fields(ExportConfig), {}
    for override in map(Override.parse, overrides):
        section, _, name = override.key.partition(".")
        if section != "export":
            nearest = suggest(override.key, [f"export.{each}" for each in types])
            raise SettingError(override.key, f"pipetrain export takes only the keys under export.{nearest}")
        if name not in types:
            raise unknown_key(override.key)
        value = override.value()
        is_choice = name == "dtype" and isinstance(value, str)  # which may be in any letter case
        changes[name] = validated_as(("export", name), value.lower() if is_choice else value, types[name])
    return changes
