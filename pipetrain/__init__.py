"""A declarative pipeline-parallel trainer for unedited PyTorch models.

The public API is the names in `__all__`. The functions load on first use, so that `pipetrain --help` stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipetrain.utils.errors import RefusedError, RunError

if TYPE_CHECKING:
    from pipetrain.cli.api import train
    from pipetrain.cli.job import load_config

__version__ = "0.1.0"
__all__ = ["RefusedError", "RunError", "__version__", "load_config", "train"]

_HOMES = {"load_config": "cli.job", "train": "cli.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipetrain' has no attribute {name!r}")
    return getattr(import_module(f"pipetrain.{_HOMES[name]}"), name)
