"""Switches a model between training and evaluation, as a plain loop's `train()` and `eval()` do."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn

from pipetrain.eager.ops import Function, OpMode, name_of, reads_values, tensors_in
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.models.train_mode import start_training
from pipetrain.objectives.objective import Objective
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.user_code import current_place


class Modes:
    """Make it while the model is as it was `built`."""

    def __init__(self, objective: Objective, built: PythonState) -> None:
        self._objective = objective
        model = next(objective.module.named_modules())[1]  # without the frozen models, which stay in eval mode
        self._roots = [root for root in (model, objective.loss) if isinstance(root, nn.Module)]
        members = [member for root in self._roots for member in root.modules()]
        self._is_overridden = any(
            (type(member).train, type(member).eval) != (nn.Module.train, nn.Module.eval) for member in members
        )
        self._kept: list[nn.Module] = []
        if in_eval := [member for member in members if not member.training]:
            # What the model's own `train` leaves in eval mode is for it to decide each time.
            self.set(training=True)
            self._kept = [member for member in in_eval if member.training]
            built.restore()

    def set(self, *, training: bool) -> None:
        with _WithoutWeights() if self._is_overridden else nullcontext():
            if not training:
                self._objective.eval()
            for root in self._roots if training else ():
                start_training(root, self._kept)


class _WithoutWeights(OpMode):
    def op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if reads_values(name_of(function)) and any(isinstance(at, nn.Parameter) for at in tensors_in((args, kwargs))):
            raise RefusedError(
                f"{current_place()} uses a weight's values while the model changes its mode, and a stage holds only "
                "its own weights. Do that in forward, or switch it off, as with merge_weights=False."
            )
        return function(*args, **kwargs)
