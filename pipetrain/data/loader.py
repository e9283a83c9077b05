"""A run's batches and its place in them, which is the same on every mesh."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pipetrain.config.schema import DataConfig, TrainConfig
from pipetrain.data.dataset import Batch, Data, Extent
from pipetrain.data.indexed_steps import IndexedSteps
from pipetrain.data.seeding import Shuffle
from pipetrain.data.steps import Position, Share, StepBatch
from pipetrain.data.streams.stream import Stream
from pipetrain.data.streams.stream_steps import Report, StreamSteps
from pipetrain.utils.errors import RefusedError


class Loader(Iterator[StepBatch]):
    """One replica's training batches, without end. `report` hears how a position is found, and of progress."""

    def __init__(
        self,
        data: Data,
        config: DataConfig,
        train: TrainConfig,
        replica: int = 0,
        replicas: int = 1,
        report: Report = lambda _: None,
        groups: int | None = None,
    ) -> None:
        """With `groups`, training batches are divided into only that many shares, which several replicas load."""
        self._data, self._prefetch, self._train, self._report = data, config.prefetch, train, report
        self._order = train.seed, config.shuffle and not isinstance(data.train, Stream)
        grouped = data.may_group if train.group_by_length == "auto" else train.group_by_length
        sizes = train.batch_size, train.microbatch_samples
        groups = groups or replicas
        self._share = Share("train", *sizes, replica % groups, groups, grouped, config.packing)
        self._eval_share = Share("eval", *sizes, replica, replicas)
        self._steps = self._steps_of(data, self._share, self._order)
        self._position = self._before = Position()  # after the batches that were consumed, and before the latest
        self._ahead: Iterator[tuple[StepBatch, Position]] | None = None

    def __next__(self) -> StepBatch:
        if self._ahead is None:
            self._ahead = self._steps.steps(self._position)
        self._before, (batch, self._position) = self._position, next(self._ahead)
        return _checked(self._data, batch)

    def latest_rows(self, microbatch: int) -> tuple[int, ...]:
        """Where that microbatch of the latest batch is in the dataset. Empty for a stream, or for grouped samples."""
        if isinstance(self._data.train, Stream) or self._share.grouped:
            return ()
        start, size, count = self._before, self._share.microbatch_size, len(self._data.train)
        seed, shuffle = start.order or self._order
        order = Shuffle(count, seed, start.epoch) if shuffle else range(count)
        positions = range(start.sample, min(start.sample + self._share.batch_size, count))
        return tuple(order[at] for at in positions[microbatch * size : (microbatch + 1) * size])

    def put_back(self, batch: StepBatch) -> None:
        """The latest batch comes next again, and the position is the one before it."""
        assert self._ahead is not None
        self._ahead, self._position = itertools.chain([(batch, self._position)], self._ahead), self._before

    def state_dict(self) -> dict[str, Any]:
        """JSON values, which a checkpoint stores as they are."""
        position = self._position
        state = {"epoch": position.epoch, "sample": position.sample, "order": position.order and list(position.order)}
        optional = {"stream": position.stream, "grouped": self._share.grouped}
        return state | {key: value for key, value in optional.items() if value}

    def can_load(self, state: Mapping[str, Any]) -> bool:
        """A stream finds out by going there, which may take long."""
        return self._steps.seek(_position_of(state)) is not None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` may come from any mesh and any batch size."""
        position = self._steps.restored(_position_of(state))
        if position is None:
            raise RefusedError(
                f"The run stopped {state['sample']} samples into an epoch, but the data now has only "
                f"{len(self._data.train)}. Resume with the same data, or start a new run from these weights with "
                "train.init_from."
            )
        self._position, self._ahead = position, None
        if self._train.group_by_length == "auto" and self._share.grouped and not state.get("grouped"):
            self._report("train.group_by_length=auto stays off, as it was off for the checkpoint's steps.")
            self._share = dataclasses.replace(self._share, grouped=False)
            self._steps = self._steps_of(self._data, self._share, self._order)

    @property
    def finishes_other_order(self) -> bool:
        """Whether the current epoch began with another seed or data.shuffle."""
        return self._position.order not in (None, self._order)

    def total_steps(self, done: int = 0, state: Mapping[str, Any] | None = None) -> int | None:
        """The run's last step, when `done` steps, of any batch size, have led to `state`, or else to the current one.

        For a stream it may be unknown, or change as the run goes on, but it is above `done` while a step is left.
        """
        if self._train.steps is not None:
            return self._train.steps
        position, batch_size = _position_of(state) if state else self._position, self._train.batch_size
        epochs_left, size = (self._train.epochs or 1) - position.epoch, self._steps.length(position)
        if size is None:
            return None if epochs_left > 0 else done
        rest_of_epoch, whole_epoch = (len(range(start, size, batch_size)) for start in (position.sample, 0))
        return done + max(rest_of_epoch, 1) + (epochs_left - 1) * whole_epoch

    def eval_batches(self) -> Iterator[StepBatch]:
        """Each evaluation sample once, in order, in the same number of steps on every replica."""
        steps = self._eval_steps.steps(Position()) if self._eval_steps else ()
        return (_checked(self._data, batch) for batch, _ in steps)

    def sampled(self) -> Data:
        """The data, with a stream's first samples in its place. They are still trained on."""
        for steps in filter(None, (self._steps, self._eval_steps)):
            steps.start()
        data = self._data
        return dataclasses.replace(data, train=data.train.head, eval=None) if isinstance(data.train, Stream) else data

    def example(self) -> Batch:
        """The run's first samples, as a microbatch."""
        size = min(self._train.batch_size, self._train.microbatch_samples)
        steps = IndexedSteps(self.sampled(), self._prefetch, Share("train", size, size), self._order)
        return _checked(self._data, steps.first()).microbatches[0].batch

    @functools.cached_property
    def _eval_steps(self) -> IndexedSteps | StreamSteps | None:
        order = self._train.seed, False
        return None if self._data.eval is None else self._steps_of(self._data, self._eval_share, order)

    def _steps_of(self, data: Data, share: Share, order: tuple[int, bool]) -> IndexedSteps | StreamSteps:
        if isinstance(getattr(data, share.split), Stream):
            return StreamSteps(data, self._prefetch, share, order, self._report)
        return IndexedSteps(data, self._prefetch, share, order)


def _position_of(state: Mapping[str, Any]) -> Position:
    order = tuple(state["order"]) if state["sample"] else None
    return Position(state["epoch"], state["sample"], order, state.get("stream"))


def microbatches_per_replica(train: TrainConfig, replicas: int) -> int:
    return len(range(0, train.batch_size, train.microbatch_samples * replicas))


def fingerprint(batch: Batch) -> str:
    """A digest of a batch's tensors, for ranks to confirm that they load the same data."""
    digest = hashlib.blake2b(digest_size=16)
    for key, value in batch.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            digest.update(f"{key}{value.shape}".encode())
            digest.update(value.new_empty(value.numel()).copy_(value.flatten()).cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _checked(data: Data, step: StepBatch) -> StepBatch:
    """Tokens that could not be compared with the model's limits in advance are compared here."""
    if data.extent is None and data.limits != (None, None):
        for microbatch in step.microbatches:
            ids = microbatch.batch.get("input_ids")
            if isinstance(ids, torch.Tensor) and ids.ndim > 1 and ids.numel():
                data.check_extent(Extent("the dataset's input_ids", int(ids.max()), ids.shape[-1]))
    return step
