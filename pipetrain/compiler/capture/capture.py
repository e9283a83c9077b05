"""Runs the unedited model and its backward pass on fake tensors, and returns all that happened as one graph."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pipetrain.compiler.capture.fake_run import ON_VALUE, CallResults, EntryRead, FakeRun, ModelCall
from pipetrain.compiler.capture.guards import changing_sizes
from pipetrain.compiler.capture.repeated_blocks.block_calls import Diverged
from pipetrain.compiler.capture.repeated_blocks.repeats import repeated_blocks
from pipetrain.compiler.capture.side_effects import instrumentation
from pipetrain.compiler.capture.side_effects.between_calls import (
    CarriesState,
    SideEffects,
    check_repeats,
    check_sequence,
    refuse_spending,
)
from pipetrain.compiler.capture.tracer import Uncapturable
from pipetrain.ir.batch import FlatBatch, Path
from pipetrain.ir.blocks import label_blocks
from pipetrain.ir.graph import StepGraph, changed_buffers
from pipetrain.ir.nodes import input_name
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private, user_code
from pipetrain.utils.errors import NoGraph, RefusedError

_VALUE_ERRORS = (GuardOnDataDependentSymNode, torch_private.DataDependentOutputException)
_KEPT_CALLS = 16
_WRITERS_ALIKE = 2  # of the calls that set the same names to other values; later ones would show nothing new


class FailedCall(NoGraph):
    """The model raised an error. Only a call on real tensors can tell whether capture is to blame."""


class _Draws(NoGraph):
    """A generator outside torch's ops moved during the call."""


class CallRecord(NamedTuple):
    """What a `Capturer` has learnt from one call, beside its graph."""

    effects: SideEffects
    changing: list[str]
    options: dict[str, Any]


def capture(objective: Objective, batch: FlatBatch, device: torch.device, *, training: bool = True) -> StepGraph:
    """One graph on its own. A run that needs further graphs of the model keeps a `Capturer`."""
    return Capturer(objective, device)(batch, training)


