"""What ops, messages and the update cost, estimated from shapes alone."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from pipetrain.ir.nodes import (
    argument,
    elements,
    is_collective,
    is_transient,
    is_view,
    op_name,
    result_bytes,
    source,
    tensors,
    typical,
    value,
)


@dataclass(frozen=True)
class CostModel:
    """Seconds, from round numbers for a kind of device. Only their ratios matter for cuts."""

    flops: float
    half_flops: float
    bandwidth: float
    op_overhead: float
    latency: float
    link_bandwidth: float
    causal_share: float = 1.0  # of attention's arithmetic, what is left when the kernel skips the hidden blocks

    def op(self, node: Node) -> float:
        if node.target is operator.getitem or source(node):
            return 0.0
        if is_collective(node) and not is_view(node):
            return self.message(result_bytes(node))
        if is_view(node):
            return self.op_overhead / 4
        inputs = [tensor for item in node.all_input_nodes for tensor in tensors(item)]
        is_half = any(tensor.element_size() == 2 for tensor in inputs)
        arithmetic = flops(node) / (self.half_flops if is_half else self.flops)
        arithmetic *= self.causal_share if _is_causal_attention(node) else 1
        return self.op_overhead + max(arithmetic, traffic(node) / self.bandwidth)

    def message(self, size: float) -> float:
        return self.latency + size / self.link_bandwidth

    def update(self, size: float) -> float:
        """To check, update and clear the gradients of `size` bytes of parameters."""
        return 9 * size / self.bandwidth  # AdamW's reads and writes, the norm, and zeroing

    def offloaded_update(self, size: float) -> float:
        """The same on the host, with the transfers. DeepSpeed also copies the weights to the buffer that it sends."""
        return 2 * size / _PCIE_BANDWIDTH + 10 * size / _HOST_BANDWIDTH

    def reduction(self, size: float, copies: int) -> float:
        """To sum `size` bytes of gradients over their copies, and for all of these to have the result."""
        return 2 * size * (1 - 1 / copies) / self.link_bandwidth

    def job(self, sent: float) -> float:
        """What a rank spends around a job's ops, when it sends `sent` bytes and receives as many."""
        return self.op_overhead


ESTIMATES = {
    "cpu": CostModel(
        flops=8e10, half_flops=1.2e11, bandwidth=1.5e10, op_overhead=4e-6, latency=1e-4, link_bandwidth=3e9
    ),
    "cuda": CostModel(
        flops=3e13,
        half_flops=3e14,
        bandwidth=2e12,
        op_overhead=6e-6,
        latency=3e-5,
        link_bandwidth=5e10,
        causal_share=0.5,
    ),
}
_PCIE_BANDWIDTH, _HOST_BANDWIDTH = 2.5e10, 5e10  # one GPU's share of a server's

# These touch only the rows that their indices name, not the whole table.
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}


def seconds_with_weights(node: Node, costs: CostModel) -> float:
    """For an op, and for those that make its weights ready."""
    weights = filter(is_transient, node.all_input_nodes)
    return costs.op(node) + sum(seconds_with_weights(item, costs) for item in weights)


def traffic(node: Node) -> int:
    """The bytes that it reads and writes."""
    if op_name(node) in _LOOKUPS:
        return 2 * result_bytes(node)
    if op_name(node).startswith("index_add_") or node.target is torch.ops.aten.index_put_.default:
        return 3 * result_bytes(node.all_input_nodes[-1])
    return result_bytes(node) + sum(map(result_bytes, node.all_input_nodes))


def _is_causal_attention(node: Node) -> bool:
    return op_name(node).startswith("_scaled_dot_product") and argument(node, "is_causal")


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
    return 0.0
