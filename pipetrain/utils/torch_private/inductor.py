"""Calls Inductor."""

from typing import Any

import torch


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
