"""The ways in which an op can run on parts of its tensors. An op with none runs on whole ones, which is always right.

A *row* has an entry for each tensor that the op reads and then for each result: the dimension that is divided, None
for a whole tensor, or `SUM` for a term of a sum over the ranks.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.ir import packed_attention
from pipetrain.ir.graph import same_sizes
from pipetrain.ir.mesh import PARTIAL, REPLICATE, Placement
from pipetrain.ir.nodes import (
    argument,
    expression,
    has_side_effect,
    leaves,
    op_name,
    reads_only_shape,
    schema,
    symbols,
    value,
)
from pipetrain.utils.torch_private import dtensor_strategies

aten = torch.ops.aten

SUM = "sum"
Row = Sequence[int | str | None]
Rule = Callable[[Any], Iterable[Row]]


class ShardingStrategy(NamedTuple):
    inputs: tuple[Placement, ...]
    results: tuple[Placement, ...]


def operands(node: Node) -> list[Node]:
    """Unlike `all_input_nodes`, with a tensor that is passed twice listed twice."""
    return [leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, Node)]


def rows(node: Node) -> Iterator[Row]:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    rule = _RULES.get(node.target, along if is_pointwise else None)
    count = len(tensors_of(node)) if rule else 0
    return (row for row in (rule(node) if rule else ()) if len(row) == count)


def follow(node: Node, index: int, shard: Placement, tp: int) -> ShardingStrategy | None:
    """How the op runs if entry `index` of its inputs and results is `shard`, or None if it cannot."""
    if has_side_effect(node) or "binds" in node.meta:
        return None
    if redraws_dropout(node) and operands(node)[index : index + 1] != [argument(node, "out")]:
        return None  # it finds the forward op's mask only if both are divided alike
    if is_grouped(node):
        return _by_expert(node, index, shard)
    count, tensors = len(operands(node)), tensors_of(node)
    is_even = shard.kind == "shard" and not shard.padded
    if node.target in RESHAPES:
        shapes = tensors[index].shape, tensors[1 - index].shape
        other = _reshaped(shapes[0], shard, shapes[1], tp) if is_even else unmoved(shapes[0], shard, shapes[1])
        if other is None:
            return None
        return ShardingStrategy((other,), (shard,)) if index else ShardingStrategy((shard,), (other,))
    found = [*rows(node)] if is_even or not checks_values(node) else []
    for row in (*found, *(_across_words(node) if shard.kind == "shard" and shard.groups == 1 else ())):
        if row[index] != shard.dim:
            continue
        sizes = [tensor.shape[dim] for tensor, dim in zip(tensors, row) if isinstance(dim, int)]
        divides = all(size and size % (shard.groups * tp) == 0 for size in map(_fixed, sizes))
        is_alike = len(set(map(expression, sizes))) == 1
        if shard.kind == "routed":  # the rows of other ranks' experts must stay out of any sum
            divides = is_alike and SUM not in row and not reads_only_shape(node)
        elif shard.padded or shard.groups > 1:
            divides = is_alike and (divides or shard.padded)
        if divides:
            placements = tuple(
                replace(shard, dim=dim) if isinstance(dim, int) else PARTIAL if dim else REPLICATE for dim in row
            )
            return ShardingStrategy(placements[:count], placements[count:])
    return None


def checks_values(node: Node) -> bool:
    """Whether it raises on some values, and so must not be given padding, which may hold any."""
    if op_name(node) in ("div", "floor_divide", "remainder", "fmod", "pow"):
        divisor = node.args[1]
        return isinstance(divisor, Node) and not (value(divisor).is_floating_point() or value(divisor).is_complex())
    return node.target in (aten.bernoulli.default, aten.embedding.default, aten.index_select.default)


def resize(node: Node, shape: Any) -> None:
    """Tells an op that names its result's shape the shape of a part."""
    if node.target in RESHAPES:  # a squeeze would also drop a dimension that dividing has left with size 1
        node.target, node.args, node.kwargs = aten.reshape.default, (node.args[0], shape), {}
    elif node.target in SIZED:
        node.update_arg(1, shape)


