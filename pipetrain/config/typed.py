"""Between the settings as a user writes them and the typed schema."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pipetrain.config import lora_options
from pipetrain.config.other_trainers import advice_for
from pipetrain.config.schema import Config, Fraction, LoraConfig, NonNegative
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.redaction import conceal

Key = tuple[str, ...]

_COMMON = ("lr", "weight_decay", "maximize", "foreach", "fused", "differentiable")
# Spelled out because asking torch would mean importing it.
OPTIMIZERS = {
    "adamw": ("torch.optim.AdamW", (*_COMMON, "betas", "eps", "amsgrad", "capturable")),
    "sgd": ("torch.optim.SGD", (*_COMMON, "momentum", "dampening", "nesterov")),
}
_OPTIMIZER_TYPES: dict[str, Any] = dict.fromkeys(("lr", "weight_decay", "eps", "momentum"), NonNegative)
_OPTIMIZER_TYPES |= {"dampening": float, "betas": list[Fraction]}
OF_ANY_MODEL = ("lora", "quantize")  # the keys under `model` that a user's builder does not get
_NO_KEYS = ("target", "options", "from_environment")
_WITH_TARGET = ("model", "loss", "objective", "lr_schedule")
_WANTED = {  # by the start of pydantic's error type
    "int": "a whole number",
    "float|finite": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list, written [a,b]",
    "dict|dataclass": "a mapping of keys to values",
    "literal": "{expected}",
    "greater_than_equal": "at least {ge:g}",
    "greater_than": "above {gt:g}",
    "less_than_equal": "at most the limit of {le:.0f}",
    "less_than": "below {lt:g}",
}
# pydantic rightly reads the text "7" as a number, but it also makes these conversions, which hide a slip.
_LOSSY = {(bool, int), (bool, float), (float, str)}


class SettingError(RefusedError):
    """A refusal of one key, to which loading adds where the key was set."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


def fields(schema: Any) -> dict[str, Any]:
    """The keys that a user may write in a section, with their types."""
    return {field.name: field.type for field in dataclasses.fields(schema) if field.name not in _NO_KEYS}


SECTIONS = [name for name, schema in fields(Config).items() if dataclasses.is_dataclass(schema)]


def all_keys(schema: Any = Config, prefix: str = "") -> list[str]:
    targets = [f"{section}._target_" for section in ("optim", *_WITH_TARGET)]
    keys = [] if prefix else ["optim.lr", "optim.weight_decay", *targets]
    for name, annotation in fields(schema).items():
        keys += all_keys(annotation, f"{prefix}{name}.") if dataclasses.is_dataclass(annotation) else [prefix + name]
    return keys


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*key, str(name)))
    else:
        yield key, value


def dotted_keys(value: Any, key: Key = ()) -> set[str]:
    """Those of its leaves, and of the mappings around them."""
    paths = [".".join(path).split(".") for path in (key, *(path for path, _ in leaves(value, key)))]
    return {".".join(path[: length + 1]) for path in paths for length in range(len(path))}


def unknown_key(key: str, siblings: Iterable[Any] = (), otherwise: str = "", value: Any = None) -> SettingError:
    """`value` is what was given for it: in another trainer's section, the keys inside tell what was meant."""
    for path in [*(".".join(path) for path, _ in leaves(value, (key,))), key]:
        if advice := advice_for(path):
            return SettingError(path, f"pipetrain has no such key. {advice}")
    prefix, dot, name = key.rpartition(".")
    names = list(map(str, siblings)) or _names_under(prefix + dot)
    # A right name in the wrong section is a likelier slip than a misspelling.
    moved = [known for known in all_keys() if known.rpartition(".")[2] == name and known != key]
    near = [prefix + dot + each for each in difflib.get_close_matches(name.lower(), names, cutoff=0.75)]
    hint = suggest(key, moved or near) or f" The keys here are {', '.join(names)}."
    return SettingError(key, f"there is no such key.{hint}{otherwise}")


