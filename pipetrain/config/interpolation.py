"""Resolving `${...}` in the settings."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from pipetrain.config import limits
from pipetrain.config.references import KEY_REFERENCE, escaped, referred_key
from pipetrain.config.schema import Config
from pipetrain.config.typed import Key, SettingError, fields, leaves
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
    hydra_keys = {".".join(key[:length]) for key, _ in leaves(settings["hydra"]) for length in range(len(key) + 1)}
    for key, value in leaves({name: values for name, values in settings.items() if name != "hydra"}):
        for name in re.findall(r"(?<!\\)\$\{hydra:([\w./]+)\}", str(value)):
            if name not in hydra_keys:  # which Hydra would resolve to null
                raise SettingError(".".join(key), f"Hydra has no key {name}.{suggest(name, hydra_keys)}")
    if uses_run_dir(composed):
        run_dir(composed)
    with hydra_resolver(composed):
        ours = {
            name: resolved(composed[name]) if "${" in str(settings[name]) else settings[name] for name in fields(Config)
        }
    for key, value in leaves(ours):
        if value == "???":
            raise SettingError(".".join(key), "the recipe leaves it to you (???). Set it on the command line.")
    return ours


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


def resolved(value: Any) -> Any:
    """A reference to a key that is still `???`, such as `hydra.job.num` outside a sweep, becomes `???` too."""
    if not OmegaConf.is_config(value):
        return value
    values = {}
    for key in value if isinstance(value, DictConfig) else range(len(value)):
        try:
            values[key] = resolved(value[key])
        except (MissingMandatoryValue, InterpolationToMissingValueError):
            values[key] = "???"
    return values if isinstance(value, DictConfig) else list(values.values())


def _check_growth(values: dict[Key, Any]) -> None:
    """References that double at each level would take for ever to resolve, so their size is worked out first."""
    under: dict[Key, list[Key]] = {}
    for key in values:
        for length in range(1, len(key) + 1):
            under.setdefault(key[:length], []).append(key)
    sizes: dict[Key, int] = {}

    def size(key: Key, depth: int) -> int:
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
