"""Refuses a loss that is divided by a count in a form that gives no loss weight.

Weighting it by samples would give a wrong gradient. The rules for a weight are narrow, as they must give the exact
count. These are broad, as they need only notice one. They serve a graph and the record of an eager call alike.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from pipetrain.codegen.microbatch_weight import CHOOSE
from pipetrain.utils.errors import RefusedError

N = TypeVar("N")

_MOVES = "view _unsafe_view squeeze unsqueeze expand alias clone _to_copy t T mT transpose permute stack cat copy flip"
_ROWS = ("select", "unbind", "getitem")
_PICKS = "slice narrow split index index_select gather masked_select masked_fill where"
_ARITHMETIC = (*_MOVES.split(), *_ROWS, *_PICKS.split(), "add", "sub", "rsub", "neg", "mul", "div", "nan_to_num")
_PRODUCTS = ("dot", "mv", "mm", "bmm", "matmul", "einsum")
_NORMS = ("norm", "linalg_vector_norm", "normalize")
_TOTALS = frozenset(("sum", "nansum", "mean", "count_nonzero", "cumsum", *_NORMS, *_PRODUCTS))
_LINEAR = _TOTALS.union(_ARITHMETIC)
_COUNTING = frozenset((*_ARITHMETIC, "detach", "floor_divide", "floordiv", "clamp", "clamp_min", "maximum"))


class Dataflow(Protocol[N]):
    """What a forward pass shows of each tensor."""

    def name(self, node: N) -> str: ...

    def inputs(self, node: N) -> Sequence[N]: ...

    def has_weights(self, node: N) -> bool:
        """Whether it follows from the parameters by way of floating-point values."""
        ...

    def divisors(self, node: N) -> Sequence[N]:
        """The single numbers that the op divides by, unless it is a mean within one row."""
        ...

    def is_total(self, node: N) -> bool:
        """Whether this reduction gives one number for the microbatch's values, and not one for each row."""
        ...

    def line(self, node: N) -> str: ...


def refuse_unread_counts(flow: Dataflow[N], terms: Iterable[N]) -> None:
    """`terms` are the last ops of those terms of the loss for which no count was found."""

    def adds_up(node: N) -> bool:
        is_python_sum = flow.name(node) == "add" and any(flow.name(at) in _ROWS for at in flow.inputs(node)[1:])
        return (flow.name(node) in _TOTALS or is_python_sum) and flow.is_total(node)

    def has_total(item: N) -> bool:
        parts = _behind(item, lambda node: flow.inputs(node) if flow.name(node) in _COUNTING else ())
        return not flow.has_weights(item) and any(map(adds_up, parts))

    def scaled(node: N) -> Sequence[N]:
        """The inputs that the op is proportional to."""
        name, inputs = flow.name(node), flow.inputs(node)
        if "loss" in name or "entropy" in name:
            return inputs[2:]  # its weights
        trained = [item for item in inputs if flow.has_weights(item)]
        is_layer = name in _PRODUCTS and len(trained) > 1
        is_sum_again = name == "mul" and any(has_total(item) and not flow.divisors(item) for item in inputs)
        if name not in _LINEAR or is_layer or (is_sum_again and trained):
            return ()
        return inputs[:1] if name == "div" else trained if name in ("add", "sub") and trained else inputs

    for term in terms:
        for node in _behind(term, scaled):
            divisors = flow.divisors(node)
            # A ratio of two totals, such as a class's share, does not grow with the microbatch.
            is_ratio = flow.name(node) == "div" and any(has_total(at) for at in flow.inputs(node) if at not in divisors)
            if any(map(has_total, divisors)) and not is_ratio:
                raise RefusedError(
                    f"train.loss_weight: the loss is divided by a total over the microbatch (in "
                    f"{flow.line(node) or flow.line(term) or 'the model'}), in a form that pipetrain cannot take the "
                    f"microbatch's weight from. Write it as `losses.sum() / mask.sum()`, or choose {CHOOSE}"
                )


def _behind(last: N, inputs: Callable[[N], Sequence[N]]) -> Iterator[N]:
    waiting, found = [last], {last}
    for node in waiting:
        yield node
        new = [item for item in dict.fromkeys(inputs(node)) if item not in found]
        found.update(new)
        waiting += new
