"""Numbering a classifier's classes."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError


def model_settings(config: Config) -> dict[str, Any]:
    """The named model's config.json under `model.config`; empty for a model of the user's own."""
    if config.model.kind != "hf":
        return {}
    saved: dict[str, Any] = {}
    if config.model.name:
        from transformers import PretrainedConfig

        try:
            saved = PretrainedConfig.get_config_dict(config.model.name)[0]
        except (OSError, ValueError) as error:
            raise RefusedError(f"model.name={config.model.name} cannot be opened: {error}") from None
    return {**saved, **config.model.config}


def class_name(text: str) -> str:
    """One spelling for a label, whether a spreadsheet wrote 1, 1.0, 1,0 or 1E+00."""
    name = unicodedata.normalize("NFKC", " ".join(text.split())).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[0-9]{1,18}(\.[0-9]+|,0{1,2})?([eE][+-][0-9]{1,2})?", name):
        number = Decimal(name.replace(",", "."))
        return str(int(number)) if number == int(number) else f"{number:f}"
    return name


def order_classes(names: Collection[str], settings: Mapping[str, Any], source: str) -> tuple[str, ...]:
    """Sorted, numbers by value, unless the model already has these classes: its head must keep its meaning."""
    if len(names) < 2:
        raise RefusedError(f"{source} has only the classes {list(names)}. A classifier needs at least two.")
    known = {str(name).casefold(): int(number) for number, name in (settings.get("id2label") or {}).items()}
    if sorted(known) == sorted(name.casefold() for name in names):
        return tuple(sorted(names, key=lambda name: known[name.casefold()]))
    return tuple(sorted(names, key=int if all(re.fullmatch(r"-?[0-9]+", name) for name in names) else str))


def describe_classes(names: tuple[str, ...]) -> str:
    return f"{len(names):,} classes ({', '.join(names[:10])}{', ...' if len(names) > 10 else ''})"
