"""What the launcher records in a run folder: the config in `.hydra/`, and `summary.json`."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from pipetrain.config import record, references
from pipetrain.config.composition import unresolved
from pipetrain.config.load import as_recipe
from pipetrain.config.schema import Config
from pipetrain.report.metrics_file import read_lines, strict
from pipetrain.trainer.summary import Summary
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.files import write_whole, writing
from pipetrain.utils.run_folder import SUMMARY, notice

HYDRA = ".hydra"
CONFIG, HYDRA_CONFIG, DIGESTS = "config.yaml", "hydra.yaml", "digests.yaml"


def settings_files(config: Config) -> dict[str, str]:
    """The files of `.hydra/` that say what the settings are."""
    settings, source = as_recipe(config), config.from_environment
    digests = {key: value for key, value in record.digested(settings, source).items() if record.has_reference(value)}
    files = {CONFIG: OmegaConf.to_yaml(references.as_written(settings, source))}
    return files | ({DIGESTS: yaml.safe_dump(digests)} if digests else {})


def hydra_files(hydra: DictConfig) -> dict[str, str]:
    written = unresolved(hydra)
    texts = {HYDRA_CONFIG: {"hydra": written}, "overrides.yaml": written["overrides"]["task"]}
    return {name: yaml.safe_dump(value, sort_keys=False, allow_unicode=True) for name, value in texts.items()}


def settings_in(files: Mapping[str, str]) -> dict[str, Any]:
    """The settings under dotted keys, for `record.differences`."""
    no_dropout = {"model.lora.dropout": 0.0}  # which a record may give as 0 or as null
    return no_dropout | record.dotted(yaml.safe_load(files[CONFIG])) | yaml.safe_load(files.get(DIGESTS, "{}"))


def recorded_settings(folder: Path, now: Mapping[str, Any]) -> dict[str, Any] | None:
    """Those of the folder's last run, to compare with `now`. None if it has no record of ours that can be read."""
    paths = [folder / HYDRA / name for name in (CONFIG, DIGESTS)]
    try:
        settings = settings_in({path.name: path.read_text(encoding="utf-8") for path in paths if path.exists()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
        return None
    return record.with_defaults(settings, now) if "pipeline.schedule" in settings else None


def keeps_length(folder: Path, key: str, new: Any) -> bool:
    """Whether this change is only in a default or a recipe, which a run of format 1 does not follow for its length."""
    if (key, new) != ("data.seq_len", None):
        return False
    with suppress(OSError, IndexError):
        newest = run_folder.checkpoint_paths(folder / run_folder.CHECKPOINTS)[0]
        with open(newest / "index.json", "rb") as file:  # the checkpoint's own reader would import torch
            is_old = file.read(13) == b'{"format": 1,'
        return is_old and key.encode() not in (folder / HYDRA / "overrides.yaml").read_bytes()
    return False


@contextmanager
def recording(folder: Path, files: Mapping[str, str]) -> Iterator[None]:
    """Records the config for the run inside. If that is refused, the folder is left as it was."""
    path = folder / HYDRA
    settings = settings_in(files)
    before = recorded_settings(folder, settings)
    differences = list(record.differences(before or settings, settings))
    if before and not differences:
        yield
        return
    changes = [f"{key} {old} -> {new}" for key, old, new in differences if not keeps_length(folder, key, new)]
    earlier = _replace(path, files)
    if earlier and before and not changes:
        notice(f"The config that an earlier release recorded is now in {earlier}.")
    elif earlier:
        notice(
            f"The settings differ from this folder's last run, whose config is now in {earlier}: "
            + (", ".join(changes) or f"its {CONFIG} is not one that pipetrain can read")
        )
    try:
        yield
    except RefusedError:
        with suppress(OSError):
            if earlier or not run_folder.results(folder):
                shutil.rmtree(path)
            if earlier:
                earlier.rename(path)
                notice(f"The last run's config is back in {path}.")
                earlier.parent.rmdir()  # unless it holds more
        raise
    finally:
        if earlier and before:
            _restore_references(earlier, record.in_clear(before, settings))


def _replace(path: Path, files: Mapping[str, str]) -> Path | None:
    """Returns where the earlier record now is. It moves only once the new one is whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with writing(path):
            partial.mkdir(exist_ok=True)
            for name, text in files.items():
                (partial / name).write_text(text, encoding="utf-8")
            earlier = path.rename(run_folder.place_aside(path.parent, "hydra")) if path.exists() else None
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return earlier


def _restore_references(earlier: Path, references: Mapping[str, str]) -> None:
    """A record from before references were kept must not take its secrets along to set_aside/."""

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            values = {key: restored(item) for key, item in value.items()}
            if isinstance(values.get("env_copy"), list) and isinstance(values.get("env_set"), dict):
                values["env_set"] |= {name: f"${{oc.env:{name}}}" for name in values["env_copy"]}
            return values
        if isinstance(value, list):
            return [restored(item) for item in value]
        return references.get(value, value) if isinstance(value, str) else value

    for path in (earlier / CONFIG, earlier / HYDRA_CONFIG):
        with suppress(OSError, yaml.YAMLError):
            values = yaml.safe_load(path.read_bytes())
            if restored(values) != values:
                write_whole(path, yaml.safe_dump(restored(values), sort_keys=False, allow_unicode=True))


def write_summary(summary: Summary, folder: Path) -> None:
    # As in metrics.jsonl, null is a figure that is not finite, and one that was never taken is left out.
    figures = strict({key: value for key, value in summary.to_json().items() if value is not None})
    with suppress(OSError, ValueError):
        earlier = json.loads((folder / SUMMARY).read_text())
        if earlier.get("steps") == summary.steps:  # there was nothing left to train, so the earlier figures stand
            stale = "stop_signal", "best_"
            figures = {key: value for key, value in earlier.items() if not key.startswith(stale)} | figures
    if "loss" not in figures:  # the run that trained the last step may have ended before its summary
        with suppress(OSError):
            for line in read_lines(folder / run_folder.METRICS):
                figures |= {} if line.get("loss") is None else {"loss": line["loss"]}
    with writing(folder / SUMMARY):
        write_whole(folder / SUMMARY, json.dumps(figures, indent=2) + "\n")


def set_summary_aside(folder: Path) -> None:
    """After a failure, so that an earlier run's summary is not taken for this one's."""
    path = folder / SUMMARY
    with suppress(OSError):
        if path.exists() and path not in run_folder.foreign_files(folder):
            path.rename(run_folder.place_aside(folder, SUMMARY))
