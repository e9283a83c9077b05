"""Reading a DeepSpeed JSON config, and knowing which of its keys were never used."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hjson

from pipetrain.config.files import NO_BREAK, read_config_text
from pipetrain.config.typed import SettingError, validated_as
from pipetrain.utils.errors import RefusedError

AUTO = "auto"  # left to the caller, as in Hugging Face's configs: here the recipe, or pipetrain's default


class DeepSpeedFile:
    """Keys are taken out of it as they are used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = _read_json(path)
        self._asked: set[str] = set()

    def refusal(self, key: str, problem: str) -> RefusedError:
        return RefusedError(f"{self.path}: {key}: {problem}")

    def section(self, key: str) -> dict[str, Any]:
        node = self.values
        self._asked.add(key)
        for name in filter(None, key.split(".")):
            node = node.get(name) or {}
            if not isinstance(node, dict):
                raise self.refusal(key, f"found {node!r}, but it must be a JSON object.")
        return node

    def is_auto(self, key: str) -> bool:
        parent, _, name = key.rpartition(".")
        return self.section(parent).get(name) == AUTO

    def take(self, key: str, wanted: type, default: Any = None) -> Any:
        """`default` when the key is absent, and None when it is "auto"."""
        parent, _, name = key.rpartition(".")
        self._asked.add(key)
        value = self.section(parent).pop(name, None)
        if value is None or value == AUTO:
            return default if value is None else None
        try:
            return validated_as((key,), value, wanted)
        except SettingError as error:
            raise RefusedError(f"{self.path}: {error}") from None

    def leftovers(self, parent: str = "") -> Iterator[str]:
        """The keys that were not taken. One that is nearly a key in use is refused, as its setting would be lost."""
        used = {key.rpartition(".")[2] for key in self._asked if key.rpartition(".")[0] == parent}
        for name, value in self.section(parent).items():
            key = f"{parent}.{name}" if parent else name
            if name not in used and (near := difflib.get_close_matches(name.strip().lower(), used, cutoff=0.9)):
                raise self.refusal(key, f"DeepSpeed has no such key. Did you mean {near[0]!r}?")
            if isinstance(value, dict) and name and "." not in name and key.count(".") < 2:
                yield from self.leftovers(key)
            elif value is not None:
                yield key


def _read_json(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise RefusedError(f"{path}: {key} is given twice. Keep one.")
            if "\xa0" in key:
                raise RefusedError(f"{path}: the key {key!r} holds {NO_BREAK}.")
            values[key] = value
        return values

    text = read_config_text(path)
    try:
        values = hjson.loads(text, object_pairs_hook=unique)  # as DeepSpeed reads it
    except hjson.HjsonDecodeError as error:
        raise RefusedError(f"{path}, line {error.lineno}: not valid JSON or Hjson: {error.msg}.") from None
    except (RecursionError, OverflowError, ValueError):
        raise RefusedError(f"{path} is nested too deeply, or holds too long a number.") from None
    if not isinstance(values, dict) or not text.strip():
        raise RefusedError(f"{path} holds no JSON object, which a DeepSpeed config must be.")
    return values
