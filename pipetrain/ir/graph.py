"""One microbatch's whole step, forward and backward, as a single graph that passes rewrite."""

import hashlib
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from pipetrain.ir.batch import FlatBatch, Path
from pipetrain.ir.fake_cache import CachingFakeMode
from pipetrain.ir.fetch import FetchSpec
from pipetrain.ir.nodes import (
    SYMBOLIC,
    SizeHints,
    Source,
    expression,
    has_side_effect,
    is_accumulation,
    is_random,
    is_transient,
    key,
    source,
    symbols,
    typical,
    value,
)
from pipetrain.ir.program import Packer, Program, Rows, Statistic, Work
from pipetrain.utils.torch_private import LeanGraph

# Symbolic sizes stay in the arguments on purpose: codegen prints them.
warnings.filterwarnings("ignore", message="Raw Sym", category=UserWarning)

_UNKNOWN = re.compile(r"\b(u|zuf)\d+\b")


class Origin(NamedTuple):
    """The place in the forward pass that an op belongs to. Stages are ranges of positions."""

    position: float | None  # None for a backward op that simply follows its inputs
    module: str
    backward: bool
    line: str = ""  # the user's file and line
    block: str = ""  # the repeated module that it is part of, such as `model.layers.3`
    checkpoint: int = 0  # which of the model's own `torch.utils.checkpoint` calls it is inside, from 1
    call: int = 0  # which of the objective's calls of a module it is inside, from 1
    custom: str = ""  # for an op of a gradient hook or of the user's own autograd function, its file and line


def origin(node: Any) -> Origin:
    return node.meta["origin"]


class CountedSize(NamedTuple):
    """A size that no shape gives, such as the number of tokens that are not padding."""

    of: Callable[[FlatBatch], int]
    most: Any  # in terms of the batch's sizes


