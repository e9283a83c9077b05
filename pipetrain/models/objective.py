"""How a model is called on a microbatch: precision, the loss, and the other figures to record."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipetrain import targets
from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError, suggest

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# The functions through which Python reaches an op of another name.
_REACHED_BY = {"mm": {"linear", "matmul"}, "addmm": {"linear"}, "bmm": {"matmul"}, "convolution": {"conv1d", "conv2d"}}

# Where each function takes its dropout rate by position. By keyword it is `dropout_p`.
_DROPOUT_RATES = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), 5),
}


class Objective:
    def __init__(self, module: nn.Module, config: Config, device: torch.device, *, dropout: bool = True) -> None:
        self.module = module
        self.config, self._device, self._dropout = config, device.type, dropout
        self.loss = _build_loss(config, device)
        self._fp32_modules, self._fp32_ops = _match_keep_fp32(module, config.amp.keep_fp32)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """`loss`, and `output.NAME` for each of `log.outputs`, as tensors of no dimensions."""
        inputs, weight_key = dict(batch), self.config.train.loss_weight
        if weight_key not in ("auto", "samples") and not _accepts(self.module, weight_key):
            inputs.pop(weight_key, None)
        with self._precision():
            if self.loss is None:
                output = self.module(**inputs)
                loss = output if isinstance(output, torch.Tensor) else _field(output, "loss")
            else:
                target_key = self.config.loss.target_key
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
        figures = {"loss": loss.reshape(())}
        for name in self.config.log.outputs:
            if not _is_scalar(figure := _field(output, name)):
                known = output if isinstance(output, Mapping) else getattr(output, "__dict__", ())
                raise RefusedError(f"log.outputs: the model returns no scalar tensor '{name}'.{suggest(name, known)}")
            figures[f"output.{name}"] = figure.detach().reshape(())
        return figures

    def eval(self) -> None:
        self.module.eval()
        if isinstance(self.loss, nn.Module):
            self.loss.eval()

    @contextmanager
    def _precision(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._dropout:
                stack.enter_context(_NoDropout())
            if half := HALF_TYPES.get(self.config.amp.kind):
                stack.enter_context(torch.autocast(self._device, half, cache_enabled=False))
                if self._fp32_ops:
                    stack.enter_context(_Fp32Ops(self._fp32_ops, self._device))
                for member in self._fp32_modules:
                    if "forward" in vars(member):
                        stack.callback(setattr, member, "forward", member.forward)
                    else:
                        stack.callback(delattr, member, "forward")
                    member.forward = _in_fp32(member.forward, self._device)
            yield


def _build_loss(config: Config, device: torch.device) -> Callable[..., Any] | None:
    if config.loss.target is None:
        return None
    loss = targets.build("loss", config.loss.target)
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


def _match_keep_fp32(module: nn.Module, patterns: list[str]) -> tuple[list[nn.Module], set[str]]:
    """Each pattern is a module's name or glob, the end of one, a module's class, or a torch function."""
    modules: dict[nn.Module, None] = {}
    ops = set()
    for pattern in patterns:
        matches = [
            member
            for name, member in module.named_modules(remove_duplicate=False)
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") or type(member).__name__ == pattern
        ]
        modules.update(dict.fromkeys(matches))
        if not matches:
            op = pattern.removeprefix("aten.").removeprefix("torch.").removeprefix("nn.functional.")
            if not any(inspect.isroutine(getattr(space, op, None)) for space in (torch, functional)):
                hint = suggest(pattern, [name for name, _ in module.named_modules()] + dir(functional))
                raise RefusedError(f"amp.keep_fp32: '{pattern}' is neither a module nor an op.{hint}")
            ops |= {op, *_REACHED_BY.get(op, ())}
    return list(modules), ops


def _in_fp32(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    def widen(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(widen, item))
        return item.float() if isinstance(item, torch.Tensor) and item.dtype in HALF_TYPES.values() else item

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return function(*widen(args), **{name: widen(item) for name, item in kwargs.items()})

    return call


class _Fp32Ops(TorchFunctionMode):
    def __init__(self, names: set[str], device: str) -> None:
        super().__init__()
        self._names, self._device = names, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "").replace("__", "") in self._names:
            function = _in_fp32(function, self._device)
        return function(*args, **(kwargs or {}))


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
