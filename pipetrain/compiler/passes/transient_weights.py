"""Dequantises or widens a weight just before each op that reads it, so that no such copy outlasts the op.

Other work on weights alone, such as autocast's at O1, runs once a step, and its results stay in memory.
Under ZeRO-3 none does, since the weights are whole only while their block runs.
"""

import functools
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.graph import StepGraph, invariant_nodes
from pipetrain.ir.nf4 import dequantize_nf4
from pipetrain.ir.nodes import Source, is_view, source, storage_owner, tensors, value

aten = torch.ops.aten

_SUMMARY = 16  # times smaller than its weight, such as DoRA's norm. That is still made once a step, and kept


@register_pass("transient_weights", order=1300, required=True)
def transient_weights(step: StepGraph, context: PlanContext) -> None:
    invariant, is_o2 = invariant_nodes(step), context.settings.amp.level == "O2"
    packed = {step.inputs[Source.PARAMETER.key(name)]: form for name, form in context.settings.quantized.items()}
    is_sharded = bucket_policy(context.mesh, context.settings.mesh.zero).shard_weights
    if not (packed or is_o2 or is_sharded):
        return
    copies = set(packed)  # and the views and casts of those
    for node in filter(invariant.__contains__, step.ops()):
        is_cast = node.target is aten._to_copy.default
        if is_sharded and any(item in copies or source(item) is Source.PARAMETER for item in node.all_input_nodes):
            copies.add(node)
        elif (is_cast or is_view(node)) and isinstance(value(node), torch.Tensor) and len(node.all_input_nodes) == 1:
            (given,) = node.all_input_nodes
            if given in copies or (is_cast and is_o2 and source(storage_owner(given)) is Source.PARAMETER):
                copies.add(node)
    dense = {node: value(node) for node in packed}
    for node, form in packed.items():
        node.meta.update(nf4=(form, value(node).dtype), val=step.empty([form.size(value(node).shape)], torch.uint8))

    @functools.cache
    def remake(node: Any, is_transient: bool) -> Node:
        if node not in copies:
            return node
        # A block of a vocabulary head needs only its own rows.
        is_rows = node.target is aten.slice.Tensor and len(node.args) == 4 and node.args[1] == 0
        if (weight := node.args[0] if is_rows else node) in packed:
            shape, rows = list(dense[weight].shape), range(len(dense[weight]))[slice(*node.args[2:] or [None])]
            new = step.add(dequantize_nf4, weight, shape, *packed[weight], dense[weight].dtype, rows.start, rows.stop)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), lambda item: remake(item, is_transient))
            new = step.add(node.target, *args, **kwargs)
            new.meta |= {name: node.meta[name] for name in ("collective", "placement", "flops") if name in node.meta}
        new.meta["transient"] = is_transient
        return new

    kept = _most_kept(step, invariant)
    for reader in [node for node in step.ops() if node not in copies]:
        remake.cache_clear()
        reader.meta["gathers_table"] = is_sharded and reader.target is aten.embedding.default
        for item in [item for item in reader.all_input_nodes if item in copies]:
            is_summary = reader in invariant and kept[reader] * _SUMMARY <= dense.get(item, value(item)).numel()
            with step.before(reader):
                reader.replace_input_with(item, remake(item, not is_summary))


def _most_kept(step: StepGraph, invariant: set[Node]) -> dict[Node, int]:
    """For each invariant op, the most elements in a value that follows from it and must last for the step."""
    kept: dict[Node, int] = {}
    for node in filter(invariant.__contains__, reversed(step.ops())):
        own = sum(tensor.numel() for tensor in tensors(storage_owner(node)))
        kept[node] = max((kept.get(user, own) for user in node.users), default=0)
    return kept
