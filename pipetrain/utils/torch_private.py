"""Every private torch name that pipetrain uses, so that a new torch release is checked in one place."""

import os
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, SimpleNamespace, WrapperDescriptorType
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import _EnableTorchFunction
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._functorch import vmap
from torch._higher_order_ops.cond import CondOp
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket, _OpNamespace
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import RuntimeAssert, ShapeEnv, ShapeGuard, SLoc
from torch.nn.init import _no_grad_trunc_normal_
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._sympy import functions as sympy_functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges
from torch.utils.checkpoint import CheckpointFunction, _checkpoint_without_reentrant_generator

disable_current_modes = _disable_current_modes
EnableTorchFunction = _EnableTorchFunction
dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack
has_storage = torch._C._has_storage
NormBase = torch.nn.modules.batchnorm._NormBase  # of the batch and instance norms
no_torch_function = torch._C._disabled_torch_function_impl
set_grad_enabled = torch._C._set_grad_enabled
storage_id = torch._C._storage_id  # type: ignore[attr-defined]
swap_contents = torch._C._swap_tensor_impl  # of two tensors, whose Python objects stay
wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
next_autograd_sequence = torch.autograd._get_sequence_nr
trunc_normal_kernel = _no_grad_trunc_normal_
without_fakeness = in_kernel_invocation_manager  # within it, fake tensors act as the meta tensors that they wrap
OPS = OpOverload, OpOverloadPacket, _OpNamespace
INFINITIES = int_oo, -int_oo, sympy.oo, -sympy.oo
_SIZE_FACTS = "axioms", "replacements", "divisible", "size_like"
_BACKEND_FLAGS = (
    *(torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled, torch._C._get_math_sdp_enabled),
    *(torch._C._get_cudnn_sdp_enabled, torch._C._get_cudnn_enabled),
    *(torch._C._get_mkldnn_enabled, torch._C._get_deterministic_algorithms),
    torch._C._get_math_sdp_allow_fp16_bf16_reduction,
)


class LeanGraph(torch.fx.Graph):
    """Makes nodes several times as fast. torch prints each symbolic argument for a warning, and parses each name."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()
        self._counts: Counter[str] = Counter()

    def create_node(
        self, op: str, target: Any, args: Any = None, kwargs: Any = None, name: str | None = None, type_expr: Any = None
    ) -> torch.fx.Node:
        name = stem = name or _identifier(target if isinstance(target, str) else target.__name__)
        while name in self._names:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._names.add(name)
        node = torch.fx.Node(self, name, op, target, args or (), kwargs or {}, type_expr)
        self._insert(node)
        self._find_nodes_lookup_table.insert(node)
        self._len += 1
        return node

    def node_copy(self, node: Any, arg_transform: Any = lambda node: node) -> torch.fx.Node:
        args, kwargs = torch.fx.map_arg((node._args, node._kwargs), arg_transform)
        copy = self.create_node(node.op, node.target, args, kwargs, node.name)
        copy.meta.update(node.meta)
        return copy


@cache
def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name).lower()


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


def is_storing_gradient() -> bool:
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


@contextmanager
def tracing() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, which tells libraries not to take shortcuts on values."""
    with patch.object(torch.compiler, "_is_compiling_flag", True), enable_python_dispatcher():
        yield


def backend_flags() -> tuple[Any, ...]:
    """The settings by which torch chooses among kernels and decompositions."""
    return *(getter() for getter in _BACKEND_FLAGS), *torch._C._get_sdp_priority_order()


def pack_hook() -> Any:
    """The one of `saved_tensors_hooks` that is in force, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_builtin(function: Any) -> bool:
    """Whether it is written in C++. A custom op is not, whatever its kernels are."""
    return isinstance(function, BuiltinFunctionType | MethodDescriptorType | MethodWrapperType | WrapperDescriptorType)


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


def in_autograd_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running, which turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled()


def new_size(shape_env: Any, example: int, name: str) -> torch.SymInt:
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = shape_env.create_symbol(example, LocalSource(f"size_{name}"), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example)


def size_functions() -> list[type]:
    """torch's own functions in symbolic sizes, such as its floor division."""
    kinds = (at for at in vars(sympy_functions).values() if isinstance(at, type) and issubclass(at, sympy.Basic))
    return [kind for kind in kinds if kind.__module__ == sympy_functions.__name__]


