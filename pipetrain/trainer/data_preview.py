"""`pipetrain data`: the samples that a run would get, loaded in this process."""

import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from pipetrain.config.schema import Config
from pipetrain.config.search import changed
from pipetrain.data import Data, DataRules, load_data
from pipetrain.data.column_roles import column_roles
from pipetrain.data.dataset import Batch
from pipetrain.data.loader import Loader
from pipetrain.data.selection import Interleaved
from pipetrain.data.streams.stream import Stream
from pipetrain.data.survey import microbatch_of
from pipetrain.data.tokenizers.choice import open_tokenizer
from pipetrain.report.data_view import DataView
from pipetrain.trainer.build import source_context

_SHOWN = 3  # samples, or sources of a mixture if it has more, up to twice that
_MEASURED, _SECONDS = 2000, 10  # whichever is reached first
_ALONE = {"train.batch_size": 1, "train.microbatch_size": 1, "data.packing": False, "data.prefetch": False}


def preview_data(config: Config) -> DataView:
    """Each sample is collated alone, as only the collate function tells what the model gets."""
    config = changed(config, _ALONE)
    context, _ = source_context(changed(config, {"train.init_from": None}), DataRules())
    data = load_data(context)
    view = DataView(config, data, column_roles(context), functools.cache(lambda: _saved_tokenizer(config, data)))
    is_stream = isinstance(data.train, Stream)
    for title, index in () if is_stream else _to_show(data):
        view.show(title, _sample(config, data, index))
    for batch in _first_samples(config, data, view):
        if is_stream and view.measured < _SHOWN:
            view.show(f"Sample {view.measured + 1}", batch)
        view.measure(batch)
    if data.longest:
        view.measure_longest(_sample(config, data, data.longest[0]))
    return view


def _to_show(data: Data) -> list[tuple[str, int]]:
    """The first of each source, or samples from the start, the middle and the end, where classes may differ."""
    train, size = data.train, len(data.train)
    if isinstance(train, Interleaved):
        firsts = [(name, train.position(at, 0)) for at, name in enumerate(train.names) if len(train.datasets[at])]
        return [(f"Sample 1 of {name}", index) for name, index in firsts[: 2 * _SHOWN]]
    indices = dict.fromkeys(number * (size - 1) // (_SHOWN - 1) for number in range(_SHOWN))
    return [(f"Sample {index + 1:,}", index) for index in indices]


def _sample(config: Config, data: Data, index: int) -> Batch:
    return microbatch_of(data, config.data, [index], config.launch.timeout)


def _first_samples(config: Config, data: Data, view: DataView) -> Iterator[Batch]:
    """Shuffled, so that they stand for the rest."""
    loader = Loader(data, dataclasses.replace(config.data, shuffle=True), config.train)
    deadline = time.monotonic() + _SECONDS
    for number, step in enumerate(itertools.islice(loader, _MEASURED), 1):
        yield step.microbatches[0].batch
        view.is_whole = loader.state_dict()["epoch"] > 0
        if view.is_whole or (number >= _SHOWN and time.monotonic() > deadline):
            return


def _saved_tokenizer(config: Config, data: Data) -> Any:
    """The one that the run would save with its model, or None."""
    with tempfile.TemporaryDirectory() as folder:
        data.save_tokenizer(folder)
        return open_tokenizer("data.tokenizer", folder, config.model.trust_remote_code)
