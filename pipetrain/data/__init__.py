"""Datasets, tokenizers and the loader."""

import dataclasses
import importlib

from pipetrain.config.schema import Config
from pipetrain.data.custom import build_collate
from pipetrain.data.dataset import Data
from pipetrain.errors import RefusedError

__all__ = ["Data", "load_data"]

_TASKS = {
    "text": ("causal_lm", "masked_lm", "seq2seq"),
    "tokens": ("causal_lm", "masked_lm", "seq2seq"),
    "instruct": ("causal_lm", "seq2seq"),
    "labelled": ("text_classification",),
    "images": ("image_classification",),
}


def load_data(config: Config) -> Data:
    """The data that `config` names. Every rank may call this at once: one prepares, and the others wait for it."""
    kind, task = config.data.kind, config.model.task
    if kind in _TASKS and config.model.kind == "hf" and task not in _TASKS[kind]:
        sources = " or ".join(f"data={name}" for name, tasks in _TASKS.items() if task in tasks)
        raise RefusedError(
            f"data={kind} does not fit model.task={task}. Set model.task to {' or '.join(_TASKS[kind])}, "
            f"or use {sources}."
        )
    data: Data = importlib.import_module(f"{__name__}.{kind}").load(config)
    if config.data.collate is not None:
        data = dataclasses.replace(data, collate=build_collate(config), thread_safe=False)
    return data
