"""A checked config together with Hydra's settings for it: its folder, its environment, and how both are shown."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf

from pipetrain import schedule
from pipetrain.config import interpolation, references
from pipetrain.config.composer import Composer, Composition
from pipetrain.config.interpolation import hydra_resolver, unresolved
from pipetrain.config.load import checked
from pipetrain.config.schema import Config
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.redaction import concealing, hidden_values, variables_in


def load_config(overrides: Sequence[str] = (), config_dir: str | os.PathLike[str] | None = None) -> Config:
    """The config that `pipetrain OVERRIDES` would run. Raises `RefusedError` for one that it would refuse."""
    return validated(Composer(config_dir).compose(overrides))


def validated(composition: Composition) -> Config:
    """The schedules register themselves in a layer above the config's own rules."""
    config = checked(composition)
    with concealing(references.hidden(config.from_environment)), composition.locating():
        schedule.check_settings(config.pipeline, config.mesh.pp)
    return config


@dataclass(frozen=True)
class HydraJob:
    config: Config
    composition: Composition
    run_dir: Path
    environment: dict[str, str]
    hidden: dict[str, str]  # for `concealing`

    @classmethod
    def of(cls, config: Config, composition: Composition) -> "HydraJob":
        composed = composition.config
        hidden = hidden_values(variables_in(unresolved(composed.hydra))) | references.hidden(config.from_environment)
        with concealing(hidden), hydra_resolver(composed):
            environment = dict(composed.hydra.job.env_set.items())
            return cls(config, composition, interpolation.run_dir(composed), environment, hidden)

    @property
    def names_folder(self) -> bool:
        return self.composition.sets("hydra.run.dir")

    def text(self, part: str, package: str | None = None, resolve: bool = False) -> str:
        """What `--cfg` prints. Even when resolved, a value from the environment stays a reference."""
        composed = copy.deepcopy(self.composition.config)
        composed.import_paths = [references.escaped(folder) for folder in self.config.import_paths]
        written = unresolved(composed)
        names = [name for name in written if part == "all" or (name == "hydra") == (part == "hydra")]
        shown = {name: written[name] for name in names}
        if resolve:
            with concealing(self.hidden), hydra_resolver(composed):
                if "hydra" in names:  # unlike `resolved`, this passes over references to a sweep's `job.num`
                    OmegaConf.resolve(composed.hydra)
                values = {name: interpolation.resolved(composed[name]) for name in names}
                shown = references.as_written(values, references.find(written, values))
        if package in (None, "_global_"):
            return OmegaConf.to_yaml(shown)
        for name in str(package).split("."):
            if not isinstance(shown, dict) or name not in shown:
                raise RefusedError(f"--package: the {part} config has no {package}.")
            shown = shown[name]
        return f"# @package {package}\n{OmegaConf.to_yaml(shown)}" if isinstance(shown, dict | list) else f"{shown}\n"
