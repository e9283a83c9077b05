"""Which settings came from the environment, and writing them back as the references that they were."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config.schema import FromEnvironment
from pipetrain.config.typed import Key, leaves
from pipetrain.utils.redaction import any_of, hidden_values, is_distinctive, spellings, variables_in

KEY_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]]+)\s*\}")


def referred_key(key: Key, dots: str, name: str) -> Key:
    """Where a match of `KEY_REFERENCE` in the text at `key` points."""
    return (*(key[: -len(dots)] if dots else ()), *re.findall(r"\w+", name))


def find(written: dict[str, Any], loaded: dict[str, Any]) -> FromEnvironment:
    """From the settings as the user wrote them, and the same after loading."""
    if "oc.env" not in str(written):
        return FromEnvironment()
    references = {}
    for start, text in leaves(written):
        for key, alone in leaves(_standing_alone(text, start, written), start):
            if isinstance(alone, str) and "oc.env" in alone:
                with contextlib.suppress(LookupError):  # a key that the chosen option does not have
                    usable = key != start or _resolves(alone)
                    references[key] = (alone if usable else text, value_at(loaded, key))
    return FromEnvironment(variables_in([written, [text for text, _ in references.values()]]), references)


def hidden(source: FromEnvironment) -> dict[str, str]:
    """What `concealing` is to hide. A key's name can tell a credential where the variable's does not."""
    texts: dict[str, str] = {}
    for start, (text, value) in source.references.items():
        if text.startswith("${") and text.endswith("}"):
            for key, item in leaves(value, start):
                texts |= spellings(key[-1], item, text) if isinstance(item, str) else {}
    return texts | hidden_values(source.variables)


def as_written(settings: Any, source: FromEnvironment) -> Any:
    """Settings in a recipe's layout, as text that resolves to them and holds nothing from the environment."""
    return rewritten(settings, (), source, lambda key, text, value: text, escaped)


def rewritten(
    value: Any, key: Key, source: FromEnvironment, referred: Callable[[Key, str, Any], Any], other: Callable[[Any], Any]
) -> Any:
    """Replaces each value from the environment by `referred(key, reference, value)`, and the rest by `other(value)`.

    A program may have changed the config since it was loaded: replaced such a value, or copied it to another key.
    """
    if key in source.references and source.references[key][1] == value:
        return referred(key, source.references[key][0], value)
    if isinstance(value, dict):
        return {name: rewritten(item, (*key, str(name)), source, referred, other) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [rewritten(item, (*key, str(index)), source, referred, other) for index, item in enumerate(value)]
    if isinstance(value, str) and key[-1] != "kind":  # which picks an option before anything is resolved
        text = escaped(value, source.variables)
        if text != escaped(value):
            return referred(key, text, value)
    return other(value)


def escaped(value: Any, variables: Mapping[str, str] | None = None) -> Any:
    """Text that resolves to `value`, with a reference wherever that holds one of the variables."""
    if not isinstance(value, str):
        return value
    known = {text: f"${{oc.env:{name}}}" for name, text in (variables or {}).items() if is_distinctive(name, text)}
    pattern = rf"(\\*)({any_of(known)}|\$\{{)"
    return re.sub(pattern, lambda match: match[1] * 2 + known.get(match[2], "\\${"), value)


def _standing_alone(value: Any, key: Key, written: dict[str, Any]) -> Any:
    """With each reference to another key replaced by what that key says, as it may be changed later."""
    if isinstance(value, dict):
        return {name: _standing_alone(item, (*key, str(name)), written) for name, item in value.items()}
    if isinstance(value, list):
        return [_standing_alone(item, (*key, str(at)), written) for at, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def fill(match: re.Match[str]) -> Any:
        target = referred_key(key, *match.groups())
        with contextlib.suppress(LookupError):
            return _standing_alone(value_at(written, target), target, written)
        for length in range(len(target) - 1, 0, -1):  # it may lie inside a mapping that is itself a reference
            with contextlib.suppress(LookupError):
                if isinstance(outer := value_at(written, target[:length]), str):
                    return value_at(_standing_alone(outer, target[:length], written), target[length:])
        return match[0]

    whole = KEY_REFERENCE.fullmatch(value)
    return fill(whole) if whole else KEY_REFERENCE.sub(lambda match: str(fill(match)), value)


def _resolves(text: str) -> bool:
    try:
        OmegaConf.to_container(OmegaConf.create([text]), resolve=True)
    except OmegaConfBaseException:
        return False
    return True


def value_at(value: Any, key: Key) -> Any:
    for name in key:
        if not isinstance(value, dict | list):
            raise KeyError(name)
        value = {str(at): item for at, item in (value.items() if isinstance(value, dict) else enumerate(value))}[name]
    return value
