"""The config groups and recipes that ship with pipetrain."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the two folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF = _ROOT / "conf"
RECIPES = _ROOT / "recipes"


def groups() -> dict[str, list[str]]:
    """Each group's options."""
    found = {folder.name: sorted(file.stem for file in folder.glob("*.yaml")) for folder in sorted(CONF.iterdir())}
    return {group: options for group, options in found.items() if options}


def recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(RECIPES.glob("*.yaml"))}
