"""Where pipetrain is installed, and the config groups and recipes that ship with it."""

from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# A wheel has the two folders inside the package; a checkout has them beside it.
_ROOT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent
CONF = _ROOT / "conf"
RECIPES = _ROOT / "recipes"


@cache
def groups() -> dict[str, list[str]]:
    """Each group's options."""
    found = {folder.name: sorted(file.stem for file in folder.glob("*.yaml")) for folder in sorted(CONF.iterdir())}
    sources = (file.stem for file in (PACKAGE / "data" / "sources").glob("[!_]*.py"))
    found["data"] = sorted(name for name in sources if name != "custom")  # which data.train picks
    return {group: options for group, options in found.items() if options}


def recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(RECIPES.glob("*.yaml"))}
