"""`pipetrain hydra.run.dir=DIR` with no recipe and no model: the config recorded in DIR replaces the quickstart."""

import glob
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.types import RunMode

from pipetrain.cli.run_record import HYDRA, HYDRA_CONFIG
from pipetrain.config import references
from pipetrain.config.composer import Composer
from pipetrain.config.composition import Composition
from pipetrain.config.overrides import Override
from pipetrain.config.recipe import ConfigFile
from pipetrain.config.typed import SECTIONS, leaves
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.redaction import variables_in

_EVALUATING = ("eval", "predict")
_OF_ONE_START = {"launch": ("nodes", "node_rank", "address")}
_OF_ONE_MESH = {
    "mesh": ("pp", "dp", "tp", "search"),
    "pipeline": ("schedule", "chunks", "split"),
    "hardware": ("devices", "devices_per_node"),
}
_PATH_KEYS = ("path", "eval_path", "init_from", "resume", "chat_template", "teacher", "reference")


@dataclass(frozen=True)
class RecordedRun:
    settings: ConfigFile
    directory: Path  # the working directory, where the run's relative paths begin
    arguments: list[str]  # the command line's, as they must read from there
    note: str


def find(command: str, composer: Composer, arguments: Sequence[str], *, is_sweep: bool) -> RecordedRun | None:
    """None unless the quickstart would apply, and the arguments name a training run."""
    overrides = [*map(Override.parse, arguments)]
    typed = {item.key for item in overrides}
    if command == "simulate" or typed.isdisjoint(("hydra.run.dir", "checkpoint.resume")):
        return None
    draft = composer.compose(arguments, sweep=True)  # which passes over what fits only the recorded settings
    if not draft.is_quickstart or draft.config.hydra.mode == RunMode.MULTIRUN:
        return None
    folder = _named_run(command, draft, typed, is_sweep)
    if folder is None:
        return None
    settings, (cwd, first_folder, variables) = _read_settings(folder), _read_hydra(folder)
    _leave_first_start(settings.content, folder)
    if command in _EVALUATING and not typed.isdisjoint(("mesh", "mesh.pp", "mesh.dp", "mesh.tp")):
        _drop(settings.content, _OF_ONE_MESH)
    here, directory = Path.cwd(), _directory(folder, cwd, first_folder, settings.content)
    settings.content["import_paths"] = _import_paths(settings.content["import_paths"], cwd, directory)
    keys = {f"hydra.job.env_set.{name}": value for name, value in variables.items()}
    settings.content |= {key: value for key, value in keys.items() if not draft.sets(key)}  # Hydra adds none twice
    note = f"Using the settings in {folder / run_folder.CONFIG}"
    if directory == here:
        return RecordedRun(settings, here, [*arguments], f"{note}.")
    if any("_target_" in argument for argument in arguments):  # its module may be here
        settings.content["import_paths"].append(references.escaped(str(here)))
    moved = [str(_from_anywhere(item)) for item in overrides if item.key != "hydra.run.dir"]
    run_dir = references.escaped(str(draft.run_dir.resolve()), variables_in(draft.written))
    if draft.sets("hydra.run.dir"):
        moved.append(str(Override.of("", "hydra.run.dir", run_dir)))
    else:
        settings.content["hydra.run.dir"] = run_dir
    return RecordedRun(settings, directory, moved, f"{note}, from the run's working directory {directory}.")


def _named_run(command: str, draft: Composition, typed: set[str], is_sweep: bool) -> Path | None:
    """The command's own folder, or else the one that holds the checkpoint to evaluate."""

    def has_record(folder: Path) -> bool:
        return run_folder.is_training_run(folder) and os.path.lexists(folder / run_folder.CONFIG)

    own = draft.resolve_run_dir().run_dir
    if "hydra.run.dir" in typed and not draft.is_sweep_job and has_record(own):  # a job is given all its settings
        if is_sweep:
            recipe = "" if command in _EVALUATING else f"recipe={own / run_folder.CONFIG}, and for its weights "
            raise RefusedError(
                f"A sweep's jobs get folders of their own, so they cannot go on in {own}. In place of hydra.run.dir, "
                f"give {recipe}checkpoint.resume={own}."
            )
        return own
    if is_sweep or command not in _EVALUATING or "checkpoint.resume" not in typed:
        return None
    with draft.resolving():
        named = run_folder.resume_path(str(draft.config.checkpoint.resume))
    if not named:
        return None
    path = named.resolve()
    holders = [path, *(each.parent for each in (path, path.parent) if each.name == run_folder.CHECKPOINTS)]
    return next(filter(has_record, holders), None)


