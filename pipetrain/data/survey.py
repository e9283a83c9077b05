"""Learning what a dataset of the user's own holds, by loading its samples before training."""

import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from pipetrain.config.schema import DataConfig
from pipetrain.data.checksums import Checksum
from pipetrain.data.collate import as_batch
from pipetrain.data.dataset import Batch, Data
from pipetrain.data.seeding import Shuffle, globals_kept, seed_globals
from pipetrain.data.worker import Worker
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.torch_private import tree_leaves

_SECONDS = 3
FIRST_PART = 8  # samples; each later part is as large as all before it
_WITHOUT_FORK = 64  # samples. A fixed number, as loading them may advance a generator that training goes on to use


@dataclass
class Survey:
    checksums: list[Checksum] = field(default_factory=list)  # of the parts that were read, and alike both times
    samples: int = 0  # that were read
    largest: tuple[int, int] = (0, 0)  # the most elements in a sample, and its index


def survey(data: Data, config: DataConfig) -> Survey:
    """Reads samples from all over the dataset for a few seconds. One that fails is left for training to report."""
    count, found, is_repeatable = len(data.train), Survey(), True
    with _apart(config, functools.partial(_read, data), _SECONDS) as read, suppress(TimeoutError, RunError):
        while found.samples < (count if config.prefetch else min(count, _WITHOUT_FORK)):
            part = range(found.samples, min(max(2 * found.samples, FIRST_PART), count))
            checksum, largest = read(part)
            found.samples, found.largest = part.stop, max(found.largest, largest)
            # A dataset that draws from a generator of its own gives other samples each time.
            if is_repeatable := is_repeatable and read(part)[0] == checksum:
                found.checksums.append(checksum)
    return found


def microbatch_of(data: Data, config: DataConfig, indices: Sequence[int], timeout: float) -> Batch:
    """These training samples, collated."""
    with collating(data, config, timeout) as collate:
        return collate(indices)


def collating(
    data: Data, config: DataConfig, timeout: float
) -> AbstractContextManager[Callable[[Sequence[int]], Batch]]:
    """Gives the function from indices to their microbatch. Several calls share one fork, and the `timeout`."""
    if data.thread_safe:
        return nullcontext(lambda indices: as_batch(data.collate([data.train[index] for index in indices])))
    return _apart(config, functools.partial(_collate, data), timeout)


@contextmanager
def _apart(config: DataConfig, function: Callable[[Any], Any], seconds: float) -> Iterator[Callable[[Any], Any]]:
    """`function` in a process of its own, where loading leaves no trace in the dataset that training uses."""
    if not config.prefetch:
        with globals_kept():
            yield function
        return
    worker, deadline = Worker(function), time.monotonic() + seconds
    try:
        yield lambda argument: worker.submit(argument).result(deadline - time.monotonic())
    finally:
        worker.close()


def _collate(data: Data, indices: Sequence[int]) -> Batch:
    seed_globals("survey", indices[0])
    try:
        return as_batch(data.collate([data.train[index] for index in indices]))
    except RefusedError:
        raise
    except Exception as error:
        raise RunError(f"Loading sample {indices[0]} of data.train failed: {type(error).__name__}: {error}") from None


def _read(data: Data, positions: range) -> tuple[Checksum, tuple[int, int]]:
    order, exact, total, squares, largest = Shuffle(len(data.train), 0, 0), hashlib.sha256(), 0.0, 0.0, (0, 0)
    for index in map(order.__getitem__, positions):
        try:
            tensors = [leaf for leaf in tree_leaves(_collate(data, [index])) if isinstance(leaf, torch.Tensor)]
        except (RefusedError, RunError):
            continue
        for number, tensor in enumerate(tensors):
            values = tensor.detach().cpu().to_dense().flatten()
            exact.update(repr((index, tuple(tensor.shape))).encode())
            if values.is_floating_point() or values.is_complex():
                floats = (torch.view_as_real(values).flatten() if values.is_complex() else values).double()
                floats = floats.nan_to_num(0.0, 0.0, 0.0)
                weights = torch.arange(len(floats), dtype=torch.float64).add_(index * math.e + number).square_().sin_()
                total, squares = total + float(floats @ weights), squares + float(floats @ floats)
            else:
                exact.update(values.long().contiguous().numpy().data)
        largest = max(largest, (sum(tensor.numel() for tensor in tensors), index))
    return Checksum(exact.hexdigest()[:32], total, math.sqrt(squares)), largest
