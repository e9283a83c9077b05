"""The settings as a checkpoint records them, and how two such records differ."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from pipetrain.config.schema import Config

# Those that decide what is learnt. `log` stays out of checkpoints because a logger's arguments may hold secrets.
RECORDED_GROUPS = ("model", "loss", "data", "optim", "lr_schedule", "train", "amp")


def settings_of(config: Config) -> dict[str, Any]:
    """The recorded settings, under the dotted keys that the user writes."""
    settings: dict[str, Any] = {}

    def add(key: str, value: Any) -> None:
        if isinstance(value, dict):
            for name, inner in value.items():
                add(key if name == "target" and key in RECORDED_GROUPS else f"{key}.{name}", inner)
        elif value is not None:
            settings[key] = value

    for group in RECORDED_GROUPS:
        add(group, dataclasses.asdict(getattr(config, group)))
    return json.loads(json.dumps(settings, default=str))


def changed_settings(before: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {_show(before.get(key))}, is {_show(settings.get(key))}"
        for key in sorted({*before, *settings})
        if before.get(key) != settings.get(key)
    ]


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
