"""`data.packing`: drops the padding from a step that was captured with it.

The model is called as always, so its positions, masks and shifted labels are its own. The pass then merges the rows
and the positions of each activation into one dimension, which has only the tokens that `attention_mask` marks.
"""

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.parallel.packing.propagation import Propagation
from pipetrain.compiler.parallel.packing.rewriter import Rewriter
from pipetrain.compiler.parallel.packing.tokens import Tokens, find_batch
from pipetrain.ir.graph import StepGraph

ORDER = 250  # the graph is simplified, and tensor parallelism has not divided it


def pack_rows(step: StepGraph, context: PlanContext) -> None:
    if not (batch := find_batch(step)):
        return
    tokens = Tokens(step, *batch)
    propagation = Propagation(step, tokens, context.hardware.device)
    Rewriter(step, tokens, propagation).rewrite()
    tokens.finish()
    step.notes += propagation.notes()
