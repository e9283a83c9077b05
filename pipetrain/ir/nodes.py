"""Questions about one node of a captured graph, shared by the planner and the runtime.

A node calls an ATen op, or `getitem` on an op's results. `meta["val"]` is its result as a fake tensor. Sizes that
change between microbatches stand in its arguments as symbolic numbers. Graphs are functional, except for assertions
and for in-place ops whose first argument is a gradient or a view of one, a buffer or a running total.
"""

import math
import operator
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch.fx import Node

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (list, tuple, dict)
_KEPT_TRAITS = 1 << 14
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


class Source(StrEnum):
    """Where an input of the graph comes from. Its key is `source:name`."""

    PARAMETER = "parameter"
    GRADIENT = "gradient"
    BUFFER = "buffer"
    CONSTANT = "constant"
    TOTAL = "total"  # a scalar summed over the step, such as the loss
    BATCH = "batch"
    SCALAR = "scalar"  # `seed`, the gradient of this microbatch's loss, or `share`, its weight in the totals

    def key(self, name: str) -> str:
        return f"{self}:{name}"


def source(node: Node) -> Source | None:
    return node.meta.get("source")


def input_name(node: Node) -> str:
    return key(node).partition(":")[2]


def key(node: Node) -> str:
    """The name under which the runtime keeps the node's value between jobs."""
    return node.meta.get("key") or node.name


def value(node: Any) -> Any:
    return node.meta["val"]


def op_name(node: Node) -> str:
    return _traits(node.target).name


class _Traits(NamedTuple):
    target: Any  # held, so that its id stays its own
    name: str
    has_side_effect: bool
    is_view: bool
    is_seeded: bool


_known_traits: dict[int, _Traits] = {}  # by id, since an op is slow to hash


def _traits(target: Any) -> _Traits:
    if (known := _known_traits.get(id(target))) is None:
        packet, declared = getattr(target, "overloadpacket", target), getattr(target, "_schema", None)
        name = getattr(packet, "__name__", str(packet))
        has_effect = declared is not None and (declared.is_mutable or not declared.returns)
        is_a_view = getattr(target, "is_view", False) or name in _UNDECLARED_VIEWS
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        if len(_known_traits) > _KEPT_TRAITS:  # each graph's inputs have names of their own
            _known_traits.clear()
        _known_traits[id(target)] = known = _Traits(target, name, has_effect, is_a_view, is_seeded)
    return known


def schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def argument(node: Node, name: str) -> Any:
    """An ATen op's argument, however it was passed."""
    for index, declared in enumerate(schema(node).arguments):
        if declared.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
    raise KeyError(name)


def has_side_effect(node: Node) -> bool:
    """Whether it runs for its effect: it writes to state, or asserts."""
    return _traits(node.target).has_side_effect


def is_gradient(node: Node) -> bool:
    """Whether it is the buffer of a parameter's gradient, or a view of one."""
    return source(storage_owner(node)) is Source.GRADIENT


def is_accumulation(node: Node) -> bool:
    """Whether it adds to a parameter's gradient."""
    inputs = node.all_input_nodes
    return has_side_effect(node) and bool(inputs) and is_gradient(inputs[0])


def is_collective(node: Node) -> bool:
    """Whether it exchanges data along tp. It returns a new tensor, and all tp ranks must run it in the same order."""
    return bool(node.meta.get("collective"))


def is_transient(node: Node) -> bool:
    """Whether it makes a weight ready for one op alone, which it directly precedes."""
    return bool(node.meta.get("transient"))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return _traits(node.target).is_view


def is_random(node: Node) -> bool:
    if not _traits(node.target).is_seeded:
        return False
    has_rate = any(declared.name == "dropout_p" for declared in schema(node).arguments)
    return not has_rate or argument(node, "dropout_p") != 0


def reads_only_shape(node: Node) -> bool:
    """Whether it reads only the shape and type of its input."""
    return op_name(node).startswith("new_") or op_name(node).endswith("_like")


