"""`data.sources` and `data.max_samples`: each source is loaded as if it were alone, and training samples are drawn."""

import dataclasses
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from pipetrain.data.collate import stack
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Data, Extent
from pipetrain.data.io.cache import digest
from pipetrain.data.io.record_template import replaced_roles
from pipetrain.data.seeding import globals_kept
from pipetrain.data.selection import Interleaved, Resampled
from pipetrain.data.splits import describe_split, is_split_note
from pipetrain.data.token_rows import lengths, longest
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import counted


class _Waiting(Exception):
    """For the other sources' parts of something that all have in common."""


def source_contexts(context: SourceContext) -> list[SourceContext]:
    """One for each of `data.sources`. The first without columns or a template of its own reads `data.eval_path`."""
    sources, positions = context.data.sources or [], functools.cache(context.positions)
    reader = next((number for number, each in enumerate(sources) if not (each.columns or each.template)), 0)
    contexts = []
    for number, source in enumerate(sources):
        own = {name: value for name in ("path", "columns", "template") if (value := getattr(source, name))}
        if source.template and not source.columns:
            replaced = replaced_roles(source.template)
            own["columns"] = {role: name for role, name in context.data.columns.items() if role not in replaced}
        data = dataclasses.replace(context.data, sources=None, **own)
        settings: dict[str, Any] = {"key": f"data.sources.{number}.path", "reads_eval_path": number == reader}
        contexts.append(dataclasses.replace(context, data=data, positions=positions, **settings))
    return contexts


def load_mixture(load: Callable[[SourceContext], Data], context: SourceContext) -> Data:
    contexts = source_contexts(context)
    parts, names = _load_together(load, contexts), [each.source for each in contexts]
    _check_shapes(parts, names)
    sizes, weights = [len(part.train) for part in parts], [source.weight for source in context.data.sources or ()]
    counts = _counts(sizes, weights, context.data.max_samples)
    drawn = list(map(_resampled, parts, counts))
    train = Interleaved([part.train for part in drawn], names)
    held: list[Any] = [part.eval for part in parts if part.eval is not None]
    notes = list(dict.fromkeys(note for part in parts for note in part.notes if not is_split_note(note)))
    notes += [_describe_share(*share, len(train)) for share in zip(names, sizes, counts)]
    notes.append(describe_split(len(train), sum(map(len, held))))
    extents = [part.extent or Extent("", 0, 0) for part in parts]
    most_id, most_tokens = max(at.max_id for at in extents), max(at.longest for at in extents)
    widest = parts[[at.longest for at in extents].index(most_tokens)]  # whose collate pads far enough for all
    places = [(number, index) for number, part in enumerate(drawn) for index in part.longest]
    found = [_lengths(parts[number], train.datasets[number], [index]) for number, index in places]
    digests = [part.digest for part in drawn]
    return dataclasses.replace(
        widest,
        train=train,
        eval=ConcatDataset(held) if held else None,
        eval_record=functools.partial(_record, parts) if all(part.eval_record for part in parts) else None,
        notes=notes,
        info=max((part.info for part in parts), key=lambda info: info.vocab_size or 0),
        extent=widest.extent and Extent(", ".join(names), most_id, most_tokens),
        save=next((part.save for part in parts if part.save), None),
        thread_safe=all(part.thread_safe for part in parts),
        digest=digest(digests) if all(digests) else None,
        longest=tuple(train.position(*places[at]) for at in longest(np.hstack(found))) if places else (),
    )


def _record(parts: Sequence[Any], index: int) -> dict[str, Any]:
    for part in parts:
        if index < len(part.eval or ()):
            return part.eval_record(index)
        index -= len(part.eval or ())
    raise IndexError(index)


def limit_samples(data: Data, most: int) -> Data:
    """What is held out stays as it is."""
    if len(data.train) <= most:
        return data
    notes = [*data.notes, f"data.max_samples keeps {most:,} of the {len(data.train):,}, from all over the data"]
    return dataclasses.replace(_resampled(data, most), notes=notes)


def _load_together(load: Callable[[SourceContext], Data], contexts: Sequence[SourceContext]) -> list[Data]:
    """A source that has to wait for the others is loaded again after them. The cache keeps its work."""
    pools: dict[str, dict[int, Any]] = defaultdict(dict)
    loaded: dict[int, Data] = {}

    def pooled(number: int, name: str, own: Any) -> list[Any]:
        pools[name][number] = own
        if len(pools[name]) < len(contexts) and not loaded.keys() - pools[name].keys():
            raise _Waiting
        return [value for _, value in sorted(pools[name].items())]

    while len(loaded) < len(contexts):
        for number in sorted(set(range(len(contexts))) - set(loaded)):
            with suppress(_Waiting):
                loaded[number] = load(dataclasses.replace(contexts[number], pooled=functools.partial(pooled, number)))
    return [data for _, data in sorted(loaded.items())]


def _check_shapes(parts: Sequence[Data], names: Sequence[str]) -> None:
    for part, name in zip(parts, names):
        if not len(part.train):
            raise RefusedError(f"data.sources: {name} has no sample to train on. Remove it.")
    if parts[0].collate is not stack:
        return
    with globals_kept():
        shapes = [{key: list(np.shape(value)) for key, value in part.train[0].items()} for part in parts]
    for name, shape in zip(names, shapes):
        if shape != shapes[0]:
            raise RefusedError(
                f"data.sources: the samples of {names[0]} are {shapes[0]} and those of {name} are {shape}, but they "
                "must be alike. Save the files alike, or cut the longer samples with data.seq_len."
            )


def _counts(sizes: Sequence[int], weights: Sequence[float], most: int | None) -> list[int]:
    """In the weights' proportions, and the fewest with which every sample is trained on, unless that is over `most`."""
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    whole = max(size / share for size, share in zip(sizes, shares))
    counts = [round(whole * share) for share in shares]
    if most is not None and sum(counts) > most:
        ends = [round(most * share) for share in itertools.accumulate(shares)]
        counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    if sum(counts) > sys.maxsize:
        raise RefusedError(f"data.sources: the weights {min(weights):g} and {max(weights):g} are too far apart.")
    return counts


def _resampled(data: Data, count: int) -> Data:
    train, size = Resampled(data.train, count), len(data.train)
    largest = data.longest if count else ()  # a first pass leaves each sample in its place
    if largest and count < size:
        largest = longest(_lengths(data, train, range(count)))
    return dataclasses.replace(
        data, train=train, longest=largest, digest=data.digest and digest([data.digest, size, count])
    )


def _lengths(data: Data, train: Any, positions: Sequence[int]) -> np.ndarray:
    return lengths(data.train)[:, list(map(train.index, positions))]


def _describe_share(name: str, size: int, count: int, total: int) -> str:
    if count < size:
        drawn = f"out of its {size:,}"
    else:
        drawn = "each once" if count == size else f"its {size:,} repeated {count / size:,.2f} times"
    return f"{name} gives {counted(count, 'sample')} of an epoch ({count / total:.1%}): {drawn}"
