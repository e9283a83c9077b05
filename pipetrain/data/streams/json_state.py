"""A stream's state as JSON values, because unpickling a checkpoint would run its code."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}


def encode(value: Any) -> Any:
    """All but a plain value becomes [kind, contents...]. Raises TypeError for a kind that it does not know."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return ["dict", *([encode(key), encode(item)] for key, item in value.items())]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, *map(encode, value)]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, torch.Tensor):
        return ["tensor", encode(value.detach().cpu().numpy())]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.dtype.str, list(value.shape), encode(value.tobytes())]
    raise TypeError(f"it holds a {type(value).__name__}")


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *contents = value
    return _SEQUENCES[kind](map(decode, contents)) if kind in _SEQUENCES else _DECODERS[kind](*contents)


def _array(dtype: str, shape: list[int], content: Any) -> np.ndarray:
    return np.frombuffer(decode(content), dtype).reshape(shape).copy()


_DECODERS: dict[str, Callable[..., Any]] = {
    "dict": lambda *pairs: {decode(key): decode(item) for key, item in pairs},
    "bytes": base64.b64decode,
    "tensor": lambda array: torch.from_numpy(decode(array)),
    "array": _array,
    "scalar": lambda *contents: _array(*contents)[()],
}
