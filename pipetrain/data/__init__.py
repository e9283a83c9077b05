"""Datasets, tokenizers and the loader."""

import dataclasses
import importlib

from pipetrain.config.rules import check_task
from pipetrain.config.schema import Config
from pipetrain.data.dataset import VERSION, Context, Data
from pipetrain.data.legacy import version_1
from pipetrain.data.sources.custom import build_collate

__all__ = ["VERSION", "Context", "Data", "load_data"]


def load_data(config: Config, context: Context | None = None) -> Data:
    """The data that `config` names. Every rank may call this at once: one prepares, and the others wait for it."""
    check_task(config)
    context = context or Context()
    if context.version == 1:
        config, context = version_1.settings(config, context.old_seq_len), Context(1, context.day)
    data: Data = importlib.import_module(f"{__name__}.sources.{config.data.kind}").load(config, context)
    if context.version == 1 and config.data.kind != "custom":
        data.notes.append(version_1.NOTE)
    if config.data.collate is not None:
        data = dataclasses.replace(data, collate=build_collate(config), thread_safe=False)
    return data
