"""The steps of a map-style dataset, loaded ahead by a thread or a forked process."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from pipetrain.data.dataset import Data
from pipetrain.data.seeding import Shuffle, globals_kept, seed_globals
from pipetrain.data.steps import Position, Share, StepBatch, explained
from pipetrain.data.worker import Worker

_STEPS_AHEAD = 2
_workers: weakref.WeakKeyDictionary[Data, Worker] = weakref.WeakKeyDictionary()

T = TypeVar("T")
_Request = tuple[Share, Position, Position]  # where a step starts and ends


class IndexedSteps:
    """`order` is the seed and data.shuffle of the epochs that have not begun."""

    def __init__(self, data: Data, prefetch: bool, share: Share, order: tuple[int, bool]) -> None:
        self._data, self._prefetch, self._share, self._order = data, prefetch, share, order
        self._size = len(getattr(data, share.split))

    def start(self) -> None:
        """One worker for the whole run. Planning forks it before any weights exist, so it pins no copy of them."""
        data = self._data
        if self._prefetch and data not in _workers and not data.thread_safe:
            _workers[data] = Worker(functools.partial(_load, data))
            weakref.finalize(data, _workers[data].close)

    def length(self, position: Position) -> int | None:
        return self._size

    def seek(self, position: Position) -> Position | None:
        return position if position.sample < self._size else None

    restored = seek

    def first(self) -> StepBatch:
        """With none loaded ahead."""
        ((step, _),) = self._loaded([next(self._requests(Position()))])
        return step

    def steps(self, position: Position) -> Iterator[tuple[StepBatch, Position]]:
        """Each with the position after it. An error in a step that is loaded early is raised when it is asked for."""
        return self._loaded(self._requests(position))

    def _loaded(self, requests: Iterable[_Request]) -> Iterator[tuple[StepBatch, Position]]:
        data = self._data
        if not self._prefetch:
            for request in requests:
                with globals_kept():
                    step = _load(data, request)
                yield step
            return
        self.start()
        thread = ThreadPoolExecutor(1, "pipetrain-loader")
        submit: Any = (lambda at: thread.submit(_load, data, at)) if data.thread_safe else _workers[data].submit
        try:
            yield from ahead(submit, requests)
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    def _requests(self, position: Position) -> Iterator[_Request]:
        while self._size and not self._share.ends_at(position):
            epoch, sample, order = position.epoch, position.sample, position.order or self._order
            end = sample + self._share.batch_size
            position = Position(epoch, end, order) if end < self._size else Position(epoch + 1)
            yield self._share, Position(epoch, sample, order), position


def ahead(submit: Callable[[Any], Future[T]], requests: Iterable[Any]) -> Iterator[T]:
    pending = deque[Future[T]]()
    for request in requests:
        pending.append(submit(request))
        if len(pending) > _STEPS_AHEAD:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _load(data: Data, request: _Request) -> tuple[StepBatch, Position]:
    share, start, end = request
    assert start.order is not None
    dataset, (seed, shuffle) = getattr(data, share.split), start.order
    order = Shuffle(len(dataset), seed, start.epoch) if shuffle else range(len(dataset))

    def sample(position: int) -> Any:
        if not data.thread_safe:
            seed_globals(seed, share.split, start.epoch, position, "sample")
        with explained(f"Loading sample {(index := order[position])} of data.{share.split}"):
            return dataset[index]

    positions = range(start.sample, min(start.sample + share.batch_size, len(dataset)))
    return StepBatch(share.microbatches(data, sample, positions, seed, start.epoch), len(positions)), end
