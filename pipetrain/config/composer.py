"""Hydra's composition of a job's config, from overrides as the user typed them."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config import deepspeed, interpolation, precedence, recipe
from pipetrain.config.interpolation import unresolved
from pipetrain.config.overrides import Override
from pipetrain.config.precedence import Layer, Merger
from pipetrain.config.repository import PRIMARY, Repository
from pipetrain.config.typed import SECTIONS, SettingError, unknown_key
from pipetrain.utils import bundled
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.hydra_private import ConfigLoaderImpl, create_config_search_path, get_overrides_dirname
from pipetrain.utils.redaction import concealing, hidden_values, variables_in

COMMAND_LINE = "command line"
_EXTRAS = ("optuna", "joblib", "submitit")
_HYDRA_NODES: dict[str, bytes] = {}  # by defaults list; building one again is a third of a composition


@dataclass
class Composition:
    """A config with Hydra's own node in it. No `${...}` is resolved yet, and no value checked."""

    config: DictConfig = field(init=False)
    folders: list[str]  # to import from
    origins: dict[str, str] = field(default_factory=dict)  # where each dotted key was set
    chosen: set[str] = field(default_factory=set)  # the keys that the user set, and the groups that they switched
    written: str = ""  # the values of every layer, even those that were overridden
    notes: list[str] = field(default_factory=list)  # for the user, to be printed once

    def sets(self, key: str) -> bool:
        """Whether the user set the key, in a file or on the command line."""
        return key in self.origins and not self.origins[key].startswith(str(bundled.CONF / "config.yaml"))

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Adds to a refusal where its key was set."""
        try:
            yield
        except SettingError as error:
            key = error.key
            while key and key not in self.origins:
                key = key.rpartition(".")[0]
            raise RefusedError(f"{error} ({self.origins[key]})" if key else str(error)) from None


class Composer(ConfigLoaderImpl):
    """The config loader that Hydra's sweepers, launchers, `--info` and completion are given."""

    def __init__(self, config_dir: str | os.PathLike[str] | None = None) -> None:
        setup_globals()
        self.config_dir = None if config_dir is None else os.path.abspath(os.path.expanduser(config_dir))
        self.config_search_path = create_config_search_path(f"file://{bundled.CONF}")
        if self.config_dir:
            if not os.path.isdir(self.config_dir):
                raise RefusedError(f"--config-dir: {self.config_dir} is not a folder.")
            self.config_search_path.prepend("command-line", f"file://{self.config_dir}", SearchPathQuery("main"))
        self.repository = Repository(self.config_search_path)

    def compose(self, arguments: Sequence[str], sweep: bool = False) -> Composition:
        """For a `sweep`, the keys with several values are left out, and so is the DeepSpeed config."""
        draft = _JobLoader(self, arguments, sweep).compose()
        if sweep or unresolved(draft.config.deepspeed).get("config") is None:
            return draft
        with concealing(hidden_values(variables_in(unresolved(draft.config)))), draft.locating():
            settings = interpolation.resolve(draft.config)
            if settings["deepspeed"]["config"] is None:
                return draft
            found = deepspeed.translate(settings, draft.chosen, draft.folders)
        beneath = Layer(list(found.values.items()), lambda key: str(found.path))
        composition = _JobLoader(self, arguments, sweep, beneath).compose()
        composition.notes = found.notes
        return composition

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        return self.compose(overrides, run_mode == RunMode.MULTIRUN).config

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        return _JobLoader(self, overrides, True)._parse_overrides_and_create_caching_repo(config_name, [])


