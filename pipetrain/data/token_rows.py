"""Tokenised records of varying length, as the cache holds them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipetrain.data.collate import Pad
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Batch, Data, Dataset, Extent, Subset
from pipetrain.data.io.cache import Entry, Writer, cached
from pipetrain.data.splits import Splits
from pipetrain.data.tokenizers.tokenizer import Tokenizer
from pipetrain.utils.errors import RefusedError


def fit(ids: np.ndarray, prefix: Sequence[int], suffix: Sequence[int], limit: int | None) -> tuple[np.ndarray, bool]:
    """`ids` between their special tokens, and whether their end had to be cut off, as a tokenizer truncates."""
    room = len(ids) if limit is None else limit - len(prefix) - len(suffix)
    if room < 1 and limit is not None:
        raise RefusedError(f"data.seq_len={limit} leaves no room beside the tokenizer's special tokens. Raise it.")
    return np.concatenate([prefix, ids[:room], suffix]).astype(np.int32), len(ids) > room


def write_row(writer: Writer, **sequences: np.ndarray) -> None:
    """One sample, for `Rows` to read."""
    for name, ids in sequences.items():
        writer.append(f"{name}.ends", [writer.append_ids(name, ids, "int32")], "int64")


@dataclass(frozen=True)
class Rows:
    entry: Entry

    def __len__(self) -> int:
        return len(self.entry.arrays.get("input_ids.ends", ()))

    def __getitem__(self, index: int) -> Batch:
        return {name: self.sequence(name, index) for name in ("input_ids", "labels")}

    def sequence(self, name: str, index: int, like: str = "") -> torch.Tensor:
        """It may be as long as the sequence that it is `like`, and have no ends of its own."""
        return torch.from_numpy(self.entry.run(name, f"{like or name}.ends", index).astype(np.int64))

    def lengths(self) -> np.ndarray:
        """A row for each kind of sequence, and a column for each sample."""
        return np.stack([np.diff(at, prepend=0) for name, at in self.entry.arrays.items() if name.endswith(".ends")])


def read_rows(context: SourceContext, files: Splits, fingerprint: Any, tokenise: Callable[..., Any]) -> list[Rows]:
    """Those of each of `files.parts`, as `tokenise(context, paths, writer)` writes them unless the cache has them."""
    parts = []
    for reader, paths in context.readers(files.parts):
        settings = [reader.reading_settings(), context.name_limit(), fingerprint]
        parts.append(Rows(cached(paths, settings, functools.partial(tokenise, reader, paths))))
        dropped = [note for note in parts[-1].entry.metadata["notes"] if " dropped because " in note]
        if reader.keeps_all and dropped:
            raise RefusedError("\n".join(["`pipetrain predict` writes a line for each record, but:", *dropped]))
    if not len(parts[0]):
        use = "evaluate" if context.only_evaluates else "train"
        lines = [f"{context.source} is empty: it has no record to {use} on.", *parts[0].entry.metadata["notes"]]
        raise RefusedError("\n".join(lines))
    return parts


def padded_data(
    context: SourceContext, parts: list[Rows], splits: tuple[Dataset, Dataset | None], tokenizer: Tokenizer, **rest: Any
) -> Data:
    """`splits` are subsets of `parts` to train and evaluate on. `rest` are the remaining fields of `Data`."""
    # Without data.seq_len, padding stops at the longest sequence, and so stays within the model's positions.
    pad_id, width = tokenizer.padding_id(), context.data.seq_len or max(part.entry.metadata["width"] for part in parts)
    max_id = max(pad_id, *(part.entry.metadata["max_id"] for part in parts))
    return Data(
        *splits,
        collate=Pad(pad_id, width, left=tokenizer.pads_left and context.rules.version > 1),
        extent=Extent(context.source, max_id, width),
        save=tokenizer.save,
        thread_safe=True,
        longest=longest(lengths(splits[0])),
        **rest,
    )


def lengths(dataset: Any) -> np.ndarray:
    """Of `Rows` or a subset of them."""
    return lengths(dataset.dataset)[:, dataset.indices] if isinstance(dataset, Subset) else dataset.lengths()


def longest(found: np.ndarray) -> tuple[int, ...]:
    """From their `lengths`: the sample with the most tokens, then those with the longest of each sequence."""
    return tuple(dict.fromkeys([int(found.sum(0).argmax()), *found.argmax(1).tolist()]))
