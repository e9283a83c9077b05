"""Works out an op's fake result once for each layout of its inputs, because a model's layers repeat one another.

torch's own cache rebuilds each result from its sizes, which is nearly as slow as the op when they are symbolic.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pipetrain.ir.nodes import expression, leaves
from pipetrain.utils.torch_private import FakeTensor, FakeTensorMode, schema_of, without_fakeness


class CachingFakeMode(FakeTensorMode):
    """Equal results share one fake storage. That is safe, as the graph is functional and shows its own views."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        super().__init__(allow_non_fake_inputs=True, shape_env=shape_env, static_shapes=True)
        self._results: dict[Hashable, Any] = {}
        self._is_inside_op = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside_op or op.namespace != "aten" or schema_of(op).is_mutable:
            return super().__torch_dispatch__(op, types, args, kwargs)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        call = (op, _describe(args), _describe([*kwargs.items()])) if tensors and all(map(_is_plain, tensors)) else None
        if call in self._results:
            return self.renew(self._results[call])
        self._is_inside_op = True
        try:
            result = super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._is_inside_op = False
        if call and all(_is_settled(leaf) and not any(leaf is at for at in tensors) for leaf in leaves(result)):
            self._results[call] = result
        return result

    def renew(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(self.renew, result))
        with without_fakeness(self):
            meta = torch.ops.aten.detach.default(result)
        return FakeTensor(self, meta, result.fake_device)


def _is_plain(item: Any) -> bool:
    return isinstance(item, FakeTensor) and item.constant is None and item.layout == torch.strided


def _is_settled(item: Any) -> bool:
    """A size that depends on values is a new unknown in every call."""
    return _is_plain(item) and all(isinstance(size, int) or size.node.hint is not None for size in item.shape)


def _describe(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple(map(_describe, item))
    if isinstance(item, FakeTensor):
        layout = _describe((item.shape, item.stride(), item.storage_offset(), item.untyped_storage().nbytes()))
        return item.dtype, item.fake_device, item.is_conj(), item.is_neg(), layout
    return type(item), expression(item)
