"""Finding a recipe, and reading it or any other config file into the form that Hydra composes."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pipetrain.config import limits
from pipetrain.config.files import parse_yaml, read_config_text
from pipetrain.config.precedence import ALTERNATIVES, is_kind, no_option
from pipetrain.config.typed import SECTIONS
from pipetrain.utils import bundled
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.hydra_private import IConfigRepository

Pairs = list[tuple[str, Any]]

MAPPING = Path("load_config's mapping")  # which stands for a recipe file in the working directory
_mapping: ContextVar[dict[str, Any] | None] = ContextVar("mapping", default=None)

_FILE_KEYS = (
    "data.path",
    "data.eval_path",
    "data.sources",
    "data.chat_template",
    "deepspeed.config",
    "train.init_from",
)


@dataclass
class ConfigFile:
    path: Path
    header: str  # its `# @package` line, which Hydra would overlook below another comment
    defaults: list[Any]
    content: dict[str, Any]  # all but the defaults list
    lines: dict[str, int]

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        if _is_mapping(path):
            text, content, lines = "", copy.deepcopy(_mapping.get()), dict[str, int]()
        else:
            text = read_config_text(path)
            content, lines = parse_yaml(text, str(path))
        if not isinstance(content, dict | None):
            raise RefusedError(f"{path} holds a {type(content).__name__}, not a mapping such as `train: {{steps: 9}}`.")
        defaults = content and content.pop("defaults", None)
        if not isinstance(defaults or [], list):
            raise RefusedError(f"{path}: `defaults` must be a list.")
        header = re.match(r"(?:[ \t]*(?:#.*)?\n)*?[ \t]*(#\s*@package.*)", text)
        return cls(path, header[1] if header else "", defaults or [], content or {}, lines)

    def place(self, key: str) -> str:
        return f"{self.path}, line {self.lines[key]}" if key in self.lines else str(self.path)


@contextmanager
def from_mapping(content: dict[str, Any]) -> Iterator[None]:
    """Inside, the recipe `MAPPING` has this content."""
    token = _mapping.set(content)
    try:
        yield
    finally:
        _mapping.reset(token)


def _is_mapping(path: Path) -> bool:
    return path == MAPPING and _mapping.get() is not None


def find_recipe(name: str, folder: Path = Path()) -> Path:
    if _is_mapping(folder / name):
        return MAPPING
    recipes = bundled.recipes()
    path = folder / os.path.expanduser(name)
    beside = [path, Path(f"{path}.yaml"), Path(f"{path}.yml")]
    # On the command line a bundled name always means the bundled recipe; in a recipe, its neighbours come first.
    for candidate in [recipes.get(name), *beside] if folder == Path() else [*beside, recipes.get(name)]:
        if candidate and os.path.exists(candidate) and not candidate.is_dir():
            return candidate
    nearby = [str(path.with_name(file.name)) for file in path.parent.glob("*.y*ml")] if path.name else []
    raise RefusedError(
        f"recipe={name}: there is no such file or bundled recipe.{suggest(name, [*recipes, *nearby])} "
        f"The bundled recipes are {', '.join(recipes)}."
    )


def as_option(path: str | Path) -> str:
    """A recipe's path as an option of the `recipe` group, where `@` would begin a package."""
    return "".join(quote(character) if character in "%@$?" else character for character in str(path))


def read_recipe(path: Path, seen: list[Path]) -> ConfigFile:
    """Its own keys come last, and the recipes that it builds on are named as Hydra will find them."""
    seen.append(path)
    if len(seen) > limits.DEPTH + 1:
        raise RefusedError(f"{seen[0]} builds on itself, or on more than the limit of {limits.DEPTH} other recipes.")
    file = ConfigFile.read(path)
    if not (file.lines or _is_mapping(path)):
        raise RefusedError(f"{path} holds nothing. A recipe is a mapping, such as `train: {{steps: 100}}`.")
    entries, file.defaults = file.defaults, []
    for entry in entries:
        if isinstance(entry, dict):  # a recipe stands at the top of the config, whichever folder it is in
            for key, name in entry.items():
                keywords, space, group = str(key).rpartition(" ")
                file.defaults.append({f"{keywords}{space}/{group.lstrip('/')}": name})
        elif entry not in ("_self_", "config", "/config"):
            base = find_recipe(str(entry), path.absolute().parent)
            read_recipe(base, seen)
            file.defaults.append(f"/recipe/{as_option(base)}")
    return file


