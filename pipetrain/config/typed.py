"""Between the settings as a user writes them and the typed schema."""

import dataclasses
import math
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pipetrain.config.schema import Config, LoraConfig
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.redaction import conceal

_COMMON = ("lr", "weight_decay", "maximize", "foreach", "fused", "differentiable")
# Spelled out because asking torch would mean importing it.
OPTIMIZERS = {
    "adamw": ("torch.optim.AdamW", (*_COMMON, "betas", "eps", "amsgrad", "capturable")),
    "sgd": ("torch.optim.SGD", (*_COMMON, "momentum", "dampening", "nesterov")),
}
_OPTIMIZER_TYPES = dict.fromkeys(("lr", "weight_decay", "eps", "momentum", "dampening"), float) | {"betas": list[float]}
_NO_KEYS = ("target", "from_environment")
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


class SettingError(RefusedError):
    """A refusal of one key, to which loading adds where the key was set."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


class _Mismatch(Exception):
    pass


def fields(schema: Any) -> dict[str, Any]:
    """The keys that a user may write in a section, with their types."""
    return {field.name: field.type for field in dataclasses.fields(schema) if field.name not in _NO_KEYS}


def all_keys(schema: Any = Config, prefix: str = "") -> list[str]:
    keys = ["optim.lr", "optim.weight_decay", "optim._target_", "model._target_", "loss._target_"] if not prefix else []
    for name, annotation in fields(schema).items():
        keys += all_keys(annotation, f"{prefix}{name}.") if dataclasses.is_dataclass(annotation) else [prefix + name]
    return keys


def leaves(value: Any, key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*key, str(name)))
    else:
        yield key, value


def unknown_key(key: str, siblings: Any, advice: str = "") -> SettingError:
    prefix, _, name = key.rpartition(".")
    # A right name in the wrong section is a likelier slip than a misspelling.
    moved = [known for known in all_keys() if known.rpartition(".")[2] == name and known != key]
    nearest = suggest(name, map(str, siblings)).replace(" '", f" '{prefix}." if prefix else " '", 1)
    return SettingError(key, f"there is no such key.{suggest(key, moved) or nearest}{advice}")


def to_config(settings: dict[str, Any]) -> Config:
    """Checks every key and type. A `_target_` and its arguments, written beside other keys, move to `target`."""
    settings = dict(settings)
    targets = {}
    for section in ("model", "loss"):
        values = settings.get(section, {})
        if "_target_" in values:
            own = {key: value for key, value in values.items() if _is_own_key(section, key, value)}
            targets[section] = {key: value for key, value in values.items() if key not in own}
            settings[section] = own | ({"kind": "custom"} if section == "model" else {})
    optim = dict(settings.pop("optim"))
    config: Config = _convert("", settings, Config)
    config.model.target, config.loss.target = targets.get("model"), targets.get("loss")
    if "_target_" in optim:
        config.optim.kind = "custom"
        if optim.get("kind") == "custom":
            del optim["kind"]
    else:
        config.optim.kind = optim.pop("kind")
        target, arguments = OPTIMIZERS[config.optim.kind]
        for key, value in optim.items():
            if key not in arguments:
                raise unknown_key(f"optim.{key}", arguments, f" {target} takes {', '.join(arguments)}.")
            optim[key] = _checked(f"optim.{key}", value, _OPTIMIZER_TYPES.get(key, bool | None))
        optim = {"_target_": target, **optim}
    config.optim.target = optim
    return config


def to_settings(config: Config) -> dict[str, Any]:
    """The inverse of `to_config`: a recipe that gives this config."""
    settings = dataclasses.asdict(config)
    del settings["from_environment"]
    model, loss, optim = (settings[section].pop("target") for section in ("model", "loss", "optim"))
    if model:
        settings["model"] = {"lora": settings["model"]["lora"], **model}
    settings["loss"].update(loss or {})
    if config.optim.kind != "custom":
        optim = {"kind": config.optim.kind} | {key: value for key, value in optim.items() if key != "_target_"}
    settings["optim"] = optim
    return settings


def _is_own_key(section: str, key: str, value: Any) -> bool:
    """Beside a `_target_` every key is its argument, even `name` or `config`, except these."""
    if section == "loss":
        return key == "target_key"
    is_lora = key == "lora" and isinstance(value, dict) and (not value or value.keys() & fields(LoraConfig).keys())
    return bool(is_lora) or (key, value) == ("kind", "custom")


def _checked(key: str, value: Any, annotation: Any) -> Any:
    try:
        return _convert(key, value, annotation)
    except _Mismatch:
        choices = [choice for choice in _choices(annotation) if isinstance(choice, str)]
        nearest = suggest(value, choices) if isinstance(value, str) and len(choices) > 1 else ""
        found = "null" if value is None else conceal(repr(value))[:100]
        raise SettingError(key, f"found {found}, but it must be {_describe(annotation)}.{nearest}") from None


def _convert(key: str, value: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return value
    if origin in (Union, UnionType):
        for member in arguments:
            try:
                return _convert(key, value, member)
            except _Mismatch:
                continue
    elif origin is Literal:
        if any(type(value) is type(choice) and value == choice for choice in arguments):
            return value
    elif origin is list and isinstance(value, list):
        return [_checked(f"{key}.{index}", item, arguments[0]) for index, item in enumerate(value)]
    elif origin is dict and isinstance(value, dict):
        return {str(name): _checked(f"{key}.{name}", item, arguments[1]) for name, item in value.items()}
    elif isinstance(annotation, type) and dataclasses.is_dataclass(annotation) and isinstance(value, dict):
        known, prefix = fields(annotation), f"{key}." if key else ""
        for name in value:
            if name not in known:
                raise unknown_key(f"{prefix}{name}", known)
        return annotation(**{name: _checked(prefix + name, item, known[name]) for name, item in value.items()})
    elif annotation in _NAMES:
        return _scalar(value, annotation)
    raise _Mismatch


def _scalar(value: Any, wanted: type) -> Any:
    if wanted in (int, float):
        try:
            # Numbers arrive as text from environment variables and quoted YAML.
            number = (int(value) if value.strip().isdigit() else float(value)) if isinstance(value, str) else value
            if type(number) in (int, float) and math.isfinite(number) and (wanted is float or number == int(number)):
                return wanted(number)
        except (ValueError, OverflowError):
            pass
    elif isinstance(value, wanted):
        return value
    elif wanted is str and type(value) is int:  # a module of a Sequential, or a column, named by its number
        return str(value)
    raise _Mismatch


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]


def _describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return ("one of " if len(arguments) > 1 else "") + ", ".join(map(str, arguments))
    return "a list, written [a,b]" if origin is list else _NAMES.get(annotation, "a mapping of keys to values")
