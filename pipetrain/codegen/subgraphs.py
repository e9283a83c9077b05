"""Cuts a program into subgraphs for Inductor, so that repeated blocks become equal subgraphs."""

import itertools
import operator
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipetrain.ir.blocks import Block, blocks
from pipetrain.ir.nodes import (
    depends_on_values,
    has_side_effect,
    is_accumulation,
    is_collective,
    is_random,
    is_view,
    op_name,
    source,
    tensors,
    value,
    with_results,
)
from pipetrain.ir.program import Program

aten = torch.ops.aten

_SMALLEST_BLOCK = 8  # ops; smaller neighbours are fused together
# Inductor writes these in place. For others, such as `addmm_`, it would copy the whole gradient out and back.
_FUSED_IN_PLACE = (aten.add_.Tensor, aten.copy_.default)
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


class Subgraph(NamedTuple):
    program: Program
    compiled: bool


def cut(program: Program) -> list[Subgraph]:
    here = set(program.nodes)
    leaving = program.keeps.union(program.sends)
    runs: list[tuple[bool, list[Node]]] = []
    for block in _merged_blocks(program.nodes):
        for compiled, run in _runs(block, leaving, here):
            if not compiled and runs and not runs[-1][0]:
                runs[-1][1].extend(run)
            elif run:
                runs.append((compiled, run))
    if not runs or runs[-1][0]:
        runs.append((False, []))  # hands over what is sent
    parts = program.split([run for _, run in runs])
    return [Subgraph(part, compiled) for part, (compiled, _) in zip(parts, runs)]


def signature(program: Program) -> Hashable:
    """Equal for subgraphs that differ only in which tensors they are given."""
    names = {node: f"%{number}" for number, node in enumerate((*program.inputs, *program.nodes))}
    inputs = [(value(node).dtype, value(node).device, str(value(node).shape)) for node in program.inputs]
    ops = [
        (node.target, repr(map_arg((node.args, node.kwargs), names.__getitem__)), node in program.keeps)
        for node in program.nodes
    ]
    return *inputs, *ops


def _merged_blocks(nodes: Sequence[Node]) -> list[list[Node]]:
    """Joins a block that other ops interrupt, and small neighbours. A `getitem` stays right behind its op."""
    results = with_results(nodes)
    runs: list[Block] = []
    for module, ops in blocks(results):
        run = [member for node in ops for member in results[node]]
        if module and [block.module for block in runs[-2:]] == [module, ""]:
            run = [*runs.pop(-2).nodes, *runs.pop().nodes, *run]
        runs.append(Block(module, run))
    merged = []
    for is_small, alike in itertools.groupby((run for _, run in runs), lambda run: len(run) < _SMALLEST_BLOCK):
        neighbours = list(alike)
        merged += [list(itertools.chain(*neighbours))] if is_small else neighbours
    return merged


def _runs(block: Sequence[Node], leaving: Container[Node], here: set[Node]) -> Iterator[tuple[bool, list[Node]]]:
    takes: dict[Node, bool] = {}
    for node in block:
        if node.target is operator.getitem:
            takes[node] = takes.get(node.all_input_nodes[0], False)
        else:
            takes[node] = _is_compilable(node) and (isinstance(value(node), torch.Tensor) or node not in leaving)
    # Nothing waits for these, so they need not divide the block.
    late = [node for node in block if not (takes[node] or node.users or is_collective(node)) and is_accumulation(node)]
    for compiled, group in itertools.groupby((node for node in block if node not in late), takes.__getitem__):
        run = list(group)
        work = [node for node in run if not is_view(node) and node.target is not operator.getitem]
        if compiled and len(work) > 1 and any(node.target not in _MATMULS for node in work):
            views = _passed_views(run, leaving, here)
            yield False, [node for node in run if node in views]
            yield True, [node for node in run if node not in views]
        else:
            yield False, run
    yield False, late


def _is_compilable(node: Node) -> bool:
    """Random ops stay as they are, so that they draw the same numbers, in the same order, as without the compiler."""
    if getattr(node.target, "opaque", False) or is_collective(node) or is_random(node):
        return False
    if has_side_effect(node):
        # Not through a view: Inductor would not know that two of its inputs overlap.
        return node.target in _FUSED_IN_PLACE and bool(source(node.all_input_nodes[0])) and not depends_on_values(node)
    nearby = [node, *node.all_input_nodes]
    return not (
        depends_on_values(node)
        or not all(map(tensors, nearby))
        or any(tensor.is_complex() or tensor.layout != torch.strided for item in nearby for tensor in tensors(item))
        or any(op_name(item).startswith("as_strided") for item in (node, *node.users))  # they rely on exact layouts
    )


def _passed_views(run: Sequence[Node], leaving: Container[Node], here: set[Node]) -> set[Node]:
    """Views of the run's inputs that are needed after it. Compiled code is slow to return such views."""
    members, outer, views = set(run), set[Node](), set[Node]()
    for node in run:
        if is_view(node) and outer.issuperset(members.intersection(node.all_input_nodes)):
            outer.add(node)
    for node in filter(outer.__contains__, reversed(run)):
        if node in leaving or any(user in views or (user in here and user not in members) for user in node.users):
            views.add(node)
    # A view with several results, such as `split`, takes them all along.
    return views | {node for node in outer if node.target is operator.getitem and node.args[0] in views}
