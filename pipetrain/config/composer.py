"""Hydra's composition of a job's config, from overrides as the user typed them."""

import os
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config import deepspeed, precedence, recipe
from pipetrain.config.composition import COMMAND_LINE, Composition, unresolved
from pipetrain.config.overrides import Override, parse
from pipetrain.config.precedence import Layer, Merger
from pipetrain.config.repository import PRIMARY, Repository
from pipetrain.config.typed import SECTIONS, SettingError, unknown_key
from pipetrain.utils import bundled
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.hydra_private import ConfigLoaderImpl, create_config_search_path, get_overrides_dirname

_EXTRAS = ("optuna", "joblib", "submitit")
_HYDRA_NODES: dict[str, bytes] = {}  # by defaults list; building one again is a third of a composition


class Composer(ConfigLoaderImpl):
    """The config loader that Hydra's sweepers, launchers, `--info` and completion are given."""

    def __init__(self, config_dir: str | os.PathLike[str] | None = None) -> None:
        self.recorded: recipe.ConfigFile | None = None  # a run's settings, which take the quickstart's place
        setup_globals()
        if type(version.getbase()) is object:  # not set, as it would be by a caller's own @hydra.main
            version.setbase("1.3")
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
        # A record holds what its DeepSpeed config gave, and what was set over that.
        is_recorded = self.recorded and not draft.sets("deepspeed.config")
        if sweep or is_recorded or draft.written["deepspeed"]["config"] is None:
            return draft
        settings = draft.settings()
        if settings["deepspeed"]["config"] is None:
            return draft
        with draft.resolving():
            found = deepspeed.translate(settings, draft.chosen, draft.folders)
        beneath = Layer().extend([*found.settings.items()], lambda key: str(found.path))
        composition = _JobLoader(self, arguments, sweep, beneath).compose()
        composition.notes = found.notes
        composition.chosen.update(found.settings)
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
        self.recorded, self.quickstart_keys = composer.recorded, set[str]()
        self.typed, self.sweep, self.beneath = [*map(Override.parse, arguments)], sweep, beneath
        overrides = [item for item in self.typed if item.for_hydra or not (sweep and item.is_sweep())]
        self.ours = [item for item in overrides if item.key.partition(".")[0] in (*SECTIONS, "recipe")]
        self.others = [item for item in overrides if item not in self.ours]
        self.result = Composition(DictConfig({}), folders=[*filter(None, [composer.config_dir]), os.getcwd()])

    def compose(self) -> Composition:
        with self.result.resolving(), refusing_hydra_errors():
            try:
                config = self.load_configuration(PRIMARY, [], RunMode.MULTIRUN if self.sweep else RunMode.RUN)
            except KeyError as error:
                raise RefusedError(f"hydra.job.env_copy: the environment has no variable {error}.") from None
            except RecursionError:
                raise RefusedError("A config builds on itself through its defaults list.") from None
            except ValueError as error:  # as Hydra reports a malformed header or defaults list
                raise HydraException(error) from None
        self._complete(config.hydra)
        self.result.written = unresolved(config)
        return self.result

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, self.repo = super()._parse_overrides_and_create_caching_repo(config_name, [*map(str, self.others)])
        self.files = cast(Repository, self.repo.delegate).files
        changes = [item for item in self.ours if item.prefix != "~"]
        given = precedence.kinds_as_groups([(item.key, item.value()) for item in changes])
        settings = [(key, value) for key, value in given if key != "recipe"]
        self.picks, values = recipe.split_picks(settings, self.repo, lambda key: COMMAND_LINE)
        picks = dict(self.picks)
        if (name := dict(given).get("recipe")) is not None:
            picks["recipe"] = recipe.as_option(str(name))
        plain = [item.key for item in changes if not item.prefix and not self.sweep]
        self.command_line = Layer(picks=[*picks], must_exist=plain).extend(values, lambda key: COMMAND_LINE)
        return parsed + [parse(str(Override.literal(group, name))) for group, name in picks.items()], self.repo

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        # A launcher of the user's own, say, is merged as their other files are.
        hydras = [each for each in defaults if str(each.config_path).startswith("hydra/")]
        hydras = [each for each in hydras if each.config_path not in self.files]
        if str(hydras) not in _HYDRA_NODES:
            _HYDRA_NODES[str(hydras)] = pickle.dumps(super()._compose_config_from_defaults_list(hydras, repo))
        self.result.config = composed = pickle.loads(_HYDRA_NODES[str(hydras)])
        OmegaConf.clear_cache(composed)  # of ${now:...}
        merger = Merger(self.result)
        unasked, files = self._layers([default for default in defaults if default not in hydras])
        for layer in unasked:
            merger.add(layer)
        self.result.chosen.clear()
        for layer in files[:-1]:
            merger.add(layer)
        with suppress(*[SettingError] if self.sweep else []):  # it may fit only the recipes or options that are swept
            merger.add(self.command_line)
            for item in self.ours:
                if item.prefix == "~":  # a run's first command, when repeated, finds its key gone from the record
                    with suppress(*[SettingError] if item.key in self.quickstart_keys else []):
                        merger.remove(item.key)
        self.result.layers = str([layer.values for layer in files])
        merger.fill_defaults()
        for item in self.others:
            top, _, rest = item.key.partition(".")
            self.result.origins.setdefault(top, COMMAND_LINE)
            self.result.origins[item.key] = COMMAND_LINE
            self.result.chosen.add(item.key)
            is_known = top in list(composed) or repo.group_exists(item.key.partition("@")[0])
            if not (is_known or item.prefix or item.for_hydra or self.sweep):
                raise unknown_key(top, [*composed, "recipe"], value={rest: None} if rest else None)
        return composed

    def _layers(self, defaults: list[ResultDefault]) -> tuple[list[Layer], list[Layer]]:
        """The layers that nobody asked for, and the user's, each in the order of merging.

        Hydra lists every option first, then the primary config, the recipe and the user's groups. Here an option moves
        to the last layer that picks it, so `mesh=pp4` beats a recipe's `mesh.pp`.
        """
        end = next(index for index, default in enumerate(defaults) if default.primary)
        options: dict[str, Layer] = {}
        for default in defaults[:end]:
            group = re.split("[./]", str(default.package or default.config_path))[0]
            self._read(default, options.setdefault(group, Layer(group=group)))
        presets = [ResultDefault(f"{group}/{name}", package=group) for group, name in recipe.bundled_picks(self.picks)]
        primary, *files = [*(self._read(each, Layer()) for each in [*defaults[end:], *presets]), self.command_line]
        pickers = {group: layer for layer in files for group in layer.picks}
        quickstart = [] if "recipe" in pickers else [files.pop(0)]
        names = [str(default.config_path) for default in reversed(defaults[end + 1 + len(quickstart) :])]
        self.result.folders[:0] = [str(self.files[name].path.parent) for name in names if name.startswith("recipe/")]
        users = []
        for layer in files:
            users += [*(options.pop(group) for group in list(options) if pickers.get(group) is layer), layer]
        if any(layer.gives_model() for layer in users):
            quickstart = []
        self.result.is_quickstart = bool(quickstart)
        self.has_recipe = "recipe" in pickers or bool(quickstart and not self.recorded)
        if quickstart and self.recorded:
            self.quickstart_keys = set(quickstart[0].origins)
            quickstart = [Layer().extend(recipe.dotted_values(self.recorded.content.items()), self.recorded.place)]
        return [*options.values(), primary, *quickstart, *self.beneath], users

    def _read(self, default: ResultDefault, layer: Layer) -> Layer:
        loaded, name = self._load_single_config(default, self.repo), str(default.config_path)
        file = self.files.get(name)
        layer.picks += [entry.group.lstrip("/") for entry in cast(Any, loaded.defaults_list) if entry.is_override()]
        values = recipe.dotted_values(unresolved(loaded.config).items())
        return layer.extend(
            [(f"{key}.kind" if key in SECTIONS else key, value) for key, value in values],
            lambda key: file.place(key.removeprefix(f"{default.package}.")) if file else name,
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
                section = self.result.config[group]
                if precedence.is_kind(group, choices[group]):
                    choices[group] = "custom" if "_target_" in list(section) else section.kind
            choices.recipe = choices.recipe if self.has_recipe else None
        record_overrides(hydra, [item for item in self.typed if not item.for_hydra])


def record_overrides(hydra: DictConfig, overrides: Sequence[Override]) -> None:
    hydra.overrides.task = [*map(str, overrides)]
    parsed, style = [], hydra.job.config.override_dirname
    for override in overrides:
        with suppress(HydraException):  # a key with a glob in it
            parsed.append(parse(str(override)))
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
