"""Finding and reading a recipe, and the recipes that it builds on."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipetrain.config import limits
from pipetrain.config.files import parse_yaml, read_text
from pipetrain.utils import bundled
from pipetrain.utils.errors import RefusedError, suggest

_FILE_KEYS = (("data", "path"), ("deepspeed", "config"), ("train", "init_from"))


@dataclass
class Recipe:
    path: Path
    settings: dict[str, Any]
    lines: dict[str, int]
    options: dict[str, Any] = field(default_factory=dict)  # the groups that its `defaults` list picks
    hydra: dict[str, Any] = field(default_factory=dict)
    hydra_options: dict[str, Any] = field(default_factory=dict)


def read_recipes(name: str) -> list[Recipe]:
    """The named recipe last, after those that it builds on."""
    found: list[Recipe] = []
    _read(_find(name, Path()), found, [])
    return found


def _find(name: str, folder: Path) -> Path:
    recipes = bundled.recipes()
    path = folder / os.path.expanduser(name)
    beside = [path, Path(f"{path}.yaml"), Path(f"{path}.yml")]
    # On the command line a bundled name always means the bundled recipe; in a recipe, its neighbours come first.
    candidates = [recipes.get(name), *beside] if folder == Path() else [*beside, recipes.get(name)]
    for candidate in candidates:
        if candidate and os.path.exists(candidate) and not candidate.is_dir():
            return candidate
    nearby = [str(path.with_name(file.name)) for file in path.parent.glob("*.y*ml")] if path.name else []
    raise RefusedError(
        f"recipe={name}: there is no such file or bundled recipe.{suggest(name, [*recipes, *nearby])} "
        f"The bundled recipes are {', '.join(recipes)}."
    )


def _read(path: Path, found: list[Recipe], reading: list[Path]) -> None:
    if path.resolve() in reading:
        raise RefusedError(f"{path} builds on itself through its defaults list.")
    if len(reading) + len(found) > limits.DEPTH:
        raise RefusedError(f"{path}: a recipe builds on more than the limit of {limits.DEPTH} others.")
    settings, lines = parse_yaml(read_text(path), str(path))
    if not isinstance(settings, dict):
        content = "nothing" if settings is None else f"a {type(settings).__name__}"
        raise RefusedError(f"{path} holds {content}. A recipe is a mapping, such as `train: {{steps: 100}}`.")
    defaults = settings.pop("defaults", None) or []
    hydra = settings.pop("hydra", None) or {}
    if not isinstance(defaults, list) or not isinstance(hydra, dict):
        raise RefusedError(f"{path}: `defaults` must be a list and `hydra` a mapping.")
    recipe = Recipe(path, settings, lines, hydra=hydra)
    for entry in defaults:
        if isinstance(entry, dict):
            for key, option in entry.items():
                group = str(key).removeprefix("override ").lstrip("/")
                (recipe.hydra_options if group.startswith("hydra/") else recipe.options)[group] = option
        elif entry not in ("_self_", "config", "/config"):
            _read(_find(str(entry), path.absolute().parent), found, [*reading, path.resolve()])
    _look_beside(recipe)
    found.append(recipe)


def _look_beside(recipe: Recipe) -> None:
    """Like its modules, a recipe's files may be in the working directory or beside it."""

    def locate(name: Any) -> Any:
        if isinstance(name, list):
            return [locate(item) for item in name]
        if isinstance(name, str) and not os.path.exists(name) and os.path.exists(recipe.path.parent / name):
            return str(recipe.path.absolute().parent / name)
        return name

    for section, key in _FILE_KEYS:
        values = recipe.settings.get(section)
        if isinstance(values, dict) and values.get(key):
            values[key] = locate(values[key])
