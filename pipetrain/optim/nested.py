"""Tensors and plain values in nested containers: walking them, and writing them as JSON with the tensors apart."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pipetrain.checkpoint.index import DTYPES

Path = tuple[Any, ...]  # the keys and indices that lead to a value

_SEQUENCES: dict[str, type] = {"size": torch.Size, "tuple": tuple, "list": list}


class UnsavableError(Exception):
    def __init__(self, path: Path, value: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        super().__init__(f"{value.layout} tensor" if is_tensor else type(value).__name__)
        self.path = path


def tensors_by_path(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple | deque):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_by_path(item, (*path, key))


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of the containers, with `change(tensor)` for each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([map_tensors(item, change) for item in value])
    if isinstance(value, dict | list | deque):
        value = copy.copy(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = map_tensors(value[key], change)
    return value


def encode(value: Any, keep: Callable[[Path, torch.Tensor], Any], path: Path = ()) -> Any:
    """`value` as JSON. `keep` stores a tensor, and returns the JSON by which `decode` asks for it."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return {"tensor": keep(path, value)}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"numpy": [value.dtype.name, value.item()]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, dict) and not any(isinstance(key, torch.Tensor) for key in value):
        return {"dict": [[encode(key, keep, path), encode(item, keep, (*path, key))] for key, item in value.items()]}
    if not isinstance(value, list | tuple | deque):
        raise UnsavableError(path, value)
    items = [encode(item, keep, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, deque):
        return {"deque": [items, value.maxlen]}
    return {next(name for name, kind in _SEQUENCES.items() if isinstance(value, kind)): items}


def decode(code: Any, fetch: Callable[[Any], torch.Tensor]) -> Any:
    if not isinstance(code, dict):
        return code
    ((kind, body),) = code.items()
    match kind:
        case "tensor":
            return fetch(body)
        case "numpy":
            return np.dtype(body[0]).type(body[1])
        case "dtype":
            return DTYPES[body]
        case "dict":
            return {decode(key, fetch): decode(item, fetch) for key, item in body}
        case "deque":
            return deque((decode(item, fetch) for item in body[0]), body[1])
    return _SEQUENCES[kind]([decode(item, fetch) for item in body])
