"""The loss weight for `pipetrain check`, read from autograd's record of an eager call, without the planner."""

import math
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from pipetrain.utils.torch_private import TorchDispatchMode, disable_current_modes, tree_leaves

_MEAN, _SUM = 1, 2
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SUMMING = {"sum", "nansum", "mean", "count_nonzero", "dot"}
_GUARDING = {"clamp", "clamp_min", "maximum", "where", "masked_fill", "_to_copy", "clone"}
_DIFFERENCES = {"sub", "mse_loss", "smooth_l1_loss", "huber_loss"}
_LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "Where", "MaskedFill", "NanToNum", "Stack", "Cat"),
    *("View", "UnsafeView", "Squeeze", "Unsqueeze", "Expand", "Alias", "Clone", "ToCopy"),
}


class _Term(NamedTuple):
    coefficient: float
    over: float | None  # its count, if it is a mean
    summed: tuple[int, ...] | None = None  # the shape of what it adds up


class _Lineage(NamedTuple):
    mark: object  # the same for a tensor, its views and its copies
    behind: frozenset[object]  # the marks of all that it is computed from other than through a mask, and its own


class Denominators(TorchDispatchMode):
    """Watches one call of the model, to tell the counts among the numbers that the loss is scaled by.

    With `guarded`, a count includes what keeps it from being 0.
    """

    def __init__(self, samples: int, given: Iterable[torch.Tensor], *, guarded: bool = False) -> None:
        super().__init__()
        self._samples, self._guarded = samples, guarded
        self.by_shape = True  # no count that `weight` met, and no size, depends on values
        # By address. Each tensor is kept, so that no other gets its address.
        self._computed: dict[int, torch.Tensor] = {}
        self._counts: dict[int, float] = {}  # as they are before anything keeps them from being 0
        self._inverses: dict[int, float] = {}  # the count of which each is a reciprocal
        self._shares: dict[int, float] = {}  # the count that all of a tensor's elements were divided by
        # Of storages: those with values that follow from the weights, and those that multiplied a part of the loss.
        self._soft: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._factors: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._items: list[tuple[float, float]] = []  # each count that Python was given: its value, and the count
        self._lineages: weakref.WeakKeyDictionary[torch.UntypedStorage, _Lineage] = weakref.WeakKeyDictionary()
        self._targets: set[object] = set()  # the marks of a regression's
        self._in_rows: set[Any] = set()  # the nodes of means that each row has to itself
        self._given = {tensor.data_ptr(): tensor for tensor in given if tensor.dim() == 0}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(op.tags):
            self.by_shape = False
        name, inputs = op.overloadpacket.__name__.removesuffix("_"), list(filter(_is_dense, tree_leaves(args)))
        is_soft = any(at.requires_grad or at.untyped_storage() in self._soft for at in inputs)
        if is_soft and not (name.endswith("_like") or name.startswith("new_")):
            floats = [at for at in tree_leaves(result) if _is_dense(at) and at.is_floating_point()]
            self._soft.update(at.untyped_storage() for at in floats)
        if name == "mul" and any(at.requires_grad for at in inputs):
            self._factors.update(at.untyped_storage() for at in inputs if not at.requires_grad)
        if name in _DIFFERENCES and is_soft:
            self._targets.update(self._lineage(at).mark for at in inputs)
        if name == "_local_scalar_dense" and inputs and inputs[0].data_ptr() in self._counts:
            self._items.append((result, self._counts[inputs[0].data_ptr()]))
        if op.is_view or not _is_dense(result):
            return result
        if torch.Tag.dynamic_output_shape in op.tags and result.dim():
            self._items.append((len(result), len(result)))
        if inputs and not (is_soft or name.endswith("_like") or name.startswith("new_")):
            mark = self._lineage(inputs[0]).mark if name in ("_to_copy", "clone") else object()
            behind = (self._lineage(at).behind for at in inputs if at.dtype != torch.bool)
            self._lineages[result.untyped_storage()] = _Lineage(mark, frozenset([mark]).union(*behind))
        if result.dim() == 0:
            self._computed[result.data_ptr()] = result
            if name not in _SUMMING or not is_soft or inputs[0].untyped_storage() in self._factors:
                with disable_current_modes():  # another watcher would take its look for the model's
                    self._follow(name, args, result)
        elif name in _GUARDING or name in ("div", "mul", "nan_to_num"):
            counts = [self._shares.get(at.data_ptr()) for at in inputs]
            counts += [self._counts.get(at.data_ptr()) for at in inputs[1:] if name == "div"]
            counts += [self._inverses.get(at.data_ptr()) for at in inputs if name == "mul"]
            if counts := [count for count in counts if count is not None]:
                self._computed[result.data_ptr()], self._shares[result.data_ptr()] = result, counts[0]
        return result

    def _lineage(self, tensor: torch.Tensor) -> _Lineage:
        mark = object()
        return self._lineages.setdefault(tensor.untyped_storage(), _Lineage(mark, frozenset([mark])))

    def _follow(self, name: str, args: Any, result: torch.Tensor) -> None:
        places = [item.data_ptr() for item in args if _is_dense(item) and item.dim() == 0]
        counts = [self._counts[place] for place in places if place in self._counts]
        numbers = [item for item in args if isinstance(item, int | float)]
        if name == "add" and _is_dense(args[1]) and args[1].data_ptr() not in self._counts:
            numbers.append(float(args[1].detach()))
        here = result.data_ptr()
        if name in _SUMMING or (name in ("add", "sub", "rsub") and counts):
            is_guard = name == "add" and numbers and 0 <= numbers[0] <= 1 and not self._guarded
            self._counts[here] = counts[0] if is_guard else float(result)
        elif counts and (name in _GUARDING or (name == "mul" and numbers)):
            self._counts[here] = float(result) if self._guarded else counts[0] * (numbers[0] if name == "mul" else 1)
        elif counts and name == "reciprocal":
            self._inverses[here] = counts[0]
        elif name in ("mul", "_to_copy") and len(places) == 1 and places[0] in self._inverses:
            size = numbers[0] if numbers and isinstance(numbers[0], int) else 1
            self._inverses[here] = self._inverses[places[0]] / (size or 1)

    def weight(self, loss: torch.Tensor) -> float:
        entropies = [node for node in _behind(loss.grad_fn) if _is_mean_entropy(node)]
        terms = list(self._terms(loss.grad_fn))
        entropies = [node for node in entropies if node not in self._in_rows]
        if len(entropies) == 1:
            self.by_shape = False
            return float(_saved(entropies[0], "total_weight"))
        is_by_hand = any(map(self._is_over_tokens, _behind(loss.grad_fn)))
        if entropies or (self.by_shape and not is_by_hand):
            return self._samples
        largest = max((term.coefficient for term in terms), default=0.0)
        counts = [term.over for term in terms if term.over is not None and term.coefficient > 0.1001 * largest]
        return sum(counts) / len(counts) if counts else self._samples

    def _is_over_tokens(self, node: Any) -> bool:
        name = {"LogSoftmax": "result", "Logsumexp": "self"}.get(_kind(node))
        return name is not None and _saved(node, name).shape[:-1] != (self._samples,)

    def _terms(self, node: Any) -> Iterator[_Term]:
        waiting = [node]
        while waiting:  # a sum of many terms is a long chain
            node = waiting.pop()
            kind, inputs = _kind(node), _inputs(node)
            shape = _saved(node, "self_sym_sizes") if kind in ("Mean", "Sum", "Nansum") else None
            is_stack = shape is not None and len(shape) == 1 and _kind(inputs[0]) in ("Stack", "Cat")
            is_stack = is_stack and len(inputs[0].next_functions) == shape[0]  # type: ignore[index]
            if kind in _LINEAR or shape == () or (is_stack and kind == "Sum"):
                waiting += inputs
            elif is_stack:
                yield from self._divided(inputs[0], torch.tensor(len(inputs[0].next_functions)))
            elif kind == "Mul":
                yield from self._multiplied(node)
            elif kind == "Div" and len(inputs) == 1 and node.next_functions[0][0] is not None:
                yield from self._divided(inputs[0], torch.as_tensor(_saved(node, "other")))
            elif shape is not None or _saved(node, "reduction") in (_MEAN, _SUM):
                yield self._reduced(node, shape)
            else:
                yield _Term(1.0, None)

    def _reduced(self, node: Any, shape: tuple[int, ...] | None) -> _Term:
        if _is_mean_entropy(node):
            self.by_shape = False
            return _Term(1.0, float(_saved(node, "total_weight")), ())
        shape = tuple(_saved(node, "self").shape if shape is None else shape)
        count = math.prod(shape) if _kind(node) == "Mean" or _saved(node, "reduction") == _MEAN else None
        # The elements may have been divided by a count, or multiplied by a mask that was.
        for inner in _behind(_inputs(node)[0], through=_LINEAR | {"Mul", "Sum"}):
            factors = [_saved(inner, name) for name in ("self", "other")] if _kind(inner) in ("Mul", "Div") else []
            divisors = [(self._shares | self._inverses).get(at.data_ptr()) for at in filter(_is_dense, factors)]
            if _kind(inner) == "Div":
                divisors += [self._counts.get(at.data_ptr()) for at in filter(_is_dense, factors[1:])]
            for divisor in divisors:
                if divisor is not None:
                    return self._counted(_Term(1.0, count, shape), divisor)
        return _Term(1.0, count, shape)

    def _multiplied(self, node: Any) -> Iterator[_Term]:
        for (part, _), name in zip(node.next_functions, ("other", "self")):
            if part is None:
                continue
            factor = torch.as_tensor(_saved(node, name))
            place, number = factor.data_ptr(), abs(float(factor.detach()))
            for term in self._terms(part):
                if place in self._inverses:
                    yield self._counted(term, self._inverses[place])
                elif place in self._counts or place in self._given:
                    yield _Term(term.coefficient, None)
                elif place in self._computed or factor.requires_grad or factor.dim():
                    yield term
                elif term.over is None and (counts := [at for n, at in self._items if math.isclose(n * number, 1)]):
                    yield self._counted(term, counts[0])
                elif term.over is None:
                    yield term._replace(coefficient=term.coefficient * min(number, 1))
                else:
                    yield _scaled(term, number, 1 if factor.is_floating_point() else 1 / (number or 1))

    def _divided(self, part: Any, divisor: torch.Tensor) -> Iterator[_Term]:
        place, number = divisor.data_ptr(), abs(float(divisor))
        is_number = divisor.dim() == 0 and place not in self._computed and place not in self._given
        if is_number and number == self._samples and all(map(self._has_one_row, _summands(part))):
            self._in_rows.update(_behind(part))
            yield _Term(1.0, number, ())
            return
        for term in self._terms(part):
            is_sum = term.over is None and term.summed is not None
            if not self._targets.isdisjoint(self._lineage(divisor).behind):  # as in a relative error
                yield _Term(term.coefficient, None)
            elif place in self._counts or (place in self._given and is_sum):
                yield self._counted(term, self._counts.get(place, number))
            elif not is_number:
                yield _Term(term.coefficient, None)
            elif is_sum and (counts := [count for item, count in self._items if item == number]):
                yield self._counted(term, counts[0])
            elif is_sum:
                yield term._replace(over=number)
            else:
                yield _scaled(term, 1 / number, 1 if divisor.is_floating_point() else number)

    def _counted(self, term: _Term, count: float) -> _Term:
        self.by_shape = False
        return term._replace(over=count * (1 if term.over is None else term.over))

    def _has_one_row(self, node: Any) -> bool:
        rows: dict[Any, set[int]] = {}
        for later in _behind(node):
            for pick, output in later.next_functions:
                if _kind(pick) in ("Select", "Unbind") and _saved(pick, "dim") == 0:
                    sizes = _saved(pick, "self_sym_sizes")  # an unbind keeps none
                    if sizes is None or sizes[0] == self._samples:
                        rows.setdefault(pick.next_functions[0], set()).add(_saved(pick, "index") or output)
        return any(len(picked) == 1 for picked in rows.values())