@dataclass
class StepGraph:
    graph: Graph
    mode: CachingFakeMode
    device: torch.device
    model: nn.Module  # for the names and shapes of its tensors; only capture calls it
    batch: FlatBatch  # that it was captured on
    training: bool
    outputs: dict[str, Node] = field(default_factory=dict)  # the loss and other scalars, until the passes run
    read: dict[Path, bytes] = field(default_factory=dict)  # the batch's entries other than tensors that the model read
    inputs: dict[str, Node] = field(default_factory=dict)  # by key
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # the real values, by key
    module_starts: dict[str, float] = field(default_factory=dict)  # the position at which each is first called
    sizes: dict[tuple[int, int], str] = field(default_factory=dict)  # (batch tensor, dimension) to its symbol
    size_tests: list[Callable[[dict[str, int]], bool]] = field(default_factory=list)  # true where the graph is valid
    counted_sizes: dict[str, CountedSize] = field(default_factory=dict)  # by symbol
    notes: list[str] = field(default_factory=list)  # for the user
    statistics: dict[str, Statistic] = field(default_factory=dict)  # by buffer
    rows: dict[str, list[Rows]] = field(default_factory=dict)  # the parameters that are planned in parts
    partial_gradients: frozenset[str] = frozenset()  # as in `ParamSpec`
    weight: Program | None = None  # as in `Variant`
    late_weight: bool = False
    pack: Packer | None = None
    left_out: frozenset[str] = frozenset()  # the passes by which it leaves padding or uncounted rows out
    work: Work | None = None
    metrics: dict[str, bool | None] = field(default_factory=dict)
    fetched: FetchSpec | None = None
    _origin: Origin | None = None

    def copy(self) -> "StepGraph":
        """Passes can rewrite the copy freely. It shares the fake tensors and constants, which no pass changes."""
        graph, copies = LeanGraph(), dict[Node, Node]()
        for node in self.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        fields: Any = {name: at.copy() if isinstance(at, dict | list) else at for name, at in vars(self).items()}
        for name in ("inputs", "outputs"):
            fields[name] = {label: copies[node] for label, node in getattr(self, name).items()}
        fields["graph"] = graph
        return StepGraph(**fields)

    def at_most(self, batch: FlatBatch) -> SizeHints:
        """For a microbatch of these shapes in which every token is kept and counts."""
        sizes = size_values(batch.shapes(), self.sizes)
        with SizeHints(sizes).applied():
            return SizeHints(sizes | {name: typical(count.most) for name, count in self.counted_sizes.items()})

    def ops(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    def find(self, *targets: Any) -> Iterator[Node]:
        """The ops that call one of `targets`, in order, less those that are erased on the way."""
        return (node for node in self.graph.nodes if node.target in targets)

    def input(self, kind: Source, name: str, example: torch.Tensor) -> Node:
        if kind.key(name) not in self.inputs:
            with self.graph.inserting_before(None):
                node = self.graph.placeholder(f"{kind}_{len(self.inputs)}")
            node.meta.update(val=example, source=kind, key=kind.key(name))
            self.inputs[key(node)] = node
        return self.inputs[kind.key(name)]

    def empty(self, shape: Iterable[Any], dtype: torch.dtype) -> torch.Tensor:
        return self.mode.shared_result(torch.empty, (tuple(shape),), {"dtype": dtype, "device": self.device})

    @contextmanager
    def before(self, node: Node, like: Node | None = None, place: Origin | None = None) -> Iterator[None]:
        """Makes `add` insert in front of `node`. The origin is `place`, or that of `like`, or else that of `node`."""
        previous, self._origin = self._origin, place or origin(like or node)
        with self.graph.inserting_before(node):
            yield
        self._origin = previous

    def add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta["origin"] = self._origin
        return self.retrace(node)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self.add(torch.ops.aten._to_copy.default, node, dtype=dtype)

    def retrace(self, node: Any) -> Node:
        """Brings its fake result up to date with its arguments."""
        node.meta["val"] = self.mode.shared_result(node.target, node.args, node.kwargs)
        return node

    def append(self, place: Origin, target: Any, *args: Any, **kwargs: Any) -> Node:
        self._origin = place
        return self.add(target, *args, **kwargs)

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def remove_dead(self, keep: Iterable[Node] = ()) -> None:
        needed: set[str] = set()
        kept, has_bindings = set(keep), any("binds" in node.meta for node in self.graph.nodes)
        for node in reversed(self.ops()):
            if node.users or node in kept or has_side_effect(node) or needed.intersection(node.meta.get("binds", ())):
                needed |= symbols((node.args, node.kwargs)) if has_bindings else set()
            else:
                self.graph.erase_node(node)


def size_values(shapes: Sequence[torch.Size], sizes: Mapping[tuple[int, int], str]) -> dict[str, int]:
    """The symbols of `StepGraph.sizes`, for a batch of these shapes."""
    return {name: shapes[index][dimension] for (index, dimension), name in sizes.items()}


def batch_values(batch: FlatBatch, sizes: Mapping[tuple[int, int], str]) -> dict[str, Any]:
    """Its tensors and the symbols of `StepGraph.sizes`, as a program takes them."""
    tensors = {Source.BATCH.key(str(index)): at.contiguous() for index, at in enumerate(batch.tensors.values())}
    return size_values(batch.shapes(), sizes) | tensors


def ancestors(nodes: Iterable[Node], follows: Callable[[Node, Node], bool] | None = None) -> set[Node]:
    """The nodes and all that they are computed from. `follows(node, input)` can leave out a way."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [item for item in node.all_input_nodes if follows is None or follows(node, item)]
    return found


def reads(nodes: Iterable[Node]) -> set[Source]:
    return {kind for node in nodes if (kind := source(node))}


class _Text:
    def __init__(self, item: Any) -> None:
        self._item, self._text = item, str(item)  # held, so that its id stays its own

    def __repr__(self) -> str:
        return self._text


def fingerprints(nodes: Iterable[Node]) -> dict[Node, str]:
    """A name for what each node computes, the same in any graph. `nodes` are in order and hold their own inputs."""
    names: dict[Node, str] = {}
    texts: dict[int, _Text] = {}  # by id. Ops and sizes are slow to print, and a model's layers share theirs

    def text_of(item: Any) -> _Text:
        return texts.get(id(item)) or texts.setdefault(id(item), _Text(item))

    def shown(item: Any) -> Any:
        return names[item] if isinstance(item, Node) else text_of(item) if isinstance(item, SYMBOLIC) else item

    for node in nodes:
        if source(node):
            names[node] = key(node)
        else:
            args = node.args
            if node.target is torch.ops.aten.copy.default:  # it reads none of the values that it replaces
                args = (value(node).dtype, value(node).shape, value(node).stride(), *args[1:])
            text = f"{text_of(node.target)}{without_unknowns(repr(map_aggregate((args, node.kwargs), shown)))}"
            names[node] = hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
    return names


def without_unknowns(text: str) -> str:
    """Numbers that depend on values get new names in each call."""
    return _UNKNOWN.sub("?", text) if "u" in text else text


def same_sizes(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Whether two shapes are equal for every microbatch."""
    return list(map(expression, first)) == list(map(expression, second))


def evaluate(step: StepGraph, node: Node) -> Any:
    """The real value of a node that is computed from constants alone."""
    results: dict[Node, Any] = {}
    for member in sorted(ancestors([node])):
        if source(member):
            results[member] = step.constants[key(member)]
        else:
            args, kwargs = map_arg((member.args, member.kwargs), results.__getitem__)
            results[member] = member.target(*args, **kwargs)  # type: ignore[operator]
    return results[node]


def is_literal(node: Node) -> bool:
    """Whether `evaluate` can compute it: it reads only constants, and has no random op or symbolic size."""
    found, waiting = {node}, deque([node])
    while waiting:  # the nearest first, since an activation has a parameter nearby
        member = waiting.popleft()
        if source(member) not in (None, Source.CONSTANT) or is_random(member) or symbols((member.args, member.kwargs)):
            return False
        waiting += [item for item in member.all_input_nodes if item not in found]
        found.update(member.all_input_nodes)
    return True


def must_run_once(node: Node) -> bool:
    """Whether running it again, or elsewhere, could differ from running it once."""
    return has_side_effect(node) or is_random(node) or "binds" in node.meta or "on_owner" in node.meta


def accumulations(step: StepGraph) -> list[Any]:
    """The plain additions to parameters' gradients."""
    return list(filter(is_accumulation, step.find(torch.ops.aten.add_.Tensor)))


def changed_buffers(step: StepGraph) -> set[Node]:
    buffers = (node for node in step.inputs.values() if source(node) is Source.BUFFER)
    return {node for node in buffers if any(has_side_effect(user) and user.args[0] is node for user in node.users)}


def invariant_nodes(step: StepGraph) -> set[Node]:
    """The inputs and ops whose values are the same for every microbatch of a step."""
    lasting = (Source.PARAMETER, Source.BUFFER, Source.CONSTANT)
    invariant = {node for node in step.inputs.values() if source(node) in lasting} - changed_buffers(step)
    for node in step.ops():
        reads_invariants = invariant.issuperset(node.all_input_nodes)
        if reads_invariants and not (must_run_once(node) or is_transient(node) or symbols((node.args, node.kwargs))):
            invariant.add(node)
    return invariant


def detach_parameter_gradients(step: StepGraph) -> None:
    """The backward of an invariant op, such as a weight's cast, has no place of its own: it follows its gradient."""
    invariant = {origin(at).position for at in invariant_nodes(step) if not source(at) and not origin(at).backward}
    for node in step.ops():
        if origin(node).backward and origin(node).position in invariant:
            node.meta["origin"] = origin(node)._replace(position=None)
