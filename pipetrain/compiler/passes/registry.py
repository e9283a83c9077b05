"""The table of passes, and the loop that runs them."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from pipetrain.compiler.context import PlanContext
from pipetrain.config.typed import SettingError
from pipetrain.ir.graph import StepGraph
from pipetrain.utils.errors import suggest

Rewrite = Callable[[StepGraph, PlanContext], None]

# These can be disabled too, but are options of capture, of `fuse_head`, of packing, of the planner and of the trainer.
_OPTIONS = (
    "block_replay",
    "causal_mask",
    "spread_head",
    "cheap_recompute",
    "early_send",
    "counted_rows",
    "skip_padding",
    "deal_by_work",
)


class GraphPass(NamedTuple):
    name: str
    order: int
    rewrite: Rewrite
    devices: Collection[str] = ("cpu", "cuda")
    required: bool = False


PASSES: list[GraphPass] = []


def register_pass(
    name: str, *, order: int, devices: Collection[str] = ("cpu", "cuda"), required: bool = False
) -> Callable[[Rewrite], Rewrite]:
    """Passes run by rising `order`. `pipeline.disabled_passes` can name any that is not `required`."""

    def register(rewrite: Rewrite) -> Rewrite:
        if name in optional_passes():
            raise ValueError(f"There is already a pass named '{name}'.")
        PASSES.append(GraphPass(name, order, rewrite, devices, required))
        PASSES.sort(key=lambda each: (each.order, each.name))
        return rewrite

    return register


def optional_passes() -> list[str]:
    return [*_OPTIONS, *(each.name for each in PASSES if not each.required)]


def check_disabled(names: Iterable[str]) -> None:
    known = optional_passes()
    for name in names:
        if name not in known:
            problem = f"there is no pass '{name}' among {', '.join(known)}.{suggest(name, known)}"
            raise SettingError("pipeline.disabled_passes", problem)


def run_passes(
    step: StepGraph, context: PlanContext, sharding: Iterable[tuple[int, Rewrite]], last: float = math.inf
) -> None:
    """`sharding` are the rewrites of packing and tensor parallelism, each with its order. `last` is an order too."""
    disabled = context.settings.pipeline.disabled_passes
    check_disabled(disabled)
    passes = [*PASSES, *(GraphPass("sharding", *each) for each in sharding)]
    for each in sorted(passes, key=lambda each: each.order):
        # The hardware's device and not the graph's: without a GPU, a GPU plan is traced for the CPU.
        if each.order <= last and each.name not in disabled and context.hardware.device in each.devices:
            each.rewrite(step, context)
            step.remove_dead()
