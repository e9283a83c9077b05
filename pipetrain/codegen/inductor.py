"""Runs programs through Inductor, a subgraph at a time. Equal subgraphs share one compilation."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pipetrain.codegen import subgraphs
from pipetrain.codegen.codegen import Build, Function, chain, generate, shape_function
from pipetrain.config.schema import CompileConfig
from pipetrain.distributed.world import World
from pipetrain.ir.nodes import key, symbols, value
from pipetrain.ir.program import Program
from pipetrain.utils import torch_private
from pipetrain.utils.phases import phase
from pipetrain.utils.run_folder import notice

_Compiled = Callable[..., Sequence[torch.Tensor]]  # from a subgraph's sizes and inputs to its results

_REMEMBERED_LAYOUTS = 4096


def choose_builder(config: CompileConfig, world: World) -> Build:
    if not config.enabled:
        return generate
    if missing := torch_private.missing_compiler(world.device):
        if world.rank % world.local_size == 0:
            notice(f"compile.enabled: found no {missing}, so the programs run uncompiled.")
        return generate
    if world.rank == 0:
        notice("Compiling during the first step. Later runs reuse the result.")
    return InductorCompiler().build


class InductorCompiler:
    def __init__(self) -> None:
        self._compilations: dict[Hashable, _Compilation] = {}

    def build(self, program: Program, title: str) -> Function:
        parts = subgraphs.cut(program)
        return chain([self._function(part, title) if compiled else generate(part, title) for part, compiled in parts])

    def _function(self, subgraph: Program, title: str) -> Function:
        signature = subgraphs.signature(subgraph)
        if signature not in self._compilations:
            self._compilations[signature] = _Compilation(subgraph, title)
        compilation = self._compilations[signature]
        inputs = [(key(node), node in subgraph.resident) for node in subgraph.inputs]
        spent = [key(node) for node in subgraph.inputs if node not in subgraph.resident and node not in subgraph.keeps]
        results = [key(node) for node in subgraph.nodes if node in subgraph.keeps]

        def run(values: dict[str, Any], resident: dict[str, Any]) -> tuple[()]:
            tensors = [resident[name] if is_resident else values[name] for name, is_resident in inputs]
            sizes = [values[name] for name in compilation.sizes]
            values.update(zip(results, compilation.find(sizes, tensors)(*sizes, *tensors)))
            for name in spent:
                del values[name]
            return ()

        return run


class _Compilation:
    """A subgraph's compiled forms. Each holds for some input sizes and strides, which are checked at each call."""

    def __init__(self, subgraph: Program, title: str) -> None:
        self._examples = [value(node) for node in subgraph.inputs]
        shapes = [example.shape for example in self._examples]
        self.sizes = sorted(symbols([shapes, [(node.args, node.kwargs) for node in subgraph.nodes]]))
        self._shapes, self._title = shape_function(shapes), title
        self._keys = [*self.sizes, *map(key, subgraph.inputs)]
        results = tuple(node for node in subgraph.nodes if node in subgraph.keeps)
        # Keeping every result stops the generated code from working in place, which Inductor would have to undo.
        self._function = generate(dataclasses.replace(subgraph, keeps=frozenset(subgraph.nodes), sends=results), title)
        self._forms: list[tuple[Callable[[list[int]], bool], _Compiled]] = []
        self._by_layout: dict[Hashable, _Compiled] = {}

    def find(self, sizes: list[int], tensors: list[torch.Tensor]) -> _Compiled:
        layout = (*sizes, *map(torch.Tensor.stride, tensors))
        if (call := self._by_layout.get(layout)) is None:
            numbers = [*sizes, *(stride for tensor in tensors for stride in tensor.stride())]
            call = next((call for holds, call in self._forms if holds(numbers)), None) or self._add(sizes, tensors)
            if len(self._by_layout) >= _REMEMBERED_LAYOUTS:
                self._by_layout.clear()
            self._by_layout[layout] = call
        return call

    def _uncompiled(self, *arguments: Any) -> Sequence[torch.Tensor]:
        named = dict(zip(self._keys, arguments))
        return self._function(named, named)

    def _add(self, sizes: list[int], tensors: list[torch.Tensor]) -> _Compiled:
        try:
            with phase("compiling"), torch.inference_mode(False), torch.no_grad():
                self._forms.append(self._compile(sizes, tensors))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".strip()[:500]
            notice(f"Warning: a subgraph of {self._title} could not be compiled, and runs uncompiled. {cause}")
            self._forms.append((lambda _: True, self._uncompiled))
        return self._forms[-1][1]

    def _compile(self, sizes: list[int], tensors: list[torch.Tensor]) -> tuple[Callable[[list[int]], bool], _Compiled]:
        environment = ShapeEnv()
        mode = torch_private.FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
        unknowns = [torch_private.new_size(environment, size, f"n{index}") for index, size in enumerate(sizes)]
        shapes = self._shapes(dict(zip(self.sizes, unknowns)))
        strides = [
            _open_strides(environment, tensor, shape, str(index))
            if symbols((example.shape, example.stride()))
            else tensor.stride()
            for index, (tensor, shape, example) in enumerate(zip(tensors, shapes, self._examples))
        ]
        with mode, torch_private.enable_python_dispatcher():
            # Each with a storage of its own: gradients share flat buffers, but never overlap.
            fakes = [
                torch.empty_strided(shape, steps, dtype=tensor.dtype, device=tensor.device)
                for tensor, shape, steps in zip(tensors, shapes, strides)
            ]
            graph = make_fx(lambda *given: self._uncompiled(*given), pre_dispatch=True)(*unknowns, *fakes)
        settings = {
            "cpp.threads": torch.get_num_threads(),
            "deterministic": True,  # no choice by timing that would change a result
            "pattern_matcher": False,  # the planner has chosen the kernels, and loading the patterns takes seconds
        }
        call = torch_private.inductor_compile(graph, [*unknowns, *fakes], mode, settings)
        numbers: list[Any] = [*unknowns, *(stride for steps in strides for stride in steps)]
        condition = environment.produce_guards_expression(numbers, ignore_static=False) or "True"
        return lambda found: environment.evaluate_guards_expression(condition, found), call


def _open_strides(environment: ShapeEnv, tensor: torch.Tensor, shape: Sequence[Any], name: str) -> list[Any]:
    """The tensor's strides in terms of its symbolic shape, with a new symbol for each that leaves a gap."""
    strides: list[Any] = list(tensor.stride())
    known: dict[int, Any] = {0: 0, 1: 1}
    for dimension in sorted(range(tensor.dim()), key=lambda at: (tensor.stride(at), -at)):
        stride = tensor.stride(dimension)
        if stride not in known:
            known[stride] = torch_private.new_size(environment, stride, f"{name}_{dimension}")
        strides[dimension] = known[stride]
        known.setdefault(stride * tensor.size(dimension), known[stride] * shape[dimension])
    return strides
