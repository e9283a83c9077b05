"""How much an op computes, and how much memory it reads and writes."""

import torch
from torch.fx import Node

from pipetrain.ir import packed_attention
from pipetrain.ir.nodes import argument, elements, op_name, result_bytes, typical, value

# These touch only the rows that their indices name, not the whole table.
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}


def traffic(node: Node) -> int:
    """The bytes that it reads and writes."""
    if op_name(node) in _LOOKUPS:
        return 2 * result_bytes(node)
    if op_name(node).startswith("index_add_") or node.target is torch.ops.aten.index_put_.default:
        return 3 * result_bytes(node.all_input_nodes[-1])
    return result_bytes(node) + sum(map(result_bytes, node.all_input_nodes))


def flops(node: Node) -> float:
    """Of a matmul, convolution or attention op, and zero for all others. A kernel may declare its own."""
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
        _, heads, _, width = operands[0].shape
        pairs = packed_attention.pairs(value(argument(node, "starts")), argument(node, "left"), argument(node, "right"))
        return (10 if passes == 2 else 4) * typical(heads) * typical(width) * pairs
    return 0.0
