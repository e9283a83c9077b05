"""The microbatches that a step is planned from."""

import dataclasses
import itertools

from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.data.loader import Loader
from pipetrain.data.survey import Survey, microbatch_of, survey
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.ir.batch import FlatBatch


def example_microbatches(
    config: Config, data: Data, world: World | None, surveys: bool, size: int
) -> tuple[FlatBatch, FlatBatch | None]:
    """The run's first of `size` samples, and its largest. That is unknown for a user's dataset, unless it `surveys`."""
    train = dataclasses.replace(config.train, microbatch_size=size)
    loader = Loader(data, config.data, train)
    sampled = loader.sampled()
    samples = min(size, train.batch_size, len(sampled.train))
    example = FlatBatch.of(loader.example(), samples)
    if data.digest is None and not data.longest and surveys:
        data.longest = _find_longest(data, sampled, config, world)
    rows = list(itertools.islice(itertools.cycle(data.longest), samples))
    largest = FlatBatch.of(microbatch_of(sampled, config.data, rows, config.launch.timeout), samples) if rows else None
    return example, largest


def first_microbatches(config: Config, data: Data, count: int) -> list[FlatBatch]:
    """The run's first, and then others from the start of the data, `count` at most."""
    loader = Loader(data, config.data, config.train)
    sampled = loader.sampled()
    size = min(config.train.microbatch_samples, config.train.batch_size, len(sampled.train))
    starts = range(size, min(count * size, len(sampled.train) - size + 1), size)
    others = (microbatch_of(sampled, config.data, [*range(at, at + size)], config.launch.timeout) for at in starts)
    return [FlatBatch.of(batch, size) for batch in (loader.example(), *others)]


def with_one_more(config: Config, data: Data, example: FlatBatch) -> FlatBatch:
    """The unshuffled example with its first sample twice, which changes no size but the number of samples."""
    sampled, rows = Loader(data, config.data, config.train).sampled(), [*range(example.samples), 0]
    return FlatBatch.of(microbatch_of(sampled, config.data, rows, config.launch.timeout), len(rows))


def _find_longest(data: Data, sampled: Data, config: Config, world: World | None) -> tuple[int, ...]:
    """The search is bounded by the clock, so rank 0's counts. Without a fork all read, to advance a generator alike."""
    found = survey(sampled, config.data) if not (world and world.rank and config.data.prefetch) else Survey()
    own = found.samples, *found.largest
    read, elements, index = all_gather_json(own, world.control)[0] if world else own
    if sampled is not data:
        data.notes.append(f"Memory is planned for the largest of {read:,} samples from the start of the stream")
    elif read < len(data.train):
        data.notes.append(
            f"Memory is planned for the largest of {read:,} samples that were read, of {len(data.train):,}"
        )
    return (index,) if elements else ()
