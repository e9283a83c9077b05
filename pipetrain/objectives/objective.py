"""How the objective function is called on a microbatch: with which models, in which precision, and what it gives."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain.config.schema import AmpConfig
from pipetrain.models.cumulative_norms import averaged_by_ops
from pipetrain.models.precision import Precision
from pipetrain.objectives.model_loss import RETURNED, TARGET, described, is_scalar
from pipetrain.objectives.process_group import without_process_group
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.torch_private import checkpoint_wrapped

# Where each function takes its dropout rate by position. By keyword it is `dropout_p`.
_DROPOUT_RATES = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), 5),
}


class Objective:
    """`loss` is the part of `function` that is the user's code. `module` has the tensors of all the models."""

    def __init__(
        self,
        function: Callable[..., Any],
        loss: Callable[..., Any] | None,
        model: nn.Module,
        frozen: Mapping[str, nn.Module],
        amp: AmpConfig,
        device: torch.device,
        dropout: bool = True,
    ) -> None:
        self._function, self.loss, self._model, self._frozen = function, loss, model, frozen
        self.module = _Models(model, frozen) if frozen else model
        self._dropout = dropout and getattr(function, "dropout", True)
        self.precision, self._device = Precision(self.module, amp, device), device.type

    @property
    def notes(self) -> list[str]:
        """For the user, on what the calls so far have shown."""
        return [] if self._function is self.loss else sorted(getattr(self._function, "notes", ()))

    def add_notes(self, notes: list[str]) -> None:
        """Those of calls that another process has made."""
        if notes:
            vars(self._function)["notes"].update(notes)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """`loss`, and `output.NAME` for each scalar to record, as tensors of no dimensions, and any for metrics."""
        norms = averaged_by_ops(self.module) if torch.compiler.is_compiling() else nullcontext()
        with self._settings(), norms, without_process_group():
            given = self._function(self._model, batch, **self._frozen)
        results = dict(given) if isinstance(given, Mapping) else {"loss": given}
        if not is_scalar(loss := results.pop("loss", None)):
            raise RefusedError(
                f"The objective returned {described(loss)}. Return a scalar loss, or a dict that has one as 'loss'."
            )
        tensors = {name: results.pop(name) for name in list(results) if str(name).startswith((RETURNED, TARGET))}
        for name in (name for name, scalar in results.items() if not is_scalar(scalar)):
            raise RefusedError(f"The objective's '{name}' is not a scalar tensor, so it cannot be recorded.")
        scalars = {f"output.{name}": at.detach().reshape(()) for name, at in results.items()}
        return {"loss": loss.reshape(())} | scalars | tensors

    @contextmanager
    def _settings(self) -> Iterator[None]:
        recomputing = nullcontext() if torch.compiler.is_compiling() else checkpoint_wrapped(self._with_settings)
        with nullcontext() if self._dropout else _NoDropout(), self.precision.applied(), recomputing:
            yield

    def _with_settings(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For what an eager model recomputes during backward, where torch restores only autocast."""

        def call(*args: Any, **kwargs: Any) -> Any:
            dtype, enabled = torch.get_autocast_dtype(self._device), torch.is_autocast_enabled(self._device)
            with self._settings(), torch.autocast(self._device, dtype, enabled):
                return function(*args, **kwargs)

        return call

    def eval(self) -> None:
        self._model.eval()
        if isinstance(self.loss, nn.Module):
            self.loss.eval()


class _Models(nn.Module):
    """Lists the model's modules and tensors under their own names, and then each frozen model's under its name."""

    def __init__(self, model: nn.Module, frozen: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._parts = {"": model, **frozen}

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        memo = set() if memo is None else memo
        for name, part in self._parts.items():
            yield from part.named_modules(memo, ".".join(filter(None, (prefix, name))), remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        first, _, rest = target.partition(".")
        return self._parts[first].get_submodule(rest) if first in self._parts else self._parts[""].get_submodule(target)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "dropout" in getattr(function, "__name__", "") and function is not torch.native_dropout:
            return args[0] if args else kwargs["input"]
        if (index := _DROPOUT_RATES.get(function)) is not None:
            index += index == 5 and len(args) > 3 and not isinstance(args[3], int)  # packed, with its batch sizes first
            if "dropout_p" in kwargs:
                kwargs["dropout_p"] = 0.0
            elif index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
        return function(*args, **kwargs)
