"""Runs the jobs of stages that were cut from a graph: generated functions, without autograd."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pipetrain.codegen import segments
from pipetrain.codegen.codegen import Build, Function, generate
from pipetrain.distributed.p2p import P2P
from pipetrain.eager.loss_weight import Weighing
from pipetrain.ir import fetch
from pipetrain.ir.nodes import Source, is_random, key
from pipetrain.ir.plan import Job, Kind, Plan
from pipetrain.ir.program import BoundMicrobatch, StagePrograms, Variant
from pipetrain.runtime.buckets import Gathered
from pipetrain.runtime.cuda_graph_cache import CudaGraphCache
from pipetrain.runtime.executor import Fetched, Scalars
from pipetrain.runtime.messages import MessageFormat
from pipetrain.runtime.param_store import ParamStore
from pipetrain.runtime.sharded_buckets import SegmentedProgram, ShardedBuckets

_SEED, _SHARE = Source.SCALAR.key("seed"), Source.SCALAR.key("share")
_Message = Sequence[torch.Tensor] | Callable[[], Sequence[torch.Tensor]]  # the tensors, or what waits for them


class LoadedStage:
    """A stage's programs as functions, each made when it first runs."""

    def __init__(self, index: int, stage: StagePrograms, build: Build, plan: Plan) -> None:
        self._index, self._programs, self._build = index, stage.programs, build
        orders = plan.stages[index].bucket_jobs
        self._segments = {at: segments.cut(stage.programs[at], index, orders[at], plan.buckets) for at in orders}
        self._segmented: dict[Kind, SegmentedProgram] = {}
        self._functions: dict[Kind, Function] = {}
        self.is_random = any(map(is_random, stage.programs[Kind.FORWARD].nodes))
        self.prepared = {key(node) for node in stage.programs[Kind.PREPARE].keeps}
        # Each by the stage at the other end.
        arrivals = {index - 1: stage.receives[Kind.FORWARD], index + 1: stage.receives[Kind.BACKWARD]}
        departures = {index + 1: stage.programs[Kind.FORWARD].sends, index - 1: stage.programs[Kind.BACKWARD].sends}
        self.arriving_keys = {peer: [key(node) for node in nodes] for peer, nodes in arrivals.items()}
        self.arrivals = {peer: MessageFormat(nodes) for peer, nodes in arrivals.items() if nodes}
        self.departures = {peer: MessageFormat(nodes) for peer, nodes in departures.items() if nodes}

    def function(self, kind: Kind) -> Function:
        if kind not in self._functions:
            build = generate if kind is Kind.PREPARE else self._build  # once a step, and bound by memory
            self._functions[kind] = build(self._programs[kind], f"stage {self._index} {kind}")
        return self._functions[kind]

    def segmented(self, kind: Kind) -> SegmentedProgram:
        if kind not in self._segmented:
            found, title = self._segments[kind], f"stage {self._index} {kind}"
            keeps = [at for each in self._segments.values() for at in each.ungathered if kind is Kind.FORWARD]
            functions = [(segment, self._build(segment.program, title)) for segment in found.segments]
            self._segmented[kind] = SegmentedProgram(functions, found.reads, keeps)
        return self._segmented[kind]


@dataclass
class MicrobatchState:
    bound: BoundMicrobatch
    inputs: dict[str, Any]  # its tensors on the device, its sizes and its scalars
    values: dict[int, dict[str, Any]] = field(default_factory=dict)  # by stage
    messages: dict[tuple[int, int], _Message] = field(default_factory=dict)  # by (from stage, to stage)
    weights: dict[int, dict[int, Gathered]] = field(default_factory=dict)  # kept from a forward job, by stage
    fetched: dict[str, torch.Tensor] = field(default_factory=dict)


