"""Finds branches that only raise an error, such as `assert (ids < size).all()`. They can be checked on every batch."""

import dis
import inspect
import itertools
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from pipetrain.utils.bundled import PACKAGE

# The frames between a branch and the op that fetches its condition.
_MACHINERY = tuple(str(Path(torch.__file__).parent / start) for start in ("_", "fx", "overrides", "utils"))
_MACHINERY += tuple(f"{PACKAGE / folder}/" for folder in ("compiler", "ir", "models"))


class CheckingShapeEnv(ShapeEnv):
    """Hands a check on a number that came from `.item()` to `require`, in place of failing to decide it."""

    def __init__(self, require: Callable[[Any, bool, str], bool]) -> None:
        super().__init__()
        self._require = require

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if sym_node.is_bool() and (check := required_outcome()):
                return self._require(torch.SymBool(sym_node), *check)
            raise


def required_outcome() -> tuple[bool, str] | None:
    """For the branch now being decided: the one outcome that does not raise, and a message for the other."""
    stack = traceback.walk_stack(inspect.currentframe())
    frame, line = next(at for at in stack if not at[0].f_code.co_filename.startswith(_MACHINERY))
    code = [step for step in dis.get_instructions(frame.f_code) if step.opname != "EXTENDED_ARG"]
    at = max(index for index, step in enumerate(code) if step.offset <= frame.f_lasti)
    at += code[at].opname == "TO_BOOL"
    jump = code[at]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None
    jump_raises = _raises([step for step in code if step.offset >= jump.argval])
    if jump_raises == _raises(code[at + 1 :]):
        return None
    return jump.opname.endswith("IF_TRUE") != jump_raises, f"The check at {frame.f_code.co_filename}:{line} failed."


def _raises(code: Sequence[dis.Instruction]) -> bool:
    def goes_on(step: dis.Instruction) -> bool:
        return step.opcode not in dis.hasjrel and not step.opname.startswith(("RAISE", "RETURN", "YIELD"))

    return next(itertools.dropwhile(goes_on, code)).opname == "RAISE_VARARGS"
