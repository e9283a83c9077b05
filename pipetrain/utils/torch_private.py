"""Every private torch name that pipetrain uses, so that a new torch release is checked in one place."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import _EnableTorchFunction
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._functorch import vmap
from torch._higher_order_ops.cond import CondOp
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.nn.init import _no_grad_trunc_normal_
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.checkpoint import CheckpointFunction, _checkpoint_without_reentrant_generator

disable_current_modes = _disable_current_modes
EnableTorchFunction = _EnableTorchFunction
has_storage = torch._C._has_storage
NormBase = torch.nn.modules.batchnorm._NormBase  # of the batch and instance norms
no_torch_function = torch._C._disabled_torch_function_impl
storage_id = torch._C._storage_id  # type: ignore[attr-defined]
swap_contents = torch._C._swap_tensor_impl  # of two tensors, whose Python objects stay
wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
next_autograd_sequence = torch.autograd._get_sequence_nr
trunc_normal_kernel = _no_grad_trunc_normal_
without_fakeness = in_kernel_invocation_manager  # within it, fake tensors act as the meta tensors that they wrap


def count_gpus_without_cuda() -> None:
    """Keeps this process able to fork, whichever library asks it about GPUs.

    Where NVML cannot count them, as with MIG, torch asks CUDA and so initialises it. A child process now does that.
    """

    def count(by_library: Callable[[], int]) -> int:
        found = by_library()
        return found if found >= 0 else _count_in_child(os.environ.get("CUDA_VISIBLE_DEVICES"))

    for name in ("_device_count_nvml", "_device_count_amdsmi"):
        setattr(torch.cuda, name, partial(count, getattr(torch.cuda, name)))


@cache
def _count_in_child(_visible: str | None) -> int:
    if not (child := os.fork()):
        found = 0
        try:
            found = torch._C._cuda_getDeviceCount()
        finally:
            os._exit(found)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def skip_elastic_name_lookups() -> None:
    """Elastic asks DNS for this machine's name for each event that it then discards, and DNS may take seconds."""
    from torch.distributed.elastic.agent.server import api

    api._get_fq_hostname = str


def schema_of(op: Any) -> Any:
    return op._schema


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place, of the tensor or of a view of it."""
    return tensor._version


def version_if_any(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def running_with_backward_hook() -> str | None:
    """The class of a module whose call is under way, and whose backward hook waits for its inputs' gradients."""
    for frame, _ in traceback.walk_stack(None):
        is_call = frame.f_globals is vars(torch.nn.modules.module)
        hook = frame.f_locals.get("bw_hook") if is_call else None
        if hook and hook.user_hooks and hook.input_tensors_index:
            return type(hook.module).__name__
    return None


def has_post_accumulate_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def device_of_output(node: Any, number: int) -> torch.device:
    return node._input_metadata[number].device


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


def autograd_sequence(node: Any) -> int:
    return node._sequence_nr()


def running_autograd_sequence() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else autograd_sequence(node)


@contextmanager
def tracing() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, which tells libraries not to take shortcuts on values."""
    with patch.object(torch.compiler, "_is_compiling_flag", True), enable_python_dispatcher():
        yield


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


def new_size(shape_env: Any, example: int, name: str) -> torch.SymInt:
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = shape_env.create_symbol(example, LocalSource(f"size_{name}"), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example)


def python_source(expression: Any) -> str:
    """A symbolic size or condition as Python, which may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


@contextmanager
def traced_as(op: Any, function: Any) -> Iterator[None]:
    """Makes a trace on the CPU call `function` in place of a composite op, below autocast and above autograd."""
    op.py_impl(torch._C.DispatchKey.AutogradCPU)(function)
    try:
        yield
    finally:
        del op.py_kernels[torch._C.DispatchKey.AutogradCPU]
        op._dispatch_cache.clear()


def fast_call(op: Any) -> Any:
    """An ATen op without its Python wrapper."""
    return getattr(op, "_op", op)


def missing_compiler(device: torch.device) -> str | None:
    """What Inductor needs for this device and cannot find."""
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Triton"
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return "C++ compiler (install g++, or set CXX)"
    return None


def inductor_compile(graph: torch.fx.GraphModule, inputs: list[Any], mode: Any, settings: dict[str, Any]) -> Any:
    """Compiles through Inductor's caches on disk. `inputs` are fake, and what it assumes of them goes into `mode`."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx

    with tracing(TracingContext(mode)):
        return compile_fx(graph, inputs, config_patches=settings)


def dtensor_strategies(op: Any, args: Any, kwargs: Any) -> Iterator[list[int | str | None]]:
    """DTensor's ways to run an op along one mesh axis: for each result and then each tensor input, the sharded
    dimension, "sum" or None. Ways with other placements are left out. Older releases have rules for fewer ops.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate
    from torch.distributed.tensor._dtensor_spec import TensorMeta

    def entry(placement: Any) -> Any:
        if type(placement).__name__ in ("Shard", "_ShardingPlaceholder"):
            return placement.dim
        if type(placement) is Partial and placement.reduce_op == "sum":
            return "sum"
        return None if placement is None or type(placement) is Replicate else ...

    rules = getattr(DTensor._op_dispatcher.sharding_propagator, "op_single_dim_strategy_funcs", {})
    metas = tree_map_only(torch.Tensor, lambda at: TensorMeta(at.shape, at.stride(), at.dtype), (args, dict(kwargs)))
    for strategy in rules[op](op, *metas) if op in rules else ():
        if ... not in (row := list(map(entry, strategy))):
            yield row
