"""The steps of a stream, read by a forked process of its own."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pipetrain.data.checksums import agree, combined
from pipetrain.data.dataset import Data
from pipetrain.data.indexed_steps import ahead
from pipetrain.data.seeding import globals_kept
from pipetrain.data.steps import Position, Share, StepBatch
from pipetrain.data.streams.reader import Reader, StreamStep
from pipetrain.data.streams.stream import Head, Stream
from pipetrain.data.worker import Worker
from pipetrain.utils.errors import RefusedError

_HEAD = 64  # samples

Report = Callable[[str | None], None]  # takes a line for the user, or None as a sign of life


class _Server:
    """The reading side. A request starts one of its generators, or is None for the next item of the current one."""

    def __init__(self, data: Data, reader: Reader) -> None:
        self._data, self._reader = data, reader
        self._items: Iterator[Any] = iter(())

    def __call__(self, request: tuple[Any, ...] | None) -> Any:
        if request is not None:
            self._items = getattr(self, request[0])(*request[1:])
        return next(self._items, None)

    def head(self, needed: int) -> Iterator[tuple[Head]]:
        yield (self._reader.head(needed, _HEAD),)

    def seek(self, position: Position) -> Iterator[Any]:
        yield ((yield from self._reader.seek(position)),)

    def steps(self, share: Share) -> Iterator[Any]:
        for step in self._reader.steps():
            if not isinstance(step, StreamStep):
                yield step
                continue
            yield self._collated(step, share), step.end
            if share.ends_at(step.end):
                return

    def _collated(self, step: StreamStep, share: Share) -> StepBatch:
        samples, start, end = step
        assert start.order is not None
        positions = range(start.sample, start.sample + len(samples))
        values = dict(zip(positions, (sample.value for sample in samples)))
        microbatches = share.microbatches(self._data, values.__getitem__, positions, start.order[0], start.epoch)
        return StepBatch(microbatches, len(samples), combined([sample.checksum for sample in samples], end.sample))


class _Client:
    def __init__(self, server: _Server, prefetch: bool) -> None:
        self._worker = Worker(server) if prefetch else None
        self._server = None if prefetch else server
        if self._worker:
            weakref.finalize(self, self._worker.close)

    def items(self, *request: Any) -> Iterator[Any]:
        requests = itertools.chain([request], itertools.repeat(None))
        return ahead(self._worker.submit, requests) if self._worker else map(self._answer, requests)

    def result(self, report: Report, *request: Any) -> Any:
        for item in self.items(*request):
            if isinstance(item, tuple):
                return item[0]
            report(item)

    def _answer(self, request: Any) -> Any:
        assert self._server is not None
        with globals_kept():
            return self._server(request)


# The reading that planning began. Training takes it over, so that the samples it has read are not lost.
_begun: weakref.WeakKeyDictionary[Stream, _Client] = weakref.WeakKeyDictionary()


class StreamSteps:
    def __init__(self, data: Data, prefetch: bool, share: Share, order: tuple[int, bool], report: Report) -> None:
        self._data, self._prefetch, self._share, self._order, self._report = data, prefetch, share, order, report
        self._stream: Stream = getattr(data, share.split)
        self._client: _Client | None = None
        self._sought: dict[str, Position | None] = {}  # where the client is, by the position that was asked for

    def start(self) -> None:
        """Reads the stream's head. Planning does, before any weights exist that the forked process would pin."""
        stream, needed = self._stream, min(self._share.batch_size, self._share.microbatch_size)
        if not stream.head:
            _begun[stream] = self._connect()
        if stream in _begun and len(stream.head) < needed:
            stream.head = _begun[stream].result(self._report, "head", needed)

    def length(self, position: Position) -> int | None:
        """That of the latest whole epoch, or else the stated one."""
        return (position.stream or {}).get("length") or self._stream.length

    def seek(self, position: Position) -> Position | None:
        if repr(position) not in self._sought:
            self.start()
            self._client = _begun.pop(self._stream, None) or self._again()
            found = self._client.result(self._report, "seek", position)
            self._sought = {repr(position): found, repr(found): found}
        return self._sought[repr(position)]

    def restored(self, position: Position) -> Position:
        """Reads nothing, as a finished run has no use for the stream."""
        return self._sought.get(repr(position)) or position

    def steps(self, position: Position) -> Iterator[tuple[StepBatch, Position]]:
        """Each with the position after it. A second evaluation uses the first one's process."""
        if not (self._share.split == "eval" and self._client) and self.seek(position) is None:
            raise RefusedError(f"{self._stream.key} does not give the samples that it gave before the checkpoint.")
        assert self._client is not None
        self._sought = {}
        for item in self._client.items("steps", self._share):
            if not isinstance(item, tuple):
                self._report(item)
                continue
            yield item
            if self._share.ends_at(item[1]):
                return

    def _connect(self) -> _Client:
        reader = Reader(self._stream, self._order, self._share.batch_size, is_first=not self._stream.head)
        return _Client(_Server(self._data, reader), self._prefetch)

    def _again(self) -> _Client:
        client = self._connect()
        if not agree(client.result(self._report, "head", 1).checksums, self._stream.head.checksums):
            raise RefusedError(
                f"{self._stream.key} has to be read a second time, but then gives other samples. Seed its generators, "
                "and let its _target_ open the source anew."
            )
        return client