def is_grouped(node: Node) -> bool:
    """Whether it multiplies runs of rows, each by its expert's matrix: torch's op, or transformers' loop."""
    return "grouped_mm" in op_name(node)


def _by_expert(node: Node, index: int, placement: Placement) -> ShardingStrategy | None:
    """Each rank takes whole experts. A weight's gradient, which sums over the rows, follows what asks for it."""
    given, tensors = operands(node), tensors_of(node)
    if len(given) < 3 or given[2] is not node.args[2] or tensors[0].dim() != 2 or tensors[2].dim() != 1:
        return None
    is_gradient = tensors[1].dim() == 2
    experts, routed = Placement("shard", 0), Placement("routed", 0, routing=given[2])
    placements = [experts if tensor.dim() == 3 else routed for tensor in tensors]
    placements[0], placements[2] = replace(routed, dim=int(is_gradient)), replace(routed, dim=None)
    if not placements[index] == placement == experts:
        return None
    return ShardingStrategy(tuple(placements[: len(given)]), tuple(placements[len(given) :]))


def _across_words(node: Node) -> Iterator[Row]:
    """The ops that work on a divided vocabulary once `vocabulary.py` has rewritten them."""
    count = len(operands(node))
    if node.target is aten.embedding.default:
        yield 0, None, SUM
    elif node.target is aten.embedding_dense_backward.default and not argument(node, "scale_grad_by_freq"):
        yield None, None, 0
    elif node.target in LOG_SOFTMAXES and value(node).dim():
        yield (argument(node, "dim") % value(node).dim(),) * (count + 1)
    elif node.target in ENTROPIES and value(argument(node, "self")).dim() > 1:
        is_backward = op_name(node).endswith("backward")
        inputs = [1 if index == is_backward else None for index in range(count)]
        yield *inputs, *([1] if is_backward else [None, None])


def crosses_words(node: Node, layout: ShardingStrategy) -> bool:
    placements = *layout.inputs, *layout.results
    return tuple(SUM if at == PARTIAL else at.dim for at in placements) in _across_words(node)


def redraws_dropout(node: Node) -> bool:
    is_backward = op_name(node).endswith("attention_backward") and node.target is not packed_attention.BACKWARD
    return is_backward and node.target in _RULES and argument(node, "dropout_p") != 0


def tensors_of(node: Node) -> list[Any]:
    return [*map(value, operands(node)), *leaves(value(node))]


def _fixed(size: Any) -> int | None:
    """Only a size that is the same in every microbatch can be divided."""
    return None if symbols(size) else int(expression(size))


def _reshaped(before: Sequence[Any], shard: Placement, after: Sequence[Any], tp: int) -> Placement | None:
    """In row-major order a rank's elements are evenly spaced runs. Finds the new dimension that gives the same runs."""
    runs = math.prod(map(expression, before[: shard.dim]), start=sympy.Integer(shard.groups))
    for dim, size in enumerate(after):
        if fixed := _fixed(size):
            groups = runs if runs.is_Number else sympy.cancel(runs)
            if groups.is_Integer and groups > 0 and fixed % (int(groups) * tp) == 0:
                return Placement("shard", dim, int(groups))
        runs /= expression(size)
    return None


def unmoved(before: Sequence[Any], shard: Placement, after: Sequence[Any]) -> Placement | None:
    """Parts that differ in size stay parts only where a reshape leaves their dimension as it is."""
    assert shard.dim is not None
    found = (dim for dim in range(len(after)) if same_sizes([after[dim]], [before[shard.dim]]))
    return next((replace(shard, dim=dim) for dim in found if same_count(after[:dim], before[: shard.dim])), None)


