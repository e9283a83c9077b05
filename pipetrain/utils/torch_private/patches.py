"""Replaces parts of torch for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import vmap
from torch._higher_order_ops.cond import CondOp
from torch.utils import checkpoint
from torch.utils.checkpoint import CheckpointFunction, _checkpoint_without_reentrant_generator


@contextmanager
def whole_calls_sent_to(handle: Callable[[str, Callable[..., Any], Any, Any], Any]) -> Iterator[None]:
    """`handle(name, function, args, kwargs)` makes the calls that torch function modes are not told of.

    Those are the calls of a custom autograd function, of TorchScript, of vmap, of `Parameter` and of the old
    `Variable`. A model may have stored its function's bound `apply`, so this replaces what that calls in turn. One such
    block may be inside another.
    """
    base = torch.autograd.function._SingleLevelFunction
    flat_vmap, new_parameter = vmap._flat_vmap, torch.nn.Parameter.__new__
    variables: Any = type(torch.autograd.Variable)
    scripts: dict[Any, Any] = {kind: kind.__call__ for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod)}
    outer_apply, outer_wrap = vars(base).get("apply"), vars(variables).get("__call__")

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        function = outer_apply.__get__(None, kind) if outer_apply else super(base, kind).apply  # type: ignore[misc]
        return handle(kind.__name__, function, args, kwargs)

    def call(script: Any, *args: Any, **kwargs: Any) -> Any:
        return handle(script.name, partial(scripts[type(script)], script), args, kwargs)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        return handle("vmap", flat_vmap, args, kwargs)

    def wrap(kind: Any, *args: Any, **kwargs: Any) -> Any:
        return handle("Variable", partial(outer_wrap or type.__call__, kind), args, kwargs)

    def parameter(kind: Any, *args: Any, **kwargs: Any) -> Any:
        made = handle("Parameter", partial(new_parameter, kind), args, kwargs)
        if not isinstance(made, torch.nn.Parameter):
            made._is_param = True  # so that a module takes a placeholder for one
        return made

    vmap._flat_vmap, variables.__call__ = mapped, wrap
    torch.nn.Parameter.__new__ = staticmethod(parameter)  # type: ignore[method-assign, assignment]
    base.apply = classmethod(apply)  # type: ignore[attr-defined, assignment]
    for kind in scripts:
        kind.__call__ = call
    try:
        yield
    finally:
        vmap._flat_vmap = flat_vmap
        torch.nn.Parameter.__new__ = staticmethod(new_parameter)  # type: ignore[method-assign, assignment]
        del variables.__call__, base.apply  # type: ignore[attr-defined]
        if outer_apply:
            variables.__call__, base.apply = outer_wrap, outer_apply  # type: ignore[attr-defined]
        for kind, original in scripts.items():
            kind.__call__ = original


def cond_as_branch() -> AbstractContextManager[Any]:
    """`torch.cond` becomes a Python branch. Without torch.compile it would not see the weights in its closures."""
    return patch.object(CondOp, "__call__", lambda _, test, one, other, operands: (one if test else other)(*operands))


@contextmanager
def tracing() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, which tells libraries not to take shortcuts on values."""
    with patch.object(torch.compiler, "_is_compiling_flag", True), enable_python_dispatcher():
        yield


@contextmanager
def traced_as(op: Any, function: Any) -> Iterator[None]:
    """Makes a trace on the CPU call `function` in place of a composite op, below autocast and above autograd."""
    op.py_impl(torch._C.DispatchKey.AutogradCPU)(function)
    try:
        yield
    finally:
        del op.py_kernels[torch._C.DispatchKey.AutogradCPU]
        op._dispatch_cache.clear()


def module_calls_sent_to(handle: Callable[[Any, Callable[[], Any], Any], Any]) -> AbstractContextManager[Any]:
    """`handle(module, call, (args, kwargs))` makes each module's call, which includes its hooks."""
    original = torch.nn.Module._call_impl

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handle(module, partial(original, module, *args, **kwargs), (args, kwargs))

    return patch.object(torch.nn.Module, "_call_impl", call)


def checkpoint_replaced(
    reentrant: Callable[..., Any], around: Callable[[Callable[[], Any]], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """Makes `checkpoint(function, *args)` call `reentrant(function, *args)`, or else run inside `around(call)`."""
    settings = _checkpoint_without_reentrant_generator.__code__.co_argcount

    def steps(*args: Any, **kwargs: Any) -> Iterator[None]:
        with around(partial(args[0], *args[settings:], **kwargs)):
            yield

    return _checkpoint_parts(lambda function, _, *args: reentrant(function, *args), steps)


def checkpoint_wrapped(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> AbstractContextManager[None]:
    """Makes `checkpoint(function, ...)` recompute with `wrap(function)`, as backward runs outside all `with` blocks."""
    if checkpoint.CheckpointFunction is not CheckpointFunction:  # it is replaced or wrapped already
        return nullcontext()

    def wrapping(part: Callable[..., Any]) -> Callable[..., Any]:
        return lambda function, *args, **kwargs: part(wrap(function), *args, **kwargs)

    return _checkpoint_parts(wrapping(CheckpointFunction.apply), wrapping(_checkpoint_without_reentrant_generator))


def _checkpoint_parts(reentrant: Callable[..., Any], steps: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Models hold `checkpoint` itself under names of their own, so this replaces the two globals that it uses."""
    function = SimpleNamespace(apply=reentrant)
    return patch.multiple(checkpoint, CheckpointFunction=function, _checkpoint_without_reentrant_generator=steps)