def to_config(settings: dict[str, Any]) -> Config:
    """Checks every key and type. A `_target_` and its arguments, written beside other keys, move to `target`."""
    settings = dict(settings)
    targets = {}
    for section in _WITH_TARGET:
        values = settings.get(section, {})
        if "_target_" in values:
            own = {key: value for key, value in values.items() if _is_own_key(section, key, value)}
            targets[section] = {key: value for key, value in values.items() if key not in own}
            settings[section] = own | ({} if section == "loss" else {"kind": "custom"})
        elif "target" in values:
            raise unknown_key(f"{section}.target")
    optim, options = dict(settings.pop("optim")), {}
    if isinstance(lora := settings.get("model", {}).get("lora"), dict):
        options = {key: value for key, value in lora.items() if key not in fields(LoraConfig)}
        settings["model"] = settings["model"] | {"lora": {key: lora[key] for key in lora.keys() - options.keys()}}
    if isinstance(glob := settings.get("train", {}).get("freeze"), str):  # as a group's `match` may be one
        settings["train"] = settings["train"] | {"freeze": [glob]}
    config: Config = validated_as((), _respelled(settings, Config), Config)
    for section in _WITH_TARGET:
        getattr(config, section).target = targets.get(section)
    config.model.lora.options = {key: _lora_option(key, at) for key, at in options.items() if at is not None}
    config.optim.kind = "custom" if "_target_" in optim else optim.pop("kind")
    if config.optim.kind != "custom":
        optim = {"_target_": OPTIMIZERS[config.optim.kind][0], **_arguments(config.optim.kind, ("optim",), optim)}
    config.optim.target = optim
    config.train.groups = [_group(config, index, group) for index, group in enumerate(config.train.groups)]
    return config


def to_settings(config: Config) -> dict[str, Any]:
    """The inverse of `to_config`."""
    settings = dataclasses.asdict(config)
    del settings["from_environment"]
    model, loss, objective, schedule, optim = (settings[name].pop("target") for name in (*_WITH_TARGET, "optim"))
    settings["model"]["lora"] |= settings["model"]["lora"].pop("options")
    settings["objective"] = objective or settings["objective"]
    settings["lr_schedule"] = schedule or settings["lr_schedule"]
    if model:
        settings["model"] = {key: settings["model"][key] for key in OF_ANY_MODEL} | model
    settings["loss"].update(loss or {})
    if config.optim.kind != "custom":
        optim = {"kind": config.optim.kind} | {key: value for key, value in optim.items() if key != "_target_"}
    settings["optim"] = optim
    return settings


def _arguments(kind: str, start: Key, values: dict[str, Any]) -> dict[str, Any]:
    target, known = OPTIMIZERS[kind]
    for key in (key for key in values if key not in known):
        if start == ("optim",):
            raise unknown_key(f"optim.{key}", known, f" {target} takes no {key}.")
        raise SettingError(".".join((*start, key)), f"{target} takes no {key}.{suggest(key, known)}")
    return {key: validated_as((*start, key), at, _OPTIMIZER_TYPES.get(key, bool | None)) for key, at in values.items()}


def _group(config: Config, index: int, group: dict[str, Any]) -> dict[str, Any]:
    """The ranks check the other keys of an `optim._target_`."""
    start, values = ("train", "groups", str(index)), dict(group)
    if (match := values.pop("match", None)) in (None, "", []):
        raise SettingError(".".join((*start, "match")), "it is missing. Write a group as {match: 'head.*', lr: 0.01}.")
    if config.optim.kind != "custom":
        values = _arguments(config.optim.kind, start, values)
    elif "lr" in values:
        values["lr"] = validated_as((*start, "lr"), values["lr"], NonNegative)
    return {"match": validated_as((*start, "match"), match, str | list[str]), **values}


def _lora_option(name: str, value: Any) -> Any:
    key = f"model.lora.{name}"
    if reason := lora_options.UNSUPPORTED.get(name):
        raise SettingError(key, f"this key of peft's cannot be set, because {reason}.")
    if name not in lora_options.OPTIONS:
        raise unknown_key(key, [*fields(LoraConfig), *lora_options.OPTIONS])
    typed = validated_as(("model", "lora", name), value, lora_options.OPTIONS[name])
    if name == "init_lora_weights" and typed not in lora_options.STARTS:
        starts = ", ".join(str(each).lower() for each in lora_options.STARTS)
        advice = "pipetrain has no start that changes the base's weights or needs data."
        raise SettingError(key, f"found {typed!r}, but it must be one of {starts}. {advice}")
    return [typed] if name == "modules_to_save" and isinstance(typed, str) else typed


