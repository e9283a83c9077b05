"""A program's mapping, as the plain values that a recipe file would hold."""

import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config import limits
from pipetrain.config.composition import unresolved
from pipetrain.config.references import KEY_REFERENCE, escaped
from pipetrain.config.typed import Key
from pipetrain.utils.errors import RefusedError


def plain_mapping(mapping: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return _plain(mapping, ())
    except OmegaConfBaseException as error:
        raise RefusedError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _plain(value: Any, key: Key) -> Any:
    if len(key) > limits.DEPTH:
        raise RefusedError(f"{key[0]} is nested deeper than the limit of {limits.DEPTH} levels, or holds itself.")
    if isinstance(value, DictConfig | ListConfig):  # a whole one keeps its references, as a file would
        value = _detached(value) if value._get_parent() is not None else unresolved(value)
    if isinstance(value, Mapping):
        return {name: _plain(item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, (*key, str(index))) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return escaped(os.fspath(value))
    if isinstance(value, enum.Enum):
        return _plain(value.value, key)
    if getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise RefusedError(
        f"{'.'.join(key)}: found a {type(value).__name__}, but a recipe holds only numbers, text, lists and mappings. "
        "Pass a model, a dataset or a function to pipetrain.train, or name it with a `_target_`."
    )


def _detached(node: Any) -> Any:
    """A part of a larger config, with its references to that one's keys resolved."""
    written = unresolved(node)
    names: Sequence[Any] = [*written] if isinstance(written, dict) else range(len(written))
    for name in names:
        if isinstance(written[name], dict | list):
            written[name] = _detached(node[name])
        elif OmegaConf.is_interpolation(node, name) and KEY_REFERENCE.search(written[name]):
            value = node[name]
            written[name] = _detached(value) if OmegaConf.is_config(value) else escaped(value)
    return written
