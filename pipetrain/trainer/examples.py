"""The microbatches that a step is planned from."""

import dataclasses
import itertools
from collections.abc import Iterable
from contextlib import suppress

import torch

from pipetrain.compiler.capture.guards import varying_sizes
from pipetrain.config.schema import Config
from pipetrain.config.search import open_keys
from pipetrain.data import Data
from pipetrain.data.loader import Loader
from pipetrain.data.survey import Survey, collating, microbatch_of, survey
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.ir.batch import FlatBatch
from pipetrain.utils.errors import RefusedError, RunError

_COMPARED = 4  # microbatches, which show whether sizes vary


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


def spread_microbatches(config: Config, data: Data, size: int, parts: Iterable[int], count: int) -> list[FlatBatch]:
    """From these of `count` parts of the data, or of a stream's first samples. The run's own order stays as it is.

    One that fails is left out, and the run reports it if it gets there.
    """
    sampled, found = Loader(data, config.data, config.train).sampled(), []
    size = min(size, config.train.batch_size, total := len(sampled.train))
    with collating(sampled, config.data, config.launch.timeout) as collate:
        for part in parts:
            rows = [(part * total // count + row) % total for row in range(size)]
            with suppress(RefusedError, RunError, TimeoutError):
                found.append(FlatBatch.of(collate(rows), size))
    return found


def find_varying(config: Config, data: Data, world: World | None) -> frozenset[tuple[str, int]]:
    """Collective. Rank 0's answer counts, as a sample may fail on one rank alone."""
    if not (config.data.prefetch or data.thread_safe):  # with no fork, loading might use up the dataset's own state
        return frozenset()
    batches = spread_microbatches(config, data, config.train.microbatch_samples, range(_COMPARED), _COMPARED)
    own = varying_sizes(*batches) if batches else []
    return frozenset(map(tuple, all_gather_json(own, world.control)[0] if world else own))  # type: ignore[arg-type]


def unusual_microbatches(config: Config, data: Data) -> list[FlatBatch]:
    """The one that has sent the run to eager stages, if there is one. It may use weights that few others do."""
    if not data.unusual:
        return []
    return [FlatBatch.of(microbatch_of(data, config.data, data.unusual, config.launch.timeout), len(data.unusual))]


def may_survey(config: Config, device: torch.device, world: World | None) -> bool:
    """Searching a user's dataset takes seconds, which a run spends only where memory may decide its plan."""
    is_bound = device.type == "cuda" or config.hardware.memory_gib or config.pipeline.recomputes_to_fit
    return bool(is_bound or open_keys(config) or world is None)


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
