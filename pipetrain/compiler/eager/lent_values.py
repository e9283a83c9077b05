"""Gives the model's tensors values for the probe, without ever having a large model in memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from pipetrain.compiler.eager.stand_ins import SMALL, StandIns, Storages
from pipetrain.eager.ops import code_of
from pipetrain.models.model import Model
from pipetrain.models.module_tensors import named_tensors
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.user_code import current_place

_READ_ELEMENTS = 1 << 25  # the largest model whose weights are read, and the most that are kept between ops


class LentValues:
    """A small model gets its starting weights. A large one gets stand-ins even for its small weights, because making
    one that is random takes all the draws before it.
    """

    def __init__(self, objective: Objective, model: Model, device: torch.device, stand_ins: StandIns) -> None:
        self._module, self._values, self._device, self.stand_ins = objective.module, model.values, device, stand_ins
        self.names = {id(tensor): name for name, tensor in named_tensors(self._module).items()}
        self._dtypes = {id(at): objective.precision.dtype_of(at) for at in self._module.parameters()}
        self._buffers = dict(self._module.named_buffers())
        self._is_read = not stand_ins.allowed or sum(at.numel() for at in self._module.parameters()) <= _READ_ELEMENTS
        self._kept, self._kept_elements, self._for_one_op = set[int](), 0, dict[int, Tensor]()
        self.storages, self._unwritten = Storages(), Storages()  # of parameters; of what a kernel would have changed

    @contextmanager
    def lent(self) -> Iterator["LentValues"]:
        before = [(tensor, tensor.data) for tensor in named_tensors(self._module).values()]
        tables = [(member._buffers, dict(member._buffers)) for member in self._module.modules()]
        try:
            for parameter in self._module.parameters():
                if torch_private.has_post_accumulate_hooks(parameter):
                    name = self.names[id(parameter)]
                    raise RefusedError(f"The model has a post-accumulate hook on {name}. Use Tensor.register_hook.")
                self._empty(parameter)
            for name, buffer in self._buffers.items():
                buffer.data = self._values[name].read().to(self._device, buffer.dtype)
            yield self
        finally:
            for table, contents in tables:
                table.clear()
                table.update(contents)
            for tensor, data in before:
                tensor.data = data

    def is_parameter(self, tensor: Tensor) -> bool:
        return id(tensor) in self._dtypes

    def lend(self, parameter: Tensor) -> None:
        if id(parameter) in self._kept or id(parameter) in self._for_one_op:
            return
        with torch_private.DisableTorchFunction(), torch_private.disable_current_modes():
            shape, dtype, elements = parameter.shape, self._dtypes[id(parameter)], parameter.numel()
            if self._is_read or not dtype.is_floating_point:
                values = self._values[self.names[id(parameter)]].read().to(self._device, dtype)
            elif elements > SMALL:
                values = self.stand_ins.blank(shape, dtype, self._device)
            else:
                values = self.stand_ins.made_up(shape, dtype, self._device, code_of(self.names[id(parameter)]))
                values = (values - 0.5) / math.sqrt(math.prod(shape[1:]) or 1) if len(shape) > 1 else values
            parameter.data = values
            self.storages.add(values)
            if self._kept_elements + elements > _READ_ELEMENTS or values in self.stand_ins.blanks:
                self._for_one_op[id(parameter)] = parameter
            else:
                self._kept.add(id(parameter))
                self._kept_elements += elements

    def take_back(self) -> None:
        """At the end of an op."""
        while self._for_one_op:
            with torch_private.DisableTorchFunction(), torch_private.disable_current_modes():
                self._empty(self._for_one_op.popitem()[1])

    def _empty(self, parameter: Tensor) -> None:
        dtype = self._dtypes[id(parameter)]
        filler = math.nan if dtype.is_floating_point else 0
        parameter.data = torch.full((), filler, dtype=dtype, device=self._device).expand(parameter.shape)

    def note_write(self, tensor: Tensor, is_left_out: bool) -> None:
        if tensor in self.storages:
            self.refuse_write()
        if is_left_out:
            self._unwritten.add(tensor)

    def refuse_write(self) -> NoReturn:
        raise RefusedError(
            f"{current_place()} changes a parameter while the model runs. Use a buffer or a parametrization."
        )

    def changed_buffers(self) -> frozenset[str]:
        now = dict(self._module.named_buffers(remove_duplicate=False))

        def is_same(name: str, buffer: Tensor) -> bool:
            if now.get(name) is not buffer or buffer in self._unwritten:
                return False
            start, end = self._values[name].read().to(buffer.dtype), buffer.cpu()
            return torch.equal(start, end) or (start.shape == end.shape and torch.allclose(start, end, 0, 0, True))

        return frozenset(name for name, buffer in self._buffers.items() if not is_same(name, buffer))
