"""Steps of tokenising that the sources of text share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from pipetrain.config.schema import DataConfig
from pipetrain.data.cache import Entry, Writer, cached
from pipetrain.data.dataset import Batch
from pipetrain.data.progress import progress
from pipetrain.data.tally import Tally
from pipetrain.errors import RefusedError

T = TypeVar("T")
_GROUP_CHARACTERS = 2**18
_GROUP_ITEMS = 1024


def in_groups(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Enough at a time for a tokenizer's threads, and little enough for memory to stay flat."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += characters(item)
        if size >= _GROUP_CHARACTERS or len(group) >= _GROUP_ITEMS:
            yield group
            group, size = [], 0
    if group:
        yield group


def reading_settings(config: DataConfig) -> list[Any]:
    """The settings that decide what text comes out of the files."""
    return [config.kind, config.encoding, config.columns]


def find_alphabet(config: DataConfig, files: Sequence[Path], texts: Iterable[str]) -> str:
    def build(_: Writer) -> dict[str, Any]:
        alphabet: set[str] = set()
        with progress("Finding the characters of", files) as advance:
            for text in texts:
                alphabet.update(text)
                advance(len(text))
        return {"alphabet": "".join(sorted(alphabet))}

    return cached(files, ["alphabet", reading_settings(config)], build).facts["alphabet"]


def fit(ids: np.ndarray, prefix: Sequence[int], suffix: Sequence[int], seq_len: int) -> tuple[np.ndarray, bool]:
    """`ids` between their special tokens, and whether their end had to be cut off."""
    room = seq_len - len(prefix) - len(suffix)
    if room < 1:
        raise RefusedError(f"data.seq_len={seq_len} leaves no room beside the tokenizer's special tokens. Raise it.")
    return np.concatenate([prefix, ids[:room], suffix]).astype(np.int32), len(ids) > room


class RowWriter:
    """Writes samples of varying length for `Rows`."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._count = self._max_id = 0

    def add(self, **sequences: np.ndarray) -> None:
        for name, ids in sequences.items():
            self._writer.append(f"{name}.ends", [self._writer.append(name, ids, "int32")], "int64")
            self._max_id = max(self._max_id, int(ids.max(initial=0)))
        self._count += 1

    def finish(self, source: str, tally: Tally) -> dict[str, Any]:
        """The facts to keep in the cache."""
        if not self._count:
            raise RefusedError("\n".join([f"{source} is empty: it has no record to train on.", *tally.notes()]))
        return {"max_id": self._max_id, "notes": tally.notes()}


@dataclass(frozen=True)
class Rows:
    entry: Entry

    def __len__(self) -> int:
        return len(self.entry.arrays["input_ids.ends"])

    def __getitem__(self, index: int) -> Batch:
        return {name: self.sequence(name, index) for name in ("input_ids", "labels")}

    def sequence(self, name: str, index: int) -> torch.Tensor:
        ends = self.entry.arrays[f"{name}.ends"]
        return torch.from_numpy(self.entry.arrays[name][ends[index - 1] if index else 0 : ends[index]].astype(np.int64))