def dotted_values(items: Iterable[tuple[Any, Any]]) -> Pairs:
    """A section's mapping becomes a dotted key for each entry, as on the command line. An empty section is left out."""
    values: Pairs = []
    for key, value in items:
        if key in SECTIONS and isinstance(value, dict | None):
            values += [(f"{key}.{name}", item) for name, item in (value or {}).items()]
        elif str(key).startswith("mesh.placements."):  # a parameter glob has dots of its own
            values.append(("mesh.placements", {key.split(".", 2)[2]: value}))
        elif (key, value) != ("hydra", None):
            values.append((str(key), value))
    return values


def split_picks(items: Pairs, repository: IConfigRepository, place: Callable[[str], str]) -> tuple[Pairs, Pairs]:
    """The options that `amp: bf16` or `optim: {kind: mine}` choose, and the other values."""
    picks, values = [], []
    for key, value in dotted_values(items):
        group = key.removesuffix(".kind")
        if key == "cuda_graph" and value in (True, False, "on", "off"):
            value = "enabled" if value in (True, "on") else "disabled"
        may_pick = group in SECTIONS and (key == group or not is_kind(group, value))
        if may_pick and repository.config_exists(f"{group}/{value}"):
            picks.append((group, str(value)))
        elif key in SECTIONS:
            raise RefusedError(f"{no_option(key, value, repository.get_group_options(key))} ({place(key)})")
        else:
            values.append((key, value))
    return picks, values


def bundled_picks(picks: Pairs) -> Pairs:
    """These are merged even if a later pick replaces them: a preset sets the keys in its file, and leaves the rest."""
    return [(group, name) for group, name in picks if name in bundled.groups().get(group, ())]


def for_hydra(file: ConfigFile, repository: IConfigRepository, is_recipe: bool) -> dict[str, Any]:
    """A recipe or an experiment, with the options that it chooses as `override` entries of its defaults list."""
    picks, values = split_picks([*file.content.items()], repository, file.place)
    for first, second in ALTERNATIVES:
        if dict(values).get(first) and dict(values).get(second):
            raise RefusedError(f"{second}: {first} is set too. Keep one of them. ({file.place(second)})")
    defaults, overrides = [], []
    for entry in file.defaults:
        key, name = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
        group = str(key).rpartition(" ")[2].lstrip("/")
        if group in SECTIONS and isinstance(name, str) and "${" not in name and not key.startswith("optional "):
            split_picks([(group, name)], repository, lambda _: file.place("defaults"))  # which refuses a slip
        if str(key).startswith("override ") or group in (*SECTIONS, "recipe") or group.startswith("hydra/"):
            overrides.append((group, name))
        else:
            defaults.append(entry)
    # An experiment's own `override` entries keep Hydra's meaning: a later pick replaces them whole.
    defaults += [f"/{group}/{name}" for group, name in bundled_picks(overrides + picks if is_recipe else picks)]
    defaults += [{f"override /{group}": name} for group, name in dict(overrides + picks).items()]
    return {"defaults": defaults} | {key: _beside(at, file.path) if key in _FILE_KEYS else at for key, at in values}


def _beside(name: Any, recipe: Path) -> Any:
    """Like its modules, a recipe's files may be in the working directory or beside it."""
    if isinstance(name, list):
        return [_beside(item, recipe) for item in name]
    if isinstance(name, dict):  # one of data.sources
        return {key: _beside(item, recipe) if key == "path" else item for key, item in name.items()}
    if name and isinstance(name, str) and not os.path.exists(name) and os.path.exists(recipe.parent / name):
        return str(recipe.absolute().parent / name)
    return name
