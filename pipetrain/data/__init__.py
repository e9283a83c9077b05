"""Datasets, tokenizers and the loader."""

import dataclasses
import functools
import importlib

from pipetrain.config.data_sources import check_source
from pipetrain.data.context import DataRules, SourceContext
from pipetrain.data.dataset import Data
from pipetrain.data.io.columns import MissingColumns
from pipetrain.data.legacy import version_1
from pipetrain.data.mixture import limit_samples, load_mixture
from pipetrain.data.row_order import collate_in_order
from pipetrain.data.sources.custom import build_collate
from pipetrain.data.splits import is_split_note
from pipetrain.data.streams.stream import Stream
from pipetrain.utils.errors import RefusedError

__all__ = ["Data", "DataRules", "SourceContext", "load_data"]


def load_data(context: SourceContext) -> Data:
    """Every rank may call this at once: one prepares the data, and the others wait for it."""
    check_source(context.data, context.model, context.command)
    source = importlib.import_module(f"{__name__}.sources.{context.data.kind}")
    is_old = context.rules.version == 1
    context = version_1.context(context) if is_old else context
    if context.eval_paths:
        context = dataclasses.replace(context, data=dataclasses.replace(context.data, eval_fraction=0))
    try:
        data: Data = load_mixture(source.load, context) if context.data.sources else source.load(context)
    except MissingColumns as error:
        if context.command != "predict" or context.eval_paths:
            raise
        raise RefusedError(f"{error}\nA file to predict on belongs in data.eval_path, not in data.path.") from None
    if context.only_evaluates:
        data.eval, data.notes = data.train, [note for note in data.notes if not is_split_note(note)]
    if context.eval_paths and data.eval is None:
        problem = f"data.eval_path: {', '.join(context.eval_paths)} has no sample to evaluate on."
        raise RefusedError("\n".join([problem, *data.notes]))
    if context.command != "train" and not context.eval_paths:
        _check_held_out(context, data)
    if context.data.max_samples and context.command == "train" and not isinstance(data.train, Stream):
        data = limit_samples(data, context.data.max_samples)  # a stream stops itself
    if is_old and context.data.kind != "custom":
        data.notes.append(version_1.NOTE)
    if context.data.collate is not None:
        collate = build_collate(context.data.collate, context.seed)
        collate = functools.partial(collate_in_order, collate) if context.command == "predict" else collate
        data = dataclasses.replace(data, collate=collate, thread_safe=False)
    return data


def _check_held_out(context: SourceContext, data: Data) -> None:
    is_own = context.data.kind == "custom"
    key = "data.eval" if is_own else "data.eval_path"
    if not data.has_eval:
        raise RefusedError(f"`pipetrain {context.command}` needs evaluation samples, but there are none. Set {key}.")
    if not is_own:
        data.notes.append(f"Only the evaluation samples are used. To use all of a file, name it in {key}")
