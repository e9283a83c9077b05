"""Dequantises an NF4 weight for each op that reads it, and again in backward, so that no copy outlasts an op."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipetrain.eager.op_effects import written_by
from pipetrain.eager.ops import Function, reads_values, storage_of
from pipetrain.ir.nf4 import Nf4, dequantize_nf4
from pipetrain.ir.program import ParamSpecs
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.user_code import current_place

_MATMULS = ("linear", "addmm", "mm", "matmul")  # autocast would make a copy for them that backward holds


class Packed(NamedTuple):
    name: str
    data: Tensor
    form: Nf4
    shape: tuple[int, ...]
    dtype: torch.dtype

    def dense(self, dtype: torch.dtype) -> Tensor:
        with torch.autocast(self.data.device.type, enabled=False):
            return dequantize_nf4(self.data, self.shape, *self.form, self.dtype, 0, self.shape[0]).to(dtype)


def packed_weights(module: nn.Module, specs: ParamSpecs, held: Mapping[str, Tensor]) -> dict[int, Packed]:
    """Those that the rank holds, by the storage of the model's own parameter, which has a shape and no values."""
    return {
        storage_of(parameter): Packed(name, held[name], spec.nf4, spec.shape, spec.dtype)
        for name, parameter in module.named_parameters()
        if (spec := specs.parameters[name]).nf4 and name in held
    }


class QuantizedWeights:
    def __init__(self, packed: Mapping[int, Packed]) -> None:
        self._packed = packed
        self._dense: dict[int, Packed] = {}  # by storage, while an op runs

    def around(self, name: str, tensors: list[Tensor], function: Function) -> Function:
        is_needed = self._packed and reads_values(name) and any(storage_of(at) in self._packed for at in tensors)
        return partial(self._call, name, function) if is_needed else function

    def _call(self, name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        for packed in filter(None, (self._packed.get(storage_of(at)) for at in written_by(name, args, kwargs))):
            raise RefusedError(f"{current_place()} changes {packed.name}, which is in NF4. Set model.quantize=null.")

        def dense(tensor: Tensor) -> Tensor:
            if (packed := self._packed.get(storage_of(tensor))) is None:
                return tensor
            is_cast = name in _MATMULS and torch.is_autocast_enabled(tensor.device.type)
            weight = packed.dense(torch.get_autocast_dtype(tensor.device.type) if is_cast else packed.dtype)
            self._dense[storage_of(weight)] = packed
            return weight

        outer, self._dense = self._dense, dict(self._dense)
        try:
            args, kwargs = torch_private.tree_map_only(Tensor, dense, (args, kwargs))
            return function(*args, **kwargs)
        finally:
            self._dense = outer

    def pack(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """What makes the tensor again, if it is a dequantised weight or a view of one."""
        if not self._dense or (packed := self._dense.get(storage_of(tensor))) is None:
            return None
        dtype, view = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: packed.dense(dtype).as_strided(*view)
