"""Reads from the graph which keys an attention mask shows, and makes sure that padding is not among them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pipetrain.compiler.parallel.packing.layout import sizes_of
from pipetrain.compiler.parallel.packing.tokens import Tokens, refusal
from pipetrain.ir.graph import StepGraph, ancestors, evaluate, is_literal, reads, same_sizes
from pipetrain.ir.nodes import Source, argument, reads_only_shape, value
from pipetrain.ir.packed_attention import band
from pipetrain.utils.errors import RefusedError

aten = torch.ops.aten

_HIDDEN = -9000.0  # a bias this low leaves a key no weight. Some models use -10,000, which bf16 rounds up.
_SAME = (aten.expand.default, aten.clone.default, aten._to_copy.default)
_AND = (aten.bitwise_and.Tensor, aten.logical_and.default)
_OR = (aten.bitwise_or.Tensor, aten.logical_or.default)
_NOT = (aten.bitwise_not.default, aten.logical_not.default)
_SEES_PADDING = "lets tokens attend to padding, so the result depends on it. Pass it the attention_mask"


class Term(NamedTuple):
    """A key is visible where all of a mask's terms show it. A bias shows what it does not hide."""

    node: Node
    shows: bool = True  # the value by which a tensor of booleans does


class Window(NamedTuple):
    left: int
    right: int


@dataclass(frozen=True, eq=False)
class _HasWindow:
    """Tells whether the mask that `run` makes for some sizes is this window."""

    run: Any
    window: Window

    @functools.cached_property
    def _holds(self) -> Any:
        return functools.lru_cache(4096)(lambda **sizes: _is_band(self.run(sizes)[0], self.window))

    def __call__(self, sizes: dict[str, int]) -> bool:
        return self._holds(**sizes)


def terms_of(step: StepGraph, node: Any, shows: bool = True) -> Iterator[Term]:
    target, dtype = node.target, value(node).dtype
    kinds = {value(item).dtype == torch.bool for item in (node, *node.all_input_nodes)}
    is_logic = kinds == {True} and all(isinstance(item, Node) for item in node.args)
    if target in _SAME and len(kinds) == 1 and (dtype == torch.bool or value(node.args[0]).is_floating_point()):
        yield from terms_of(step, node.args[0], shows)
    elif target is aten.slice.Tensor and (unpadded := _unpadded(node)):
        yield from terms_of(step, unpadded, shows)
    elif target in _NOT and is_logic:
        yield from terms_of(step, node.args[0], not shows)
    elif target in (_AND if shows else _OR) and is_logic:
        for item in node.args:
            yield from terms_of(step, item, shows)
    elif dtype.is_floating_point and (split := split_bias(step, node)):
        yield from split[1]
        for item in split[0]:
            yield from terms_of(step, item) if _number(step, item) != 0 else ()
    else:
        yield Term(node, shows)


def split_bias(step: StepGraph, node: Any) -> tuple[list[Node], list[Term]] | None:
    """For an op that adds tensors or hides entries: the tensors that are summed, and the terms that hide."""
    if node.target is aten.add.Tensor and argument(node, "alpha") == 1 and isinstance(node.args[1], Node):
        return (list(node.args), []) if all(value(item).is_floating_point() for item in node.args) else None
    if node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor) and hides(step, node.args[2]):
        return [node.args[0]], list(terms_of(step, node.args[1], False))
    if node.target is aten.where.self:
        for shows, (kept, other) in ((True, node.args[1:]), (False, node.args[:0:-1])):
            if hides(step, other):
                return [kept], list(terms_of(step, node.args[0], shows))
    return None


def _number(step: StepGraph, item: Any) -> Any:
    if isinstance(item, Node):
        if item.target in (aten.new_full.default, aten.new_zeros.default):
            return item.args[2] if item.args[2:] else 0
        return evaluate(step, item).item() if not value(item).dim() and is_literal(item) else None
    return item


def hides(step: StepGraph, item: Any) -> bool:
    return (number := _number(step, item)) is not None and number <= _HIDDEN


