"""Finds attention in the forward graph, and decides whether it can run on packed rows."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.compiler.parallel import rules
from pipetrain.compiler.parallel.packing.layout import Layout, broadcasts, sizes_of, whole_dimensions
from pipetrain.compiler.parallel.packing.masks import Masks, Term, Window, hides, split_bias, terms_of
from pipetrain.compiler.parallel.packing.tokens import Tokens
from pipetrain.ir.graph import StepGraph, origin, same_sizes
from pipetrain.ir.nodes import argument, op_name, reads_only_shape, schema, value

aten = torch.ops.aten

_PRODUCTS = (aten.bmm.default, aten.baddbmm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_RELABELLING = (aten._to_copy.default, aten.clone.default, operator.getitem)
_KEEPING_ZEROS = (*_RELABELLING, aten.native_dropout.default, aten.mul.Tensor)
_WIDEST_HEAD = 256  # that the flash kernel takes


class Attention(NamedTuple):
    ops: list[Node]  # the last one gives the result
    layout: Layout | None  # of the result; None where the queries are not packed, as in a decoder
    window: Window | None = None  # None if it keeps the padding
    reason: str = ""  # for keeping it


class AttentionFinder:
    def __init__(self, step: StepGraph, tokens: Tokens, packed: Mapping[Node, Layout], device: str) -> None:
        self._step, self._tokens, self._packed, self._device = step, tokens, packed, device
        self._masks = Masks(step, tokens)

    def kernel(self, node: Node) -> Attention | None:
        """A fused kernel whose keys and values are packed."""
        query, key, values = (argument(node, name) for name in ("query", "key", "value"))
        is_self = query in self._packed
        if not all(self._has_positions(item, 2) for item in (key, values, *[query] * is_self)):
            return None
        mask = next((argument(node, at.name) for at in schema(node).arguments if at.name.startswith("attn_")), None)
        terms, is_causal = list(terms_of(self._step, mask) if mask else ()), argument(node, "is_causal")
        window = self._masks.window(terms, is_causal) if is_self else None
        if not (reason := self._obstacle(node, is_self, window)):
            assert window
            self._masks.check_rows(node, terms, window)
            return Attention([node], self._packed[query], window)
        scores = *value(query).shape[:3], value(key).shape[2]
        self._masks.check_padded(node, terms, is_causal, scores, is_self)
        return Attention([node], self._packed.get(query), None, reason)

    def _obstacle(self, node: Node, is_self: bool, window: Window | None) -> str:
        query, values = value(argument(node, "query")), value(argument(node, "value"))
        if not is_self:
            return "its queries are of another sequence"
        if window is None:
            return "its mask is not just causal, windowed or full"
        if argument(node, "dropout_p"):
            return "it has dropout"
        if self._device == "cpu":
            return ""
        if not self._tokens.is_asked:
            return "only data.packing=true turns the variable-length kernel on"
        if query.element_size() != 2:
            return "the variable-length kernel needs bf16 or fp16"
        if query.shape[-1] != values.shape[-1] or query.shape[-1] % 8 or query.shape[-1] > _WIDEST_HEAD:
            return "the variable-length kernel does not take its heads' width"
        is_old = query.is_cuda and torch.cuda.get_device_capability(query.device) < (8, 0)
        return "the variable-length kernel needs a newer GPU" * is_old

    def written_ops(self, scores: Node) -> list[Node] | None:
        """From a product with packed keys, over a softmax along them, to the next product."""
        if scores.target not in _PRODUCTS or not self._has_positions(scores.args[-1], 2):
            return None
        ops = [scores, *_chain(scores)]
        place = next((at for at, node in enumerate(ops) if node.target in _SOFTMAXES), None)
        if place is None or argument(ops[place], "dim") not in (-1, value(ops[place]).dim() - 1):
            return None
        keeps_zeros = all(node.target in _KEEPING_ZEROS or _reshapes(node) for node in ops[place + 1 : -1])
        return ops if keeps_zeros and ops[-1].target is aten.bmm.default else None

    def written_out(self, ops: list[Any]) -> Attention | None:
        """For `written_ops`, once it is known how the values are laid out."""
        query, key, values = ops[0].args[-2], ops[0].args[-1], ops[-1].args[1]
        is_self = query in self._packed
        others = {item for node in ops for item in node.all_input_nodes} - {query, key, values}
        if not self._has_positions(values, 1) or any(item in self._packed for item in others):
            return None
        if is_self and not self._has_positions(query, 1):
            return None
        place = next(at for at, node in enumerate(ops) if node.target in _SOFTMAXES)
        terms = list(self._terms(ops[:place]))
        self._masks.check_padded(ops[place], terms, False, value(ops[place]).shape, is_self)
        return Attention(ops, self._packed.get(query), None, "it runs as matmuls and a softmax")

    def _has_positions(self, item: Any, dim: int) -> bool:
        """Whether it is packed, with the positions as that dimension and the rows leading the first."""
        if item not in self._packed:
            return False
        *rows, positions = self._packed[item]
        is_placed = (positions,) == whole_dimensions(value(item).shape, [dim])
        leads = all(axis[:2] == (0, 1) for axis in rows)
        return is_placed and leads and (value(item).dim() == 3 or sizes_of(value(item).shape)[0] == self._tokens.rows)

    def _terms(self, ops: list[Node]) -> Iterator[Term]:
        """What masks the scores last. An op such as tanh would undo an earlier mask."""
        for node in reversed(ops):
            if split := split_bias(self._step, node):
                yield from split[1]
                yield from (term for item in split[0] if item not in ops for term in terms_of(self._step, item))
            elif node.target is aten.baddbmm.default and argument(node, "beta") == 1:
                yield from terms_of(self._step, node.all_input_nodes[0])
            elif op_name(node) in ("maximum", "clamp_min"):
                if not any(hides(self._step, item) for item in node.args):  # a higher floor shows the keys again
                    return
            elif not (node.target in _RELABELLING or _reshapes(node)):
                return


def _reshapes(node: Any) -> bool:
    """Whether the elements keep their order, as they do where einsum moves a dimension of size 1."""
    if node.target is not aten.permute.default:
        return node.target in rules.RESHAPES
    sizes = sizes_of(value(node.args[0]).shape)
    moved = [dim % len(sizes) for dim in node.args[1] if sizes[dim] != 1]
    return moved == sorted(moved)


def _chain(node: Node) -> Iterator[Node]:
    """The ops that follow while each has one reader and computes with the queries and keys last, up to a matmul."""
    shape = value(node).shape[-2:]

    def has_shape(item: Node) -> bool:
        return same_sizes(rules.tensors_of(item)[-1].shape[-2:], shape)

    while True:
        users = [at for at in node.users if not origin(at).backward and not reads_only_shape(at)]
        users = [at for at in users if at.target is not operator.getitem or not at.args[1]]
        if len(users) != 1:
            return
        before, node = node, users[0]
        if node.target is aten.bmm.default and has_shape(before):
            yield node
        is_alike = broadcasts(node) or node.target in (*_KEEPING_ZEROS, *_SOFTMAXES)
        if not (_reshapes(node) or (is_alike and has_shape(before) and has_shape(node))):
            return
        yield node
