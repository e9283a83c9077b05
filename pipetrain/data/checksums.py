"""Checksums of samples, which agree although another CPU or library computes their floats with other last digits."""

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_ROUNDING = 1e-5


class Checksum(NamedTuple):
    exact: str  # of the shapes and the integers
    total: float  # a weighted sum of the floats
    size: float  # their norm


def agree(first: Sequence[Sequence[Any]], second: Sequence[Sequence[Any]]) -> bool:
    """Whether two lists of checksums agree as far as both go."""
    return all(
        exact == other_exact and math.isclose(total, other_total, abs_tol=_ROUNDING * size, rel_tol=0)
        for (exact, total, size), (other_exact, other_total, _) in zip(first, second)
    )


def checksum_of(sample: Any) -> Checksum:
    """Of a sample before it is collated. An object that is no container, array, number or text counts by its class."""
    exact, total, squares = hashlib.blake2b(digest_size=12), 0.0, 0.0
    for number, leaf in enumerate(_leaves(sample)):
        if isinstance(leaf, bytes):
            exact.update(leaf + b"\0")
            continue
        exact.update(repr(leaf.shape).encode())
        if leaf.dtype.kind in "biu":
            exact.update(leaf.astype(np.int64).tobytes())
        else:
            floats = np.nan_to_num(leaf.real.astype(np.float64).ravel(), nan=0.0, posinf=0.0, neginf=0.0)
            total += float(np.einsum("i,i", floats, np.linspace(1, 2, len(floats)))) * math.cos(number)
            squares += float(np.einsum("i,i", floats, floats))
    return Checksum(exact.hexdigest(), total, math.sqrt(squares))


def combined(checksums: Sequence[Sequence[Any]], *facts: Any) -> Checksum:
    """Of several samples in their order, and of `facts` about them."""
    exact = hashlib.blake2b(repr(([at[0] for at in checksums], facts)).encode(), digest_size=12).hexdigest()
    total = sum(at[1] * math.cos(number) for number, at in enumerate(checksums))
    return Checksum(exact, total, math.hypot(*(at[2] for at in checksums)))


def _leaves(value: Any) -> Iterator[np.ndarray | bytes]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.real.double() if dense.is_floating_point() or dense.is_complex() else dense).numpy()
    elif isinstance(value, str | bytes):
        yield value.encode(errors="surrogatepass") if isinstance(value, str) else value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves((key, value[key]))
    elif dataclasses.is_dataclass(value):
        yield from _leaves([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    elif isinstance(value, list | tuple) and not {int, float}.issuperset(map(type, value)):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, list | tuple | numbers.Number) or hasattr(type(value), "__array_interface__"):
        array = np.asarray(value)
        yield array if array.dtype.kind in "biufc" else repr(array.astype(str).tolist()).encode()
    else:
        yield type(value).__name__.encode()