def facts_of(shape_env: Any) -> dict[str, Any] | None:
    """All that it knows of the sizes from `new_size`, in plain containers. None if it has other unknowns."""
    if shape_env.unbacked_symint_counter or shape_env.unbacked_symfloat_counter:
        return None
    examples = getattr(shape_env, "backed_var_to_val", None) or vars(shape_env).get("var_to_val", {})
    names = {symbol: shape_env.var_to_sources[symbol][0].local_name.removeprefix("size_") for symbol in examples}
    return {name: getattr(shape_env, name) for name in _SIZE_FACTS} | {
        "sizes": [(str(symbol), int(example), names[symbol]) for symbol, example in examples.items()],
        "ranges": {symbol: (bounds.lower, bounds.upper) for symbol, bounds in shape_env.var_to_range.items()},
        "guards": [guard.expr for guard in shape_env.guards],
        "checks": {symbol: [at.expr for at in checks] for symbol, checks in shape_env.deferred_runtime_asserts.items()},
    }


def shape_env_of(facts: dict[str, Any]) -> ShapeEnv:
    """The inverse of `facts_of`."""
    expressions = [facts[name] for name in (*_SIZE_FACTS, "ranges", "guards")] + [*facts["checks"].values()]
    expressions = [at for each in expressions for at in (each.items() if isinstance(each, dict) else each)]
    if not all(isinstance(at, sympy.Basic) for at in tree_leaves(expressions)):  # sympy would evaluate a text
        raise ValueError("it has an invalid size")
    shape_env: Any = ShapeEnv()
    if any(str(new_size(shape_env, int(example), name)) != symbol for symbol, example, name in facts["sizes"]):
        raise ValueError("its sizes have other names")
    for name in _SIZE_FACTS:
        getattr(shape_env, name).update(facts[name])
    shape_env.var_to_range.update({symbol: ValueRanges(*bounds) for symbol, bounds in facts["ranges"].items()})
    shape_env.guards += [ShapeGuard(guard, SLoc(None, None), False) for guard in facts["guards"]]
    for symbol, checks in facts["checks"].items():
        shape_env.deferred_runtime_asserts[symbol] = [RuntimeAssert(check, "", None) for check in checks]  # type: ignore[arg-type]
        shape_env.num_deferred_runtime_asserts += len(checks)
    shape_env._update_version_counter()
    shape_env._replacements_version_counter = len(shape_env.replacements)  # at 0, a size would skip them
    if any(SymNode(symbol, shape_env, int, 2).expr == symbol for symbol in shape_env.replacements):
        raise ValueError("this version of torch does not take its equal sizes")
    return shape_env


def parts_of_number(number: Any) -> tuple[Any, ...]:
    return number.node._expr, number.node.shape_env, number.node.pytype, number.node.hint


def symbolic_number(expression: Any, shape_env: ShapeEnv, kind: type, hint: Any) -> Any:
    """The inverse of `parts_of_number`."""
    if not isinstance(expression, sympy.Basic):
        raise ValueError("it has an invalid size")
    wrapper: Any = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind]
    return wrapper(SymNode(expression, shape_env, kind, hint))


def fake_tensor(
    mode: FakeTensorMode, dtype: torch.dtype, device: torch.device, nbytes: Any, offset: Any, shape: Any, strides: Any
) -> FakeTensor:
    """With exactly this layout, and without a new guard."""
    assert mode.shape_env is not None
    with mode.shape_env.suppress_guards(), in_kernel_invocation_manager(mode):
        storage = torch.empty(nbytes, dtype=torch.uint8, device="meta").untyped_storage()
        meta = torch.empty(0, dtype=dtype, device="meta").set_(storage, offset, shape, strides)
    return FakeTensor(mode, meta, device)


def is_erased(node: Any) -> bool:
    return node._erased


def name_of_op(op: Any) -> str:
    """Such as `aten.add.Tensor`, or `aten` for the whole namespace."""
    return op.name if isinstance(op, _OpNamespace) else str(op)


def hooks_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(
        tuple((hooks or {}).values()) for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    )


def global_hooks() -> tuple[Any, ...]:
    """What acts on every module or op: hooks, modes, and Python kernels in place of composite ops or their backward."""
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    tables = vars(torch.nn.modules.module).items()
    hooks = [tuple(at.values()) for name, at in tables if name.startswith(("_global_forward", "_global_backward"))]
    kernels = [name for name in torch.library._impls if name.startswith("aten/") and not name.endswith("/Meta")]
    attention = torch.ops.aten.scaled_dot_product_attention.default.py_kernels.get(torch._C.DispatchKey.AutogradCPU)
    saving = torch._C._autograd._top_saved_tensors_default_hooks(False)
    modes = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
    return *hooks, sorted(kernels), attention, saving, *modes


def python_source(expression: Any) -> str:
    """A symbolic size or condition as Python, which may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    if not isinstance(expression, sympy.Basic | int | float):  # a text would be passed on as code
        raise TypeError(f"A {type(expression).__name__} is not a size.")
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