def _read_settings(folder: Path) -> ConfigFile:
    advice = "To go on in this folder, name the run's recipe or model as its first command did, or recipe=quickstart."
    try:
        file = ConfigFile.read((folder / run_folder.CONFIG).absolute())
    except RefusedError as error:
        raise RefusedError(f"The run's recorded config is unusable: {error}\n{advice}") from None
    has_sections = all(isinstance(file.content.get(name), dict) for name in ("pipeline", "checkpoint", "launch"))
    if not (has_sections and isinstance(file.content.get("import_paths"), list)):  # the last key, so the file is whole
        raise RefusedError(f"{file.path} is cut short, or is not a config that pipetrain recorded.\n{advice}")
    return file


def _read_hydra(folder: Path) -> tuple[Path, Path, dict[str, str]]:
    """The working directory, where the folder was, and `hydra.job.env_set`. The run can do without them."""
    with suppress(OSError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        hydra = yaml.safe_load((folder / HYDRA / HYDRA_CONFIG).read_bytes())["hydra"]
        job, cwd, output = hydra["job"], Path(hydra["runtime"]["cwd"]), hydra["runtime"]["output_dir"]
        variables = {name: value for name, value in job["env_set"].items() if name not in job["env_copy"]}
        return cwd, cwd / (hydra["run"]["dir"] if output == "???" else output), variables
    return Path.cwd(), Path(), {}


def _leave_first_start(settings: dict[str, Any], folder: Path) -> None:
    """Where that start's nodes were, and what it began from, say nothing of this one."""
    _drop(settings, _OF_ONE_START)
    if settings["checkpoint"].get("resume") == "never" or run_folder.checkpoint_paths(folder / run_folder.CHECKPOINTS):
        settings["checkpoint"]["resume"] = "auto"


def _drop(settings: dict[str, Any], keys: Mapping[str, Sequence[str]]) -> None:
    for section, names in keys.items():
        settings[section] = {key: value for key, value in (settings.get(section) or {}).items() if key not in names}


def _directory(folder: Path, cwd: Path, first_folder: Path, settings: dict[str, Any]) -> Path:
    """The recorded one, unless the project that holds the run folder was moved, or we stand in a copy of it."""
    now, inner = Path(os.path.abspath(folder)).parts, first_folder.parts[len(cwd.parts) :]
    has_same_place = inner and first_folder.is_relative_to(cwd) and now[-len(inner) :] == inner
    project = Path(*now[: -len(inner)]).resolve() if has_same_place else None
    if not os.access(cwd, os.X_OK):
        return project or Path.cwd()
    texts = (text for _, text in leaves(settings) if isinstance(text, str))
    is_copy = project == Path.cwd() and all(_exists(text, Path()) for text in texts if _exists(text, cwd))
    return Path.cwd() if is_copy else cwd


def _import_paths(recorded: list[str], cwd: Path, directory: Path) -> list[str]:
    """A copied project's modules come before the original's."""
    moved = [directory / Path(path).relative_to(cwd) for path in recorded if Path(path).is_relative_to(cwd)]
    return recorded if directory == cwd else [*dict.fromkeys([*map(str, filter(Path.is_dir, moved)), *recorded])]


def _exists(pattern: str, folder: Path) -> bool:
    if not pattern or "\0" in pattern:
        return False
    return os.path.exists(folder / pattern) or any(glob.iglob(pattern, root_dir=folder))


def _from_anywhere(item: Override) -> Override:
    """With each path that leads to something from here made absolute."""

    def absolute(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: absolute(str(name), inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [absolute(key, inner) for inner in value]
        if not isinstance(value, str) or (key == "resume" and not run_folder.resume_path(value)):
            return value
        is_path = key in _PATH_KEYS or "/" in value or "." in value or item.key == "model.name"
        return os.path.abspath(value) if is_path and _exists(value, Path()) else value

    section, dot, _ = item.key.partition(".")
    if item.prefix == "~" or not dot or section not in SECTIONS or item.is_sweep():
        return item
    value = absolute(item.key.rpartition(".")[2], item.value())
    return item if value == item.value() else Override.of(item.prefix, item.key, value)
