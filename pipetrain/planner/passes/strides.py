"""Makes `as_strided` independent of how its input lies in memory, which cuts, flat buffers and passes all change."""

import torch

from pipetrain.errors import RefusedError
from pipetrain.nodes import argument, storage_owner, value
from pipetrain.planner.graph import StepGraph, origin

aten = torch.ops.aten


def with_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def pin_strides(step: StepGraph) -> None:
    for node in step.find(aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default):
        viewed = node.all_input_nodes[0]
        base, scatters = storage_owner(viewed), node.target is aten.as_strided_scatter.default
        if value(base).dtype != value(viewed).dtype:
            raise RefusedError(f"{origin(node).line} calls as_strided on a view of another dtype. Clone it first.")
        base = viewed if scatters else base
        offset = argument(node, "storage_offset")
        offset = value(viewed).storage_offset() if offset is None else offset
        with step.before(node):
            pinned = step.add(with_strides, base, list(value(base).stride()))
        middle = (argument(node, name) for name in (("src",) if scatters else ()) + ("size", "stride"))
        node.args, node.kwargs = (pinned, *middle, offset - value(base).storage_offset()), {}
