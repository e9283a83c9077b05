"""How a model is called on a microbatch: precision, the loss, and the outputs to record."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain.config import instantiate
from pipetrain.config.schema import AmpConfig, LossConfig
from pipetrain.models.cumulative_norms import averaged_by_ops
from pipetrain.models.precision import Precision
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.torch_private import checkpoint_wrapped

# Where each function takes its dropout rate by position. By keyword it is `dropout_p`.
_DROPOUT_RATES = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), 5),
}


class Objective:
    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        loss: LossConfig,
        amp: AmpConfig,
        weight_key: str,
        outputs: Sequence[str] = (),
        dropout: bool = True,
    ) -> None:
        self.module, self._weight_key, self._outputs, self._dropout = module, weight_key, outputs, dropout
        self.loss, self._target_key = _build_loss(loss, device), loss.target_key
        self.precision, self._device = Precision(module, amp, device), device.type

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """`loss`, and `output.NAME` for each of `log.outputs`, as tensors of no dimensions."""
        inputs, weight_key = dict(batch), self._weight_key
        if weight_key not in ("auto", "samples") and not _accepts(self.module, weight_key):
            inputs.pop(weight_key, None)
        norms = averaged_by_ops(self.module) if torch.compiler.is_compiling() else nullcontext()
        with self._settings(), norms:
            if self.loss is None:
                output = self.module(**inputs)
                loss = output if isinstance(output, torch.Tensor) else _field(output, "loss")
            else:
                target_key = self._target_key
                if target_key not in inputs:
                    raise RefusedError(f"loss.target_key: the batch has no '{target_key}'.{suggest(target_key, batch)}")
                target = inputs.pop(target_key)
                output = self.module(*inputs.values()) if len(inputs) == 1 else self.module(**inputs)
                loss = self.loss(output, target)
        if not _is_scalar(loss):
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else "no loss"
            raise RefusedError(
                f"The {'model' if self.loss is None else 'loss function'} returned {found}, given a batch of "
                f"{', '.join(batch)}. Return a scalar loss, or set loss._target_ for a model that returns predictions."
            )
        results = {"loss": loss.reshape(())}
        for name in self._outputs:
            if not _is_scalar(scalar := _field(output, name)):
                known = output if isinstance(output, Mapping) else getattr(output, "__dict__", ())
                raise RefusedError(f"log.outputs: the model returns no scalar tensor '{name}'.{suggest(name, known)}")
            results[f"output.{name}"] = scalar.detach().reshape(())
        return results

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
        self.module.eval()
        if isinstance(self.loss, nn.Module):
            self.loss.eval()


def _build_loss(config: LossConfig, device: torch.device) -> Callable[..., Any] | None:
    if config.target is None:
        return None
    loss = instantiate.build("loss", config.target)
    if not callable(loss):
        raise RefusedError(f"loss._target_ built a {type(loss).__name__}, not a callable loss(output, target).")
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise RefusedError("loss._target_ has parameters, which would not be trained. Make it part of the model.")
        loss.to(device)
    return loss


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_scalar(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.numel() == 1


def _accepts(module: nn.Module, name: str) -> bool:
    declared = inspect.signature(module.forward).parameters
    return name in declared or any(item.kind is item.VAR_KEYWORD for item in declared.values())


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "dropout" in getattr(function, "__name__", "") and function is not torch.native_dropout:
            return args[0] if args else kwargs["input"]
        if (index := _DROPOUT_RATES.get(function)) is not None:
            if "dropout_p" in kwargs:
                kwargs["dropout_p"] = 0.0
            elif index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
        return function(*args, **kwargs)
