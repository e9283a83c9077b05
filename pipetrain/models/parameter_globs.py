"""Finding parameters by the globs of `train.freeze`, `train.groups` and `pipeline.shared`."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from pipetrain.models.hf.modules import is_peft, unwrapped
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.formatting import counted

_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_NUMBERS = re.compile(r"\[[^]]*(\d\d[-,]|[-,] ?\d\d)[^]]*\]")  # such as [0-11], which a glob reads as 0 or 1
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.[^.]+")


class ParameterGlobs:
    """A parameter answers to each of its names, both with and without what peft adds to them."""

    def __init__(self, module: nn.Module) -> None:
        wrappers = [f"{name}." if name else "" for name, member in module.named_modules() if is_peft(member)]
        self._places: dict[nn.Parameter, dict[str, set[str]]] = {}  # a tied one has several, each under its own name
        for name, parameter in module.named_parameters(remove_duplicate=False):
            own = _TRAINED_COPY.sub("", unwrapped(name))
            for wrapper in reversed(wrappers):
                own = re.sub(rf"^{re.escape(wrapper)}base_model\.(model\.)?", wrapper, own)
            short = _ADAPTER_NAME.sub(r"\1", own) if ".lora_" in own and wrappers else own
            self._places.setdefault(parameter, {}).setdefault(short, set()).update((name, own, short))

    def matches(self, globs: Sequence[str]) -> list[nn.Parameter]:
        return [parameter for parameter in self._places if self._matched(parameter, globs)]

    def check(self, key: str, globs: Sequence[str]) -> None:
        for glob in globs:
            refuse_number_range(key, glob)
            if not self.matches([glob]):
                raise RefusedError(f"{key}: '{glob}' matches no parameter.{self._nearest(glob)}")

    def name(self, parameter: nn.Parameter) -> str:
        return next(iter(self._places[parameter]))

    def ties(self, parameters: Iterable[nn.Parameter], globs: Sequence[str]) -> list[str]:
        """For each name that the globs take in only because it is tied to one that they match, words that say so."""
        return [
            f"{name}, which is tied to {matched[0]}"
            for parameter in parameters
            if (matched := self._matched(parameter, globs))
            for name in self._places[parameter]
            if name not in matched
        ]

    def _matched(self, parameter: nn.Parameter, globs: Sequence[str]) -> list[str]:
        return [
            place
            for place, names in self._places[parameter].items()
            if any(name == glob or fnmatchcase(name, glob) for name in names for glob in globs)
        ]

    def _nearest(self, glob: str) -> str:
        """The usual slip is a module's name, or a part of a name, without a star."""
        for wider in (f"{glob}.*", f"*.{glob}", f"*.{glob}.*", f"*{glob}*"):
            if self.matches([wider]):
                return suggest(glob, [wider])
        names = {name for places in self._places.values() for name in places}
        splits = [name.split(".") for name in names] if "*" in glob else []
        spans = ((parts, start, stop) for parts in splits for stop in range(len(parts) + 1) for start in range(stop))
        globs = {
            ".".join(["*"] * (start > 0) + parts[start:stop] + ["*"] * (stop < len(parts)))
            for parts, start, stop in spans
            if glob.startswith("*") or not start
        }
        return suggest(glob, sorted(names | globs))


def refuse_number_range(key: str, glob: str) -> None:
    if numbers := _NUMBERS.search(glob):
        raise RefusedError(
            f"{key}: {numbers[0]} in '{glob}' stands for one character, so for no number above 9. "
            "Give a list of globs: layers 0 to 11 are '*.[0-9].*' and '*.1[01].*'."
        )


def count_parameters(parameters: Sequence[nn.Parameter]) -> str:
    return f"{counted(sum(each.numel() for each in parameters), 'parameter')} in {counted(len(parameters), 'tensor')}"
