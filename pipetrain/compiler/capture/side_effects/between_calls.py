"""Refuses a model whose calls depend on one another through Python, as a graph would repeat the first for ever."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.compiler.capture.fake_run import CallResults, FakeRun, ModelCall
from pipetrain.compiler.capture.side_effects import instrumentation
from pipetrain.compiler.capture.tracer import Uncapturable
from pipetrain.ir.graph import StepGraph, ancestors, evaluate, fingerprints, is_literal, without_unknowns
from pipetrain.ir.nodes import Source, is_random, key, source, value
from pipetrain.models.python_state import snapshots
from pipetrain.models.python_state.bytecode import code_digest, naming_line
from pipetrain.models.python_state.reachable import PythonState, observer
from pipetrain.models.python_state.snapshots import ABSENT, Change
from pipetrain.utils import user_code
from pipetrain.utils.errors import NoGraph
from pipetrain.utils.torch_private import DisableTorchFunction, FakeTensor, FunctionalTensor, disable_current_modes

_LATER = (315_569_261, 90_061, 61)  # seconds; each changes every unit of the clock below its own
_REPEATS = "A graph would repeat the first call."
_TO_BUFFER = f"{_REPEATS} Keep it in a buffer (register_buffer), or remove it."


class CarriesState(NoGraph):
    """No other way of capturing the batch would help, and an iterator may have been used up."""


class ReadsState(CarriesState):
    """Another kind of call reads what the `writer` leaves."""

    def __init__(self, writer: ModelCall, cause: str, advice: str) -> None:
        super().__init__(cause, advice)
        self.writer = writer


class SideEffects(NamedTuple):
    """What a call leaves behind for later ones, by name."""

    sets: Mapping[str, Any] = {}  # with a summary of the value
    resets: frozenset[str] = frozenset()  # what each further call sets or adds to again
    grows: bool = False


def check_repeats(run: FakeRun, first: CallResults, before: PythonState, *, twice: bool) -> SideEffects:
    """Makes sure that further calls would compute what the `first` did, which began in the state `before`."""
    changes = before.changes()
    refuse_spending(run, before, changes)
    reads_clock = instrumentation.may_read_clock(before)
    if not (twice or changes or reads_clock):
        return SideEffects()
    between, earlier = before.renewed(), set(run.tracer.step.graph.nodes)
    # A model that rescales or merges its weights for evaluation keeps a flag only to undo that, as `restore` does.
    lasting = [] if run.has_changed_weights() else list(filter(before.is_undone, changes))
    known = fingerprints(run.tracer.step.graph.nodes) if lasting else {}
    sets = {name: _summary(values, run, known) for name, values in _by_name(before, lasting).items()}

    def differs() -> bool:
        backward = bool(changes) or reads_clock  # the backward pass may read it too
        again = run.call_again(backward=backward)
        if backward and again.gradients.keys() != first.gradients.keys():
            return True
        names = fingerprints(run.tracer.step.graph.nodes)
        is_same = all(names[one] == names[other] for one, other in _matched(first, again))
        return not is_same or run.reuses_changing_value(again.outputs.values(), earlier, run.training)

    held = [(tensor, _node(run, tensor)) for tensor in between.traced]
    has_differed, later = differs(), between.changes()
    suspects = [change for change in later if _counts(change, between, run)] or (later if has_differed else [])
    if suspects:
        raise _carried(between, suspects, run.next_line(observer(suspects)))
    if has_differed:
        raise _carried(before, changes, run.first_line(observer(changes)))
    for tensor, node in held:
        if _has_moved(run, node, _node(run, tensor)):
            raise _carried(between, [], run.next_line(partial(_node, run, tensor)))
    lines: list[str] = []
    if growing := _growing(later):
        with between.renewed().replaced([(item, instrumentation.reporting(item, lines)) for item, _ in growing]):
            has_differed = differs()
        if lines or has_differed:
            changed = [change for _, change in growing]
            place = lines[0] if lines else run.next_line(observer(changed))
            raise _carried(between, changed, place)
    for seconds in _LATER if reads_clock else ():
        with instrumentation.clocks_ahead(between, seconds, lines):
            has_differed = differs()
        if not lines:
            break
        if has_differed:
            raise NoGraph(
                f"{lines[0]} reads the clock, and the result depends on it", f"{_REPEATS} Pass it in the batch."
            )
    return SideEffects(sets, frozenset(_by_name(between, later)), bool(growing))


def refuse_spending(run: FakeRun, before: PythonState, changes: list[Change]) -> None:
    """Of what cannot be put back, such as an iterator."""
    if stuck := [change for change in changes if not change.group.access.write]:
        raise CarriesState(_carried(before, stuck, run.next_line(observer(stuck))).cause, _TO_BUFFER)


def check_sequence(
    run: FakeRun, start: Sequence[ModelCall], writer: ModelCall, effects: SideEffects, reader: ModelCall
) -> None:
    """Each graph is captured from the model as it was built, so `reader` must compute the same after `writer`."""
    lines: list[str] = []

    def read() -> CallResults | None:
        try:
            run.begin(reader)
            return run.call()._replace(kept={})
        except Exception:  # if it fails either way, its own capture says why
            return None

    for call in (*start, writer):
        run.begin(call)
        before = run.start.renewed()
        run.call()
    changes, state, growing = before.changes(), before.renewed(), []
    if effects.grows:
        run.call_again(backward=True)
        growing, state = _growing(state.changes()), state.renewed()
    earlier = set(run.tracer.step.graph.nodes)
    with state.replaced([(item, instrumentation.reporting(item, lines)) for item, _ in growing]):
        used = read()
    run.start.restore()
    run.begin(writer)
    fresh = read()
    if used is None or fresh is None:
        is_same = used is fresh
    else:
        is_same = list(map(set, used)) == list(map(set, fresh)) and _are_equal(run, _matched(used, fresh))
        is_training = writer.training or reader.training
        is_same = is_same and not run.reuses_changing_value(used.outputs.values(), earlier, is_training)
    if is_same and not lines:
        return
    run.begin(writer)
    place, names = run.first_line(observer(changes)), ", ".join(list(effects.sets)[:3])
    if writer.training == reader.training:
        when = f"for a batch of {writer.batch.describe()}, and a batch of {reader.batch.describe()}"
    else:
        when = "in training, and evaluation" if writer.training else "in evaluation, and training"
    raise ReadsState(
        writer,
        f"{_or_naming(place, before, list(effects.sets))} sets {names} {when} reads it",
        "A graph would not see the change. Compute it where it is read, or keep what training sets in a buffer "
        "(register_buffer).",
    )


def _matched(first: CallResults, second: CallResults) -> list[tuple[Node, Node]]:
    return [(one[name], other[name]) for one, other in zip(first, second) for name in one if name in other]


def _by_name(state: PythonState, changes: Iterable[Change]) -> dict[str, list[Any]]:
    """The new values. A container that is changed in many places has one name."""
    alike: dict[Any, list[Change]] = {}
    for change in changes:
        alike.setdefault((id(change.holder), change.is_named and change.key), []).append(change)
    return {state.name(some[0]): [change.new for change in some] for some in alike.values()}


def _summary(item: Any, run: FakeRun, known: Mapping[Node, str], depth: int = 4) -> Any:
    """Equal for the values of two captures only if these are alike, such as one table or one hook."""
    kind = type(item)
    if kind is FunctionalTensor:
        return known.get(run.node(item), object())
    if kind in (list, tuple, dict) and depth:
        return [_summary(part, run, known, depth - 1) for part in (item.items() if kind is dict else item)]
    if kind is FunctionType:
        return code_digest(item.__code__)
    return item if item is None else snapshots.number(item) or object()


def _carried(state: PythonState, changes: list[Change], place: str) -> NoGraph:
    names = list(_by_name(state, changes[:3]))
    where = f" in {', '.join(names)}" if names else ""
    return NoGraph(f"{_or_naming(place, state, names)} carries state from one call to the next{where}", _TO_BUFFER)


def _or_naming(place: str, state: PythonState, names: list[str]) -> str:
    """A change may not happen again, as when an iterator is at its end."""
    labels = reversed(names[0].split(".")) if place == user_code.NOWHERE and names else ()
    return next(filter(None, (naming_line(state.code.live(), [label]) for label in labels)), place)


def _pairs(old: Any, new: Any, visited: set[int]) -> Iterator[tuple[Any, Any]]:
    """A value and the one that took its place, and likewise all that they hold."""
    if snapshots.is_same(old, new) or old is ABSENT or new is ABSENT or id(new) in visited:
        return
    yield old, new
    kind = type(new)
    if kind is not type(old) or issubclass(kind, torch.Tensor | type) or snapshots.number(new) is not None:
        return
    visited.add(id(new))
    is_opened = user_code.is_users_class(kind) or issubclass(kind, nn.Module) or kind.__module__ == "types"
    ways = [snapshots.ARRAY] if kind.__name__ == "ndarray" else snapshots.accesses(kind)
    for access in ways + (snapshots.attributes(kind) if is_opened else []):
        then, now = access.contents(old), access.contents(new)
        for name in then.keys() & now.keys():
            yield from _pairs(then[name], now[name], visited)


def _counts(change: Change, state: PythonState, run: FakeRun) -> bool:
    """Whether it moved in a way that a later call could branch on."""
    for old, new in _pairs(change.old, change.new, set()):
        if issubclass(type(new), torch.Tensor):
            with DisableTorchFunction():
                if issubclass(type(old), torch.Tensor) and _known_sizes(old) != _known_sizes(new):
                    return True
            # One that was held elsewhere is moving through a queue, and is read only after many calls.
            if new in state or _has_moved(run, _node(run, old), _node(run, new)):
                return True
        elif snapshots.number(new) is not None or new in state:
            return True
    is_removed = change.new is ABSENT and change.group.access.base not in (list, deque)  # a look-up by key shows it
    return is_removed or not change.group.access.write


def _node(run: FakeRun, item: Any) -> Node | None:
    with DisableTorchFunction(), suppress(Uncapturable):  # an earlier capture's
        return run.node(item) if type(item) in (FunctionalTensor, FakeTensor) else None
    return None


def _has_moved(run: FakeRun, old: Node | None, new: Node | None) -> bool:
    """Whether it is a counter in a tensor. Capture decides a branch on such a value, so no op shows that it is read."""
    if old is None or new is None or old is new or not (is_literal(old) and is_literal(new)):
        return False
    step, names = run.tracer.step, fingerprints(sorted(ancestors([old, new])))
    if names[old] == names[new]:  # though `torch.empty` gives other values each time
        return False
    with disable_current_modes(), DisableTorchFunction():
        then, now = evaluate(step, old), evaluate(step, new)
        return then.shape != now.shape or not torch.isclose(then, now.to(then.dtype), 0, 0, equal_nan=True).all()


def _known_sizes(tensor: torch.Tensor) -> list[Any]:
    return [size if isinstance(size, int) else size.node.hint for size in tensor.shape]


def _growing(changes: Iterable[Change]) -> list[tuple[Any, Change]]:
    """The containers whose length changed."""
    found = {}
    for change in changes:
        if (change.old is ABSENT or change.new is ABSENT) and change.group.access.view is None:
            found[id(change.holder)] = change.holder, change
        for old, new in _pairs(change.old, change.new, set()):
            if type(old) is type(new) and issubclass(type(new), snapshots.CONTAINERS) and len(old) != len(new):
                found[id(new)] = new, change
    return list(found.values())


def _are_equal(run: FakeRun, pairs: list[tuple[Node, Node]]) -> bool:
    """Tables are compared by value, since a cache that was filled for a longer batch gives the same by other ops."""
    step = run.tracer.step
    names, fixed, visited = fingerprints(step.graph.nodes), set[Node](), set()
    for node in step.graph.nodes:
        kind = source(node)
        is_table = fixed.issuperset(node.all_input_nodes) and not is_random(node)
        fixed |= {node} if (kind in (Source.CONSTANT, Source.BUFFER) if kind else is_table) else set()
    while pairs:
        first, second = pairs.pop()
        if names[first] == names[second] or (names[first], names[second]) in visited:
            continue
        visited.add((names[first], names[second]))
        if first in fixed and second in fixed and isinstance(value(first), torch.Tensor):
            if not _agree(step, first, second):
                return False
            continue
        (form, inputs), (other_form, others) = _form(first), _form(second)
        if form != other_form:
            return False
        pairs += zip(inputs, others)
    return True


def _form(node: Node) -> tuple[str, list[Node]]:
    inputs: list[Node] = []
    return without_unknowns(repr((node.target, map_arg((node.args, node.kwargs), inputs.append)))), inputs


def _agree(step: StepGraph, first: Node, second: Node) -> bool:
    """Where both have entries. Buffers have no values yet, so any will do."""
    with disable_current_modes(), DisableTorchFunction():
        generator = torch.Generator().manual_seed(0)
        buffers = {
            key(node): torch.rand(tuple(value(node).shape), generator=generator).to(step.device, value(node).dtype)
            for node in ancestors([first, second])
            if source(node) is Source.BUFFER
        }
        filled = dataclasses.replace(step, constants=step.constants | buffers)
        one, other = evaluate(filled, first), evaluate(filled, second)
        if (one.dim(), one.dtype) != (other.dim(), other.dtype):
            return False
        shared = tuple(slice(min(sizes)) for sizes in zip(one.shape, other.shape))
        return torch.allclose(one[shared], other[shared], rtol=1e-5, atol=1e-6, equal_nan=True)
