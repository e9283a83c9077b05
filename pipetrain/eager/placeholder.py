"""A tensor with a shape and no values, which stands for one that another stage computes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from pipetrain.utils import torch_private


class MissingValues(Exception):
    """An op needed the values of a placeholder."""


class Placeholder(Tensor):
    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    _propagates: ClassVar[bool] = False

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Placeholder":
        return torch_private.wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def like(cls, tensor: Tensor) -> "Placeholder":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    @classmethod
    @contextmanager
    def propagating(cls) -> Iterator[None]:
        """Within it, an op on placeholders gives placeholders, unless its results' shapes depend on values."""
        before, cls._propagates = cls._propagates, True
        try:
            yield
        finally:
            cls._propagates = before

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not cls._propagates:
            raise MissingValues(str(op))
        kwargs, originals = dict(kwargs or {}), {}

        def to_meta(tensor: Tensor) -> Tensor:
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            originals[id(meta)] = tensor, meta
            return meta

        leaves = torch_private.tree_leaves((args, kwargs))
        device = kwargs.get("device") or next(item.device for item in leaves if type(item) is cls)
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        kwargs |= {"generator": None} if "generator" in kwargs else {}
        args, kwargs = torch_private.tree_map_only(Tensor, to_meta, (args, kwargs))

        def from_meta(meta: Tensor) -> Tensor:
            is_written = id(meta) in originals and torch_private.schema_of(op).is_mutable
            return originals[id(meta)][0] if is_written else cls(meta.shape, meta.dtype, device)

        return torch_private.tree_map_only(Tensor, from_meta, op(*args, **kwargs))


def become(target: Tensor, source: Tensor) -> None:
    """Makes every reference to `target` one to the values and history of `source`, which is of no use afterwards."""
    torch_private.swap_contents(target, source)
    target.__class__, source.__class__ = source.__class__, target.__class__
