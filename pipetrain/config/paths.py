"""Refusing a path that leads nowhere, before anything is imported or started."""

import glob
import os
import re
from pathlib import Path

from pipetrain.config.data_sources import paths_of
from pipetrain.config.schema import Config
from pipetrain.utils.errors import RefusedError, suggest

_MOST_NEIGHBOURS = 1000  # that are compared for the nearest name


def check_paths(config: Config, *, may_resume: bool = False) -> None:
    """Only that they exist: whatever opens them checks their contents. A resume needs no starting weights."""
    data, model = config.data, config.model
    for key, pattern in paths_of(data):
        is_file_name = not re.match(r"\w+:", pattern)  # a scheme, as in python:docs, is for the source to interpret
        if is_file_name and _is_absent(pattern) and not any(glob.iglob(os.path.expanduser(pattern), recursive=True)):
            raise missing(key, pattern)
    if config.train.init_from and not may_resume and _is_absent(config.train.init_from):
        raise missing("train.init_from", config.train.init_from)
    for key, name in (("model.name", model.name), ("data.tokenizer", data.tokenizer)):
        # A hub name has at most one slash, and that not at an end.
        if name and re.search(r"^[./~]|/$|/.*/", name) and _is_absent(name):
            raise missing(key, name)


def missing(key: str, name: str | Path) -> RefusedError:
    path = Path(os.path.expanduser(name))
    if key.endswith("path") and any(character in str(path) for character in "*?["):
        return RefusedError(f"{key}: no file matches {path} (from {Path.cwd()}).")
    # The slip is in the first part of the path that does not exist.
    wrong = next((part for part in (path, *path.parents) if os.path.exists(part.parent)), path)
    neighbours = sorted(glob.glob("*", root_dir=wrong.parent))[:_MOST_NEIGHBOURS]
    hint = suggest(wrong.name, neighbours)
    if key.endswith("path") and wrong != path and re.fullmatch(r"[\w-]+/[\w-]+", str(name)):
        hint += f" For a hub data set, write hf://datasets/{name}."
    return RefusedError(f"{key}: {path.absolute()} does not exist.{hint}")


def _is_absent(name: str) -> bool:
    try:
        os.stat(os.path.expanduser(name))
    except OSError as error:
        return not isinstance(error, PermissionError)  # which its reader reports as such
    return False
