"""Merging the configs of Hydra's defaults list, and what one of them must clear from those before it.

A plain merge would keep SGD's `momentum` after `optim=adamw`, and `train.steps` beside a later `train.epochs`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config.composition import Composition, unresolved
from pipetrain.config.data_sources import reads
from pipetrain.config.schema import Config
from pipetrain.config.typed import (
    OF_ANY_MODEL,
    OPTIMIZERS,
    SECTIONS,
    SettingError,
    all_keys,
    dotted_keys,
    leaves,
    to_settings,
    unknown_key,
)
from pipetrain.utils import bundled
from pipetrain.utils.errors import RefusedError, suggest

# A bundled option of these groups is a kind of thing, whose keys are defaults. Any other option sets its keys.
KINDS = ("amp", "model", "data", "objective", "optim", "lr_schedule")
OWN_KEYS = ("objective", "lr_schedule")  # each kind takes only the keys in its file
# The key that brings in the user's own code.
_CUSTOM = dict.fromkeys(("model", "objective", "optim", "lr_schedule"), "_target_") | {"data": "train"}
# Two ways to give one length. The later clears the earlier.
ALTERNATIVES = (("train.steps", "train.epochs"), ("lr_schedule.warmup_steps", "lr_schedule.warmup_ratio"))
_OTHER_LENGTH = {key: other for pair in ALTERNATIVES for key, other in (pair, pair[::-1])}
_OTHER_FILES = {"data.path": "data.sources", "data.sources": "data.path"}
_OF_FILES = {"kind", "path", "sources", "eval_path", "split", "subset", "columns"}
_MODEL_KEYS = {"model.kind", "model.name", "model._target_", "model.config.model_type"}
_NEED_NO_PLUS = (
    *(f"model.{key}" for key in OF_ANY_MODEL),
    "model.kind",
    "optim.kind",
    "optim.lr",
    "optim.weight_decay",
    "loss.target_key",
)


@dataclass(eq=False)
class Layer:
    """One config file, an option with the files in its defaults list, or the command line."""

    values: list[tuple[str, Any]] = field(default_factory=list)  # under dotted keys, in order
    origins: dict[str, str] = field(default_factory=dict)  # where each key was written
    picks: list[str] = field(default_factory=list)  # the groups whose option it chooses
    group: str | None = None  # set for an option
    must_exist: list[str] = field(default_factory=list)  # the keys that it sets without a `+`

    def extend(self, values: list[tuple[str, Any]], place: Callable[[str], str]) -> "Layer":
        self.values += values
        self.origins |= {path: place(path) for key, value in values for path in dotted_keys(value, (key,))}
        return self

    def section(self, name: str) -> dict[str, Any]:
        paths = ((key.split("."), value) for key, value in self.values if key.startswith(f"{name}."))
        return {path[1]: value if len(path) == 2 else {path[2]: value} for path, value in paths}

    def gives_model(self) -> bool:
        return self.group == "model" or not _MODEL_KEYS.isdisjoint(self.origins)


def is_kind(group: str, name: Any) -> bool:
    return group in KINDS and name in bundled.groups()[group]


@cache
def option(group: str, name: str) -> dict[str, Any]:
    """The keys and defaults of a bundled kind."""
    return yaml.safe_load((bundled.CONF / group / f"{name}.yaml").read_bytes())


def kinds_as_groups(overrides: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """On the command line `optim.kind=sgd` is `optim=sgd`, so that the later of the two wins."""
    given: list[tuple[str, Any]] = []
    for key, value in overrides:
        if is_kind(group := key.removesuffix(".kind"), value):
            key, mark = group, f"{group}.{_CUSTOM.get(group)}"
            if any(f"{earlier}.".startswith(f"{mark}.") and item is not None for earlier, item in given):
                raise RefusedError(f"{mark}: {group}={value} is chosen too. Keep one.")
        given.append((key, value))
    return given


def no_option(group: str, name: Any, options: list[str]) -> SettingError:
    if not options:
        keys = ", ".join(f"{group}.{key}" for key in to_settings(Config())[group])
        return SettingError(group, f"found {name!r}, but it must be a mapping of {keys}.")
    nearest = f" Did you mean 'model.name={name}'?" if group == "model" else suggest(str(name), options)
    nearest = f" Set {group}.{_CUSTOM[group]}." if name == "custom" and group in _CUSTOM else nearest
    return SettingError(group, f"there is no option {name!r}.{nearest} The options are {', '.join(options)}.")


class Merger:
    """Merges layers into a composition, and notes there where each key came from."""

    def __init__(self, composition: Composition) -> None:
        self.composed, self.origins, self.chosen = composition.config, composition.origins, composition.chosen
        self.composed.update({section: {} for section in SECTIONS})

    def add(self, layer: Layer) -> None:
        self.origins.update(layer.origins)
        self.chosen.update(key for key in layer.origins if "." in key)
        for section in KINDS:
            self._switch(section, layer.section(section), layer.group == section)
        given = {key for key, value in layer.values if value is not None}
        for key in given & _OTHER_FILES.keys():  # a layer that gives both is refused later
            self.composed.data.pop(_OTHER_FILES[key].partition(".")[2], None)
        for key, value in layer.values:
            if key in layer.must_exist:
                self._require_argument(key, [key for key, _ in layer.values])
            if key in _OTHER_LENGTH and value is not None:
                self._clear_other_length(key, value, given)
            if not (key.endswith(".kind") and key.count(".") == 1 and value == "custom"):
                self._set(key, value)

    def remove(self, key: str) -> None:
        parent, _, name = key.rpartition(".")
        node = OmegaConf.select(self.composed, parent)
        self.chosen -= {each for each in self.chosen if f"{each}.".startswith(f"{key}.")}
        if key in SECTIONS:
            self.composed[key] = {}
        elif isinstance(node, DictConfig) and name in list(node) and name not in ("kind", "_target_"):
            del node[name]
        else:
            raise SettingError(f"~{key}", "only a key that the recipe sets, or a whole section, can be removed.")

    def fill_defaults(self) -> None:
        """Last, as they depend on the kinds that won."""
        for name, defaults in to_settings(Config()).items():
            if name not in SECTIONS:
                self.composed.setdefault(name, defaults)
                continue
            given = unresolved(self.composed[name])
            if "_target_" in given:
                defaults = {key: value for key, value in defaults.items() if key == "target_key"}
            elif name in ("optim", *OWN_KEYS):
                defaults = option(name, given.get("kind", defaults["kind"]))
                defaults = defaults | ({} if given.get("warmup_ratio") is None else {"warmup_steps": 0})
            elif name == "data" and given.get("train") is not None:
                given["kind"] = "custom"
            self.composed[name] = _over(defaults, given)

    def _clear_other_length(self, key: str, value: Any, given: set[str]) -> None:
        """A 0 beside the other key is no choice: a run's record has one, as transformers' arguments do."""
        section, _, other = _OTHER_LENGTH[key].partition(".")
        if "_target_" not in list(self.composed[section]) and (value or _OTHER_LENGTH[key] not in given):
            self.composed[section].pop(other, None)

    def _switch(self, section: str, new: dict[str, Any], is_option: bool) -> None:
        """Keeps those of the section's keys that its new kind also has."""
        old, mark, kind = unresolved(self.composed[section]), _CUSTOM.get(section, ""), new.get("kind")
        was_custom, is_custom, names_kind = old.get(mark) is not None, new.get(mark) is not None, is_kind(section, kind)
        if is_custom and names_kind:
            raise SettingError(f"{section}.kind", f"found {kind}, but {section}.{mark} is set too. Keep one.")
        is_argument = (was_custom or is_custom) and (mark == "_target_" or kind == "custom")
        if "kind" in new and not names_kind and not is_argument:
            raise no_option(section, kind, bundled.groups()[section])
        if not (names_kind or (is_option and was_custom) or (is_custom and not was_custom)):
            return
        self.chosen.add(section)
        kept: Iterable[str] = old
        if section == "optim":
            kept = OPTIMIZERS[str(kind)][1] if names_kind else ("lr", "weight_decay")
        elif section in OWN_KEYS:
            kept = option(section, kind) if names_kind else ()
        elif section == "model" and (was_custom or is_custom):
            kept = OF_ANY_MODEL
        elif was_custom or is_custom:
            kept = old.keys() - ({"train", "eval", "collate"} if was_custom else _OF_FILES)
        if section == "data" and (names_kind or is_custom):
            kept = [key for key in kept if reads("custom" if is_custom else str(kind), key)]
        self.composed[section] = {key: value for key, value in old.items() if key in kept}

    def _set(self, key: str, value: Any) -> None:
        try:
            merges = isinstance(value, dict)
            if merges and isinstance(
                OmegaConf.select(self.composed, key, throw_on_resolution_failure=False), ListConfig
            ):
                merges = False  # log.metrics may be either
            if merges and "model_type" in value:  # one architecture's sizes mean nothing to another
                before = OmegaConf.select(self.composed, f"{key}.model_type", throw_on_resolution_failure=False)
                merges = before in (None, value["model_type"])
            OmegaConf.update(self.composed, key, value, merge=merges)
            for path, _ in (leaf for leaf in leaves(value, (key,)) if leaf[1] == "???"):  # which a merge skips
                OmegaConf.update(self.composed, ".".join(path), "???")
        except (OmegaConfBaseException, LookupError, TypeError, ValueError) as error:
            raise SettingError(getattr(error, "full_key", "") or key, str(error).splitlines()[0]) from None

    def _require_argument(self, key: str, keys: list[str]) -> None:
        """Without `+`, an argument of a `_target_` must be there already. The schema checks every other key."""
        prefix, *path = key.split(".")
        node, in_arguments = unresolved(self.composed[prefix]), False
        for name in path:
            if not isinstance(node, dict) or f"{prefix}.{name}" in _NEED_NO_PLUS:
                return
            in_arguments |= "_target_" in node or f"{prefix}._target_" in keys
            prefix += f".{name}"
            if in_arguments and name not in [*node, "_target_", "_partial_"]:
                if prefix.startswith("lr_schedule.") and prefix in all_keys():
                    problem = "beside lr_schedule._target_ it would be an argument of the scheduler."
                    raise SettingError(key, f"{problem} If that takes it, write +{key}=...")
                raise unknown_key(prefix, node or ["_target_"], f" To add it, write +{key}=...")
            node = node.get(name, {})


def _over(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    nested = {key for key, value in given.items() if isinstance(value, dict) and isinstance(defaults.get(key), dict)}
    return defaults | given | {key: _over(defaults[key], given[key]) for key in nested}
