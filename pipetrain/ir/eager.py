"""What the planner tells eager stages, beside where the weights are."""

from collections.abc import Mapping
from dataclasses import dataclass, field

ModuleCall = tuple[str, int]  # a module's name, and which of its calls within one call of the model, from 1


@dataclass(frozen=True)
class StateSpec:
    """What the probe has found out about the model's state."""

    harmless: frozenset[str] = frozenset()  # the labels of the values that it has seen change, and judged for replicas
    remade: frozenset[str] = frozenset()  # the values that no checkpoint can hold, and that a call makes again
    set_up: frozenset[str] = frozenset()  # the flags that only the first call sets
    backward_reads: frozenset[str] = frozenset()  # the labels of the changing values that Python may read in backward
    # The norms' buffers. One that is a cumulative average comes with the buffer that counts its terms.
    statistics: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class EagerSpec:
    starts: Mapping[ModuleCall, int]  # the stage that begins there. A stage also ends where it needs a later weight
    runs_ahead: tuple[bool, ...]  # for each stage, whether it goes through the rest of each call, on placeholders
    most_ops: int  # that it runs ahead
    recomputed: frozenset[str] = frozenset()  # the modules whose ops run again during backward
    state: StateSpec = field(default_factory=StateSpec)
    cpu_passes: frozenset[str] = frozenset()  # whose kernels the stages use
