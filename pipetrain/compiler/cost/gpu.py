"""What ops and messages cost on a GPU, from its data sheet and a few constants that hold for any card and model."""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from pipetrain.compiler.cost.cost_model import CostModel, Link, is_half
from pipetrain.compiler.cost.work import flops, traffic
from pipetrain.ir.graph import origin
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import (
    argument,
    elements,
    is_collective,
    is_random,
    is_view,
    op_name,
    result_bytes,
    source,
    storage_owner,
    tensors,
)

# docs/search.md says where each comes from.
_LAUNCH, _VIEW = 7e-6, 1.5e-6  # the host's seconds for an op
_NCCL_CALL = 1e-4  # and for a message or collective
_KERNEL = 2e-6  # the device's seconds for an empty kernel
_TILE = 128  # a multiprocessor computes a square of a matmul's result at a time
_DEEPEST_TILE = 8192  # a longer sum is divided among several multiprocessors
_ATTENTION_SHARE = 0.65  # of a matmul's rate
_FP32_SHARE = 0.7  # of the data sheet's rate without tensor cores
_MEMORY_SHARE, _LINK_SHARE = 0.8, 0.75  # of the data sheet's bandwidths
_LINK_LATENCY, _NETWORK_LATENCY = 6e-6, 1.4e-5  # of one hop
_RING_START = 2e-5  # until a ring's pipeline is full

_COPIES = {"_to_copy", "clone", "contiguous", "cat", "constant_pad_nd", "slice_backward", "masked_fill"}


class GpuCostModel(CostModel):
    def __init__(self, hardware: Hardware, mesh: Mesh, *, tf32: bool, compiled: bool, graphs: bool) -> None:
        super().__init__(hardware, mesh)
        self.bandwidth *= _MEMORY_SHARE
        self._half_rate = hardware.tflops * 1e12 * hardware.matmul_efficiency
        self._fp32_rate = self._half_rate / 2 if tf32 else hardware.fp32_tflops * 1e12 * _FP32_SHARE
        self._is_compiled, self._has_graphs = compiled, graphs

    def op(self, node: Node) -> float:
        return max(self._host_and_device(node))

    def ops(self, nodes: Iterable[Node]) -> Iterator[float]:
        """The host runs ahead of the device, which waits only for an op that has not been launched yet."""
        host = device = link = 0.0
        for node in nodes:
            launch, seconds = self._host_and_device(node)
            before, host = device, host + launch
            if not is_collective(node):
                device = max(host, device) + seconds
            elif is_view(node):  # the wait for one that overlaps
                device = max(device, link)
            else:
                link = max(host, device, link) + seconds
                device = device if node.kwargs.get("overlap") else link
            yield device - before

    def link(self, *, crosses_nodes: bool) -> Link:
        bandwidth = super().link(crosses_nodes=crosses_nodes).bandwidth
        return Link(_NETWORK_LATENCY if crosses_nodes else _LINK_LATENCY, _LINK_SHARE * bandwidth)

    def collective(self, node: Node) -> float:
        """All but a reduce-scatter begin with a copy of their input."""
        copied = 0 if node.meta["collective"] == "reduce-scatter" else result_bytes(node.all_input_nodes[0])
        return super().collective(node) + 2 * copied / self.bandwidth

    def gather(self, size: float, axis: str, ranks: int | None = None) -> float:
        seconds = super().gather(size, axis, ranks)
        return seconds and seconds + _RING_START

    def message(self, size: float) -> float:
        return _NCCL_CALL + super().message(size)

    def overlapped(self, compute: float, transfers: float, blocks: int) -> float:
        return max(compute, transfers) + min(compute, transfers) / max(1, blocks)

    def job(self, sent: float) -> float:
        return 2 * _NCCL_CALL if sent else _LAUNCH

    def _host_and_device(self, node: Node) -> tuple[float, float]:
        if node.target is operator.getitem or source(node):
            return 0.0, 0.0
        if is_view(node):
            return 0.0 if self._has_graphs or self._is_compiled else _VIEW, 0.0
        if is_collective(node):
            return _NCCL_CALL, self.collective(node)
        if self._is_compiled and _is_inlined(node):
            return 0.0, self._traffic(node) / self.bandwidth
        seconds = _KERNEL + max(self._arithmetic(node), self._traffic(node) / self.bandwidth)
        return 0.0 if self._has_graphs else _LAUNCH, seconds

    def _arithmetic(self, node: Node) -> float:
        if not (work := flops(node)):
            return 0.0
        seconds = work / (self._half_rate if is_half(node) else self._fp32_rate)
        tiles = max(1.0, max(map(elements, tensors(node)), default=0) / _TILE**2)
        if "scaled_dot_product" in op_name(node):
            # A causal kernel skips the hidden half.
            seconds /= _ATTENTION_SHARE * (2 if argument(node, "is_causal") else 1)
        elif op_name(node).startswith("packed_attention"):
            seconds /= _ATTENTION_SHARE
        else:
            depth = work / 2 / tiles / _TILE**2
            seconds *= 1 + _TILE / depth  # to start and to store a tile costs about as much as a square of depth
            tiles *= max(1.0, depth / _DEEPEST_TILE)
        # The last wave of tiles leaves half of the multiprocessors idle, on average.
        return seconds * (1 + self.hardware.multiprocessors / 2 / tiles)

    def _traffic(self, node: Node) -> int:
        if not self._is_compiled:
            return traffic(node)
        in_registers = [item for item in (node, *node.all_input_nodes) if _is_inlined(storage_owner(item))]
        return max(0, traffic(node) - sum(map(result_bytes, in_registers)))


def _is_inlined(node: Node) -> bool:
    """Whether Inductor computes it inside the kernels that read it, so that its result never reaches memory."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or op_name(node) in _COPIES
    return is_pointwise and bool(node.users) and _only_fused_readers(node)


def _only_fused_readers(node: Node) -> bool:
    return all(
        _only_fused_readers(user)
        if is_view(user)
        else origin(user).block == origin(node).block and not (flops(user) or is_collective(user) or is_random(user))
        for user in node.users
    )
