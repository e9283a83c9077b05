"""Rewrites of the step graph, one to a file. Each leaves the result unchanged, to within rounding."""

from collections.abc import Callable

from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError, suggest
from pipetrain.planner.graph import StepGraph
from pipetrain.planner.passes.accumulate import fuse_accumulation, place_accumulation
from pipetrain.planner.passes.attention import attention_by_matmuls
from pipetrain.planner.passes.convolutions import split_convolutions
from pipetrain.planner.passes.cpu_matmuls import block_wide_matmuls, onednn_matmuls, widen_matmuls
from pipetrain.planner.passes.pointwise import merge_pointwise
from pipetrain.planner.passes.simplify import simplify
from pipetrain.planner.passes.strides import guard_layouts, pin_strides

# In order, each with the name by which `pipeline.disabled_passes` turns it off. Those without one always run.
_PASSES: tuple[tuple[str | None, Callable[[StepGraph], None]], ...] = (
    (None, split_convolutions),
    (None, place_accumulation),
    ("attention", attention_by_matmuls),
    ("widen_matmuls", widen_matmuls),
    ("pointwise", merge_pointwise),
    ("onednn", onednn_matmuls),
    ("wide_matmuls", block_wide_matmuls),
    ("fuse_accumulation", fuse_accumulation),
    (None, simplify),
    (None, guard_layouts),
)
OPTIONAL = ("causal_mask", *(name for name, _ in _PASSES if name))  # the first runs during capture


def run(step: StepGraph, config: Config, divide: Callable[[StepGraph], None]) -> None:
    """`divide` makes the graph local to a tp rank. It needs plain ATen ops, so it comes before the faster kernels."""
    disabled = config.pipeline.disabled_passes
    for unknown in set(disabled).difference(OPTIONAL):
        raise RefusedError(f"pipeline.disabled_passes: there is no pass '{unknown}'.{suggest(unknown, OPTIONAL)}")
    for name, rewrite in ((None, pin_strides), (None, simplify), (None, divide), *_PASSES):
        if name not in disabled:
            rewrite(step)
            step.remove_dead()
