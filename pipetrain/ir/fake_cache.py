"""Works out an op's fake result once for each layout of its inputs, because a model's layers repeat one another.

torch's own cache rebuilds each result from its sizes, which is nearly as slow as the op when they are symbolic.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from pipetrain.ir.nodes import SYMBOLIC, layout, leaves, value
from pipetrain.utils.torch_private import (
    FakeTensor,
    FakeTensorMode,
    enable_python_dispatcher,
    schema_of,
    without_fakeness,
)

_NUMBER = "layout_number"  # an attribute of a fake tensor


class _Unique(Exception):
    """The result may depend on more of an argument than a key can hold."""


class CachingFakeMode(FakeTensorMode):
    """Equal results share one fake storage. That is safe, as the graph is functional and shows its own views.

    What an op assumes of the sizes goes into this mode's `ShapeEnv` the first time, and so holds for the later ones.
    """

    def __init__(self, shape_env: ShapeEnv) -> None:
        super().__init__(allow_non_fake_inputs=True, shape_env=shape_env, static_shapes=True)
        self._numbers: dict[Hashable, int] = {}  # of the layouts
        self._results: dict[Hashable, Any] = {}  # of the ops that were dispatched
        self._shared: dict[Hashable, Any] = {}  # of `shared_result`
        self._is_inside_op = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside_op or op.namespace != "aten" or schema_of(op).is_mutable:
            return super().__torch_dispatch__(op, types, args, kwargs)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        call = self._call(op, args, kwargs) if tensors else None
        if (known := self._results.get(call)) is not None:
            return self.renew(known)
        self._is_inside_op = True
        try:
            result = super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._is_inside_op = False
        if call and all(_is_settled(leaf) and not any(leaf is at for at in tensors) for leaf in leaves(result)):
            self._results[call] = result
        return result

    def shared_result(self, function: Any, args: Any, kwargs: Any) -> Any:
        """For a node's arguments. Equal calls get the very same tensors, so nothing may change them."""
        call = self._call(function, args, kwargs)
        if (result := self._shared.get(call)) is None:
            with self, enable_python_dispatcher():
                result = function(*map_arg(args, value), **map_arg(kwargs, value))
            if call and all(map(_is_settled, leaves(result))):
                self._shared[call] = result
        return result

    def signature(self, node: Node) -> Hashable | None:
        """Equal for ops that differ only in their operands' values. None if that cannot be told."""
        return None if "binds" in node.meta else self._call(node.target, (node, *node.args), node.kwargs)

    def renew(self, result: Any) -> Any:
        """With other tensors of the same layouts."""
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(self.renew, result))
        with without_fakeness(self):
            meta = torch.ops.aten.detach.default(result)
        fake = FakeTensor(self, meta, result.fake_device)
        vars(fake)[_NUMBER] = self._number(result)
        return fake

    def _call(self, function: Any, args: Any, kwargs: Any) -> Hashable | None:
        try:
            return function, self._describe(args), *[(name, self._describe(item)) for name, item in kwargs.items()]
        except _Unique:
            return None

    def _describe(self, item: Any) -> Any:
        if type(item) is Node:
            item = value(item)
        if isinstance(item, (list, tuple)):
            return tuple(map(self._describe, item))
        if _is_plain(item):
            return self._number(item)
        if isinstance(item, torch.Tensor) or type(item).__hash__ is None:
            raise _Unique
        return type(item), item.node.expr if isinstance(item, SYMBOLIC) else item

    def _number(self, fake: Any) -> int:
        """Symbolic sizes are slow to read and to hash, so that is done once for each tensor."""
        if (number := vars(fake).get(_NUMBER)) is None:
            whole = layout(fake), self._describe(fake.untyped_storage().nbytes())
            vars(fake)[_NUMBER] = number = self._numbers.setdefault(whole, len(self._numbers))
        return number


def _is_plain(item: Any) -> bool:
    return type(item) is FakeTensor and item.constant is None and item.layout == torch.strided


def _is_settled(item: Any) -> bool:
    """A size that depends on values is a new unknown in every call."""
    return _is_plain(item) and all(isinstance(size, int) or size.node.hint is not None for size in item.shape)