class Capturer:
    """Captures each graph from the model as it was built, and makes sure that no call depends on another.

    `fold_masks` is the `causal_mask` pass, and `replay_blocks` is `block_replay`. The last two arguments say whether
    evaluation may follow training, and training evaluation: only then is state that passes between them refused.
    """

    def __init__(
        self,
        objective: Objective,
        device: torch.device,
        *,
        fold_masks: bool = True,
        replay_blocks: bool = True,
        evaluates: bool = True,
        trains_after_evaluation: bool = False,
    ) -> None:
        self.objective, self._device = objective, device
        self._options: dict[str, Any] = {"fold_masks": fold_masks, "copy_arrays": False}
        self._blocks = repeated_blocks(objective.module) if replay_blocks else {}
        self._may_be_left = {True: evaluates, False: trains_after_evaluation}  # by whether the mode is training
        self._first: ModelCall | None = None
        self._changing: list[str] = []  # the buffers that the first graph changes
        self._calls: deque[tuple[ModelCall, SideEffects]] = deque(maxlen=_KEPT_CALLS)
        self._spent: list[object] = []
        self.writers: list[tuple[ModelCall, SideEffects]] = []  # the captured calls that leave Python state behind

    def __call__(self, batch: FlatBatch, training: bool) -> StepGraph:
        """A graph for as many batches as it can serve. Sizes that vary, or are not the first batch's, are symbolic."""
        try:
            return self._most_general(batch, training)
        except NoGraph as refusal:
            refusal.spent = self._spent
            raise

    def conditions(self, batch: FlatBatch) -> tuple[Any, ...]:
        """What a batch's graph takes from the settings and the earlier calls."""
        return self._first is None, sorted(self._symbolic(batch)), self._changing, self._options

    def record(self) -> CallRecord:
        """Of the last call."""
        return CallRecord(self._calls[-1][1], self._changing, self._options)

    def adopt(self, call: ModelCall, record: CallRecord) -> None:
        """For a call that another process has captured. It is checked against this one's calls."""
        self._changing, self._options = record.changing, record.options
        self._check_against_others(call, record.effects)

    def _symbolic(self, batch: FlatBatch) -> frozenset[tuple[int, int]]:
        return changing_sizes(batch, self._first.batch if self._first else batch)

    def _most_general(self, batch: FlatBatch, training: bool) -> StepGraph:
        first = self._first
        entries = {path for path, other in batch.others.items() if other is not None and not isinstance(other, bool)}
        hidden, symbolic = set(entries), self._symbolic(batch)
        while True:
            try:
                step = self._capture(ModelCall(batch, training), symbolic, hidden)
                break
            except EntryRead as read:
                hidden.remove(read.path)
            except CarriesState:
                raise
            except RefusedError:
                if hidden:
                    hidden.clear()  # the stand-ins may be what it failed on
                elif symbolic:
                    hidden, symbolic = entries, frozenset()  # or the symbols: this shape gets a graph of its own
                else:
                    raise
        step.read = {path: batch.content(path) for path in batch.others if path not in hidden}
        if first is None:
            changed = set(map(input_name, changed_buffers(step)))
            self._changing = [name for name, _ in step.model.named_buffers() if name in changed]
        return step

    def _capture(
        self,
        call: ModelCall,
        symbolic: Collection[tuple[int, int]],
        hidden: Collection[Path],
        traced: Collection[nn.Module] = (),
    ) -> StepGraph:
        """`symbolic` names the (tensor, dimension) sizes that may change, and `hidden` the entries to hide.

        The `traced` blocks are not replayed.
        """
        imported, blocks = len(sys.modules), self._blocks
        run = FakeRun(self.objective, [call], self._device, symbolic, hidden, blocks, traced, **self._options)
        undo_draws = instrumentation.random_restorer(run.start.generators)
        try:
            with _explained(call.batch), run.modes():
                try:
                    results, effects = self._run(run, call, undo_draws)
                except Diverged:
                    refuse_spending(run, run.start, run.start.changes())  # the next attempt might not show it
                    raise
        except (RefusedError, EntryRead, Diverged) as error:
            undo_draws()
            spent = [change.holder for change in run.start.changes() if not change.group.access.write]
            self._spent += spent
            if isinstance(error, Diverged):
                traced = run.repeats.traced
            elif isinstance(error, RefusedError) and run.repeats.replayed and not spent:
                traced = blocks  # only the ordinary trace may refuse a model
            elif run.start.large_arrays and "read-only" in str(error.__cause__):
                self._options["copy_arrays"] = True  # it writes to one, which may be harmless
            elif not (isinstance(error, _Draws) and len(sys.modules) > imported):  # an import draws only once
                raise
            return self._capture(call, symbolic, hidden, traced)
        if symbolic and self._first is None and effects != SideEffects():
            # What it leaves may act on other lengths, and only a second graph would be checked against it.
            return self._capture(call, (), hidden, traced)
        self._check_against_others(call, effects)
        run.add_stores(results.stores, results.gradients, self._changing if call.training else ())
        step = run.tracer.step
        step.outputs = results.outputs
        label_blocks(step)
        step.remove_dead(keep=step.outputs.values())
        return step

    def _run(self, run: FakeRun, call: ModelCall, undo_draws: Callable[[], None]) -> tuple[CallResults, SideEffects]:
        run.begin(call)
        before = run.start if call.training else run.start.renewed()
        randomness, unseeded = instrumentation.random_state(before.generators), list[str]()
        random_before = randomness()
        with instrumentation.entropy_noted(unseeded):
            results = run.call()
        if unseeded or randomness() != random_before:
            undo_draws()  # or a line that sets a seed would change nothing the second time
            raise _Draws(
                f"{unseeded[0] if unseeded else run.first_line(randomness)} draws or seeds random numbers outside "
                "torch's ops",
                "A graph would keep one draw for every batch. Use torch.rand and torch.where instead.",
            )
        last = run.tracer.last_node()
        effects = check_repeats(run, results, before, twice=self._first is None)
        while (node := run.tracer.last_node()) is not last:
            run.tracer.step.graph.erase_node(node)
        return results, effects

    def _check_against_others(self, call: ModelCall, effects: SideEffects) -> None:
        first = self._first or call
        same_mode = (at.sets for other, at in self.writers if other.training == call.training)
        alike = [sets for sets in same_mode if set(sets) == set(effects.sets)]
        is_new_writer = effects.sets and effects.sets not in alike and len(alike) < _WRITERS_ALIKE
        pairs = [(writer, (call, effects)) for writer in self.writers]
        if is_new_writer:
            # The other mode is tried on this batch, so that a refusal comes before training.
            readers = [(ModelCall(call.batch, not call.training), SideEffects()), *self._calls]
            pairs += [((call, effects), reader) for reader in readers]
        for (writer, written), (reader, own) in pairs:
            # The reader's own second call has shown that what it sets alike, or sets each time, does not matter.
            is_new = any(name not in own.resets and own.sets.get(name) != item for name, item in written.sets.items())
            if is_new and (writer.training == reader.training or self._may_be_left[writer.training]):
                start = [first] if writer is not first and self.writers and self.writers[0][0] is first else []
                run = FakeRun(self.objective, [*start, writer, reader], self._device, **self._options)
                with _explained(writer.batch), run.modes():
                    check_sequence(run, start, writer, written, reader)
        self._first = first
        self._calls.append((call, effects))
        self.writers += [(call, effects)] if is_new_writer else []


class CapturedStep(NamedTuple):
    capturer: Capturer  # for the run's further graphs
    graph: StepGraph  # of the first microbatch
    largest: StepGraph | None  # of the largest, where that has other shapes; it shares the first's ops if they serve it


@contextmanager
def _explained(batch: FlatBatch) -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except (Uncapturable, *_VALUE_ERRORS) as error:
        problem, _, advice = (str(error) if isinstance(error, Uncapturable) else ON_VALUE).partition(". ")
        raise NoGraph(f"{user_code.failing_line(error)} {problem}", f"{advice}.") from None
    except Exception as error:
        place, raised = user_code.failing_line(error), f"{type(error).__name__}: {error}".strip()
        raise FailedCall(
            f"{place} cannot run on tensors that have no values",
            message=f"{place} failed while being captured: {raised}\n"
            f"Capture calls the model on tensors that have shapes but no values. The batch has {batch.describe()}.",
        ) from error
