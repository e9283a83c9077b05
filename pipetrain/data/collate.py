"""Turning a list of samples into one microbatch."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pipetrain.data.dataset import IGNORED, Batch
from pipetrain.utils.errors import RefusedError

_PAD_MULTIPLE = 16  # few distinct shapes for the planner, and whole tiles for matrix units
_OWN_COLLATE = "data.collate: {_target_: my_task.pad_batch, _partial_: true}"


def stack(values: Sequence[Any], where: str = "sample") -> Any:
    """The default collate: tensors, arrays and numbers are stacked, and strings and other objects listed."""
    first = values[0]
    if all(value is None for value in values):
        return None
    if isinstance(first, Mapping):
        for value in values:
            if not isinstance(value, Mapping) or value.keys() != first.keys():
                found = list(value) if isinstance(value, Mapping) else type(value).__name__
                raise RefusedError(f"One {where} has the keys {list(first)} and another has {found}. Make them alike.")
        return {key: stack([value[key] for value in values], f"{where}[{key!r}]") for key in first}
    if _is_dataclass(first):
        stacked = object.__new__(type(first))  # its __init__ was written for one sample
        for name, value in stack([_fields(value) for value in values], where).items():
            object.__setattr__(stacked, name, value)
        return stacked
    if isinstance(first, tuple) and hasattr(first, "_fields"):
        return type(first)(*stack([value._asdict() for value in values], where).values())
    if any(_is_numeric(value) for value in values):
        return _stack_numbers(values, where)
    if isinstance(first, list | tuple) and any(isinstance(item, torch.Tensor | np.ndarray | Mapping) for item in first):
        return type(first)(stack([dict(enumerate(value)) for value in values], where).values())
    return list(values)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor) or _is_plain_numbers(value)


def _is_plain_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_plain_numbers(value[0])
    return isinstance(value, numbers.Number)


def _stack_numbers(values: Sequence[Any], where: str) -> torch.Tensor:
    try:
        tensors = [value if isinstance(value, torch.Tensor) else torch.tensor(_in_order(value)) for value in values]
    except (TypeError, ValueError, RuntimeError) as error:
        raise RefusedError(
            f"{where} cannot be made a tensor in every sample: {error}. Convert it in the dataset, or give "
            f"{_OWN_COLLATE}."
        ) from None
    shapes = sorted({tuple(tensor.shape) for tensor in tensors})
    if len(shapes) > 1:
        raise RefusedError(
            f"{where} has the shapes {shapes[0]} and {shapes[-1]} in one microbatch, and the default collate only "
            f"stacks. Pad them with a function of your own, as in {_OWN_COLLATE}."
        )
    return torch.stack(tensors)


def _in_order(value: Any) -> Any:
    """torch refuses arrays with negative strides, such as a flipped image."""
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def as_batch(collated: Any) -> Batch:
    """A plain dict whose tensors are dense and distinct, so that a traced model sees each as its own input."""
    if not isinstance(collated, Mapping):
        if not _is_dataclass(collated):
            raise RefusedError(
                f"The samples, once collated, are a {type(collated).__name__}, but the model is called as "
                "model(**batch) and needs a dict. Have the dataset return dicts, such as {'x': x, 'labels': y}, "
                f"or build the dict in {_OWN_COLLATE}."
            )
        collated = _fields(collated)
    batch, seen = {}, set()
    for key, value in collated.items():
        if not isinstance(key, str):
            raise RefusedError(f"A batch has the key {key!r}. Keys name the model's arguments, so must be strings.")
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            value = value.detach().contiguous()
            if value.untyped_storage().data_ptr() in seen:
                value = value.clone()
            seen.add(value.untyped_storage().data_ptr())
        batch[key] = value
    return batch


def is_sequence(value: torch.Tensor) -> bool:
    """Of a built-in source's sample: whether it has an item for each token, unlike a class or a row of numbers."""
    return bool(value.ndim) and not value.is_floating_point()


@dataclasses.dataclass(frozen=True)
class Pad:
    """Collates token sequences of varying length, with `labels` for each token or for each sample.

    `left` holds only where the labels are the sample's. Tokens that are predicted are always padded on the right, where
    padding shifts no position and predicts nothing, so that each sample has the loss that it would have alone.
    """

    pad_id: int
    seq_len: int | None
    left: bool = dataclasses.field(default=False, kw_only=True)

    def __call__(self, samples: Sequence[Batch]) -> Batch:
        left = self.left and not is_sequence(samples[0]["labels"])
        batch = {}
        for key in samples[0]:
            rows = [sample[key] for sample in samples]
            filler = {"input_ids": self.pad_id, "labels": IGNORED}.get(key, 0)
            batch[key] = self._pad(rows, filler, left) if is_sequence(rows[0]) else torch.stack(rows)
            if key == "input_ids":
                batch["attention_mask"] = self._pad([torch.ones_like(row) for row in rows], 0, left)
        return batch

    def _pad(self, rows: list[torch.Tensor], value: int, left: bool) -> torch.Tensor:
        longest = max(len(row) for row in rows)
        width = longest + -longest % _PAD_MULTIPLE
        padded = torch.full((len(rows), width if self.seq_len is None else min(width, self.seq_len)), value)
        for target, row in zip(padded, rows):
            start = len(target) - len(row) if left else 0
            target[start : start + len(row)] = row
        return padded
