"""A user's iterable dataset, as `Data` holds it."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from pipetrain.data.checksums import Checksum


@dataclass(frozen=True)
class Head:
    """A stream's first samples, as a map-style dataset to plan from."""

    samples: Sequence[Any] = ()
    checksums: Sequence[Checksum] = ()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self.samples[index])  # a collate function may change its samples


class Stream(IterableDataset):
    """`dataset` is what `build` first returned. An epoch takes at most `limit` samples."""

    def __init__(self, key: str, dataset: Any, build: Callable[[], Any], limit: int | None = None) -> None:
        self.key, self.dataset, self.build, self.limit = key, dataset, build, limit
        self.head = Head()  # once it has been read
        claimed = None
        with suppress(TypeError, NotImplementedError):  # as from a wrapper around a stream with no length
            claimed = len(dataset) if isinstance(dataset, Sized) else None
        self.length = min(filter(None, (claimed, limit)), default=None)  # as stated, which may be wrong

    def __iter__(self) -> Iterator[Any]:
        """For a look at the first epoch. Training reads it through `Epoch`."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(0)
        return itertools.islice(self.dataset, self.limit)

    def __len__(self) -> int:
        raise TypeError(f"{self.key} is a stream, and only reading it tells its length.")
