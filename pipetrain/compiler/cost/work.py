"""How much an op computes, and how much memory it reads and writes."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipetrain.ir import packed_attention
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import argument, depends_on_values, expression, op_name, result_bytes, typical, value
from pipetrain.ir.program import Work
from pipetrain.utils.torch_private import python_source

# These touch only the rows that their indices name, not the whole table.
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}


def traffic(node: Node) -> int:
    """The bytes that it reads and writes."""
    if op_name(node) in _LOOKUPS:
        return 2 * result_bytes(node)
    if op_name(node).startswith("index_add_") or node.target is torch.ops.aten.index_put_.default:
        return 3 * result_bytes(node.all_input_nodes[-1])
    return result_bytes(node) + sum(map(result_bytes, node.all_input_nodes))


def flops(node: Node, typical: Callable[[Any], Any] = typical) -> float:
    """Of a matmul, convolution or attention op, and zero for all others. A kernel may declare its own.

    `typical` gives the number that a size stands for.
    """

    def elements(tensor: torch.Tensor) -> Any:
        return math.prod(map(typical, tensor.shape))

    if "flops" in node.meta:
        return node.meta["flops"]
    name = op_name(node)
    operands = [value(item) for item in node.args if isinstance(item, Node) and isinstance(value(item), torch.Tensor)]
    passes = 2 if name.endswith("backward") else 1
    if name.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * elements(operands[-2]) * typical(operands[-1].shape[-1])
    if name.startswith("recurrent"):  # its backward runs the layer again
        sequence, *others = (value(item) for item in node.args[0])  # type: ignore[union-attr]
        weights = sum(elements(tensor) for tensor in others if tensor.dim() == 2)
        return (6 if passes == 2 else 2) * elements(sequence) / typical(sequence.shape[-1]) * weights
    if name == "_grouped_mm":  # two matrices give a stack of them, which is a weight's gradient
        return 2 * elements(operands[0]) * typical(operands[1].shape[-1])
    if "grouped_mm" in name:
        rows, weights = operands[passes - 1 : passes + 1]
        return 2 * passes * elements(rows) * typical(weights.shape[-1])
    if name == "convolution":
        weights = operands[1]
        return 2 * elements(operands[0] if node.args[6] else value(node)) * elements(weights) / weights.shape[0]
    if name == "convolution_backward":
        wanted = sum(argument(node, "output_mask")[:2])
        return 2 * wanted * elements(operands[1 if node.args[7] else 0]) * elements(operands[2]) / operands[2].shape[0]
    if "scaled_dot_product" in name:
        query, keys = operands[passes - 1 : passes + 1]
        return (10 if passes == 2 else 4) * elements(query) * typical(keys.shape[-2])
    if name.startswith("packed_attention"):
        return _for_a_pair(node) * packed_attention.pairs(value(argument(node, "starts")), *_window(node))
    return 0.0


def work_of(step: StepGraph) -> Work:
    """The flops of any microbatch. They do not depend on the one that was captured, so a resumed run finds the same."""
    terms, by_window = Counter[Any](), Counter[tuple[int, int]]()
    for node in step.ops():
        if op_name(node).startswith("packed_attention"):
            by_window[_window(node)] += _for_a_pair(node)
        elif flops(node) and not depends_on_values(node):
            terms[flops(node, expression)] += 1
    return _Work(sympy.Add(*(term * times for term, times in terms.items())), dict(by_window))


@dataclass(frozen=True)
class _Work:
    """Not a closure, so that the cache can store it."""

    total: Any
    by_window: dict[tuple[int, int], int]

    @cached_property
    def _code(self) -> Any:
        return compile(python_source(self.total), "<work>", "eval")

    def __call__(self, values: Mapping[str, Any]) -> float:
        pairs = (each * packed_attention.pairs(values["batch:starts"], *at) for at, each in self.by_window.items())
        return eval(self._code, {"math": math}, values) + sum(pairs)


def _for_a_pair(attention: Node) -> int:
    _, heads, _, width = value(argument(attention, "query")).shape
    return (10 if op_name(attention).endswith("backward") else 4) * typical(heads) * typical(width)


def _window(attention: Node) -> tuple[int, int]:
    return argument(attention, "left"), argument(attention, "right")
