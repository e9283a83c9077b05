"""`train.group_by_length`: which of a step's samples share a microbatch, and which replica takes it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from pipetrain.utils.errors import RefusedError


def group(samples: Sequence[Any], size: int, replicas: int, *, packed: bool) -> list[tuple[list[Any], int]]:
    """Each microbatch's samples, and its replica. Only the latter depends on `replicas`."""
    lengths = list(map(length_of, samples))
    if not any(lengths):
        raise RefusedError(
            "train.group_by_length=true, but the samples have no length: they hold no tensor, array, list or text. "
            "Set it to false."
        )
    sizes = [len(samples[start : start + size]) for start in range(0, len(samples), size)]
    if packed:  # there is no padding to save, and a pipeline is fastest with microbatches of even work
        groups = spread(lengths, sizes)
        work = [sum(lengths[at] for at in members) for members in groups]
    else:
        order = _longest_first(lengths)
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        work = [len(members) * lengths[members[0]] for members in groups]
    shares = spread(work, [math.ceil(len(groups) / replicas)] * replicas)
    owners = {index: replica for replica, share in enumerate(shares) for index in share}
    return [([samples[at] for at in members], owners[index]) for index, members in enumerate(groups)]


def length_of(sample: Any) -> int:
    """The elements in its sequences. Text counts only if it has no others, as it may be just a name or a source."""
    sequences = list(_sequences(sample))
    return sum(size for size, is_text in sequences if not is_text) or sum(size for size, _ in sequences)


def _sequences(value: Any) -> Iterator[tuple[int, bool]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield math.prod(value.shape) * bool(value.ndim), False
    elif isinstance(value, Mapping):
        yield from _parts(value.values())
    elif dataclasses.is_dataclass(value):
        yield from _parts(getattr(value, field.name, None) for field in dataclasses.fields(value))
    elif isinstance(value, list | tuple) and not {int, float, bool}.issuperset(map(type, value)):
        yield from _parts(value)
    elif isinstance(value, Sized):
        yield len(value), isinstance(value, str | bytes)


def _parts(values: Any) -> Iterator[tuple[int, bool]]:
    return (found for value in values for found in _sequences(value))


def _longest_first(lengths: Sequence[float]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda at: -lengths[at])


def spread(weights: Sequence[float], capacities: Sequence[int]) -> list[list[int]]:
    """Gives each item, heaviest first, to the lightest bin that has room."""
    bins, loads = [list[int]() for _ in capacities], [0.0] * len(capacities)
    for item in _longest_first(weights):
        place = min((at for at, members in enumerate(bins) if len(members) < capacities[at]), key=loads.__getitem__)
        bins[place].append(item)
        loads[place] += weights[item]
    return bins