class GraphStages:
    """A `StageExecutor`."""

    trained: set[str] | None = None
    weighings: Sequence[Weighing] = ()

    def __init__(self, store: ParamStore, p2p: P2P, seed: int, build: Build, graphs: CudaGraphCache | None) -> None:
        plan, world = store.plan, store.world
        self._build, self._graphs = build, graphs
        self._plan, self._store, self._world, self._p2p, self._seed = plan, store, world, p2p, seed
        self._ranks = [world.peer(pp=stage.pp_rank) for stage in plan.stages]
        self._loaded: weakref.WeakKeyDictionary[Variant, dict[int, LoadedStage]] = weakref.WeakKeyDictionary()
        is_cuda = world.device.type == "cuda"
        self._generator = torch.cuda.default_generators[world.device.index] if is_cuda else torch.default_generator
        self._microbatches: list[MicrobatchState] = []
        self._prepared: set[str] = set()
        self._step = 0

    def begin(self, step: int, jobs: Sequence[Job], microbatches: Sequence[BoundMicrobatch], scalars: Scalars) -> None:
        self._step, self._microbatches = step, self._load(microbatches, scalars)
        if self._graphs:
            self._graphs.begin(jobs, microbatches)

    def end(self) -> list[Fetched]:
        done, self._microbatches = self._microbatches, []
        return [(state.bound, state.fetched) for state in done if state.fetched]

    def _load(self, microbatches: Sequence[BoundMicrobatch], scalars: Scalars) -> list[MicrobatchState]:
        device = self._world.device

        def upload(item: Any) -> Any:
            is_away = isinstance(item, torch.Tensor) and item.device != device
            return (item.pin_memory() if item.is_cpu else item).to(device, non_blocking=True) if is_away else item

        seeds = upload(torch.tensor([seed for seed, _ in scalars], dtype=torch.float32))
        shares = upload(torch.tensor([share for _, share in scalars], dtype=torch.float64))
        for bound in microbatches:
            if bound.variant not in self._loaded:
                for name, constant in bound.variant.constants.items():
                    self._store.resident.setdefault(name, constant)  # named by content, and graphs know its address
                self._loaded[bound.variant] = {
                    index: LoadedStage(index, stage, self._build, self._plan)
                    for index, stage in enumerate(bound.variant.stages)
                    if self._ranks[index] == self._world.rank
                }
        states = [MicrobatchState(at, {name: upload(item) for name, item in at.values.items()}) for at in microbatches]
        for state, seed, share in zip(states, seeds, shares):
            state.inputs |= {_SEED: seed, _SHARE: share}
        return states

    def _find(self, job: Job) -> tuple[MicrobatchState, LoadedStage, int]:
        assert job.microbatch is not None and job.stage is not None
        microbatch = self._microbatches[job.microbatch]
        return microbatch, self._loaded[microbatch.bound.variant][job.stage], job.stage

    def prepare(self, job: Job) -> list[Callable[[], None]]:
        assert job.stage is not None
        needed: list[Callable[[], None]] = []
        for microbatch in self._microbatches:
            stage = self._loaded[microbatch.bound.variant][job.stage]
            if not stage.prepared <= self._prepared:
                needed.append(partial(self._prepare, stage.function(Kind.PREPARE), stage.prepared))
                self._prepared |= stage.prepared
        return needed

    def _prepare(self, function: Function, names: set[str]) -> None:
        function(self._store.resident, self._store.resident)
        if self._graphs:
            self._graphs.fix_prepared(names)

    def drop_prepared(self) -> None:
        while self._prepared:
            del self._store.resident[self._prepared.pop()]

    def collect(self, job: Job, source: int) -> None:
        microbatch, stage, index = self._find(job)
        if job.kind is Kind.FORWARD:
            microbatch.values[index], microbatch.weights[index] = dict(microbatch.inputs), {}
        if stage.arriving_keys[source]:
            message = microbatch.messages.pop((source, index))
            tensors = message() if callable(message) else message
            microbatch.values[index].update(zip(stage.arriving_keys[source], tensors))

    def compute(self, job: Job, during: Sequence[Job], sharded: ShardedBuckets) -> None:
        microbatch, stage, index = self._find(job)
        values, resident, is_forward = microbatch.values[index], self._store.resident, job.kind is Kind.FORWARD
        if is_forward and stage.is_random:
            place = f"{self._seed} {self._step} {microbatch.bound.index} {index}".encode()
            for generator in {self._generator, torch.default_generator}:  # a model on a GPU may draw on the CPU too
                generator.manual_seed(int.from_bytes(hashlib.blake2b(place, digest_size=7).digest()))
        if self._plan.stages[index].bucket_jobs:
            results: Sequence = sharded.run(stage.segmented(job.kind), during, values, microbatch.weights[index])
        else:
            results = self._graphs.run(job, values) if self._graphs else stage.function(job.kind)(values, resident)
        if results:
            microbatch.messages[index, index + 1 if is_forward else index - 1] = results
        if is_forward and (spec := microbatch.bound.variant.fetched) and (tensors := fetch.take()):
            microbatch.fetched = dict(zip(spec.examples, tensors, strict=True))
        if is_forward and self._store.shared_buffers:
            updates = microbatch.bound.variant.stages[index].statistics
            self._store.shared_buffers.note(index, microbatch.bound.index, updates)

    def send(self, job: Job) -> None:
        microbatch, stage, index = self._find(job)
        if job.peer in stage.departures:
            tensors: Any = microbatch.messages.pop((index, job.peer))
            buffer = stage.departures[job.peer].pack(tensors, microbatch.inputs, self._p2p.device)
            self._p2p.send(buffer, self._ranks[job.peer])

    def receive(self, job: Job) -> None:
        microbatch, stage, index = self._find(job)
        if job.peer in stage.arrivals:
            form = stage.arrivals[job.peer]
            size = form.size(microbatch.inputs)
            make = partial(torch.empty, size, dtype=torch.uint8, device=self._p2p.device)
            buffer = self._graphs.receive_buffer(job, make) if self._graphs else make()
            wait = self._p2p.receive(buffer, self._ranks[job.peer])

            def collect() -> Sequence[torch.Tensor]:
                wait()
                return form.unpack(buffer, microbatch.inputs)

            microbatch.messages[job.peer, index] = collect

    def free(self, job: Job) -> None:
        microbatch, _, index = self._find(job)
        del microbatch.values[index], microbatch.weights[index]
