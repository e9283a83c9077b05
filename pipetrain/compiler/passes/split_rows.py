"""Makes each block of a spread vocabulary head a parameter of its own, so that a stage holds only its own rows.

A tied embedding then looks its words up in each block. Any other op gets the blocks joined.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import Source, argument, key, value
from pipetrain.ir.program import Rows

aten = torch.ops.aten

Parts = Mapping[Rows, Node]


@register_pass("split_rows", order=650, required=True)
def split_rows(step: StepGraph, context: PlanContext) -> None:
    """`fuse_head` proposes the parts in `step.rows`."""
    if context.param_specs:
        step.rows = {}
        for rows in filter(None, (spec.rows for spec in context.param_specs.parameters.values())):
            step.rows.setdefault(rows.parameter, []).append(rows)
    else:
        step.rows = {
            name: blocks
            for name, blocks in step.rows.items()
            if blocks[0].is_projection or _can_split(step, context, name, blocks)
        }
    for name, blocks in step.rows.items():
        for kind, rewrite in ((Source.PARAMETER, _read), (Source.GRADIENT, _accumulate)):
            if whole := step.inputs.get(kind.key(name)):
                (_, *width), dtype = value(whole).shape, value(whole).dtype
                parts = {
                    at: step.input(kind, at.name, step.empty([at.stop - at.start, *width], dtype)) for at in blocks
                }
                for user in list(whole.users):
                    if block := _block_of(user, blocks):
                        step.replace(user, parts[block])
                    else:
                        rewrite(step, user, whole, parts)
                step.graph.erase_node(step.inputs.pop(key(whole)))


def _can_split(step: StepGraph, context: PlanContext, name: str, blocks: list[Rows]) -> bool:
    whole, settings = step.inputs[Source.PARAMETER.key(name)], context.settings
    needs_matrices = settings.optim.kind == "custom" and Source.GRADIENT.key(name) in step.inputs
    is_joined = not all(_block_of(user, blocks) or user.target is aten.embedding.default for user in whole.users)
    return not (needs_matrices or is_joined or name in settings.quantized or "placements" in whole.meta)


def _block_of(node: Node, blocks: list[Rows]) -> Rows | None:
    is_slice = node.target is aten.slice.Tensor
    return next((rows for rows in blocks if is_slice and node.args[1:] == (0, rows.start, rows.stop)), None)


def _read(step: StepGraph, reader: Any, whole: Node, parts: Parts) -> None:
    add = step.add
    with step.before(reader):
        if reader.target is not aten.embedding.default:
            reader.replace_input_with(whole, add(aten.cat.default, list(parts.values())))
            return
        words, (first, *others) = reader.args[1], parts
        # A word that no block has stays as it is, and raises.
        is_later = _within(step, words, first.stop, others[-1].stop)
        found = add(reader.target, parts[first], add(aten.masked_fill.Scalar, words, is_later, 0))
        for rows in others:
            is_here = add(aten.unsqueeze.default, _within(step, words, rows.start, rows.stop), -1)
            found = add(aten.where.self, is_here, add(reader.target, parts[rows], _local(step, words, rows)), found)
        step.replace(reader, found)


def _accumulate(step: StepGraph, addition: Any, _: Node, parts: Parts) -> None:
    add, gradient = step.add, addition.args[1]
    is_lookup = gradient.target is aten.embedding_dense_backward.default
    for rows, total in parts.items():
        with step.before(addition, place=origin(gradient if is_lookup else addition)):
            if is_lookup and not argument(gradient, "scale_grad_by_freq"):
                of_rows, words, _, padding = gradient.args[:4]
                is_elsewhere = add(aten.logical_not.default, _within(step, words, rows.start, rows.stop))
                of_rows = add(aten.masked_fill.Scalar, of_rows, add(aten.unsqueeze.default, is_elsewhere, -1), 0)
                padding = padding - rows.start if rows.start <= padding < rows.stop else -1
                part = add(gradient.target, of_rows, _local(step, words, rows), rows.stop - rows.start, padding, False)
            else:
                part = add(aten.slice.Tensor, gradient, 0, rows.start, rows.stop)
            add(aten.add_.Tensor, total, part)
    step.graph.erase_node(addition)


def _within(step: StepGraph, words: Node, start: int, stop: int) -> Node:
    return step.add(aten.eq.Tensor, step.add(aten.clamp.default, words, start, stop - 1), words)


def _local(step: StepGraph, words: Node, rows: Rows) -> Node:
    """Other blocks' words are spread over this one's rows, as a GPU adds to one row in turn."""
    return step.add(aten.remainder.Scalar, step.add(aten.sub.Tensor, words, rows.start), rows.stop - rows.start)
