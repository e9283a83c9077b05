"""Every import from `hydra._internal`, which is why pyproject.toml pins Hydra's minor version.

`@hydra.main` is made of these parts. It cannot be used whole: it ends every failure with status 1, and creates the run
folder before the config is checked. `hydra.compose` would take over the search path of a program that calls us.
"""

from hydra._internal.config_loader_impl import ConfigLoaderImpl as ConfigLoaderImpl
from hydra._internal.config_loader_impl import get_overrides_dirname as get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository as ConfigRepository
from hydra._internal.config_repository import IConfigRepository as IConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource as FileConfigSource
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.utils import create_config_search_path as create_config_search_path
from hydra._internal.utils import get_args_parser as get_args_parser
