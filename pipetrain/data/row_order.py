"""`predict` takes row N of a microbatch for its sample N, which a user's collate function may make untrue."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pipetrain.data.collate import as_batch
from pipetrain.data.loader import fingerprint
from pipetrain.data.seeding import globals_kept
from pipetrain.ir.batch import FlatBatch
from pipetrain.utils.errors import RefusedError


def collate_in_order(collate: Callable[[list[Any]], Any], samples: Sequence[Any]) -> Any:
    """Refuses a function that sorts: given the samples backwards, it makes the same rows, but not backwards."""
    if len(samples) == 1:
        return collate(list(samples))
    with globals_kept():
        backwards = _rows(collate(copy.deepcopy(list(samples)[::-1])), len(samples))
    rows = _rows(batch := collate(list(samples)), len(samples))
    if rows != backwards[::-1] and sorted(rows) == sorted(backwards):
        raise RefusedError(
            "data.collate changes the order of its samples, so predict cannot tell whose each row is. Set "
            "train.microbatch_size=1, or keep the order."
        )
    return batch


def _rows(collated: Any, count: int) -> list[tuple[str, ...]]:
    """A digest of each sample's part of each tensor."""
    tensors = FlatBatch.of(as_batch(collated), count).tensors.values()
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided and count in tensor.shape)
    parts = (tensor.unbind(tensor.shape.index(count)) for tensor in dense)
    return [tuple(fingerprint({"": part}) for part in row) for row in zip(*parts)]
