"""What the planner hands to the runtime: a program per stage and kind of job, and the messages between stages."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.ir.fetch import FetchSpec
from pipetrain.ir.mesh import Mesh, Placement
from pipetrain.ir.nf4 import Nf4
from pipetrain.ir.nodes import key
from pipetrain.ir.plan import Kind

# From a microbatch's tensors and sizes to the further ones by which its rows are packed. It runs on the host.
Packer = Callable[[Mapping[str, Any]], dict[str, Any]]
Work = Callable[[Mapping[str, Any]], float]  # from all of those to the microbatch's flops


@dataclass(frozen=True)
class Program:
    """Ops to run in order. The runtime calls it as `function(values, resident)`, which returns `sends`.

    `values` belongs to one stage and microbatch, and also holds its symbolic sizes. `resident` lasts: parameters,
    gradients, buffers, constants, totals and prepared values. Both are dictionaries by `nodes.key`.
    """

    nodes: tuple[Node, ...]
    resident: frozenset[Node]  # inputs to find in `resident`; all others are in `values`
    keeps: frozenset[Node] = frozenset()  # inputs and results that a later job needs in `values`
    sends: tuple[Node, ...] = ()

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        """What it reads and does not compute, in the order of first use."""
        own = set(self.nodes)
        read = [*(item for node in self.nodes for item in node.all_input_nodes), *self.sends]
        return tuple(dict.fromkeys(item for item in read if item not in own))

    def split(self, runs: Sequence[Sequence[Node]]) -> list["Program"]:
        """A program for each run of its nodes. Called in order they do what this one does, and the last one sends."""
        return in_sequence([*((run, ()) for run in runs[:-1]), (runs[-1], self.sends)], self.resident, self.keeps)


def in_sequence(
    parts: Sequence[tuple[Sequence[Node], Sequence[Node]]], resident: Set[Node], needed: frozenset[Node] = frozenset()
) -> list[Program]:
    """A program for each part's ops and sends. Each keeps what the later ones read, and what is `needed` afterwards."""
    programs = []
    for nodes, sends in reversed(parts):
        inputs = frozenset(Program(tuple(nodes), frozenset(), sends=tuple(sends)).inputs)
        programs.append(Program(tuple(nodes), inputs & resident, inputs.union(nodes) & needed, tuple(sends)))
        needed = needed.difference(nodes) | (inputs - resident)
    return programs[::-1]


@dataclass(frozen=True)
class Region:
    """A part of a program: one CUDA graph, or else ops that run between graphs for a `reason`."""

    program: Program
    reason: str | None


@dataclass(frozen=True)
class Statistic:
    """How one microbatch updates a running statistic or the counter of a batch or instance norm."""

    decay: float  # the share of the old value that is left
    counter: str | None  # for a cumulative average, the buffer that counts its terms


@dataclass(frozen=True)
class StagePrograms:
    programs: Mapping[Kind, Program]
    receives: Mapping[Kind, tuple[Node, ...]]  # what arrives before the forward job and before the backward job
    regions: Mapping[Kind, tuple[Region, ...]] = field(default_factory=dict)  # only with CUDA graphs
    statistics: Mapping[str, Statistic] = field(default_factory=dict)  # those that the graph updates, on any stage


@dataclass(frozen=True, eq=False)
class Variant:
    """The programs for all microbatches of one structure and family of shapes."""

    stages: tuple[StagePrograms, ...]
    constants: Mapping[str, torch.Tensor]
    trained: frozenset[str]  # the parameters that it gives a gradient
    weight: Program | None = None  # computes the counts that the loss weight follows from, on the CPU
    late_weight: bool = False  # the loss weight is known only after the forward pass, as the total `weight`
    pack: Packer | None = None
    metrics: Mapping[str, bool | None] = field(default_factory=dict)  # that it sums, with whether higher is better
    fetched: FetchSpec | None = None  # what it hands to the host
    work: Work | None = None

    @cached_property
    def weight_constants(self) -> Mapping[str, torch.Tensor]:
        return {key(node): self.constants[key(node)].cpu() for node in (self.weight.resident if self.weight else ())}


@dataclass(frozen=True)
class BoundMicrobatch:
    """One microbatch, ready to run."""

    variant: Variant
    values: Mapping[str, Any]  # its tensors, on the CPU, and its symbolic sizes
    index: int  # within the whole step
    samples: int
    tokens: int
    weight: float | None = None  # given by the user's config, or guessed for eager stages; otherwise the variant's
    batch: Mapping[str, Any] | None = None  # as it was collated, for eager stages


class Rows(NamedTuple):
    """Some rows of a parameter, or its columns, which the graph and the plan treat as a parameter of their own."""

    parameter: str
    start: int
    stop: int
    dim: int = 0
    is_projection: bool = False  # one of several that the matrix fuses; otherwise a block of a vocabulary head

    @property
    def name(self) -> str:
        return f"{self.parameter}[{':, ' * self.dim}{self.start}:{self.stop}]"


@dataclass(frozen=True)
class ParamSpec:
    """Where a parameter or buffer lives, and in what form."""

    shape: tuple[int, ...]  # of the whole tensor
    dtype: torch.dtype  # in which the model reads it
    stages: tuple[int, ...]
    changes: bool = False  # a parameter that is trained, or a buffer that the model updates
    placements: Mapping[str, Placement] = field(default_factory=dict)  # by mesh axis, for those that shard it
    statistic: Statistic | None = None  # for a buffer that only a norm updates
    nf4: Nf4 | None = None
    rows: Rows | None = None
    has_master: bool = False  # the optimizer keeps a copy in fp32, and updates that
    partial_gradient: bool = False  # it is replicated along tp, and each rank finds one term of its gradient
    block: str = ""  # the repeated module that first uses it

    def whole_name(self, name: str) -> str:
        """The model's name for the tensor that is planned under `name`."""
        return self.rows.parameter if self.rows else name

    def local_box(self, mesh: Mesh, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The offsets and sizes of the part that `rank` holds, without padding."""
        offsets, sizes = [0] * len(self.shape), list(self.shape)
        if self.rows:
            offsets[self.rows.dim], sizes[self.rows.dim] = self.rows.start, self.rows.stop - self.rows.start
        for axis, placement in self.placements.items():
            assert placement.dim is not None
            whole, part = sizes[placement.dim], -(-sizes[placement.dim] // mesh.size(axis))
            start = min(whole, part * mesh.coordinate(rank)[axis])
            sizes[placement.dim] = min(part, whole - start)
            offsets[placement.dim] += start
        return tuple(offsets), tuple(sizes)

    def local_shape(self, mesh: Mesh) -> tuple[int, ...]:
        """With any padding, so the same on every rank."""
        return self.local_box(mesh, 0)[1]

    def elements(self) -> int:
        """On all ranks together."""
        return math.prod(self.local_shape(Mesh({})))

    def local_bytes(self, mesh: Mesh) -> int:
        return self.nf4.size(self.shape) if self.nf4 else math.prod(self.local_shape(mesh)) * self.dtype.itemsize

    def gradient_bytes(self, mesh: Mesh) -> int:
        return math.prod(self.local_shape(mesh)) * gradient_dtype(self.dtype).itemsize


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """That in which the gradients of a parameter add up, and its master weights are kept."""
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class ParamSpecs:
    parameters: dict[str, ParamSpec]
    buffers: dict[str, ParamSpec]
