"""Writes a program out as a straight-line Python function, which drops each value after its last use."""

import linecache
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from pipetrain.codegen.inplace import overwrites
from pipetrain.codegen.op_calls import quickest_call
from pipetrain.ir.nodes import SYMBOLIC, key, op_name, symbols
from pipetrain.ir.program import Program
from pipetrain.utils.torch_private import python_source

Function = Callable[[dict[str, Any], dict[str, Any]], tuple[Any, ...]]
Build = Callable[[Program, str], Function]  # from a program and its title


def generate(program: Program, title: str) -> Function:
    writer = _Writer(program)
    lines = ["def program(values, resident):", *(f"    {line}" for line in writer.lines())]
    filename = f"<{title} {id(writer.namespace):x}>"
    exec(compile("\n".join(lines), filename, "exec"), writer.namespace)
    function = writer.namespace["program"]
    # So that a traceback shows the failing op, with the module and the user's line that it came from.
    linecache.cache[filename] = (0, None, [f"{line}\n" for line in lines], filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


def chain(functions: Sequence[Function]) -> Function:
    """Runs the parts of a split program."""
    *first, last = functions

    def run(values: dict[str, Any], resident: dict[str, Any]) -> tuple[Any, ...]:
        for function in first:
            function(values, resident)
        return last(values, resident)

    return run if first else last


def shape_function(shapes: Sequence[Sequence[Any]]) -> Callable[[dict[str, Any]], list[list[int]]]:
    """Works shapes out from a microbatch's symbolic sizes."""
    writer = _Writer(Program((), frozenset()))
    code = compile(writer.literal([list(shape) for shape in shapes]), "<shapes>", "eval")
    return lambda values: eval(code, writer.namespace, values)


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._overwrites = program, overwrites(program)
        self.namespace: dict[str, Any] = {"math": math, "torch": torch}
        self._globals: dict[int, str] = {}

    def lines(self) -> list[str]:
        program = self._program
        last_use = {item: node for node in program.nodes for item in (node, *node.all_input_nodes)}
        at_hand: set[Node] = set()
        lines: list[str] = []
        known: set[str] = set()

        def fetch(nodes: Sequence[Node]) -> None:
            for item in nodes:
                if item not in at_hand:
                    at_hand.add(item)
                    lines.append(f"{self.literal(item)} = {self._lookup(item)}")

        for node in program.nodes:
            fetch(node.all_input_nodes)
            for name in sorted(symbols((node.args, node.kwargs)) - known):
                known.add(name)
                lines.append(f"{name} = values[{name!r}]")
            result = self.literal(node)
            place = node.meta.get("origin")
            comment = f"  # {place.module or 'the model'}, {place.line}".replace("\n", " ") if place else ""
            lines.append(f"{result} = {self._call(node)}{comment}")
            at_hand.add(node)
            for name, dimension in node.meta.get("binds", {}).items():
                lines.append(f"values[{name!r}] = {result}" + ("" if dimension is None else f".size({dimension})"))
            if node in program.keeps:
                lines.append(f"values[{key(node)!r}] = {result}")
            ended = [item for item in (*node.all_input_nodes, node) if last_use[item] is node]
            if ended := [item for item in ended if item not in program.sends and item not in program.resident]:
                lines.append(f"del {', '.join(map(self.literal, ended))}")
        fetch(program.sends)
        return [*lines, f"return {self.literal(program.sends)}"]

    def _lookup(self, node: Node) -> str:
        if node in self._program.resident:
            return f"resident[{key(node)!r}]"
        return f"values[{key(node)!r}]" if node in self._program.keeps else f"values.pop({key(node)!r})"

    def _call(self, node: Node) -> str:
        if node.target is operator.getitem:
            return f"{self.literal(node.args[0])}[{node.args[1]}]"
        function, args, kwargs = self._overwrites.get(node) or quickest_call(node)
        arguments = [*map(self.literal, args), *(f"{name}={self.literal(at)}" for name, at in kwargs.items())]
        return f"{self._global(function, op_name(node))}({', '.join(arguments)})"

    def literal(self, item: Any) -> str:
        if isinstance(item, Node):
            return f"{item.name}_"
        if isinstance(item, SYMBOLIC):
            return f"({python_source(item.node.expr)})"
        if isinstance(item, list):
            return f"[{', '.join(map(self.literal, item))}]"
        if isinstance(item, tuple):
            return f"({''.join(f'{self.literal(part)}, ' for part in item)})"
        if item is None or type(item) in (bool, int, str) or (type(item) is float and math.isfinite(item)):
            return repr(item)
        return self._global(item, "constant")

    def _global(self, item: Any, hint: str) -> str:
        if id(item) not in self._globals:
            name = f"{hint if hint.isidentifier() else 'op'}_g{len(self._globals)}"
            self._globals[id(item)], self.namespace[name] = name, item
        return self._globals[id(item)]
