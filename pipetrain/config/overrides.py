"""Command-line overrides: Hydra's grammar, and also the paths and globs that it wants quoted."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Quote, QuotedString, ValueType
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from pipetrain.config import limits
from pipetrain.config.files import parse_yaml
from pipetrain.utils.errors import RefusedError

_FORM = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[^=\s+~][^=\s]*)(?:=(?P<value>.*))?", re.DOTALL)
_SWEEP_CALL = re.compile(r"\s*(choice|range|interval|glob|tag|sort|shuffle|int|float|str|bool)\(")
_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")
_PATHS = (
    *(*_FOLDERS, "recipe", "model.name", "model.revision", "train.init_from", "checkpoint.resume", "deepspeed.config"),
    *("data.path", "data.eval_path", "data.subset", "data.split"),
)

parse = cache(OverridesParser.create().parse_override)  # Hydra's own grammar


@dataclass(frozen=True)
class Override:
    prefix: str  # "", "+", "++" or "~"
    key: str
    text: str | None

    @classmethod
    def parse(cls, argument: str) -> "Override":
        match = _FORM.fullmatch(argument)
        if not match or (match["value"] is None and match["prefix"] != "~"):
            hint = f" Did you mean 'recipe={argument}'?" if argument.endswith((".yaml", ".yml")) else ""
            raise RefusedError(f"'{argument}' is not an override. Write KEY=VALUE, such as train.steps=100.{hint}")
        return cls(match["prefix"], match["key"], match["value"])

    @classmethod
    def literal(cls, key: str, text: str) -> "Override":
        return cls("", key, _quote(text.replace("${", "\\${")))

    @classmethod
    def of(cls, prefix: str, key: str, value: Any) -> "Override":
        """Any `${...}` in the value stays a reference."""
        return cls(prefix, key, _in_grammar(value))

    @property
    def for_hydra(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    def __str__(self) -> str:
        """The override as Hydra's own parser accepts it."""
        return self.prefix + self.key + ("" if self.text is None else f"={self._quoted()}")

    def parsed(self) -> HydraOverride:
        return parse(f"key={self._quoted()}")

    def is_sweep(self) -> bool:
        return self.text is not None and _is_grammatical(self._quoted()) and self.parsed().is_sweep_override()

    def choices(self, options: Callable[[str], list[str]]) -> list[str]:
        """The overrides that a sweep makes of this one; for an interval, its two ends. `options` lists a group's."""
        if not self.is_sweep():
            return [str(self)]
        parsed = self.parsed()
        if parsed.value_type == ValueType.GLOB_CHOICE_SWEEP:
            texts: Iterable[Any] = cast(Glob, parsed.value()).filter(options(self.key))
        elif parsed.is_interval_sweep():
            interval = cast(IntervalSweep, parsed.value())
            texts = (interval.start, interval.end)
        else:
            texts = parsed.sweep_string_iterator()
        return [f"{self.prefix}{self.key}={text}" for text in islice(texts, limits.SWEEP_JOBS + 1)]

    def value(self) -> Any:
        text = self.text or ""
        if text.startswith(("[", "{")) and not _is_grammatical(text):
            return parse_yaml(text, f"{self.key}={text}")[0]
        parsed = self.parsed()
        if parsed.is_sweep_override():
            raise RefusedError(
                f"{self.key}={text} has several values. Add -m to sweep over them, "
                f"write a list as {self.key}=[a,b], or quote text as \"{self.key}='a,b'\"."
            )
        return parsed.value()

    def _quoted(self) -> str:
        text = self.text or ""
        # A folder called 007 or a,b keeps its name.
        if self.key in _PATHS and re.fullmatch(r"[\d._e-]+", text):
            return _quote(text)
        if self.key in _FOLDERS and "," in text and text[0] not in "'\"":
            return _quote(text)
        if _is_grammatical(text):
            return text
        if text.startswith(("[", "{")):
            return _in_grammar(parse_yaml(text, f"{self.key}={text}")[0])
        if text.startswith(("'", '"')) or _SWEEP_CALL.match(text):
            raise RefusedError(f"{self.key}={text} cannot be read. Check its quotes, brackets and arguments.")
        return ",".join(part if _is_grammatical(part) else _quote(part) for part in text.split(","))


def _is_grammatical(text: str) -> bool:
    try:
        parse(f"key={text}")
    except (HydraException, RecursionError):
        return False
    return True


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _in_grammar(value: Any) -> str:
    if isinstance(value, dict):
        escaped = (re.sub(r"([\\()\[\]{}:=, ])", r"\\\1", str(key)) for key in value)
        return "{" + ",".join(f"{key}:{_in_grammar(item)}" for key, item in zip(escaped, value.values())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_grammar, value)) + "]"
    return _quote(value) if isinstance(value, str) else "null" if value is None else str(value)
