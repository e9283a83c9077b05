"""Rewrites of the step graph, one to a file. Each leaves the result unchanged, to within rounding."""

from collections.abc import Callable
from functools import partial

from pipetrain.compiler.passes.convolutions import split_convolutions
from pipetrain.compiler.passes.cpu.attention import attention_by_matmuls
from pipetrain.compiler.passes.cpu.matmuls import onednn_matmuls, widen_matmuls
from pipetrain.compiler.passes.fuse_head import fuse_head
from pipetrain.compiler.passes.gradient_accumulation import fuse_accumulation, place_accumulation
from pipetrain.compiler.passes.simplify import simplify
from pipetrain.compiler.passes.strides import guard_layouts, restore_strides
from pipetrain.config.schema import Config
from pipetrain.distributed.devices import resolve_device
from pipetrain.ir.graph import StepGraph
from pipetrain.utils.errors import RefusedError, suggest

Rewrite = Callable[[StepGraph], None]

# The names that `pipeline.disabled_passes` takes.
OPTIONAL = (
    *("causal_mask", "fuse_head", "spread_head", "attention", "widen_matmuls", "onednn"),
    *("fuse_accumulation", "early_send"),
)
_FOR_CPUS = ("attention", "widen_matmuls", "onednn")


def run(step: StepGraph, config: Config, ranks: int, divide: Rewrite) -> None:
    """`divide` makes the graph local to a tp rank. It needs plain ATen ops, so it comes before the faster kernels."""
    disabled = config.pipeline.disabled_passes
    for unknown in set(disabled).difference(OPTIONAL):
        raise RefusedError(f"pipeline.disabled_passes: there is no pass '{unknown}'.{suggest(unknown, OPTIONAL)}")
    device = resolve_device(config)  # not the graph's: without a GPU, a GPU plan is traced for the CPU
    skipped = {*disabled, *(() if device == "cpu" else _FOR_CPUS)}
    passes: list[tuple[str | None, Rewrite]] = [  # `causal_mask` has run during capture
        (None, restore_strides),
        (None, simplify),
        (None, divide),
        (None, split_convolutions),
        (None, place_accumulation),
        ("fuse_head", partial(fuse_head, ranks=1 if "spread_head" in disabled else ranks, device=device)),
        ("attention", partial(attention_by_matmuls, compiled=config.compile.enabled)),
        ("widen_matmuls", widen_matmuls),
        ("onednn", onednn_matmuls),
        ("fuse_accumulation", partial(fuse_accumulation, device=device)),
        (None, simplify),
        (None, guard_layouts),
    ]
    for name, rewrite in passes:
        if name not in skipped:
            rewrite(step)
            step.remove_dead()
