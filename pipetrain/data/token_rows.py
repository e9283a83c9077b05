"""Tokenised records of varying length, as the cache holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipetrain.config.schema import DataConfig
from pipetrain.data.collate import Pad
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Batch, Data, Dataset, Extent, Subset
from pipetrain.data.io.cache import Entry, Writer
from pipetrain.data.io.files import describe
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.tokenizers.tokenizer import Tokenizer
from pipetrain.utils.errors import RefusedError


def name_limit(config: DataConfig, limit: int | None) -> str:
    return f"data.seq_len={limit}" if config.seq_len else f"the model's {limit} positions"


def fit(ids: np.ndarray, prefix: Sequence[int], suffix: Sequence[int], limit: int | None) -> tuple[np.ndarray, bool]:
    """`ids` between their special tokens, and whether their end had to be cut off, as a tokenizer truncates."""
    room = len(ids) if limit is None else limit - len(prefix) - len(suffix)
    if room < 1 and limit is not None:
        raise RefusedError(f"data.seq_len={limit} leaves no room beside the tokenizer's special tokens. Raise it.")
    return np.concatenate([prefix, ids[:room], suffix]).astype(np.int32), len(ids) > room


class RowWriter:
    """Writes samples of varying length for `Rows`."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._max_id = self._width = 0

    def add(self, **sequences: np.ndarray) -> None:
        for name, ids in sequences.items():
            self._writer.append(f"{name}.ends", [self._writer.append(name, ids, "int32")], "int64")
            self._max_id, self._width = max(self._max_id, int(ids.max(initial=0))), max(self._width, len(ids))

    def finish(self, stats: ReadStats) -> dict[str, Any]:
        """The metadata to keep in the cache."""
        return {"max_id": self._max_id, "width": self._width, "notes": stats.notes()}


@dataclass(frozen=True)
class Rows:
    entry: Entry

    def required(self, source: str) -> "Rows":
        if not len(self):
            lines = [f"{source} is empty: it has no record to train on.", *self.entry.metadata["notes"]]
            raise RefusedError("\n".join(lines))
        return self

    def __len__(self) -> int:
        return len(self.entry.arrays.get("input_ids.ends", ()))

    def __getitem__(self, index: int) -> Batch:
        return {name: self.sequence(name, index) for name in ("input_ids", "labels")}

    def sequence(self, name: str, index: int) -> torch.Tensor:
        ends = self.entry.arrays[f"{name}.ends"]
        return torch.from_numpy(self.entry.arrays[name][ends[index - 1] if index else 0 : ends[index]].astype(np.int64))

    def lengths(self) -> np.ndarray:
        """A row for each kind of sequence, and a column for each sample."""
        return np.stack(
            [np.diff(ends, prepend=0) for name, ends in self.entry.arrays.items() if name.endswith(".ends")]
        )


def padded_data(
    context: SourceContext,
    parts: Sequence[Rows],
    splits: tuple[Dataset, Dataset | None],
    tokenizer: Tokenizer,
    *,
    left: bool = False,
    **fields: Any,
) -> Data:
    """`splits` are subsets of `parts` to train and evaluate on. `fields` are the remaining ones of `Data`."""
    # Without data.seq_len, padding stops at the longest sequence, and so stays within the model's positions.
    pad_id, width = tokenizer.padding_id(), context.data.seq_len or max(part.entry.metadata["width"] for part in parts)
    max_id = max(pad_id, *(part.entry.metadata["max_id"] for part in parts))
    return Data(
        *splits,
        collate=Pad(pad_id, width, left=left),
        extent=Extent(describe(context.data), max_id, width),
        save=tokenizer.save,
        thread_safe=True,
        longest=_longest(splits[0]),
        **fields,
    )


def _longest(dataset: Any) -> tuple[int, ...]:
    """Of `Rows` or a subset of them: the sample with the most tokens, then those with the longest of each sequence."""

    def lengths(part: Any) -> np.ndarray:
        return lengths(part.dataset)[:, part.indices] if isinstance(part, Subset) else part.lengths()

    found = lengths(dataset)
    return tuple(dict.fromkeys([int(found.sum(0).argmax()), *found.argmax(1).tolist()]))
