"""Laying one source of settings over another: groups, their switching, and `+` and `~`."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pipetrain.config.files import parse_yaml, read_text
from pipetrain.config.overrides import Override
from pipetrain.config.schema import Config
from pipetrain.config.typed import OPTIMIZERS, SettingError, fields, unknown_key
from pipetrain.utils import bundled
from pipetrain.utils.errors import suggest

SECTIONS = {name: schema for name, schema in fields(Config).items() if dataclasses.is_dataclass(schema)}
# An option of these groups is a kind of thing, with its own defaults. The other groups hold presets, which set keys.
_KINDS = ("amp", "model", "data", "optim", "lr_schedule")
_CUSTOM_MARK = {"model": "_target_", "optim": "_target_", "data": "train"}
_OTHER_LENGTH = {"steps": "epochs", "epochs": "steps"}
COMMAND_LINE = "command line"


@cache
def _read_conf(name: str) -> dict[str, Any]:
    path = bundled.CONF / f"{name}.yaml"
    return parse_yaml(read_text(path), str(path))[0]


def primary() -> dict[str, Any]:
    return copy.deepcopy(_read_conf("config"))


def _defaults() -> dict[str, str]:
    entries = [entry for entry in _read_conf("config")["defaults"] if isinstance(entry, dict)]
    return {group: name for entry in entries for group, name in entry.items()}


def option(group: str, name: Any) -> dict[str, Any]:
    groups = bundled.groups()
    if group not in groups:
        keys = ", ".join(f"{group}.{key}" for key in fields(SECTIONS[group]))
        raise SettingError(group, f"found {name!r}, but it is not a config group. It is a mapping of {keys}.")
    if group == "cuda_graph" and name in (True, False, "on", "off"):
        name = "enabled" if name in (True, "on") else "disabled"
    if name not in groups[group]:
        nearest = f" Did you mean 'model.name={name}'?" if group == "model" else suggest(str(name), groups[group])
        raise SettingError(group, f"there is no option {name!r}.{nearest} The options are {', '.join(groups[group])}.")
    return copy.deepcopy(_read_conf(f"{group}/{name}"))


class Layers:
    """The settings given so far, each with where it came from."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {section: {} for section in SECTIONS}
        self.origins: dict[str, str] = {}
        self.chosen: set[str] = set()  # the keys set, and the groups of kinds switched, since it was last cleared
        for group, name in _defaults().items():
            self.switch(group, name)

    def merged(self) -> dict[str, Any]:
        """All the settings, over the defaults of the options chosen."""
        settings = copy.deepcopy(self.values)
        for group in _KINDS:
            if not self._is_custom(group):
                settings[group] = option(group, settings[group].get("kind", _defaults()[group])) | settings[group]
        if self._is_custom("data"):
            settings["data"]["kind"] = "custom"
        return settings

    def origin(self, key: str) -> str | None:
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key)

    def switch(self, group: str, name: Any) -> None:
        """Picks a group's option, keeping the earlier settings that it also has."""
        if name == "custom" and group in _CUSTOM_MARK:
            self._switch_to_custom(group)
            return
        chosen, values = option(group, name), self.values[group]
        if group not in _KINDS:
            values.update(chosen)
            self.chosen.update(f"{group}.{key}" for key in chosen)
            return
        self.chosen.add(group)
        if group == "optim":
            self._keep(group, OPTIMIZERS[name][1])
        elif group == "lr_schedule":
            self._keep(group, list(chosen))
        elif self._is_custom(group):
            self._keep(group, ["lora"] if group == "model" else values.keys() - {"train", "eval", "collate"})
        self.values[group]["kind"] = name

    def add_file(self, settings: dict[str, Any], locate: Callable[[str], str]) -> None:
        """Adds a recipe, or the like. `locate` tells where in the file a dotted key stands."""
        train = settings.get("train")
        if isinstance(train, dict) and all(train.get(key) is not None for key in _OTHER_LENGTH):
            self.origins["train.epochs"] = locate("train.epochs")
            raise SettingError("train.epochs", "train.steps is set too. Keep one of them.")
        self._add([(_split(str(key)), value) for key, value in settings.items()], locate, lambda index: None)

    def add_overrides(self, overrides: Sequence[Override]) -> None:
        changes = [override for override in overrides if override.prefix != "~"]
        assignments = [(_split(override.key), override.value()) for override in changes]

        def check(index: int) -> None:
            if not changes[index].prefix:
                self._require_known(assignments[index][0], assignments)

        self._add(assignments, lambda key: COMMAND_LINE, check)
        for override in overrides:
            if override.prefix == "~":
                self._delete(override.key)

    def _add(
        self, assignments: list[tuple[list[str], Any]], locate: Callable[[str], str], check: Callable[[int], None]
    ) -> None:
        # As in Hydra, groups are chosen before any value is set, wherever they stand.
        for path, value in assignments:
            self.origins[path[0]] = locate(".".join(path))
            if path[0] not in fields(Config):
                raise unknown_key(path[0], [*SECTIONS, "recipe"] if path[0] != "recipe" else ["defaults"])
            self._choose(path, value)
        for index, (path, value) in enumerate(assignments):
            if path[0] in SECTIONS and len(path) == 1 and not isinstance(value, dict):
                continue
            self._note_origins(".".join(path), value, locate)
            check(index)
            self._set(path, value)

    def _choose(self, path: list[str], value: Any) -> None:
        group = path[0]
        for name in reversed(path[1:]):
            value = {name: value}
        if group not in SECTIONS or value is None:
            return
        if not isinstance(value, dict):
            self.switch(group, value)
            return
        mark, names_option = _CUSTOM_MARK.get(group), value.get("kind") in bundled.groups().get(group, ())
        if mark and value.get(mark) is not None:
            if names_option:
                raise SettingError(f"{group}.kind", f"found {value['kind']}, but {group}.{mark} is set too. Keep one.")
            self._switch_to_custom(group)
        elif "kind" in value and (names_option or "_target_" not in self.values[group]):  # else it is an argument
            if group not in bundled.groups():
                raise unknown_key(f"{group}.kind", fields(SECTIONS[group]))
            self.switch(group, value["kind"])

    def _switch_to_custom(self, group: str) -> None:
        self.chosen.add(group)
        if not self._is_custom(group):
            kept = {"model": ["lora"], "optim": ["lr", "weight_decay"]}
            self._keep(group, kept.get(group, self.values[group].keys() - {"kind", "path", "columns"}))
            self.values[group][_CUSTOM_MARK[group]] = {} if group == "data" else None

    def _is_custom(self, group: str) -> bool:
        if group == "data":
            return self.values[group].get("train") is not None
        return group in _CUSTOM_MARK and "_target_" in self.values[group]

    def _keep(self, group: str, keys: Any) -> None:
        self.values[group] = {key: value for key, value in self.values[group].items() if key in keys}

    def _set(self, path: list[str], value: Any) -> None:
        if path[0] in SECTIONS and len(path) == 1:
            for name, item in value.items():
                self._set([path[0], str(name)], item)
            return
        if path[1:] == ["kind"] and (value == "custom" or "_target_" not in self.values[path[0]]):
            return  # it chose the option
        if path[1:2] == [_CUSTOM_MARK.get(path[0])] and value is not None and not self._is_custom(path[0]):
            raise SettingError(".".join(path), f"{path[0]}={self.values[path[0]]['kind']} is chosen too. Keep one.")
        if path[0] == "train" and path[1] in _OTHER_LENGTH and value is not None:
            self.values["train"].pop(_OTHER_LENGTH[path[1]], None)
        self.chosen.add(".".join(path))
        node: Any = self.values
        for depth, name in enumerate(path):
            slot = _slot(node, name, ".".join(path[:depth]))
            old = node[slot] if isinstance(node, list) else node.get(slot)
            if depth == len(path) - 1:
                node[slot] = _merge(old, value)
            elif not isinstance(old, dict | list):
                node[slot] = {}
            node = node[slot]

    def _require_known(self, path: list[str], assignments: list[tuple[list[str], Any]]) -> None:
        """Without `+`, an argument of a `_target_` must be there already. The schema checks every other key."""
        node = self.values
        in_arguments = False
        for depth, name in enumerate(path):
            if not isinstance(node, dict):
                return
            prefix = path[:depth]
            in_arguments = in_arguments or "_target_" in node or any(p == [*prefix, "_target_"] for p, _ in assignments)
            if name not in node:
                key = ".".join([*prefix, name])
                advice = f" To add it, write +{'.'.join(path)}=..."
                documented = key in ("model.lora", "loss.target_key", "optim.lr", "optim.weight_decay")
                if in_arguments and not documented and name not in ("_target_", "_partial_", "kind"):
                    raise unknown_key(key, node.keys() - {"_target_"}, advice)
                if documented:
                    return
            elif path[: depth + 1] == ["model", "lora"]:
                return
            node = node.get(name, {})

    def _delete(self, key: str) -> None:
        *parents, name = _split(key)
        node: Any = self.values
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
        if not parents and name in SECTIONS:
            self.values[name] = Layers().values[name]
        elif isinstance(node, dict) and name in node and name not in ("kind", "_target_"):
            del node[name]
        else:
            raise SettingError(f"~{key}", "only a key that the recipe sets, or a whole section, can be removed.")

    def _note_origins(self, key: str, value: Any, locate: Callable[[str], str]) -> None:
        self.origins[key] = locate(key)
        if isinstance(value, dict):
            for name, item in value.items():
                self._note_origins(f"{key}.{name}", item, locate)


def _split(key: str) -> list[str]:
    path = key.split(".")
    # A parameter glob has dots of its own.
    return key.split(".", 2) if path[:2] == ["mesh", "placements"] else path


def _slot(node: Any, name: str, parent: str) -> Any:
    if not isinstance(node, list):
        return name
    if not name.isdecimal() or int(name) >= len(node):
        raise SettingError(f"{parent}.{name}", f"{parent} is a list of {len(node)} items, numbered from 0.")
    return int(name)


def _merge(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return copy.deepcopy(new)
    # One architecture's sizes mean nothing to another.
    if "model_type" in old and new.get("model_type", old["model_type"]) != old["model_type"]:
        return copy.deepcopy(new)
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}
