"""Hydra's own settings (folders, launcher, sweeper), and the record of a run's config in `.hydra/`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config import record, references
from pipetrain.config.layers import primary
from pipetrain.config.load import as_recipe, chosen_recipes, load_config
from pipetrain.config.overrides import Override
from pipetrain.config.schema import Config
from pipetrain.utils import bundled
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.redaction import concealing, hidden_values, variables_in

PRIMARY = "pipetrain"
CONFIG, HYDRA_CONFIG, DIGESTS = "config.yaml", "hydra.yaml", "digests.yaml"
_EXTRAS = ("optuna", "joblib", "submitit")


class HydraSetup(ConfigLoaderImpl):
    """Has Hydra compose its own node only. A job's settings are loaded by the job, so a bad one stops no other."""

    def __init__(self, arguments: Sequence[str]) -> None:
        version.setbase("1.3")
        setup_globals()
        super().__init__(create_config_search_path(None))
        overrides = [Override.parse(argument) for argument in arguments]
        self.own = [override for override in overrides if override.for_hydra]
        self.task = [override for override in overrides if not override.for_hydra]
        self.fixed: list[str] = []  # in a sweep, what every job gets before its own overrides
        recipes = chosen_recipes([item for item in self.task if item.key == "recipe" and not item.is_sweep()])
        options = {group: name for recipe in recipes for group, name in recipe.hydra_options.items()}
        with refusing_hydra_errors():
            node = OmegaConf.merge(primary()["hydra"], *(recipe.hydra for recipe in recipes))
        defaults = ["_self_", *({f"override {group}": name} for group, name in options.items())]
        ConfigStore.instance().store(PRIMARY, {"defaults": defaults, "hydra": node})
        given = {override.key: override.text for override in self.own}
        self.asks_for_sweep = given.get("hydra.mode", OmegaConf.select(node, "mode")) == "MULTIRUN"
        self._node = node

    def names_folder(self, mode: str) -> bool:
        """Whether the user chose the folder of a "run" or a "sweep", rather than the one named after the time."""
        written: Any = OmegaConf.to_container(self._node)
        return any(item.key == f"hydra.{mode}.dir" for item in self.own) or written[mode] != primary()["hydra"][mode]

    def sets(self, key: str) -> bool:
        """Whether the command line or the recipe sets this key under `hydra`."""
        written = record.dotted(cast(dict[str, Any], OmegaConf.to_container(self._node)))
        return key in written or any(item.key == f"hydra.{key}" for item in self.own)

    def get_group_options(self, group_name: str, *args: Any, **kwargs: Any) -> list[str]:
        """What `glob(...)` chooses from."""
        ours = bundled.groups() | {"recipe": list(bundled.recipes())}
        return ours.get(group_name) or super().get_group_options(group_name, *args, **kwargs)

    def compose(self, settings: dict[str, Any], task: Sequence[str], run_mode: RunMode = RunMode.RUN) -> DictConfig:
        with refusing_hydra_errors():
            try:
                composed = super().load_configuration(PRIMARY, [str(override) for override in self.own], run_mode)
            except KeyError as error:
                if isinstance(error, OmegaConfBaseException):
                    raise
                raise RefusedError(f"hydra.job.env_copy: the environment has no variable {error}.") from None
        hydra = composed.hydra
        with open_dict(hydra):
            for name in hydra.job.env_copy:  # Hydra has copied the value itself
                hydra.job.env_set[name] = f"${{oc.env:{name}}}"
        if hydra.job.chdir:
            raise RefusedError("hydra.job.chdir: a run stays in the working directory, where its relative paths begin.")
        hydra.overrides.task = list(task)
        style = hydra.job.config.override_dirname
        parsed = []
        for override in task:
            with contextlib.suppress(HydraException):  # a key with a glob in it
                parsed.append(OverridesParser.create().parse_override(override))
        hydra.job.override_dirname = get_overrides_dirname(parsed, style.exclude_keys, style.item_sep, style.kv_sep)
        with refusing_hydra_errors(), open_dict(composed):  # so that folder names can refer to them
            composed.update(settings)
        return composed

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """What Hydra calls for a sweep, and its launchers for each job."""
        task = [item for item in overrides if not Override.parse(item).for_hydra]
        settings = {}
        if run_mode == RunMode.RUN:
            with contextlib.suppress(RefusedError):
                settings = _as_written(load_config([*self.fixed, *task]))
        return self.compose(settings, task, run_mode)


@dataclass(frozen=True)
class Composed:
    """A run's config with Hydra's part of it."""

    config: Config
    hydra: dict[str, Any]
    overrides: list[str]
    run_dir: Path
    names_folder: bool  # rather than taking the one named after the time
    environment: dict[str, str]
    hidden: dict[str, str]  # for `concealing`

    @classmethod
    def of(cls, config: Config, setup: HydraSetup) -> "Composed":
        overrides = [str(override) for override in setup.task]
        hydra = setup.compose(_as_written(config), overrides).hydra
        written: Any = OmegaConf.to_container(hydra, enum_to_str=True)
        hidden = hidden_values(variables_in(written)) | references.hidden(config.from_environment)
        with concealing(hidden), refusing_hydra_errors():
            if not hydra.run.dir:
                raise RefusedError("hydra.run.dir is empty. Name a folder, or leave it out.")
            run_dir, environment = Path(str(hydra.run.dir)).expanduser(), dict(hydra.job.env_set.items())
        return cls(config, written, overrides, run_dir, setup.names_folder("run"), environment, hidden)

    def text(self, part: str) -> str:
        job = _as_written(self.config) if part != "hydra" else {}
        return _dump(job | ({"hydra": self.hydra} if part != "job" else {}))

    def files(self) -> dict[str, str]:
        return settings_files(self.config) | {HYDRA_CONFIG: self.text("hydra"), "overrides.yaml": _dump(self.overrides)}


def settings_files(config: Config) -> dict[str, str]:
    """The files of `.hydra/` that say what the settings are."""
    settings = record.digested(as_recipe(config), config.from_environment)
    digests = {key: value for key, value in settings.items() if record.has_reference(value)}
    return {CONFIG: _dump(_as_written(config))} | ({DIGESTS: yaml.safe_dump(digests)} if digests else {})


@contextlib.contextmanager
def refusing_hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause = f" {error.__cause__}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
        message = f"{error}{cause}".partition("Config search path")[0].strip()
        for extra in _EXTRAS:
            if "Could not find" in message and extra in message.splitlines()[0]:
                message += f"\nIf the plugin is not installed, run this in the checkout: pip install '.[{extra}]'"
        raise RefusedError(f"Hydra's settings: {message}") from None


def _as_written(config: Config) -> dict[str, Any]:
    return references.as_written(as_recipe(config), config.from_environment)


def _dump(value: Any) -> str:
    return OmegaConf.to_yaml(value) if value else yaml.safe_dump(value)
