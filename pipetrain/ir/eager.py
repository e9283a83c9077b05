"""What the planner tells eager stages, beside where the weights are."""

from collections.abc import Mapping
from dataclasses import dataclass

ModuleCall = tuple[str, int]  # a module's name, and which of its calls within one call of the model, from 1


@dataclass(frozen=True)
class EagerSpec:
    starts: Mapping[ModuleCall, int]  # the stage that begins there. A stage also ends where it needs a later weight
    runs_ahead: tuple[bool, ...]  # for each stage, whether it goes through the rest of each call, on placeholders
    most_ops: int  # that it runs ahead
    recomputed: frozenset[str] = frozenset()  # the modules whose ops run again during backward