def _unpadded(node: Any) -> Node | None:
    """torch aligns a mask's rows in memory by padding them, and slicing the padding off again."""
    padded = node.args[0]
    is_padded = padded.target is aten.constant_pad_nd.default and len(padded.args[1]) == 2
    if not (is_padded and same_sizes([padded.args[1][0], argument(node, "start") or 0], [0, 0])):
        return None
    return padded.args[0] if same_sizes(value(padded.args[0]).shape, value(node).shape) else None


class Masks:
    def __init__(self, step: StepGraph, tokens: Tokens) -> None:
        self._step, self._tokens, self._host = step, tokens, tokens.host
        self._windows: dict[Any, Window | None] = {}
        self._checked: set[Any] = set()

    def window(self, terms: Sequence[Term], is_causal: bool) -> Window | None:
        """For self-attention whose mask only limits the distance and hides whole keys. Otherwise None."""
        patterns = tuple(term for term in terms if not self._is_by_key(term))
        if (key := (patterns, is_causal)) not in self._windows:
            self._windows[key] = self._find_window(*key) if all(map(self._is_pattern, patterns)) else None
        return self._windows[key]

    def check_rows(self, node: Node, terms: Sequence[Term], window: Window) -> None:
        """For attention that is given only the window, and the kept tokens."""
        self._check_keys(node, terms, window)
        if self._is_new("rows", *terms, window):
            problem = "hides tokens that attention_mask marks, or its window spans padding. Pad only at a row's ends"
            self._tokens.require(_are_whole, refusal(node, problem), self._keys(terms), max(window) > 0)

    def check_padded(self, node: Node, terms: Sequence[Term], is_causal: bool, scores: Any, is_self: bool) -> None:
        """For attention that keeps the padding and its own mask. `scores` is their shape, and `node` reads them."""
        terms = [term for term in terms if Source.PARAMETER not in _read(term.node)]  # a learned bias hides nothing
        if self._is_new("some key", *terms, is_self):
            self._tokens.require(_shows_a_key, refusal(node, _SEES_PADDING), self._keys(terms), is_self)
        if not is_self and all(self._is_by_key(term) or self._is_pattern(term) for term in terms):
            self._check_keys(node, terms, Window(-1, -1))
        elif is_self and (window := self.window(terms, is_causal)):
            self._check_keys(node, terms, window)
        elif not self._tokens.is_asked:  # a check that fails on the device could only end the run
            raise RefusedError(refusal(node, "has a mask that only the device could check. Pass it as booleans"))
        elif self._is_new(*terms, is_causal, is_self):
            with self._step.before(node):
                self._assert_hidden(node, terms, is_causal, scores, is_self)

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._checked
        self._checked.add(key)
        return is_new

    def _is_by_key(self, term: Term) -> bool:
        shape = sizes_of(value(term.node).shape)
        is_known = term.node in self._host.known and value(term.node).dtype == torch.bool
        return is_known and shape[1:] == (1, 1, self._tokens.length) and not self._is_pattern(term)

    def _is_pattern(self, term: Term) -> bool:
        return term.node in self._host.known and Source.BATCH not in reads(ancestors([term.node]))

    def _keys(self, terms: Sequence[Term]) -> list[tuple[Node, bool]]:
        return [(self._host.copy(term.node), term.shows) for term in terms if self._is_by_key(term)]

    def _check_keys(self, node: Node, terms: Sequence[Term], window: Window) -> None:
        if self._is_new(*terms, window):
            self._tokens.require(_hides_padding, refusal(node, _SEES_PADDING), self._keys(terms), window.right == 0)

    def _find_window(self, patterns: Sequence[Term], is_causal: bool) -> Window | None:
        """As it is at the captured length. Lengths at which it is another get another graph."""
        if not patterns:
            return Window(-1, 0 if is_causal else -1)
        step, host, length = self._step, self._host, value(self._tokens.ids).shape[-1]
        copies = [(host.copy(term.node), term.shows) for term in patterns]
        run = host.function(host.call(_pattern, copies, is_causal, length))
        (visible,) = run(self._tokens.example())
        if visible is None:
            return None
        first, last = (int(row.sum()) - 1 for row in visible.reshape(-1, *visible.shape[-2:])[0, [0, -1]])
        window = Window(*(-1 if side == visible.shape[-1] - 1 else side for side in (last, first)))
        if min(first, last) < 0 or not _is_band(visible, window):
            return None
        step.size_tests.append(_HasWindow(run, window))
        return window

    def _assert_hidden(self, node: Node, terms: Sequence[Term], is_causal: bool, scores: Any, is_self: bool) -> None:
        """On the device, which has the mask anyway. It has as many elements as the scores, too many for the host."""
        add, rows, kept = self._step.add, self._tokens.rows, self._tokens.selection.kept
        seen = add(aten.reshape.default, add(aten.logical_not.default, kept), [rows, 1, 1, scores[-1]])
        if is_self:
            seen = add(aten.logical_and.default, seen, add(aten.reshape.default, kept, [rows, 1, scores[-2], 1]))
        if is_causal:
            seen = add(aten.tril.default, add(aten.expand.default, seen, [rows, 1, *scores[-2:]]))
        for item, shows in terms:
            is_bias = value(item).dtype != torch.bool
            shown = add(aten.gt.Scalar, item, _HIDDEN) if is_bias else add(aten.eq.Scalar, item, shows)
            if value(item).dim() > 2 and len(scores) != 4:
                shown = add(aten.expand.default, shown, [*scores[:-2], *value(item).shape[-2:]])
                shown = add(aten.reshape.default, shown, [rows, -1, *value(item).shape[-2:]])
            seen = add(aten.logical_and.default, seen, shown)
        is_hidden = add(aten.logical_not.default, add(aten.any.default, seen))
        add(aten._assert_async.msg, is_hidden, refusal(node, _SEES_PADDING))


