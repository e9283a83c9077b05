"""Times a graph's ops on made-up tensors, a window of neighbours at a time.

An op repeated alone finds everything in the cache and seems faster than it is. So a window is timed as the runner
would run it, after other memory has filled the cache, and that time is divided among its ops. After the first
seconds, windows that hold no new kind of op are skipped.
"""

import hashlib
import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from pipetrain.codegen.codegen import generate
from pipetrain.ir.graph import StepGraph, invariant_nodes, size_values
from pipetrain.ir.nodes import (
    SYMBOLIC,
    depends_on_values,
    has_side_effect,
    is_collective,
    is_view,
    key,
    op_name,
    result_bytes,
    storage_owner,
    tensors,
    typical,
    value,
    with_results,
)
from pipetrain.ir.program import Program
from pipetrain.profile.stopwatch import Stopwatch

_WINDOW_BYTES = _CACHE_BYTES = 32 << 20
_SAMPLING_SECONDS = 2.0  # a device's speed wavers, so a small model's ops are timed in more than one window


def signature(node: Node) -> str:
    """The same for ops that cost the same, in any process."""

    def layout(item: Node) -> list[Any]:
        return [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in tensors(item)]

    text = repr((getattr(node.target, "__name__", ""), map_arg((node.args, node.kwargs), layout)))
    return f"{op_name(node)}:{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def can_time(node: Node) -> bool:
    is_assertion = has_side_effect(node) and not tensors(node)
    return not (is_assertion or is_collective(node) or depends_on_values(node))


def time_ops(
    step: StepGraph, watch: Stopwatch, *, weight_bytes: float, rank_bytes: float, room: float
) -> dict[str, float]:
    """Seconds by signature, for the ops that ran. A window reads at most `weight_bytes` of weights, or is one op.

    A rank goes through `rank_bytes` of memory before it runs an op again.
    """
    others = torch.zeros(int(min(rank_bytes, _CACHE_BYTES)), dtype=torch.uint8, device=step.device)
    invariant = invariant_nodes(step)
    sizes = size_values(step.batch.shapes(), step.sizes)
    sizes |= {name: at.of(step.batch) for name, at in step.counted_sizes.items()}
    found: dict[str, list[float]] = defaultdict(list)

    def time_window(nodes: Sequence[Node]) -> bool:
        try:
            times = _time_window(nodes, invariant, sizes, watch, others)
        except Exception:  # an op may refuse made-up values in any way; the plan's notes name it
            return False
        for node, seconds in zip(nodes, times):
            if node.target is not operator.getitem:
                found[signature(node)].append(seconds)
        return True

    enough = time.monotonic() + _SAMPLING_SECONDS
    for window in _windows(step, invariant, weight_bytes):
        nodes = [node for group in window for node in group]
        size = sum(map(result_bytes, {item for node in nodes for item in (node, *node.all_input_nodes)}))
        is_known = all(signature(group[0]) in found for group in window)
        if size > room or (is_known and (window[0][0] in invariant or time.monotonic() > enough)):
            continue
        if not time_window(nodes) and len(window) > 1:
            for group in window:
                time_window(group)
    return {name: statistics.mean(times) for name, times in found.items()}


def _windows(step: StepGraph, invariant: set[Node], weight_bytes: float) -> Iterator[list[list[Node]]]:
    """Runs of ops, each op with the nodes that pick its results."""
    results = with_results(step.ops())
    ops = list(filter(can_time, results))
    yield from ([results[node]] for node in ops if node in invariant)
    window: list[list[Node]] = []
    made: set[Node] = set()
    read: set[Node] = set()
    size = 0
    for node in (node for node in ops if node not in invariant):
        weights = {storage_owner(item) for item in node.all_input_nodes if item in invariant}
        growth = sum(map(result_bytes, weights - read)) + (0 if is_view(node) else result_bytes(node))
        # Whole numbers may be indices, so they always come from outside the window, as zeros.
        is_indexed = any(item in made and _is_whole(item) for item in node.all_input_nodes)
        is_full = size + growth > _WINDOW_BYTES or sum(map(result_bytes, read | weights)) > weight_bytes
        if window and (is_indexed or is_full):
            yield window
            window, made, read, size = [], set(), set(), 0
        window.append(results[node])
        made, read, size = made.union(window[-1]), read | weights, size + growth
    if window:
        yield window


def _is_whole(node: Node) -> bool:
    return any(not (at.is_floating_point() or at.is_complex() or at.dtype == torch.bool) for at in tensors(node))


def _time_window(
    nodes: Sequence[Node], invariant: set[Node], sizes: dict[str, int], watch: Stopwatch, others: torch.Tensor
) -> list[float]:
    own = frozenset(nodes)
    inputs = {node: _made_up(node, node in invariant) for node in Program(tuple(nodes), frozenset()).inputs}
    keeps = frozenset(node for node in nodes if not own.issuperset(node.users))
    function = generate(Program(tuple(nodes), frozenset(inputs), keeps), "profile")
    resident = {key(node): tensor for node, tensor in inputs.items()}
    whole = watch.seconds(lambda: function(dict(sizes), resident), between=lambda: others.add_(1))
    if len(nodes) == 1:
        return [whole]
    passes = [_one_by_one(nodes, inputs, watch) for _ in range(3)]
    shares = [0.0 if node.target is operator.getitem else min(times) for node, *times in zip(nodes, *passes)]
    return [whole * share / sum(shares) for share in shares]


def _one_by_one(nodes: Sequence[Node], inputs: dict[Node, torch.Tensor], watch: Stopwatch) -> list[float]:
    results, marks = dict(inputs), []

    def concrete(item: Any) -> Any:
        return results[item] if isinstance(item, Node) else typical(item) if isinstance(item, SYMBOLIC) else item

    node: Any
    for node in nodes:
        args, kwargs = map_aggregate((node.args, node.kwargs), concrete)
        start = watch.clock.mark()
        results[node] = node.target(*args, **kwargs)
        marks.append((start, watch.clock.mark()))
    watch.clock.wait_for(marks[-1][1])
    return [watch.clock.between(*pair) for pair in marks]


def _made_up(node: Node, is_weight: bool) -> torch.Tensor:
    """Values that are valid as indices or probabilities, and that neither overflow nor turn subnormal."""
    if not tensors(node):
        return value(node)  # where a packed microbatch's rows start
    (example,) = tensors(node)
    shape, strides = (list(map(typical, sizes)) for sizes in (example.shape, example.stride()))
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    flat = torch.zeros(extent if all(shape) else 0, dtype=example.dtype, device=example.device)
    if flat.is_floating_point():
        flat.uniform_(*(-0.03, 0.03) if is_weight else (0.01, 0.99))
    return flat.as_strided(shape, strides)
