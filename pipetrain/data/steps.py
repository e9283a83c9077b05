"""Cutting a step's samples into microbatches, the same way on every mesh, and dealing them to the replicas."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipetrain.data.checksums import Checksum
from pipetrain.data.collate import as_batch
from pipetrain.data.dataset import Batch, Data
from pipetrain.data.grouping import group
from pipetrain.data.seeding import seed_globals
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.tracebacks import LoadingError, format_traceback


@dataclass(frozen=True)
class Microbatch:
    index: int  # among all the step's microbatches, of every replica
    batch: Batch
    samples: int


@dataclass(frozen=True)
class StepBatch:
    microbatches: list[Microbatch]  # this replica's; a short step has fewer, or none
    samples: int  # of the whole step
    checksum: Checksum | None = None  # of all the step's samples, if they are a stream's, for ranks to compare


@dataclass(frozen=True)
class Position:
    """`sample` samples into the order of `epoch`, both from 0. It is the same on every mesh."""

    epoch: int = 0
    sample: int = 0
    order: tuple[int, bool] | None = None  # the seed and data.shuffle of an epoch that has begun; it ends with them
    stream: dict[str, Any] | None = None  # what else a stream needs to go on from here, in JSON values


@dataclass(frozen=True)
class Share:
    """How one replica gets its microbatches of a split."""

    split: str
    batch_size: int
    microbatch_size: int
    replica: int = 0
    replicas: int = 1
    grouped: bool = False  # by length
    packed: bool = False

    def ends_at(self, position: Position) -> bool:
        """Training goes on without end, and an evaluation is one epoch."""
        return self.split == "eval" and position.epoch > 0

    def microbatches(
        self, data: Data, sample: Callable[[int], Any], positions: range, seed: int, epoch: int
    ) -> list[Microbatch]:
        """`sample` loads the one at a position in the epoch's order, and `positions` are the step's."""
        found = []
        for index, samples in self._own(sample, positions):
            if not data.thread_safe:
                seed_globals(seed, self.split, epoch, positions[index * self.microbatch_size], "collate")
            with explained(f"Collating a microbatch of data.{self.split}"):
                collated = data.collate(samples)
            found.append(Microbatch(index, as_batch(collated), len(samples)))
        return found

    def _own(self, sample: Callable[[int], Any], positions: range) -> Iterator[tuple[int, list[Any]]]:
        size = self.microbatch_size
        if self.grouped:
            groups = group(list(map(sample, positions)), size, self.replicas, packed=self.packed)
            yield from ((index, samples) for index, (samples, owner) in enumerate(groups) if owner == self.replica)
        else:
            for start in range(self.replica * size, len(positions), self.replicas * size):
                yield start // size, list(map(sample, positions[start : start + size]))


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """An exception in the user's code keeps its traceback as text, which can leave the loading process."""
    try:
        yield
    except RefusedError:
        raise
    except Exception as error:
        raise LoadingError(f"{doing} failed: {type(error).__name__}: {error}\n\n{format_traceback(error)}") from None
