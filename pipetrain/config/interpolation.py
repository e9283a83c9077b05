"""Resolving `${...}` in the settings."""

import re
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config import limits
from pipetrain.config.typed import SettingError, leaves

KEY_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]]+)\s*\}")


def referred_key(key: tuple[str, ...], dots: str, name: str) -> tuple[str, ...]:
    """Where a match of `KEY_REFERENCE` in the text at `key` points."""
    return (*(key[: -len(dots)] if dots else ()), *re.findall(r"\w+", name))


def resolve(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A reference may also name a key that was left at its default."""
    texts = {key: value for key, value in leaves(settings) if isinstance(value, str)}
    for key, text in texts.items():
        if text == "???":
            raise SettingError(".".join(key), "the recipe leaves it to you (???). Set it on the command line.")
        if re.search(r"(?<!\\)\$\{\s*hydra[:.]", text):
            raise SettingError(
                ".".join(key),
                "only Hydra's own keys can refer to ${hydra:...}. Relative paths begin in the working directory.",
            )
    if not any("${" in text for text in texts.values()):
        return settings
    _check_growth(dict(leaves(settings)))
    setup_globals()
    known = dict(settings)
    for name, values in settings.items():
        if isinstance(defaults[name], dict) and "_target_" not in values:
            known[name] = defaults[name] | values
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(known), resolve=True)
    except OmegaConfBaseException as error:
        raise SettingError(str(error.full_key), str(error).splitlines()[0]) from None
    return {
        name: {key: resolved[name][key] for key in values} if isinstance(values, dict) else resolved[name]
        for name, values in settings.items()
    }


def _check_growth(values: dict[tuple[str, ...], Any]) -> None:
    """References that double at each level would take for ever to resolve, so their size is worked out first."""
    under: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for key in values:
        for length in range(1, len(key) + 1):
            under.setdefault(key[:length], []).append(key)
    sizes: dict[tuple[str, ...], int] = {}

    def size(key: tuple[str, ...], depth: int) -> int:
        if depth > limits.DEPTH:
            raise SettingError(".".join(key), f"its references form a loop, or a chain longer than {limits.DEPTH}.")
        if key not in sizes:
            text = str(values[key])
            total = len(text)
            for dots, name in KEY_REFERENCE.findall(text):
                total += sum(size(leaf, depth + 1) for leaf in under.get(referred_key(key, dots, name), ()))
            sizes[key] = total
        return sizes[key]

    total = 0
    for key in values:
        total += size(key, 0)
        if total > limits.INTERPOLATED_CHARACTERS:
            limit = limits.INTERPOLATED_CHARACTERS
            raise SettingError(".".join(key), f"references expand past the limit of {limit} characters.")
