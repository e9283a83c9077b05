"""Datasets, tokenizers and the loader."""

import dataclasses
import importlib

from pipetrain.config.rules import check_task
from pipetrain.config.schema import Config
from pipetrain.data.custom import build_collate
from pipetrain.data.dataset import Data

__all__ = ["Data", "load_data"]


def load_data(config: Config) -> Data:
    """The data that `config` names. Every rank may call this at once: one prepares, and the others wait for it."""
    check_task(config)
    data: Data = importlib.import_module(f"{__name__}.{config.data.kind}").load(config)
    if config.data.collate is not None:
        data = dataclasses.replace(data, collate=build_collate(config), thread_safe=False)
    return data
