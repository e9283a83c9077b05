"""What torch knows of an op."""

from collections.abc import Iterator
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace
from torch.utils._pytree import tree_map_only

OPS = OpOverload, OpOverloadPacket, _OpNamespace


def schema_of(op: Any) -> Any:
    return op._schema


def name_of_op(op: Any) -> str:
    """Such as `aten.add.Tensor`, or `aten` for the whole namespace."""
    return op.name if isinstance(op, _OpNamespace) else str(op)


def fast_call(op: Any) -> Any:
    """An ATen op without its Python wrapper."""
    return getattr(op, "_op", op)


def is_builtin(function: Any) -> bool:
    """Whether it is written in C++. A custom op is not, whatever its kernels are."""
    return isinstance(function, BuiltinFunctionType | MethodDescriptorType | MethodWrapperType | WrapperDescriptorType)


def dtensor_strategies(op: Any, args: Any, kwargs: Any) -> Iterator[list[int | str | None]]:
    """DTensor's ways to run an op along one mesh axis: for each result and then each tensor input, the sharded
    dimension, "sum" or None. Ways with other placements are left out. Older releases have rules for fewer ops.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate
    from torch.distributed.tensor._dtensor_spec import TensorMeta

    def entry(placement: Any) -> Any:
        if type(placement).__name__ in ("Shard", "_ShardingPlaceholder"):
            return placement.dim
        if type(placement) is Partial and placement.reduce_op == "sum":
            return "sum"
        return None if placement is None or type(placement) is Replicate else ...

    rules = getattr(DTensor._op_dispatcher.sharding_propagator, "op_single_dim_strategy_funcs", {})
    metas = tree_map_only(torch.Tensor, lambda at: TensorMeta(at.shape, at.stride(), at.dtype), (args, dict(kwargs)))
    for strategy in rules[op](op, *metas) if op in rules else ():
        if ... not in (row := list(map(entry, strategy))):
            yield row