def same_count(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Whether two shapes have as many elements, in every microbatch."""
    difference = math.prod(map(expression, first)) - math.prod(map(expression, second))
    return (difference if isinstance(difference, int) else sympy.expand(difference)) == 0


def along(node: Node, *acts_on: int) -> Iterator[Row]:
    """For an op whose tensors broadcast together, and which treats alike all dimensions but those it `acts_on`."""
    tensors = tensors_of(node)
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        return
    shape = tensors[-1].shape
    for dim in sorted(set(range(len(shape))) - {at % max(len(shape), 1) for at in acts_on}):
        row = [_broadcast(tensor, dim - len(shape)) for tensor in tensors]
        if all(at is None or same_sizes([tensor.shape[at]], [shape[dim]]) for tensor, at in zip(tensors, row)):
            yield row


def _broadcast(tensor: torch.Tensor, from_end: int) -> int | None:
    dim = tensor.dim() + from_end
    return None if dim < 0 or _fixed(tensor.shape[dim]) in (0, 1) else dim


def _along_others(node: Node) -> Iterator[Row]:
    return along(node, argument(node, "dim"))


def _permuted(node: Any) -> Iterator[Row]:
    order = list(range(value(node).dim()))
    if node.target is aten.permute.default:
        order = [order[dim] for dim in node.args[1]]
    elif order:
        first, second = node.args[1:] or (0, -1)
        order[first], order[second] = order[second], order[first]
    return ((before, after) for after, before in enumerate(order))


def reduced(node: Any) -> Iterator[Row]:
    """For an op whose results lack some dimensions of its input, or keep them with size 1."""
    whole, *results = tensors_of(node)
    named = None if node.target is aten.sum.default else argument(node, "dim")
    dims = range(whole.dim())
    gone = {dims[dim] for dim in leaves(named)} if dims and named not in (None, []) else set(dims)
    for dim in dims:
        if dim not in gone:
            kept = dim if results[0].dim() == whole.dim() else dim - sum(at < dim for at in gone)
            yield dim, *[kept] * len(results)
        elif node.target.overloadpacket is aten.sum and results[0].dtype != torch.bool:
            yield dim, SUM


def _stacked(node: Node) -> Iterator[Row]:
    """For an op whose result has one dimension more than its inputs."""
    dims = range(value(node).dim())
    new = dims[argument(node, "dim")]
    return ((*[dim - (dim > new)] * len(operands(node)), dim) for dim in dims if dim != new)


def _matmul(node: Node) -> Iterator[Row]:
    *bias, _, _, result = tensors_of(node)
    rows, columns = result.dim() - 2, result.dim() - 1
    for left, right, dim in [(rows, None, rows), (None, columns, columns), *[(0, 0, 0)] * rows]:
        yield *(_broadcast(item, dim - result.dim()) for item in bias), left, right, dim
    yield *[SUM] * len(bias), columns, rows, SUM


def _attention(node: Node) -> Iterator[Row]:
    """By heads. A single key and value head serves all ranks, each of which finds a part of its gradient."""
    given = {declared.name: argument(node, declared.name) for declared in schema(node).arguments}
    tensors = {name: value(item) for name, item in given.items() if isinstance(item, Node)}
    if tensors["query"].dim() != 4 or given.get("return_debug_mask"):
        return
    by_head = {"grad_out", "grad_out_", "query", "key", "value", "out", "attn_mask", "attn_bias"}
    dims = {name: _broadcast(tensor, -3) for name, tensor in tensors.items() if name in by_head} | {"logsumexp": 1}
    results: list[Any] = [1, 1]
    if "out" in given:
        results = [SUM if dims.get(name) is None else dims[name] for name in ("query", "key", "value", "attn_bias")]
    results += [None] * len(value(node))
    # Tensors come in the schema's order, except for keywords, and no op here takes two by keyword.
    yield *map(dims.get, tensors), *(None if item is None else dim for item, dim in zip(value(node), results))


def _normalised(node: Node) -> Iterator[Row]:
    """DTensor has these rules only from torch 2.13, and sequence parallelism depends on them."""
    kept = value(argument(node, "input")).dim() - len(argument(node, "normalized_shape"))
    names = [at.name for at in schema(node).arguments if isinstance(argument(node, at.name), Node)]
    is_backward = op_name(node).endswith("backward")
    for dim in range(kept):
        results = [
            None if at is None else SUM if is_backward and index else dim for index, at in enumerate(value(node))
        ]
        yield *(None if name in ("weight", "bias") else dim for name in names), *results


def _as_pairs(node: Node) -> Iterator[Row]:
    return ((dim, dim) for dim in range(min(tensor.dim() for tensor in tensors_of(node))))


def _type_only(node: Node) -> Iterator[Row]:
    return ((dim, None) for dim in range(value(node.args[0]).dim()))


def _dtensor(node: Node) -> Iterator[Row]:
    """DTensor's own rule, less its rows that read anything but whole and divided tensors."""
    if node.target is aten.embedding_dense_backward.default and argument(node, "scale_grad_by_freq"):
        return
    count = len(list(leaves(value(node))))
    for strategy in dtensor_strategies(node.target, *map_arg((node.args, node.kwargs), value)):
        inputs, results = strategy[count:], strategy[:count]
        if SUM not in inputs:
            yield *inputs, *results


def ops(names: str) -> list[Any]:
    return [operator.attrgetter(name if "." in name else f"{name}.default")(aten) for name in names.split()]


RESHAPES = frozenset(ops("reshape unsqueeze squeeze squeeze.dim squeeze.dims"))
PERMUTATIONS = frozenset(ops("t transpose.int permute"))
MATMULS = frozenset(ops("mm addmm bmm baddbmm"))
SIZED = frozenset(ops("expand slice_backward select_backward"))  # their second argument is their result's shape
LOG_SOFTMAXES = frozenset(ops("_log_softmax _log_softmax_backward_data"))
ENTROPIES = frozenset(ops("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"))

# torch does not tag these as elementwise.
_ELEMENTWISE = ops(
    "_to_copy copy alias detach expand empty_like zeros_like ones_like full_like rand_like randn_like fill.Scalar "
    "masked_fill.Tensor native_dropout native_dropout_backward bernoulli bernoulli.p gelu gelu_backward silu_backward "
    "elu elu_backward leaky_relu leaky_relu_backward mish mish_backward softplus softplus_backward hardswish "
    "hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward _conj"
)
_ALONG_ONE_DIMENSION = ops(
    "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum cat slice.Tensor "
    "slice_backward slice_scatter split.Tensor split_with_sizes"
)
_LEFT_TO_DTENSOR = ops("embedding embedding_dense_backward constant_pad_nd flip roll index_select select_scatter")
_ATTENTION_KERNELS = "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"
ATTENTION = ops(" ".join(f"_scaled_dot_product_{at} _scaled_dot_product_{at}_backward" for at in _ATTENTION_KERNELS))
ATTENTION += packed_attention.FORWARD, packed_attention.BACKWARD
_FAMILIES: tuple[tuple[Iterable[Any], Rule], ...] = (
    (_ELEMENTWISE, along),
    (_ALONG_ONE_DIMENSION, _along_others),
    (ops("tril triu"), lambda node: along(node, -2, -1)),
    (ops("view_as_complex view_as_real"), _as_pairs),
    (PERMUTATIONS, _permuted),
    (ops("sum sum.dim_IntList mean.dim amax amin linalg_vector_norm select.int unbind.int"), reduced),
    (ops("stack select_backward"), _stacked),
    (MATMULS, _matmul),
    (ATTENTION, _attention),
    (ops("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"), _normalised),
    (ops("new_empty new_zeros new_ones new_full"), _type_only),
    (_LEFT_TO_DTENSOR, _dtensor),
)
_RULES = {op: rule for ops, rule in _FAMILIES for op in ops}
