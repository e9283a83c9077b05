"""Runs short attention on the CPU as batched matmuls: the flash kernel's backward is slow."""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir import cpu
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import argument, symbols, value

aten = torch.ops.aten

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_LONGEST = 256  # the probabilities are kept for backward, and grow with the square of this
_SMALLEST_HALF = 1 << 22  # multiplications; a half-precision matmul has a high fixed cost


@register_pass("attention", order=700, devices=["cpu"])
def attention_by_matmuls(step: StepGraph, context: PlanContext) -> None:
    """In fp32 it pays only where the compiler fuses the copies that it needs into their neighbours."""
    dtypes = [torch.bfloat16, torch.float16] + [torch.float32] * context.settings.compile.enabled
    node: Any
    for node in list(step.find(_FORWARD)):
        if value(node.args[0]).dtype not in dtypes:
            continue
        shapes = [value(item).shape for item in node.args[:3]]
        # A mask of the model's own may hide a whole row, for which the flash kernel gives zeros and softmax NaN.
        if argument(node, "attn_mask") is not None or argument(node, "dropout_p") or symbols(shapes):
            continue
        # The second result, the log of each row's sum, is read by this op's backward alone.
        readers = [user for result in node.users if result.args[1] == 1 for user in result.users]
        is_short = max(shapes[0][2], shapes[1][2]) <= _LONGEST and shapes[0][:2] == shapes[1][:2]
        if is_short and [reader.target for reader in readers] == [_BACKWARD] and min(map(math.prod, shapes)) > 0:
            _replace(step, node, readers[0])


def _replace(step: StepGraph, forward: Any, backward: Any) -> None:
    """As in the flash kernel, the scores and their gradient are fp32, and the rest may be in half precision."""
    add, given, scale = step.add, value(forward.args[0]), argument(forward, "scale")
    scale = given.shape[-1] ** -0.5 if scale is None else scale
    is_large = given.numel() * value(forward.args[1]).shape[2] >= _SMALLEST_HALF
    fast = given.dtype if is_large and given.dtype not in cpu.slow_dtypes() else torch.float32
    wide, narrow = (partial(add, aten._to_copy.default, dtype=dtype) for dtype in (torch.float32, fast))

    def flip(node: Node) -> Node:
        return add(aten.transpose.int, node, 1, 2)

    def stack(node: Node) -> Node:
        """[batch, heads, length, width] as [batch x heads, length, width]."""
        dense = narrow(node, memory_format=torch.contiguous_format)
        return add(aten.reshape.default, dense, [-1, *value(node).shape[2:]])

    with step.before(forward):
        queries, keys, values = map(stack, forward.args[:3])
        sizes = [value(queries).shape[1], value(keys).shape[1]]
        settings = {"dtype": torch.float32, "device": step.device}
        if argument(forward, "is_causal"):
            bias = add(aten.triu.default, add(aten.full.default, sizes, -math.inf, **settings), 1)
        else:
            bias = add(aten.zeros.default, sizes, **settings)
        scores = add(aten.baddbmm.default, bias, wide(queries), flip(wide(keys)), alpha=scale)
        probabilities = add(aten._softmax.default, scores, -1, False)
        _replace_results(step, forward, [add(aten.bmm.default, narrow(probabilities), values)])
    with step.before(backward):
        gradient = stack(backward.args[0])
        of_probabilities = add(aten.bmm.default, wide(gradient), flip(wide(values)))
        of_scores = narrow(add(aten._softmax_backward_data.default, of_probabilities, probabilities, -1, torch.float32))
        zero = add(aten.zeros.default, [], dtype=fast, device=step.device)
        of_queries = add(aten.baddbmm.default, zero, of_scores, keys, beta=0, alpha=scale)
        of_keys = add(aten.baddbmm.default, zero, flip(of_scores), queries, beta=0, alpha=scale)
        of_values = add(aten.bmm.default, flip(narrow(probabilities)), gradient)
        _replace_results(step, backward, [of_queries, of_keys, of_values])


def _replace_results(step: StepGraph, kernel: Any, stacks: list[Node]) -> None:
    """Only the kernel's first results, one for each of `stacks`."""
    for result in [user for user in kernel.users if user.args[1] < len(stacks)]:
        new = step.add(aten.reshape.default, stacks[result.args[1]], list(value(result).shape))
        step.replace(result, step.add(aten._to_copy.default, new, dtype=value(result).dtype))
