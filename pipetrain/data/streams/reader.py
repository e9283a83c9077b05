"""A stream's epochs one after another, and the ways back to a position in them.

No way is trusted: a position holds the checksums of the samples that came next, and they must come next again.
The generators yield a line for the user, or None as a sign of life.
"""

import copy
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

from pipetrain.data.checksums import agree
from pipetrain.data.steps import Position
from pipetrain.data.streams.epoch import Epoch, Sample
from pipetrain.data.streams.stream import Head, Stream
from pipetrain.utils.errors import RefusedError

_COMPARED = 16  # samples
_FEWEST_COMPARED = 8  # for a state. A shuffle buffer that was lost may give the first few by chance


class StreamStep(NamedTuple):
    samples: list[Sample]
    start: Position
    end: Position


class Reader:
    """It reads `stream.dataset` if it `is_first`, and otherwise a new build."""

    def __init__(self, stream: Stream, order: tuple[int, bool], batch_size: int, *, is_first: bool) -> None:
        self._stream, self._order, self._batch_size = stream, order, batch_size
        self._trains = stream.key == "data.train"
        self._head = stream.head.checksums
        self._unread = [stream.dataset] * is_first
        self._epoch: Epoch | None = None  # the current one
        self._length: int | None = None  # of the latest whole epoch

    def head(self, needed: int, wanted: int) -> Head:
        """They stay to be trained on. An error after the first `needed` is left for its own step."""
        self._epoch = epoch = self._epoch or self._begin(0, self._order[0])
        if len(samples := epoch.peek(max(needed, wanted))) < needed and epoch.error:
            raise epoch.error
        if not samples:
            advice = "there is nothing to train on." if self._trains else "set data.eval=null."
            raise RefusedError(f"The stream of {self._stream.key} is empty: {advice}")
        self._head = [sample.checksum for sample in samples]
        return Head(copy.deepcopy([sample.value for sample in samples]), self._head)

    def seek(self, position: Position) -> Generator[str | None, None, Position | None]:
        """None if the stream does not lead there again. If the epoch now ends there, it is the next one's start."""
        key, dataset, saved = self._stream.key, self._stream.dataset, position.stream or {}
        seed, self._length = (position.order or self._order)[0], saved.get("length")
        reason = saved.get("unsaved")
        if "state" in saved and (len(saved["next"]) >= _FEWEST_COMPARED or saved["ends"]):
            epoch = self._begin(position.epoch, seed, position.sample, saved)
            if self._epoch and self._epoch.dataset is epoch.dataset:  # the state would move planning's reading too
                self._epoch = None
            is_whole = not saved["ends"] or len(epoch.peek(_COMPARED)) == len(saved["next"])
            if self._gives(epoch, saved) and is_whole:
                yield f"{key} goes on from its state_dict, {position.sample:,} samples into the epoch."
                return self._arrive(epoch, position)
            failure = f" ({str(epoch.error).splitlines()[0]})" if epoch.error else ""
            reason = f"its state_dict does not lead to the samples that came next{failure}"
        elif hasattr(dataset, "state_dict"):
            reason = reason or "the checkpoint has no state of it that can be verified"
        if position.sample:
            yield f"{key} skips its first {position.sample:,} samples, because {reason or 'it has no state_dict'}."
        # Without set_epoch, a stream may still reorder itself each time that it is read.
        is_direct = not position.epoch or hasattr(dataset, "set_epoch")
        for replays in [False] if is_direct else [False, True] if saved.get("next") else [True]:
            epoch = (yield from self._replay(position.epoch, seed)) if replays else self._start(position.epoch, seed)
            yield from epoch.skip_to(position.sample)
            if epoch.position == position.sample and self._gives(epoch, saved):
                return self._arrive(epoch, position)
            if epoch.error:
                raise epoch.error
        return None

    def steps(self) -> Iterator[StreamStep | str | None]:
        """Without end, from where `seek` led. An epoch is not begun before its first step is asked for."""
        assert self._epoch is not None
        while True:
            epoch, order = self._epoch, (self._epoch.seed, self._order[1])
            while samples := epoch.take(self._batch_size):
                start = Position(epoch.number, epoch.position - len(samples), order)
                yield from self._warn_of_length(epoch, start.sample)
                if epoch.has_ended():
                    self._length = epoch.position
                    yield StreamStep(samples, start, Position(epoch.number + 1, stream={"length": self._length}))
                    continue
                coming = [list(sample.checksum) for sample in epoch.peek(_COMPARED)]
                ends = len(coming) < _COMPARED and not epoch.error
                saved = {"length": self._length, "next": coming, "ends": ends, **samples[-1].state}
                yield StreamStep(samples, start, Position(epoch.number, epoch.position, order, saved))
            self._epoch = yield from self._after(epoch)

    def _begin(self, number: int, seed: int, position: int = 0, saved: Mapping[str, Any] | None = None) -> Epoch:
        """On a dataset that has not been read."""
        dataset = self._unread.pop() if self._unread else self._stream.build()
        return Epoch(self._stream, dataset, number, seed, self._batch_size, position, saved)

    def _start(self, number: int, seed: int) -> Epoch:
        """The reading that planning began comes first, as a source may give its samples only once."""
        epoch, self._epoch = self._epoch, None
        if epoch and (epoch.number, epoch.seed, epoch.position) == (number, seed, 0):
            return epoch
        return self._begin(number, seed)

    def _after(self, last: Epoch) -> Generator[str | None, None, Epoch]:
        """A stream is read again as it is, unless it is spent, was left midway, or may still hold a loaded state."""
        number, seed = last.number + self._trains, self._order[0]  # every evaluation is alike
        if last.position != self._stream.limit and not (last.is_restored and hasattr(last.dataset, "set_epoch")):
            epoch = Epoch(self._stream, last.dataset, number, seed, self._batch_size)
            if not epoch.has_ended():
                is_right = not last.is_restored or self._gives(epoch, {"next": self._head})
                return epoch if is_right else (yield from self._replay(number, seed))
        if (epoch := self._begin(number, seed)).has_ended():
            raise RefusedError(
                f"The stream of {self._stream.key} is empty when it is read again, even from a new call of its "
                "_target_. A source that can be read only once serves for one epoch, or for one evaluation."
            )
        return epoch

    def _replay(self, number: int, seed: int) -> Generator[str | None, None, Epoch]:
        yield f"{self._stream.key} is read from its first epoch on, because its order may depend on the earlier ones."
        epoch = self._start(0, seed)
        while epoch.number < number:
            yield from epoch.skip_to(None)
            epoch = yield from self._after(epoch)
        return epoch

    def _arrive(self, epoch: Epoch, position: Position) -> Position:
        self._epoch = epoch
        is_at_end = position.sample and epoch.has_ended()
        return Position(epoch.number + 1, stream={"length": epoch.position}) if is_at_end else position

    @staticmethod
    def _gives(epoch: Epoch, saved: Mapping[str, Any]) -> bool:
        expected = saved.get("next", ())
        found = [sample.checksum for sample in epoch.peek(len(expected))]
        return len(found) == len(expected) and agree(expected, found)

    def _warn_of_length(self, epoch: Epoch, start: int) -> Iterator[str]:
        key, stated = self._stream.key, self._stream.length
        if stated is None or self._length is not None or not self._trains:
            return
        advice = "The rate schedule follows the stated length, unless train.steps is set."
        if epoch.has_ended() and epoch.position < stated:
            yield f"Warning: {key} ends after {epoch.position:,} of the {stated:,} samples that were stated. {advice}"
        elif start < stated <= epoch.position and not (epoch.has_ended() and epoch.position == stated):
            yield f"Warning: {key} has more than the {stated:,} samples of its __len__, and is read on. {advice}"
