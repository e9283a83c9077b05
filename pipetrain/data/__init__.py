"""Datasets, tokenizers and the loader."""

import dataclasses
import importlib

from pipetrain.config.rules import check_task
from pipetrain.config.schema import Config
from pipetrain.data.custom import build_collate
from pipetrain.data.dataset import VERSION, Data

__all__ = ["VERSION", "Data", "load_data"]


def load_data(config: Config, *, version: int = VERSION) -> Data:
    """The data that `config` names. Every rank may call this at once: one prepares, and the others wait for it.

    `version` is that of the rules for making samples. A resumed run keeps the one that it began with.
    """
    check_task(config)
    config = dataclasses.replace(config, data=dataclasses.replace(config.data, seq_len=config.data.seq_len or 128))
    data: Data = importlib.import_module(f"{__name__}.{config.data.kind}").load(config)
    if config.data.collate is not None:
        data = dataclasses.replace(data, collate=build_collate(config), thread_safe=False)
    return data
