"""One tensor in the record of an eager call's dataflow, and questions about it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# What a tensor follows from.
BATCH = 1  # or from random numbers
RANDOM = 2
UNKNOWN = 4  # a tensor that no op made, such as a buffer or one from NumPy
ACTIVATIONS = 8  # the parameters
WEIGHTS = 16  # the parameters, by way of floating-point values, and so through no mask
TRAINED = 32  # so that a gradient would flow back
PICKED = 64  # values tell one of its sizes

SUMS = ("sum", "nansum", "count_nonzero", "dot")
RELABELLING = ("alias", "view", "expand")
MOVING = ("t", "T", "mT", "transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims")
PARTS = ("getitem", "select", "narrow", "unbind", "split", "chunk", "tensor_split", "split_with_sizes")
VIEWS = frozenset((*RELABELLING, *MOVING, *PARTS, "detach"))
CROSS_ENTROPIES = ("cross_entropy", "nll_loss", "linear_cross_entropy")

_LOGGED = ("shape", "dtype", "flags", "held", "line", "constants", "output", "picked", "writes")


class Node:
    """`name` is that of the op that made it. Otherwise it is `batch` or `given`, or `read` for a number in Python.

    `args` and `kwargs` are there for a scalar, and for the few ops whose arguments a rule asks for.
    """

    index = 0  # in the record
    output = 0  # which of the op's results it is
    writes = False  # to its first input
    picked: int | None = None  # the size that values tell
    line = ""  # the user's, for a scalar, or for an op with a Python number that may be a count
    constants: Sequence[float] = ()  # of the user's function, for such a product
    held: Mapping[str, Tensor] = {}
    tensor: Callable[[], Tensor | None] = staticmethod(lambda: None)  # a weak reference

    def __init__(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: list["Node"],
        shape: torch.Size,
        dtype: torch.dtype,
        flags: int,
    ) -> None:
        self.name, self.args, self.kwargs, self.inputs = name, args, kwargs, inputs
        self.shape, self.dtype, self.flags = shape, dtype, flags

    @property
    def is_single(self) -> bool:
        return self.shape.numel() == 1

    @property
    def reduction(self) -> str | None:
        """If it is one of torch's losses."""
        average, reduce = self.kwargs.get("size_average"), self.kwargs.get("reduce")
        if average is None and reduce is None:
            return None if self.output else self.kwargs.get("reduction")
        return "none" if reduce is False else "sum" if average is False else "mean"

    def argument(self, position: int, *names: str) -> Any:
        """However it was passed."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def operands(self) -> list[Any]:
        """Of an op that takes two."""
        return [self.argument(0, "input"), self.argument(1, "other")]

    def to_log(self) -> list[Any]:
        """In the types that an op log takes."""
        parts = _replaced([self.args, [*self.kwargs.values()], self.inputs], lambda node: {"node": node.index})
        return [self.name, [*self.kwargs], parts, [getattr(self, name) for name in _LOGGED]]

    @classmethod
    def from_log(cls, row: Sequence[Any], earlier: Sequence["Node"]) -> "Node":
        name, names, parts, attributes = row
        args, values, inputs = _replaced(parts, lambda item: earlier[item["node"]])
        node = cls(name, args, dict(zip(names, values)), inputs, *attributes[:3])
        vars(node).update(zip(_LOGGED, attributes))
        return node


def _replaced(item: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(_replaced(each, replace) for each in item)
    return replace(item) if isinstance(item, Node | dict) else None if item is ... or type(item) is slice else item


def ancestors(nodes: Iterable[Node], follows: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """The nodes and all that they are computed from, the nearest first. It goes behind only those that it `follows`."""
    waiting = list(dict.fromkeys(nodes))
    found = set(waiting)
    for node in waiting:
        yield node
        for item in node.inputs if follows is None or follows(node) else ():
            if item not in found:
                found.add(item)
                waiting.append(item)


def reaching(nodes: Sequence[Node], last: Node) -> list[Node]:
    """Those of `nodes` that `last` is computed from."""
    missing = set(nodes)
    for node in ancestors([last]):
        missing.discard(node)
        if not missing:
            break
    return [node for node in nodes if node not in missing]


def plain(node: Node) -> Node:
    """What it has its elements from, in their order."""
    while node.name in (*RELABELLING, "detach") and node.inputs:
        node = node.inputs[0]
    return node


def is_cross_entropy(node: Node) -> bool:
    """One of torch's, with class indices for targets."""
    if node.name not in CROSS_ENTROPIES or node.output:
        return False
    return not node.args[2 if node.name == "linear_cross_entropy" else 1].dtype.is_floating_point
