"""Which stages hold each of the model's tensors."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from pipetrain.eager.ops import code_of
from pipetrain.ir.program import ParamSpecs


class Weight(NamedTuple):
    """A parameter, or a buffer that only some stages hold."""

    name: str
    code: int
    stages: frozenset[int]
    is_parameter: bool
    changes: bool


def find_weights(module: nn.Module, specs: ParamSpecs, stages: int) -> Mapping[int, Weight]:
    """By the tensor's id. A buffer that every stage holds is state like any other tensor that the model keeps."""
    found = {}
    for table, named in ((specs.parameters, module.named_parameters()), (specs.buffers, module.named_buffers())):
        for name, tensor in named:
            spec, is_parameter = table[name], table is specs.parameters
            if is_parameter or len(spec.stages) < stages:
                found[id(tensor)] = Weight(name, code_of(name), frozenset(spec.stages), is_parameter, spec.changes)
    return found
