"""Datasets, tokenizers and the loader."""

import dataclasses
import importlib

from pipetrain.config.data_sources import check_source
from pipetrain.data.context import DataRules, SourceContext
from pipetrain.data.dataset import Data
from pipetrain.data.legacy import version_1
from pipetrain.data.sources.custom import build_collate

__all__ = ["Data", "DataRules", "SourceContext", "load_data"]


def load_data(context: SourceContext) -> Data:
    """Every rank may call this at once: one prepares the data, and the others wait for it."""
    check_source(context.data, context.model)
    source = importlib.import_module(f"{__name__}.sources.{context.data.kind}")
    is_old = context.rules.version == 1
    data: Data = source.load(version_1.context(context) if is_old else context)
    if is_old and context.data.train is None:
        data.notes.append(version_1.NOTE)
    if context.data.collate is not None:
        data = dataclasses.replace(data, collate=build_collate(context.data.collate, context.seed), thread_safe=False)
    return data
