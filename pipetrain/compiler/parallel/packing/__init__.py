"""Leaves work out of a step that was captured with it: padding, and rows whose labels do not count.

The model is called as always, so its positions, masks and shifted labels are its own. A pass then merges the rows
and the positions of each activation into one dimension, which has only the tokens that are needed.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.parallel.packing.counted import heads, keep_counted_rows
from pipetrain.compiler.parallel.packing.propagation import Propagation
from pipetrain.compiler.parallel.packing.rewriter import Rewriter
from pipetrain.compiler.parallel.packing.tokens import MASK, Tokens, cause_of, find_batch
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.fetch import FETCH
from pipetrain.ir.graph import StepGraph, batch_values
from pipetrain.ir.nodes import argument, op_name, value
from pipetrain.utils.errors import RefusedError

ORDER = 250  # the graph is simplified, and tensor parallelism has not divided it
COUNTED_ROWS, SKIP_PADDING = "counted_rows", "skip_padding"
NARROWEST = 128  # in a narrower model, picking the tokens costs about what it saves
_LEAST_SHARE = 1 / 16  # of a batch's tokens
_NOTES = {
    COUNTED_ROWS: ("The head runs only on the positions whose labels count.", "The head runs on every position"),
    SKIP_PADDING: (
        "The padding is left out, in each microbatch where it cannot reach the loss.",
        "The padding is computed",
    ),
}


class Chances(NamedTuple):
    """Which passes could pay for a model. It only guesses at the gain, as each pass proves that it is right."""

    passes: frozenset[str]
    ignored: frozenset[int]  # the labels that its cross-entropies ignore

    @classmethod
    def of(cls, graph: StepGraph, context: PlanContext) -> "Chances":
        entropies, settings = heads(graph), context.settings
        is_wide = any(op_name(node) == "embedding" and value(node).shape[-1] >= NARROWEST for node in graph.ops())
        possible = {COUNTED_ROWS: bool(entropies), SKIP_PADDING: is_wide and not settings.packing}
        # A CUDA graph serves only one number of tokens.
        is_off = settings.predicts or (settings.cuda_graph.enabled and context.hardware.device == "cuda")
        passes = {name for name in possible if possible[name] and not is_off} - {*settings.pipeline.disabled_passes}
        return cls(frozenset(passes), frozenset(argument(node, "ignore_index") for node in entropies))

    def in_batch(self, batch: FlatBatch) -> frozenset[str]:
        return self.passes.intersection(self._suggested(batch)) if self.passes else frozenset()

    def _suggested(self, batch: FlatBatch) -> Iterator[str]:
        for path, tensor in batch.tensors.items():
            least = max(1, _LEAST_SHARE * tensor.numel())
            if path == MASK and (tensor == 0).sum() >= least:
                yield from (SKIP_PADDING, COUNTED_ROWS)
            elif not tensor.is_floating_point() and any((tensor == label).sum() >= least for label in self.ignored):
                yield COUNTED_ROWS


class RuledOut(Exception):
    """The pass refuses the graph or does not understand it, and has spoilt it. It can be trained without that pass."""

    def __init__(self, name: str, error: Exception) -> None:
        self.name = name
        self.cause = cause_of(error) if isinstance(error, RefusedError) else f"{name} failed ({error!r})"


def leave_out(step: StepGraph, context: PlanContext, ruled_out: Mapping[str, str]) -> None:
    """`ruled_out` has the cause for each pass that an earlier try has ruled out.

    The run's first graph also shows whether its batch allows packing. For later ones each batch is asked.
    """
    is_first = context.leaves_out is None
    wanted = Chances.of(step, context).in_batch(step.batch) if context.leaves_out is None else context.leaves_out

    def attempt(name: str, rewrite: Callable[[StepGraph], bool]) -> None:
        success, failure = _NOTES[name]
        try:
            if name in ruled_out:
                step.notes.append(f"{failure}, because {ruled_out[name]}.")
            elif rewrite(step):
                step.left_out |= {name}
                step.notes.append(success)
        except Exception as error:
            raise RuledOut(name, error) from error

    if COUNTED_ROWS in wanted:
        attempt(COUNTED_ROWS, keep_counted_rows)
    if context.settings.packing:
        _pack_rows(step, context, checks=True)
    elif SKIP_PADDING in wanted and not any(step.find(FETCH)):
        attempt(SKIP_PADDING, partial(_pack_rows, context=context, checks=is_first))


def check_padding(step: StepGraph, context: PlanContext) -> None:
    """Refuses the graph and its batch as `data.packing` would, but packs nothing."""
    _pack_rows(step, context, checks=True, rewrites=False)


def _pack_rows(step: StepGraph, context: PlanContext, *, checks: bool, rewrites: bool = True) -> bool:
    if not (batch := find_batch(step)):
        return False
    tokens = Tokens(step, *batch, is_asked=context.settings.packing)
    plan = Propagation(step, tokens, context.hardware.device)
    if rewrites:
        Rewriter(step, plan.strategies, plan.zeroed_tensors(), lambda _: tokens.selection, plan.attention).rewrite()
        step.notes += plan.notes()
    tokens.finish()
    if checks and step.pack:  # so that planning alone shows a refusal
        step.pack(batch_values(step.batch, step.sizes))
    return True
