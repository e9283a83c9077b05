"""Resolving `${...}` in the settings."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config import limits
from pipetrain.config.references import KEY_REFERENCE, escaped, referred_key
from pipetrain.config.schema import Config
from pipetrain.config.typed import Key, SettingError, dotted_keys, fields, leaves
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.redaction import variables_in


def unresolved(node: Any) -> Any:
    """An OmegaConf container as plain data, with its `${...}` as written."""
    return OmegaConf.to_container(node, enum_to_str=True)


@contextmanager
def hydra_resolver(composed: DictConfig) -> Iterator[None]:
    """Points `${hydra:...}` at this config, and afterwards back at that of the program which called us."""
    current = HydraConfig.instance()
    before, current.cfg = current.cfg, cast(Any, composed)
    try:
        yield
    except OmegaConfBaseException as error:
        raise SettingError(str(error.full_key), str(error).splitlines()[0]) from None
    finally:
        current.cfg = before


def resolve(composed: DictConfig) -> dict[str, Any]:
    """The schema's keys. The user's own are resolved only where these refer to them."""
    settings = unresolved(composed)
    _check_growth(dict(leaves(settings)))
    hydra_keys = dotted_keys(settings.pop("hydra"))
    for key, value in leaves(settings):
        if value == "???" and key[0] in fields(Config):
            raise SettingError(".".join(key), "the recipe leaves it to you (???). Set it on the command line.")
        for name in set(re.findall(r"(?<!\\)\$\{hydra:([\w./]+)\}", str(value))) - hydra_keys:  # it would be null
            raise SettingError(".".join(key), f"Hydra has no key {name}.{suggest(name, hydra_keys)}")
    if uses_run_dir(composed):
        run_dir(composed)
    with hydra_resolver(composed):
        return {name: resolved(composed[name]) for name in fields(Config)}


def resolved(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, enum_to_str=True) if OmegaConf.is_config(node) else node


def uses_run_dir(composed: DictConfig) -> bool:
    return "runtime.output_dir" in str([value for name, value in unresolved(composed).items() if name != "hydra"])


def run_dir(composed: DictConfig) -> Path:
    """Also sets `hydra.runtime.output_dir`, as Hydra would on starting the job."""
    with hydra_resolver(composed):
        if not composed.hydra.run.dir:
            raise RefusedError("hydra.run.dir is empty. Name a folder, or leave it out.")
        folder = Path(str(composed.hydra.run.dir)).expanduser()
    variables = variables_in(unresolved(composed))
    composed.hydra.runtime.output_dir = escaped(os.path.abspath(folder), variables)
    return folder


def _check_growth(values: dict[Key, Any]) -> None:
    """References that double at each level would take for ever to resolve, so their size is worked out first."""
    under: dict[Key, list[Key]] = {}
    for key in values:
        for length in range(1, len(key) + 1):
            under.setdefault(key[:length], []).append(key)

    @cache
    def size(key: Key, depth: int) -> int:
        if depth > limits.DEPTH:
            raise SettingError(".".join(key), f"its references form a loop, or a chain longer than {limits.DEPTH}.")
        targets = (referred_key(key, *match) for match in KEY_REFERENCE.findall(str(values[key])))
        return len(str(values[key])) + sum(size(leaf, depth + 1) for each in targets for leaf in under.get(each, ()))

    for key, total in zip(values, accumulate(size(key, 0) for key in values)):
        if total > (limit := limits.INTERPOLATED_CHARACTERS):
            raise SettingError(".".join(key), f"references expand past the limit of {limit} characters.")