def _read(node: Node) -> set[Source]:
    return reads(ancestors([node], lambda user, _: not reads_only_shape(user)))


def _pattern(terms: Sequence[tuple[Tensor, bool]], is_causal: bool, length: int) -> Tensor | None:
    """None if a bias does more than hide."""
    visible = band(length, -1, 0 if is_causal else -1)
    for tensor, shows in terms:
        if tensor.dtype != torch.bool and ((tensor != 0) & (tensor > _HIDDEN)).any():
            return None
        visible = visible & (tensor == shows if tensor.dtype == torch.bool else tensor == 0)
    return visible


def _is_band(visible: Tensor | None, window: Window) -> bool:
    return visible is not None and bool((visible == band(visible.shape[-1], *window)).all())


def _shown(kept: Tensor, terms: Sequence[tuple[Tensor, bool]]) -> Tensor:
    return functools.reduce(torch.logical_and, (at[:, 0, 0] == shows for at, shows in terms), torch.ones_like(kept))


def _hides_padding(kept: Tensor, terms: Sequence[tuple[Tensor, bool]], is_causal: bool) -> bool:
    in_reach = kept.flip(1).cumsum(1).flip(1) > 0 if is_causal else kept.any(1, keepdim=True)
    return not (_shown(kept, terms) & in_reach & ~kept).any()


def _shows_a_key(kept: Tensor, terms: Sequence[tuple[Tensor, bool]], is_self: bool) -> bool:
    """A query that a finite bias leaves no key attends to all of them, the padding too."""
    seen = _shown(kept, terms) & kept
    return bool((seen == kept).all() if is_self else seen.any(1).all())


def _are_whole(kept: Tensor, terms: Sequence[tuple[Tensor, bool]], has_window: bool) -> bool:
    beginnings = kept[:, 0] + (kept[:, 1:] & ~kept[:, :-1]).sum(1)
    return not ((kept & ~_shown(kept, terms)).any() or (has_window and (beginnings > 1).any()))