def storage_owner(node: Node, stop: Container[Node] = ()) -> Node:
    """The node whose memory this one's result lives in, or the first of `stop` on the way there."""
    while is_view(node) and node not in stop:
        node = node.all_input_nodes[0]
    return node


def with_results(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Each op, followed by the `getitem`s of its results, which must stay with it."""
    groups: dict[Node, list[Node]] = {}
    for node in nodes:
        parent = node.all_input_nodes[0] if node.target is operator.getitem else node
        groups.setdefault(parent if parent in groups else node, []).append(node)
    return groups


def results_of(node: Node) -> list[tuple[Node, Any]]:
    """Each tensor that the op gives, with its place among them."""
    return [(user, user.args[1]) for user in node.users] if isinstance(value(node), list | tuple) else [(node, 0)]


def leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, _CONTAINERS):
        return [nested]
    found: list[Any] = []
    for item in nested.values() if isinstance(nested, dict) else nested:
        found += leaves(item) if isinstance(item, _CONTAINERS) else (item,)
    return found


def tensors(node: Node) -> list[torch.Tensor]:
    if isinstance(result := node.meta.get("val"), torch.Tensor):
        return [result]
    return [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]


def expression(size: Any) -> Any:
    """A size in a form that can be compared. Comparing a symbolic one with `==` would add a guard."""
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def layout(tensor: torch.Tensor) -> Hashable:
    """All but its values, in a form that can be compared."""
    strides = (tensor.storage_offset(), *tensor.stride()) if tensor.layout == torch.strided else ()
    flags = tensor.dtype, tensor.device, tensor.layout, tensor.is_conj(), tensor.is_neg()
    return *flags, *map(expression, (*tensor.shape, *strides))


def symbols(nested: Any) -> set[str]:
    """The names of the unknown numbers in some arguments or shapes."""
    return {name.name for leaf in leaves(nested) if isinstance(leaf, SYMBOLIC) for name in leaf.node.expr.free_symbols}


def depends_on_values(node: Node) -> bool:
    """Whether it makes or uses a size or number that only the values of a tensor tell."""
    shapes = [tensor.shape for item in (node, *node.all_input_nodes) for tensor in tensors(item)]
    numbers = leaves((node.args, node.kwargs, shapes))
    return "binds" in node.meta or any(isinstance(at, SYMBOLIC) and at.node.hint is None for at in numbers)


class SizeHints:
    """Other values than the traced ones for all of a graph's symbols, by name. Only estimates see them."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values, self._sizes = values, dict[Any, int]()

    def of(self, size: Any) -> int:
        if (term := size.node.expr) not in self._sizes:
            self._sizes[term] = int(term.subs({symbol: self.values[symbol.name] for symbol in term.free_symbols}))
        return self._sizes[term]

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _hints.set(self if self.values else None)
        try:
            yield
        finally:
            _hints.reset(token)


_hints = ContextVar[SizeHints | None]("size hints", default=None)


def typical(size: Any) -> int:
    """A size as it was when traced, for estimates. A size that depends on values counts as 1."""
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        return 1
    return hints.of(size) if (hints := _hints.get()) else size.node.hint


def elements(tensor: torch.Tensor) -> int:
    return math.prod(typical(size) for size in tensor.shape)


def stored_bytes(tensor: torch.Tensor) -> int:
    """Its size in memory, in which an expanded dimension counts once."""
    known = vars(tensor).setdefault("stored_bytes", {})  # planning asks many times, and many nodes share a tensor
    if (size := known.get(hints := _hints.get())) is None:
        sizes = (typical(size) for size, stride in zip(tensor.shape, tensor.stride()) if typical(stride) != 0)
        known[hints] = size = math.prod(sizes) * tensor.element_size()
    return size


def result_bytes(node: Node) -> int:
    result = node.meta.get("val")
    return stored_bytes(result) if isinstance(result, torch.Tensor) else sum(map(stored_bytes, tensors(node)))
