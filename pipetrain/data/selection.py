"""Taking more or fewer samples than a dataset has, and from several datasets in turn. Nothing here holds an index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipetrain.data.dataset import Dataset
from pipetrain.data.seeding import derive


@dataclass(frozen=True)
class Resampled:
    """`count` samples: all of the dataset as often as it fits, and then samples from all over it, in its order."""

    dataset: Dataset
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, position: int) -> Any:
        return self.dataset[self.index(position)]

    def index(self, position: int) -> int:
        """The dataset's own."""
        if not 0 <= position < self.count:
            raise IndexError(position)
        size = len(self.dataset)
        (passes, rest), (number, place) = divmod(self.count, size), divmod(position, size)
        if number < passes:
            return place
        # One from each of equal stretches. A fixed stride could meet only one of two classes that alternate.
        start, stop = place * size // rest, (place + 1) * size // rest
        return start + derive("resample", place) % (stop - start)


class Interleaved:
    """Every sample of each dataset, in its order, spaced so that any stretch has the datasets' shares."""

    def __init__(self, datasets: Sequence[Dataset], names: Sequence[str]) -> None:
        self.datasets, self.names, self._sizes = datasets, names, list(map(len, datasets))

    def __len__(self) -> int:
        return sum(self._sizes)

    def __getitem__(self, position: int) -> Any:
        """Each dataset takes evenly spaced places among those that the earlier ones leave."""
        total = len(self)
        for dataset, size in zip(self.datasets, self._sizes) if 0 <= position < total else ():
            taken = _taken(position, size, total)
            if _taken(position + 1, size, total) > taken:
                return dataset[taken]
            position, total = position - taken, total - size
        raise IndexError(position)

    def position(self, number: int, index: int) -> int:
        """Where sample `index` of dataset `number` stands."""
        total = sum(self._sizes[number:])
        position = ((index + 1) * total - total // 2 - 1) // self._sizes[number]
        for size in reversed(self._sizes[:number]):
            position, total = (position * (total + size) + (total + size) // 2) // total, total + size
        return position


def _taken(places: int, size: int, total: int) -> int:
    """How many of the first `places` go to a dataset that gets `size` of `total`."""
    return (places * size + total // 2) // total
