"""Where Hydra finds configs: the user's folders, conf/, and recipes."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipetrain.config import recipe
from pipetrain.config.precedence import is_kind
from pipetrain.config.recipe import ConfigFile
from pipetrain.config.typed import SECTIONS
from pipetrain.utils import bundled
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.hydra_private import ConfigRepository, FileConfigSource

PRIMARY = "pipetrain"  # conf/config.yaml, under a name that a user's own config.yaml does not hide


class _Folder(FileConfigSource):
    """Reads a folder's files within our limits, and keeps their line numbers."""

    def __init__(self, provider: str, path: str, repository: "Repository") -> None:
        super().__init__(provider, path)
        self.repository = repository

    def is_config(self, config_path: str) -> bool:
        return ".." not in config_path.split("/") and super().is_config(config_path)

    def read(self, config_path: str) -> ConfigFile:
        path = Path(self.path, self._normalize_file_name(config_path))
        return recipe.read_recipe(path, []) if config_path.startswith("recipe/") else ConfigFile.read(path)

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.repository.files[config_path] = self.read(config_path)
        group, content = config_path.partition("/")[0], {"defaults": file.defaults} | file.content
        header: Any = {"package": "_global_"} if group == "recipe" else self._get_header_dict(file.header)
        if header["package"] == "_global_" and group not in SECTIONS:
            content = recipe.for_hydra(file, self.repository, group == "recipe")
        try:
            return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), header)
        except OmegaConfBaseException as error:
            key = str(error.full_key)
            raise RefusedError(f"{key}: {str(error).splitlines()[0]} ({file.place(key)})") from None


class _Bundled(_Folder):
    """conf/, with a `data` option for each source and a `recipe` option for any file."""

    def is_group(self, config_path: str) -> bool:
        return config_path in (*SECTIONS, "recipe") or super().is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.partition("/")
        return config_path == PRIMARY or (group == "recipe" and bool(name)) or name in bundled.groups().get(group, ())

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        groups = bundled.groups() | {"recipe": [*bundled.recipes()]}
        if results_filter == ObjectType.GROUP:
            return [] if config_path else [*groups]
        return groups.get(config_path, [])

    def read(self, config_path: str) -> ConfigFile:
        group, _, name = config_path.partition("/")
        if group == "recipe":
            return recipe.read_recipe(recipe.find_recipe(unquote(name)), [])
        if is_kind(group, name):  # its defaults go beneath every other config, once the kind that wins is known
            return ConfigFile(bundled.CONF / group, "", [], {"kind": name}, {})
        if config_path != PRIMARY:
            return super().read(config_path)
        file = super().read("config")
        file.defaults[:0] = [{name: None} for name in SECTIONS if name not in bundled.groups()]
        return file


class Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        for index, source in enumerate(self.sources):
            if source.scheme() == "file":
                kind = _Bundled if source.provider == "main" else _Folder
                self.sources[index] = kind(source.provider, source.path, self)
        # The user's option wins over a bundled one of its name. Hydra wants its structured source last.
        self.sources.sort(key=lambda source: 2 if source.provider == "schema" else source.provider == "main")
        self.files: dict[str, ConfigFile] = {}  # those read so far, by config path
        self.config_search_path = config_search_path

    def __deepcopy__(self, memo: Any) -> "Repository":
        """Hydra takes a copy for each composition, which would otherwise include its whole config store."""
        return Repository(self.config_search_path)
