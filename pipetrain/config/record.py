"""The settings as a checkpoint or a run folder records them, and how two such records differ.

A value from the environment is recorded as its reference and a short digest, by which a change is noticed. The digest
leaves credentials out: it would confirm a guess at one, and a new token is no new setting.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any, get_args

from pipetrain.config.references import rewritten
from pipetrain.config.schema import Config, FromEnvironment
from pipetrain.config.typed import SECTIONS, Key, fields, leaves
from pipetrain.utils.redaction import VARIABLE, conceal, is_credential, is_distinctive

# Those that decide what is learnt. `log` stays out of checkpoints because a logger's arguments may hold secrets.
RECORDED_GROUPS = ("model", "loss", "objective", "data", "optim", "lr_schedule", "train", "amp")
NOT_SHOWN = "(not shown)"
_DIGESTED = re.compile(r"(?P<reference>.*\$\{.*) \((?P<credential>credential, )?digest (?P<digest>\w{8})\)", re.DOTALL)
_SHADOWED = ".target."  # in the key of a `_target_`'s argument that has the name of one of the group's own keys


def settings_of(config: Config) -> dict[str, Any]:
    """The recorded settings, under the dotted keys that the user writes."""
    settings: dict[str, Any] = {}
    for group in RECORDED_GROUPS:
        values = dataclasses.asdict(getattr(config, group))
        if group == "model":
            values["lora"] |= values["lora"].pop("options") | {"dropout": values["lora"]["dropout"] or 0.0}
        if group == "train":
            del values["callbacks"]  # as with `log`
        arguments = digested({group: values.pop("target", None)}, config.from_environment)
        own = digested({group: values}, config.from_environment)
        settings |= own
        for key, value in arguments.items():
            settings[key.replace(".", _SHADOWED, 1) if key in own and key != f"{group}.kind" else key] = value
    return json.loads(json.dumps(settings, default=str))


def with_defaults(recorded: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A record leaves out null, and those of `settings` that are newer than it. What cannot be null had its default."""
    defaults, sections = {}, vars(Config())
    for section, _, name in (key.partition(".") for key in settings.keys() - recorded.keys()):
        annotation = fields(type(sections[section])).get(name) if section in SECTIONS else None
        if annotation and NoneType not in get_args(annotation):
            defaults[f"{section}.{name}"] = getattr(sections[section], name)
    return defaults | dict(recorded)


def digested(settings: dict[str, Any], source: FromEnvironment) -> dict[str, Any]:
    """Settings in a recipe's layout, under dotted keys, with a reference and a digest for each from the environment."""

    def digest(key: Key, reference: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: digest((*key, str(name)), reference, item) for name, item in value.items()}
        rest, credential = value, ""
        for name in VARIABLE.findall(reference):
            variable = source.variables.get(name)
            part = variable if variable and variable in str(value) else str(value)  # the latter after oc.decode
            if is_credential(name, part) or is_credential(key[-1], part):
                rest, credential = str(rest).replace(part, ""), "credential, "
        return f"{reference} ({credential}digest {_digest(rest)})"

    return dotted(rewritten(settings, (), source, digest, lambda value: value))


def dotted(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """A list stays one value, and null is left out."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= dotted(value, f"{prefix}{name}.")
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat


def changed_settings(before: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    return [
        f"{key.replace(_SHADOWED, '.')} was {_show(earlier)}, is {_show(value)}"
        for key, earlier, value in differences(before, settings)
        if key in before or not key.startswith(tuple(group + _SHADOWED for group in RECORDED_GROUPS))  # not in format 1
    ]


def differences(before: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each changed key with both values, which are fit to be shown."""
    for key in sorted({*before, *settings}):
        earlier, value = before.get(key), settings.get(key)
        if not _same(earlier, value):
            yield key, NOT_SHOWN if _may_be_secret(key, earlier, value) else earlier, value


def has_reference(value: Any) -> bool:
    return any(_parsed(item) for _, item in leaves(value))


def in_clear(before: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """The texts of an earlier record that now come from the environment, each with its reference."""
    earlier = {key: text for key, text in leaves(dict(before)) if isinstance(text, str) and not _parsed(text)}
    return {
        earlier[key]: now["reference"]
        for key, value in leaves(dict(settings))
        if key in earlier
        and (now := _parsed(value))
        and (now["credential"] or (_same(earlier[key], value) and is_distinctive(key[-1], earlier[key])))
    }


def _parsed(value: Any) -> re.Match[str] | None:
    return _DIGESTED.fullmatch(value) if isinstance(value, str) else None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]


def _same(one: Any, other: Any) -> bool:
    """Either may be in clear where the other is a reference: format 1 recorded every value so."""
    first, second = _parsed(one), _parsed(other)
    if first and second:
        return first["digest"] == second["digest"]
    if recorded := first or second:
        value = other if first else one
        if not recorded["credential"]:
            return recorded["digest"] == _digest(value)
        around = re.split(r"\$\{(?:[^{}]|\{[^{}]*\})*\}", recorded["reference"])
        return re.fullmatch(".*".join(map(re.escape, around)), str(value), re.DOTALL) is not None
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[name], other[name]) for name in one)
    return bool(one == other or repr(one) == repr(other))  # the latter for NaN


def _may_be_secret(key: str, earlier: Any, value: Any) -> bool:
    """A record in clear does not tell which of its values came from the environment."""
    if earlier is None or has_reference(earlier):
        return False
    suspect = is_distinctive if value is None else is_credential
    texts = ((path[-1], text) for path, text in leaves(earlier, tuple(key.split("."))) if isinstance(text, str))
    return has_reference(value) or any(suspect(name, text) for name, text in texts)


def _show(value: Any) -> str:
    text = value if value == NOT_SHOWN else conceal(json.dumps(value, ensure_ascii=False))
    return text if len(text) <= 80 else text[:77] + "..."