def _respelled(value: Any, annotation: Any) -> Any:
    """A choice may be in any letter case. A `kind` may not, as it names a file of Hydra's."""
    if dataclasses.is_dataclass(annotation) and isinstance(value, dict):
        types = fields(annotation) | {"kind": None}
        return {key: _respelled(item, types.get(key)) for key, item in value.items()}
    literals = [member for member in (annotation, *get_args(annotation)) if get_origin(member) is Literal]
    choices = {choice.lower(): choice for each in literals for choice in get_args(each) if isinstance(choice, str)}
    return choices.get(value.lower(), value) if isinstance(value, str) else value


def _names_under(prefix: str) -> list[str]:
    return list(dict.fromkeys(key[len(prefix) :].partition(".")[0] for key in all_keys() if key.startswith(prefix)))


def _is_own_key(section: str, key: str, value: Any) -> bool:
    """Beside a `_target_` every key is its argument, even `name` or `config`, except these."""
    if section != "model":
        return (section, key) == ("loss", "target_key")
    if key == "quantize":  # a builder may have a switch of that name
        return value is None or isinstance(value, str)
    if key != "lora" or not isinstance(value, dict):
        return False
    return value.keys() <= lora_options.OPTIONS.keys() or bool(value.keys() & fields(LoraConfig).keys())


@cache
def _adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter  # ranks import this module, and validate nothing

    # A module of a Sequential, or a column, is named by its number. A bare dataclass would take no `config`.
    options: Any = {"extra": "forbid", "allow_inf_nan": False, "coerce_numbers_to_str": True}
    return TypeAdapter(tuple[annotation], config=options)


def validated_as(start: Key, value: Any, annotation: Any) -> Any:
    from pydantic import ValidationError

    try:
        (typed,) = _adapter(annotation).validate_python([value])
        converted = dict(leaves(dataclasses.asdict(typed) if annotation is Config else typed, start))
        for key, given in leaves(value, start):
            if (type(given), type(converted.get(key))) in _LOSSY:
                wanted = _wanted(type(converted[key]).__name__)
                raise SettingError(".".join(key), f"found {given}, but it must be {wanted}.")
    except ValidationError as error:
        raise _plain_error(start, value, error.errors()) from None
    return typed


def _wanted(kind: str) -> str:
    return next((text for start, text in _WANTED.items() if re.match(start, kind)), "of another form")


def _plain_error(start: Key, value: Any, errors: list[Any]) -> SettingError:
    """A union has an error for each of its members. The one that got deepest into the value tells most."""
    by_key: dict[Key, list[Any]] = {}
    for error in errors:
        key, node = start, value
        for part in error["loc"][1:]:  # the keys, and among them the names of a union's members
            if isinstance(node, dict | list) and part in (node if isinstance(node, dict) else range(len(node))):
                key, node = (*key, str(part)), node[part]
        by_key.setdefault(key, []).append(error)
    key = max(by_key, key=len)
    first = by_key[key][0]
    found = first["input"]
    if first["type"] == "missing":
        return SettingError(".".join((*key, first["loc"][-1])), "it is missing.")
    if first["type"] == "unexpected_keyword_argument":
        if key[:2] == ("data", "sources") and key[-1] in ("split", "subset"):
            return SettingError(".".join(key), "write it in the path, as in hf://datasets/OWNER/NAME:SUBSET/SPLIT.")
        return unknown_key(".".join(key), value=found)
    wanted = " or ".join(_wanted(error["type"]).format(**error.get("ctx", {})) for error in by_key[key])
    choices = re.findall(r"'(\w+)'", wanted)
    nearest = suggest(found, choices) if isinstance(found, str) and len(choices) > 1 else ""
    shown = "null" if found is None else conceal(repr(found))[:100]
    return SettingError(".".join(key), f"found {shown}, but it must be {wanted}.{nearest}")
