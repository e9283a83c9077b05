"""Runs the unedited model and its backward pass on fake tensors, and returns all that happened as one graph."""

import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pipetrain.compiler.capture import user_code
from pipetrain.compiler.capture.batch import FlatBatch, Path
from pipetrain.compiler.capture.blocks import label_blocks
from pipetrain.compiler.capture.fake_run import ON_VALUE, CallResults, FakeRun, ModelCall
from pipetrain.compiler.capture.side_effects import instrumentation
from pipetrain.compiler.capture.side_effects.between_calls import SideEffects, check_repeats, check_sequence
from pipetrain.compiler.capture.tracer import Uncapturable
from pipetrain.ir.graph import StepGraph
from pipetrain.models.objective import Objective
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError

_VALUE_ERRORS = (GuardOnDataDependentSymNode, torch_private.DataDependentOutputException)
_KEPT_CALLS = 16
_WRITERS_ALIKE = 2  # of the calls that set the same names to other values; later ones would show nothing new


class _Draws(RefusedError):
    """A generator outside torch's ops moved during the call."""


def capture(
    objective: Objective, batch: FlatBatch, device: torch.device, **settings: Any
) -> tuple[StepGraph, dict[str, Node]]:
    """One graph on its own. `settings` are those of `Capturer.capture`."""
    return Capturer(objective, device).capture(batch, **settings)


class Capturer:
    """Captures each graph from the model as it was built, and makes sure that no call depends on another."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        self._objective, self._device = objective, device
        self._copy_arrays = False
        self._first: ModelCall | None = None
        self._calls: deque[tuple[ModelCall, SideEffects]] = deque(maxlen=_KEPT_CALLS)
        self._writers: list[tuple[ModelCall, SideEffects]] = []

    def capture(
        self,
        batch: FlatBatch,
        *,
        training: bool,
        symbolic: Collection[tuple[int, int]] = (),
        hidden: Collection[Path] = (),
        changing: Collection[str] = (),
    ) -> tuple[StepGraph, dict[str, Node]]:
        """The graph, with the ops that store gradients and buffers, and the node of each of the objective's outputs.

        `symbolic` names the (tensor, dimension) sizes that may change, and `hidden` the entries to hide from the
        model. `changing` names the buffers that other microbatches of the step may change.
        """
        call, imported = ModelCall(batch, training), len(sys.modules)
        run = FakeRun(self._objective, [batch], self._device, symbolic, hidden, copy_arrays=self._copy_arrays)
        try:
            with _explained(batch), run.modes():
                results, effects = self._run(run, call)
        except RefusedError as error:
            if run.start.large_arrays and "read-only" in str(error.__cause__):
                self._copy_arrays = True  # it writes to one, which may be harmless
            elif not (isinstance(error, _Draws) and len(sys.modules) > imported):  # an import draws only once
                raise
            return self.capture(batch, training=training, symbolic=symbolic, hidden=hidden, changing=changing)
        self._check_against_others(call, effects)
        run.add_stores(results.stores, results.gradients, changing)
        label_blocks(run.tracer.step, self._objective.module)
        return run.tracer.step, results.outputs

    def _run(self, run: FakeRun, call: ModelCall) -> tuple[CallResults, SideEffects]:
        run.begin(call)
        before = run.start if call.training else run.start.renewed()
        randomness, unseeded = instrumentation.random_state(before.generators), list[str]()
        random_before = randomness()
        with instrumentation.entropy_noted(unseeded):
            results = run.call()
        if unseeded or randomness() != random_before:
            raise _Draws(
                f"{unseeded[0] if unseeded else run.first_line(randomness)} draws or seeds random numbers outside "
                "torch's ops. A graph would keep one draw for every batch. Use torch.rand and torch.where instead."
            )
        graph = run.tracer.step.graph
        last = next(iter(reversed(graph.nodes)))
        effects = check_repeats(run, results, before, twice=self._first is None)
        while (node := next(iter(reversed(graph.nodes)))) is not last:
            graph.erase_node(node)
        return results, effects

    def _check_against_others(self, call: ModelCall, effects: SideEffects) -> None:
        first = self._first or call
        alike = [
            at.sets for other, at in self._writers if (other.training, set(at.sets)) == (call.training, {*effects.sets})
        ]
        is_new_writer = effects.sets and effects.sets not in alike and len(alike) < _WRITERS_ALIKE
        pairs = [(writer, (call, effects)) for writer in self._writers]
        if is_new_writer:
            # The other mode is tried on this batch, so that a refusal comes before training.
            readers = [(ModelCall(call.batch, not call.training), SideEffects()), *self._calls]
            pairs += [((call, effects), reader) for reader in readers]
        for (writer, written), (reader, own) in pairs:
            # The reader's own second call has shown that what it sets alike, or sets each time, does not matter.
            is_new = any(name not in own.resets and own.sets.get(name) != item for name, item in written.sets.items())
            if is_new and self._may_follow(writer, reader):
                start = [first] if writer is not first and self._writers and self._writers[0][0] is first else []
                batches = [at.batch for at in (*start, writer, reader)]
                run = FakeRun(self._objective, batches, self._device, copy_arrays=self._copy_arrays)
                with _explained(writer.batch), run.modes():
                    check_sequence(run, start, writer, written, reader)
        self._first = first
        self._calls.append((call, effects))
        self._writers += [(call, effects)] if is_new_writer else []

    def _may_follow(self, earlier: ModelCall, later: ModelCall) -> bool:
        config = self._objective.config
        if earlier.training == later.training:
            return True
        if later.training:
            return bool(config.train.eval_every)
        return config.data.eval is not None if config.data.kind == "custom" else config.data.eval_fraction > 0


@contextmanager
def _explained(batch: FlatBatch) -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except Uncapturable as error:
        raise RefusedError(f"{user_code.failing_line(error)} {error}.") from None
    except _VALUE_ERRORS as error:
        raise RefusedError(f"{user_code.failing_line(error)} {ON_VALUE}.") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip()
        raise RefusedError(
            f"{user_code.failing_line(error)} failed while being captured: {cause}\n"
            f"Capture calls the model on tensors that have shapes but no values. The batch has {batch.describe()}."
        ) from error
