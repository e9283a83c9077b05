"""Runs short attention on the CPU as batched matmuls: the flash kernel's backward is slow."""

import math
from typing import Any

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.cpu.matmuls import slow_dtypes
from pipetrain.compiler.passes.registry import register_pass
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
            _Attention(step, node).replace(node, readers[0])


class _Attention:
    """As in the flash kernel, the scores and their gradient are fp32, and the rest may be in half precision."""

    def __init__(self, step: StepGraph, forward: Any) -> None:
        self.step, self.add = step, step.add
        scale, queries = argument(forward, "scale"), value(forward.args[0])
        self.scale = queries.shape[-1] ** -0.5 if scale is None else scale
        is_large = queries.numel() * value(forward.args[1]).shape[2] >= _SMALLEST_HALF
        self.fast = queries.dtype if is_large and queries.dtype not in slow_dtypes() else torch.float32

    def replace(self, forward: Any, backward: Any) -> None:
        add, flip, wide, narrow = self.add, self._flip, self._wide, self._narrow
        with self.step.before(forward):
            queries, keys, values = map(self._stack, forward.args[:3])
            sizes = [value(queries).shape[1], value(keys).shape[1]]
            settings = {"dtype": torch.float32, "device": self.step.device}
            if argument(forward, "is_causal"):
                bias = add(aten.triu.default, add(aten.full.default, sizes, -math.inf, **settings), 1)
            else:
                bias = add(aten.zeros.default, sizes, **settings)
            scores = add(aten.baddbmm.default, bias, wide(queries), flip(wide(keys)), alpha=self.scale)
            probabilities = add(aten._softmax.default, scores, -1, False)
            self._give(forward, [add(aten.bmm.default, narrow(probabilities), values)])
        with self.step.before(backward):
            gradient = self._stack(backward.args[0])
            of_probabilities = add(aten.bmm.default, wide(gradient), flip(wide(values)))
            of_scores = add(aten._softmax_backward_data.default, of_probabilities, probabilities, -1, torch.float32)
            of_scores = narrow(of_scores)
            zero = add(aten.zeros.default, [], **settings | {"dtype": self.fast})
            scaled = {"beta": 0, "alpha": self.scale}
            of_queries = add(aten.baddbmm.default, zero, of_scores, keys, **scaled)
            of_keys = add(aten.baddbmm.default, zero, flip(of_scores), queries, **scaled)
            self._give(backward, [of_queries, of_keys, add(aten.bmm.default, flip(narrow(probabilities)), gradient)])

    def _flip(self, node: Node) -> Node:
        return self.add(aten.transpose.int, node, 1, 2)

    def _wide(self, node: Node) -> Node:
        return self.add(aten._to_copy.default, node, dtype=torch.float32)

    def _narrow(self, node: Node) -> Node:
        return self.add(aten._to_copy.default, node, dtype=self.fast)

    def _stack(self, node: Node) -> Node:
        """[batch, heads, length, width] as [batch x heads, length, width]."""
        dense = self.add(aten._to_copy.default, node, dtype=self.fast, memory_format=torch.contiguous_format)
        return self.add(aten.reshape.default, dense, [-1, *value(node).shape[2:]])

    def _give(self, kernel: Any, stacks: list[Node]) -> None:
        """In place of the kernel's first results."""
        for result in [user for user in kernel.users if user.args[1] < len(stacks)]:
            new = self.add(aten.reshape.default, stacks[result.args[1]], list(value(result).shape))
            self.step.replace(result, self.add(aten._to_copy.default, new, dtype=value(result).dtype))
