"""Makes symbolic sizes and fake tensors, and takes them apart for storing."""

from functools import lru_cache
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import RuntimeAssert, ShapeEnv, ShapeGuard, SLoc
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions as sympy_functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

INFINITIES = int_oo, -int_oo, sympy.oo, -sympy.oo
_SIZE_FACTS = "axioms", "replacements", "divisible", "size_like"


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


@lru_cache(4096, typed=True)  # a model's layers repeat their sizes
def python_source(expression: Any) -> str:
    """A symbolic size or condition as Python, which may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    if not isinstance(expression, sympy.Basic | int | float):  # a text would be passed on as code
        raise TypeError(f"A {type(expression).__name__} is not a size.")
    return PythonPrinter().doprint(expression)
