"""One reading of a stream, from its start or from a saved state."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pipetrain.data.checksums import Checksum, checksum_of
from pipetrain.data.seeding import global_states, globals_kept, seed_globals, set_global_states
from pipetrain.data.steps import explained
from pipetrain.data.streams.json_state import decode, encode
from pipetrain.data.streams.stream import Stream
from pipetrain.utils.errors import RefusedError, RunError

_SKIPPING_SECONDS = 1.0  # between signs of life
_MOST_PARTS = 1000  # of a list that is searched for streams, as it may hold the samples instead


class Sample(NamedTuple):
    value: Any
    checksum: Checksum
    state: dict[str, Any]  # the stream's, just after it gave this sample; empty unless that ends a step


class Epoch:
    """The stream has the global generators to itself: they are seeded once, and only its own draws advance them.

    With `saved`, which is a sample's `state`, it goes on from `position`.
    """

    def __init__(
        self,
        stream: Stream,
        dataset: Any,
        number: int,
        seed: int,
        batch_size: int,
        position: int = 0,
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        self.dataset, self.number, self.seed, self.is_restored = dataset, number, seed, saved is not None
        self.position = position  # of the next sample to take
        self.error: RefusedError | RunError | None = None  # what the stream raised after the samples that wait
        self._stream, self._batch_size = stream, batch_size
        self._steps_from: int | None = position
        self._loses_buffer = _has_shuffle_buffer(dataset)
        self._waiting = deque[Sample]()
        self._is_read = False
        with globals_kept():
            seed_globals(seed, stream.key, number)
            self._generators = global_states()
        self._seeded = encode(self._generators)
        self._values = self._iterate(saved)

    def peek(self, count: int) -> list[Sample]:
        """The next samples, which stay to be taken. There are fewer only before the end or an error."""
        with globals_kept():
            set_global_states(self._generators)
            while len(self._waiting) < count and (sample := self._read()):
                self._waiting.append(sample)
            self._generators = global_states()
        return list(itertools.islice(self._waiting, count))

    def take(self, count: int) -> list[Sample]:
        if len(samples := self.peek(count)) < count and self.error:
            raise self.error
        self.position += len(samples)
        return [self._waiting.popleft() for _ in samples]

    def has_ended(self) -> bool:
        return not self.peek(1) and not self.error

    def skip_to(self, position: int | None) -> Iterator[None]:
        """Or to the end. It yields now and then, as a sign of life."""
        self._steps_from = position
        while self._waiting and self.position != position:
            self.take(1)
        while self.position != position and not self._is_read:
            deadline = time.monotonic() + _SKIPPING_SECONDS
            with globals_kept():
                set_global_states(self._generators)
                while self.position != position and time.monotonic() < deadline and self._next():
                    self.position += 1
                self._generators = global_states()
            yield
        if self.position != position and self.error:
            raise self.error

    def _iterate(self, saved: Mapping[str, Any] | None) -> Iterator[Any]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.number)
        if saved is not None:
            self.dataset.load_state_dict(decode(saved["state"]))
            if "generators" in saved:
                set_global_states(decode(saved["generators"]))
        limit = self._stream.limit
        yield from itertools.islice(self.dataset, limit and max(0, limit - self.position))

    def _next(self) -> tuple[Any] | None:
        if not self._is_read:
            try:
                with explained(f"Reading sample {self.position + len(self._waiting)} of {self._stream.key}"):
                    for value in self._values:
                        return (value,)
            except (RefusedError, RunError) as error:
                self.error = error
        self._is_read = True
        return None

    def _read(self) -> Sample | None:
        if (found := self._next()) is None:
            return None
        read = self.position + len(self._waiting) + 1
        ends_step = self._steps_from is not None and (read - self._steps_from) % self._batch_size == 0
        return Sample(_copy(found[0]), checksum_of(found[0]), self._state() if ends_step else {})

    def _state(self) -> dict[str, Any]:
        if not (hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")):
            return {}
        if self._loses_buffer:
            return {"unsaved": "its state_dict leaves out the shuffle buffer"}
        generators = encode(global_states())
        try:
            state = {"state": encode(self.dataset.state_dict())}
        except Exception as error:  # the run can do without, and a resume says why it has to
            return {"unsaved": f"its state_dict could not be saved ({type(error).__name__}: {error})"}
        return state if generators == self._seeded else state | {"generators": generators}


def _copy(value: Any) -> Any:
    """A stream may refill one dict or array while its samples wait. deepcopy would copy all the base of a view."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return np.array(value, subok=True)
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(value if {int, float}.issuperset(map(type, value)) else map(_copy, value))
    return value


def _has_shuffle_buffer(dataset: Any) -> bool:
    """Of Hugging Face's. In a rarely drawn part of a mixture, its loss would not show in the next few samples."""
    parts, seen = [dataset], set()
    for part in parts:
        if type(part).__name__ == "BufferShuffledExamplesIterable":
            return True
        if id(part) not in seen:
            seen.add(id(part))
            members = part if isinstance(part, list | tuple) else getattr(part, "__dict__", {}).values()
            first = itertools.islice(members, _MOST_PARTS)
            parts += [at for at in first if isinstance(at, list | tuple) or hasattr(type(at), "state_dict")]
    return False
