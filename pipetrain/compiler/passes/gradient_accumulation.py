"""Adds each part of a parameter's gradient to its buffer as soon as it is made, inside the op that makes it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph, accumulations, same_sizes
from pipetrain.ir.nodes import argument, source, value

aten = torch.ops.aten

_library = torch.library.Library("pipetrain", "FRAGMENT")
_library.define("addmm_(Tensor(a!) total, Tensor left, Tensor right) -> Tensor(a!)")
_library.impl("addmm_", lambda total, left, right: torch.addmm(total, left, right, total.dtype, out=total), "CUDA")
_library.impl("addmm_", lambda total, *_: total, "Meta")


@register_pass("place_accumulation", order=500, required=True)
def place_accumulation(step: StepGraph, context: PlanContext) -> None:
    """A weight used twice gets an accumulation for each use, so its gradient never has to cross a cut."""
    for addition in accumulations(step):
        total, gradient = addition.args
        for part in _parts(gradient):
            with step.before(addition if source(part) else part.next, like=addition):
                step.add(aten.add_.Tensor, total, part)
        step.graph.erase_node(addition)


def _parts(gradient: Any) -> Iterator[Node]:
    inputs = [item for item in gradient.args if isinstance(item, Node)]
    is_sum = gradient.target is aten.add.Tensor and len(inputs) == 2 and argument(gradient, "alpha") == 1
    is_cast = gradient.target is aten._to_copy.default and value(inputs[0]).device == value(gradient).device
    if (is_sum or is_cast) and all(_adds_exactly(value(item), value(gradient)) for item in inputs):
        for item in inputs:
            yield from _parts(item)
    else:
        yield gradient


def _adds_exactly(part: torch.Tensor, whole: torch.Tensor) -> bool:
    return same_sizes(part.shape, whole.shape) and torch.promote_types(part.dtype, whole.dtype) == whole.dtype


@register_pass("fuse_accumulation", order=1000)
def fuse_accumulation(step: StepGraph, context: PlanContext) -> None:
    for addition, total, maker, transposed in _sole_makers(step):
        with step.before(addition, like=maker):
            if maker.target is aten.mm.default and value(maker).dtype == value(total).dtype:
                _add_product(step, aten.addmm_.default, total, maker, transposed)
            elif maker.target is aten.embedding_dense_backward.default and not (transposed or maker.args[4]):
                _scatter(step, context.hardware.device, total, *maker.args[:4])
            else:
                continue
        step.graph.erase_node(addition)


@register_pass("fuse_bf16_accumulation", order=1010, devices=["cuda"])
def fuse_bf16_accumulation(step: StepGraph, context: PlanContext) -> None:
    """cuBLAS adds a bf16 product to fp32 as it goes. Not so for fp16, whose overflow must show as in plain PyTorch."""
    for addition, total, maker, transposed in _sole_makers(step):
        is_bf16_product = maker.target is aten.mm.default and value(maker).dtype == torch.bfloat16
        if is_bf16_product and value(total).dtype == torch.float32:
            with step.before(addition, like=maker):
                _add_product(step, torch.ops.pipetrain.addmm_.default, total, maker, transposed)
            step.graph.erase_node(addition)


def _sole_makers(step: StepGraph) -> Iterator[tuple[Node, Node, Any, bool]]:
    """Each accumulation with its buffer, the op whose result only it reads, and whether it reads that transposed."""
    for addition in accumulations(step):
        total, part = addition.args
        transposed = part.target is aten.t.default and len(part.users) == 1
        maker = part.args[0] if transposed else part
        if len(maker.users) == 1 and not source(maker):
            yield addition, total, maker, transposed


def _add_product(step: StepGraph, target: Any, total: Node, product: Node, transposed: bool) -> None:
    operands = [step.add(aten.t.default, item) for item in product.args[::-1]] if transposed else product.args
    step.add(target, total, *operands)


def _scatter(step: StepGraph, device: str, total: Node, gradient: Node, indices: Node, _: int, padding: int) -> None:
    """Touches only the rows that were looked up."""
    indices = step.add(aten.reshape.default, indices, [-1])
    rows = step.cast(step.add(aten.reshape.default, gradient, [-1, value(total).shape[1]]), value(total).dtype)
    if padding >= 0:
        is_padding = step.add(aten.unsqueeze.default, step.add(aten.eq.Scalar, indices, padding), 1)
        rows = step.add(aten.masked_fill.Scalar, rows, is_padding, 0)
    if device == "cuda":  # where index_add_ sums in no fixed order
        step.add(aten.index_put_.default, total, [indices], rows, True)
    else:
        step.add(aten.index_add_.default, total, 0, indices, rows)
