"""Cutting a dataset into steps and microbatches, the same way on every mesh."""

import functools
import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pipetrain.config.schema import Config
from pipetrain.data.collate import as_batch
from pipetrain.data.dataset import Batch, Data, Extent
from pipetrain.data.seeding import Shuffle, globals_kept, seed_globals
from pipetrain.data.worker import Worker
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.tracebacks import LoadingError, format_traceback

_STEPS_AHEAD = 2
_workers: weakref.WeakKeyDictionary[Data, Worker] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Position:
    """How far training has come: `sample` samples into the order of `epoch`, both from 0."""

    epoch: int = 0
    sample: int = 0
    order: tuple[int, bool] | None = None  # the seed and data.shuffle of an epoch that has begun; it ends with them


@dataclass(frozen=True)
class Microbatch:
    index: int  # among all the step's microbatches, of every replica
    batch: Batch
    samples: int


@dataclass(frozen=True)
class StepBatch:
    microbatches: list[Microbatch]  # this replica's; a short step has fewer, or none
    samples: int  # of the whole step
    next: Position


@dataclass(frozen=True)
class BatchRequest:
    """One replica's share of a step: for each microbatch, its positions in the epoch's order."""

    split: str
    seed: int
    epoch: int
    shuffle: bool
    spans: dict[int, range]
    samples: int
    next: Position


def microbatches_per_replica(config: Config, replicas: int) -> int:
    return len(range(0, config.train.batch_size, config.train.microbatch_size * replicas))


def total_steps(data: Data, config: Config, done: int = 0, position: Position = Position()) -> int:
    """The run's last step, when `done` steps, of any batch size, have led to `position`."""
    if config.train.steps is not None:
        return config.train.steps
    epochs = 1 if config.train.epochs is None else config.train.epochs
    size, batch_size = len(data.train), config.train.batch_size
    rest_of_epoch, whole_epoch = (len(range(start, size, batch_size)) for start in (position.sample, 0))
    return done + rest_of_epoch + (epochs - position.epoch - 1) * whole_epoch


def train_batches(data: Data, config: Config, replica: int, replicas: int, start: Position) -> Iterator[StepBatch]:
    """Every step from `start` on, without end. Replicas take a step's microbatches in turn."""
    size = len(data.train)
    if start.sample >= size:
        raise RefusedError(
            f"The run stopped {start.sample} samples into an epoch, but the data now has only {size}. "
            "Resume with the same data, or start a new run from these weights with train.init_from."
        )

    def requests(position: Position) -> Iterator[BatchRequest]:
        while True:
            request = _request(config, "train", size, position, replica, replicas)
            position = request.next
            yield request

    return _load_ahead(data, config, requests(start))


def eval_batches(data: Data, config: Config, replica: int, replicas: int) -> Iterator[StepBatch]:
    """Each evaluation sample once, in order, in the same number of steps on every replica."""
    size = 0 if data.eval is None else len(data.eval)
    starts = (Position(0, sample) for sample in range(0, size, config.train.batch_size))
    return _load_ahead(data, config, (_request(config, "eval", size, start, replica, replicas) for start in starts))


def example(data: Data, config: Config) -> Batch:
    """The run's first microbatch."""
    request = _request(config, "train", len(data.train), Position(), 0, replicas=config.train.batch_size)
    (step,) = _load_ahead(data, config, [request])
    return step.microbatches[0].batch


def fingerprint(batch: Batch) -> str:
    """A digest of a batch's tensors, for ranks to confirm that they load the same data."""
    digest = hashlib.blake2b(digest_size=16)
    for key, value in batch.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            digest.update(f"{key}{value.shape}".encode())
            digest.update(value.new_empty(value.numel()).copy_(value.flatten()).cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _request(config: Config, split: str, size: int, start: Position, replica: int, replicas: int) -> BatchRequest:
    positions = range(start.sample, min(start.sample + config.train.batch_size, size))
    length = config.train.microbatch_size
    spans = {
        offset // length: positions[offset : offset + length]
        for offset in range(replica * length, len(positions), replicas * length)
    }
    seed, shuffle = start.order or (config.train.seed, config.data.shuffle and split == "train")
    after = (
        Position(start.epoch, positions.stop, (seed, shuffle)) if positions.stop < size else Position(start.epoch + 1)
    )
    return BatchRequest(split, seed, start.epoch, shuffle, spans, len(positions), after)


def _load_ahead(data: Data, config: Config, requests: Iterable[BatchRequest]) -> Iterator[StepBatch]:
    """An error in a step that is loaded early is raised only when that step is asked for."""
    pending: deque[Callable[[], StepBatch]] = deque()
    with _starter(data, config) as start:
        for request in requests:
            pending.append(start(request))
            if len(pending) > _STEPS_AHEAD:
                yield _checked(data, pending.popleft()())
        while pending:
            yield _checked(data, pending.popleft()())


@contextmanager
def _starter(data: Data, config: Config) -> Iterator[Callable[[BatchRequest], Callable[[], StepBatch]]]:
    """Yields a function that starts a request and returns the function that waits for it."""
    if not config.data.prefetch:
        yield lambda request: functools.partial(_load_here, data, request)
    elif data.thread_safe:
        thread = ThreadPoolExecutor(1, "pipetrain-loader")
        try:
            yield lambda request: thread.submit(_load, data, request).result
        finally:
            thread.shutdown(wait=False, cancel_futures=True)
    else:
        # One worker for the whole run. `example` starts it before any weights exist, so it pins no copy of them.
        if data not in _workers:
            _workers[data] = Worker(functools.partial(_load, data))
            weakref.finalize(data, _workers[data].close)
        yield lambda request: _workers[data].submit(request).result


def _load_here(data: Data, request: BatchRequest) -> StepBatch:
    with globals_kept():
        return _load(data, request)


def _load(data: Data, request: BatchRequest) -> StepBatch:
    dataset = data.train if request.split == "train" else data.eval
    assert dataset is not None
    order = Shuffle(len(dataset), request.seed, request.epoch) if request.shuffle else range(len(dataset))

    def call(function: Callable[[Any], Any], argument: Any, role: str, position: int) -> Any:
        if not data.thread_safe:
            seed_globals(request.seed, request.split, request.epoch, position, role)
        try:
            return function(argument)
        except RefusedError:
            raise
        except Exception as error:
            doing = f"Loading sample {argument}" if role == "sample" else "Collating a microbatch"
            cause = f"{type(error).__name__}: {error}\n\n{format_traceback(error)}"
            raise LoadingError(f"{doing} of data.{request.split} failed: {cause}") from None

    microbatches = []
    for index, span in request.spans.items():
        samples = [call(dataset.__getitem__, order[position], "sample", position) for position in span]
        microbatches.append(Microbatch(index, as_batch(call(data.collate, samples, "collate", span.start)), len(span)))
    return StepBatch(microbatches, request.samples, request.next)


def _checked(data: Data, step: StepBatch) -> StepBatch:
    """Tokens that could not be compared with the model's limits in advance are compared here."""
    if data.extent is None and data.limits != (None, None):
        for microbatch in step.microbatches:
            ids = microbatch.batch.get("input_ids")
            if isinstance(ids, torch.Tensor) and ids.ndim > 1 and ids.numel():
                data.check_extent(Extent("the dataset's input_ids", int(ids.max()), ids.shape[-1]))
    return step
