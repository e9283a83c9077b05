"""A composed config, and resolving its `${...}`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from pipetrain.utils.redaction import concealing, hidden_values, variables_in

COMMAND_LINE = "command line"  # as an origin


@dataclass
class Composition:
    """A config with Hydra's own node in it. No `${...}` is resolved yet, and no value checked."""

    config: DictConfig
    written: dict[str, Any] = field(default_factory=dict)  # the same as plain data, which is far quicker to walk
    folders: list[str] = field(default_factory=list)  # to import from
    origins: dict[str, str] = field(default_factory=dict)  # where each dotted key was set
    chosen: set[str] = field(default_factory=set)  # the keys that the user set, and the groups that they switched
    layers: str = ""  # the values of every layer, even those that were overridden
    notes: list[str] = field(default_factory=list)  # for the user, to be printed once
    is_quickstart: bool = False  # neither a recipe nor a model was given
    run_dir: Path = field(init=False, repr=False)  # absent until `resolve_run_dir` is called

    def sets(self, key: str) -> bool:
        """Whether the user set the key, in a file or on the command line."""
        return key in self.chosen

    @property
    def is_sweep_job(self) -> bool:
        return self.sets("hydra.job.num")

    @property
    def uses_run_dir(self) -> bool:
        return any("runtime.output_dir" in str(value) for name, value in self.written.items() if name != "hydra")

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """Inside, `${hydra:...}` means this config. A refusal tells where its key was set, and shows no secret."""
        current = HydraConfig.instance()
        callers, current.cfg = current.cfg, cast(Any, self.config)  # a program with its own @hydra.main may call us
        with concealing(hidden_values(variables_in(self.written))):
            try:
                yield
            except OmegaConfBaseException as error:
                raise self._located(SettingError(str(error.full_key), str(error).splitlines()[0])) from None
            except SettingError as error:
                raise self._located(error) from None
            finally:
                current.cfg = callers

    def _located(self, error: SettingError) -> RefusedError:
        key = error.key
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return RefusedError(f"{error} ({self.origins[key]})" if key else str(error))

    def settings(self) -> dict[str, Any]:
        """The schema's keys, resolved. The user's own are resolved only where these refer to them."""
        with self.resolving():
            _check_references(self.written)
            if self.uses_run_dir:
                self.resolve_run_dir()
            return {name: resolved(self.config[name]) for name in fields(Config)}

    def resolve_run_dir(self) -> "Composition":
        """Also sets `hydra.runtime.output_dir`, as Hydra would on starting the job."""
        hydra = self.config.hydra
        with self.resolving():
            if not hydra.run.dir:
                raise RefusedError("hydra.run.dir is empty. Name a folder, or leave it out.")
            self.run_dir = Path(str(hydra.run.dir)).expanduser()
        absolute = escaped(os.path.abspath(self.run_dir), variables_in(self.written))
        hydra.runtime.output_dir = self.written["hydra"]["runtime"]["output_dir"] = absolute
        return self


def unresolved(node: Any) -> Any:
    """An OmegaConf container as plain data, with its `${...}` as written."""
    return OmegaConf.to_container(node, enum_to_str=True)


def resolved(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, enum_to_str=True) if OmegaConf.is_config(node) else node


def _check_references(written: dict[str, Any]) -> None:
    values = dict(sorted(leaves(written), key=lambda leaf: leaf[0][0] == "hydra"))  # which repeats the overrides
    _check_growth(values)
    for key, value in values.items():
        if value == "???" and key[0] in fields(Config):
            raise SettingError(".".join(key), "the recipe leaves it to you (???). Set it on the command line.")
        for name in re.findall(r"(?<!\\)\$\{hydra:([\w./]+)\}", str(value)):
            if name not in (known := dotted_keys(written["hydra"])):  # it would resolve to null
                raise SettingError(".".join(key), f"Hydra has no key {name}.{suggest(name, known)}")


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