class _JobLoader(ConfigLoaderImpl):
    """One composition. Overrides of our sections are merged like a last file, and Hydra applies the others."""

    def __init__(self, composer: Composer, arguments: Sequence[str], sweep: bool, *beneath: Layer) -> None:
        self.config_search_path, self.repository = composer.config_search_path, composer.repository
        self.typed, self.sweep, self.beneath = [*map(Override.parse, arguments)], sweep, beneath
        overrides = [item for item in self.typed if item.for_hydra or not (sweep and item.is_sweep())]
        self.ours = [item for item in overrides if item.key.partition(".")[0] in (*SECTIONS, "recipe")]
        self.others = [item for item in overrides if item not in self.ours]
        self.result = Composition([*filter(None, [composer.config_dir]), os.getcwd()])

    def compose(self) -> Composition:
        base = version.VersionBase.instance()
        callers_base = base.getbase()  # a program with its own @hydra.main may have called us
        version.setbase("1.3")
        try:
            with refusing_hydra_errors(), self.result.locating():
                self.result.config = self._load()
        finally:
            base.version_base = callers_base
        self._complete(self.result.config.hydra)
        return self.result

    def _load(self) -> DictConfig:
        try:
            return self.load_configuration(PRIMARY, [], RunMode.MULTIRUN if self.sweep else RunMode.RUN)
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).partition("/")
            if group not in SECTIONS:
                raise
            files = [file for file in self.files.values() if repr(name) in str(file.content)]
            is_typed = self.command_line.picks.get(group) == name or not files
            self.result.origins[group] = COMMAND_LINE if is_typed else files[0].place(group)
            raise precedence.no_option(group, name, self.repo.get_group_options(group)) from None
        except KeyError as error:
            raise RefusedError(f"hydra.job.env_copy: the environment has no variable {error}.") from None
        except RecursionError:
            raise RefusedError("A config builds on itself through its defaults list.") from None
        except ValueError as error:  # as Hydra reports a malformed header or defaults list
            raise HydraException(error) from None

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, self.repo = super()._parse_overrides_and_create_caching_repo(config_name, [*map(str, self.others)])
        self.files = cast(Repository, self.repo.delegate).files
        changes = [item for item in self.ours if item.prefix != "~"]
        given = [(item.key, item.value()) for item in changes]
        picks, values = recipe.split_picks((pair for pair in given if pair[0] != "recipe"), self.repo.get_group_options)
        if (name := dict(given).get("recipe")) is not None:
            picks["recipe"] = recipe.as_option(str(name))
        keys = [key for key, _ in given]
        for group in picks.keys() & keys:
            if f"{group}._target_" in keys[: keys.index(group)]:
                raise RefusedError(f"{group}._target_: {group}={picks[group]} is chosen too. Keep one.")
        plain = [item.key for item in changes if not item.prefix and not self.sweep]
        self.command_line = Layer(values, lambda key: COMMAND_LINE, picks, must_exist=plain)
        choices = [str(Override.literal(group, name)) for group, name in picks.items()]
        return parsed + OverridesParser.create().parse_overrides(choices), self.repo

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        # A launcher of the user's own, say, is merged as their other files are.
        hydras = [each for each in defaults if str(each.config_path).startswith("hydra/")]
        hydras = [each for each in hydras if each.config_path not in self.files]
        if str(hydras) not in _HYDRA_NODES:
            _HYDRA_NODES[str(hydras)] = pickle.dumps(super()._compose_config_from_defaults_list(hydras, repo))
        merger = Merger(pickle.loads(_HYDRA_NODES[str(hydras)]), self.result.origins)
        OmegaConf.clear_cache(merger.composed)  # of ${now:...}
        unasked, (*files, command_line) = self._layers([default for default in defaults if default not in hydras])
        for layer in unasked:
            merger.add(layer)
        merger.chosen = self.result.chosen
        for layer in files:
            merger.add(layer)
        with suppress(*[SettingError] if self.sweep else []):  # it may fit only the recipes or options that are swept
            merger.add(command_line)
            for item in self.ours:
                if item.prefix == "~":
                    merger.remove(item.key)
        self.result.written = str([layer.values for layer in [*files, command_line]])
        merger.fill_defaults()
        for item in self.others:
            top, _, rest = item.key.partition(".")
            self.result.origins.setdefault(top, COMMAND_LINE)
            self.result.origins[item.key] = COMMAND_LINE
            is_known = top in list(merger.composed) or repo.group_exists(item.key.partition("@")[0])
            if not (is_known or item.prefix or item.for_hydra or self.sweep):
                raise unknown_key(top, [*merger.composed, "recipe"], value={rest: None} if rest else None)
        return merger.composed

    def _layers(self, defaults: list[ResultDefault]) -> tuple[list[Layer], list[Layer]]:
        """The primary config stands after the options of our groups, and before the recipe and the user's groups."""
        end = next(index for index, default in enumerate(defaults) if default.primary) + 1
        layers = [*map(self._layer, defaults), self.command_line]
        has_recipe = any("recipe" in layer.picks for layer in layers)
        start = end if has_recipe else end + 1
        names = [str(default.config_path) for default in reversed(defaults[start:])]
        self.result.folders[:0] = [str(self.files[name].path.parent) for name in names if name.startswith("recipe/")]
        first, users = precedence.in_order(layers[:end], layers[end:start], layers[start:])
        self.has_recipe = has_recipe or layers[end] in first
        return [*first, *self.beneath], users

    def _layer(self, default: ResultDefault) -> Layer:
        loaded, name = self._load_single_config(default, self.repo), str(default.config_path)
        file, group = self.files.get(name), name.partition("/")[0]
        values = recipe.dotted_values(unresolved(loaded.config).items())
        entries: Any = loaded.defaults_list
        return Layer(
            [(f"{key}.kind" if key in SECTIONS else key, value) for key, value in values],
            lambda key: file.place(key.removeprefix(f"{default.package}.")) if file else name,
            {entry.group.lstrip("/"): entry.value for entry in entries if entry.is_override()},
            group if group in SECTIONS and default.package in (group, "") else None,
        )

    def _complete(self, hydra: DictConfig) -> None:
        """Makes Hydra's own node tell what the user typed, and what won."""
        if hydra.job.chdir:
            raise RefusedError("hydra.job.chdir: a run stays in the working directory, where its relative paths begin.")
        choices = hydra.runtime.choices
        with open_dict(hydra):
            for name in hydra.job.env_copy:  # Hydra has copied the value itself, which may be a secret
                hydra.job.env_set[name] = f"${{oc.env:{name}}}"
            for group in precedence.KINDS:
                section = unresolved(self.result.config[group])
                if precedence.is_kind(group, choices[group]):
                    choices[group] = "custom" if "_target_" in section else section["kind"]
            choices.recipe = choices.recipe if self.has_recipe else None
        record_overrides(hydra, [item for item in self.typed if not item.for_hydra])


def record_overrides(hydra: DictConfig, overrides: Sequence[Override]) -> None:
    hydra.overrides.task = [*map(str, overrides)]
    parsed, style = [], hydra.job.config.override_dirname
    for override in overrides:
        with suppress(HydraException):  # a key with a glob in it
            parsed.append(OverridesParser.create().parse_override(str(override)))
    hydra.job.override_dirname = get_overrides_dirname(parsed, style.exclude_keys, style.item_sep, style.kv_sep)


@contextmanager
def refusing_hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause = f" {error.__cause__}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
        message = f"{error}{cause}".partition("Config search path")[0].strip()
        for extra in _EXTRAS:
            if "Could not find" in message and extra in message.splitlines()[0]:
                message += f"\nIf the plugin is not installed, run: pip install 'pipetrain[{extra}]'"
        raise RefusedError(f"Hydra: {message}") from None