def _scaled(term: _Term, coefficient: float, count: float) -> _Term:
    """A factor that is one of the sizes summed over belongs to the mean, and says nothing of the term's importance."""
    is_size = any(math.isclose(coefficient, at) or math.isclose(coefficient * at, 1) for at in term.summed or ())
    return term._replace(
        coefficient=term.coefficient * (1 if is_size else coefficient),
        over=None if term.over is None else term.over * count,
    )


def _is_dense(item: Any) -> bool:
    return type(item) in _PLAIN and item.layout == torch.strided and item.numel() > 0 and not item.is_complex()


def _kind(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name()) if node is not None else ""


def _inputs(node: Any) -> list[Any]:
    return [earlier for earlier, _ in getattr(node, "next_functions", ()) if earlier is not None]


def _behind(node: Any, through: set[str] | None = None) -> list[Any]:
    found: dict[Any, None] = {}
    waiting = [node]
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = None
            waiting += _inputs(node) if through is None or _kind(node) in through else ()
    return list(found)


def _summands(node: Any) -> list[Any]:
    return [part for part in _behind(node, through=_LINEAR) if _kind(part) not in _LINEAR]


def _is_mean_entropy(node: Any) -> bool:
    return _kind(node) in ("NllLoss", "NllLoss2D") and _saved(node, "reduction") == _MEAN


def _saved(node: Any, name: str) -> Any:
    """What an autograd node kept for backward, under the names that torch's autograd notes describe."""
    return getattr(node, f"_saved_{name}", None)
