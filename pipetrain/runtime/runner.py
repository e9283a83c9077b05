"""The one loop that executes a rank's jobs, for every schedule and for evaluation."""

import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pipetrain.codegen import segments
from pipetrain.codegen.codegen import Build, Function, generate
from pipetrain.distributed import collectives
from pipetrain.distributed.groups import Wait
from pipetrain.distributed.p2p import P2P
from pipetrain.ir import fetch
from pipetrain.ir.nodes import Source, is_random, key
from pipetrain.ir.plan import LETTERS, Job, Kind, Plan
from pipetrain.ir.program import BoundMicrobatch, StagePrograms, Variant
from pipetrain.runtime.buckets import Gathered
from pipetrain.runtime.clock import Clock
from pipetrain.runtime.cuda_graph_cache import CudaGraphCache
from pipetrain.runtime.messages import MessageFormat
from pipetrain.runtime.param_store import ParamStore
from pipetrain.runtime.sharded_buckets import SegmentedProgram, ShardedBuckets
from pipetrain.schedule.lowering import parts

_SEED, _SHARE = Source.SCALAR.key("seed"), Source.SCALAR.key("share")
_Message = Sequence[torch.Tensor] | Callable[[], Sequence[torch.Tensor]]  # the tensors, or what waits for them
_Scalars = Sequence[tuple[float, float]]  # each microbatch's seed and share
Fetched = tuple[BoundMicrobatch, dict[str, torch.Tensor]]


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


class Runner:
    def __init__(self, store: ParamStore, p2p: P2P, seed: int, build: Build, graphs: CudaGraphCache | None) -> None:
        plan, world = store.plan, store.world
        self._build, self._graphs = build, graphs
        self.clock = Clock(world.device)
        self._plan, self.store, self._world, self._p2p, self._seed = plan, store, world, p2p, seed
        self._ranks = [world.peer(pp=stage.pp_rank) for stage in plan.stages]
        self._loaded: weakref.WeakKeyDictionary[Variant, dict[int, LoadedStage]] = weakref.WeakKeyDictionary()
        self._sharded = ShardedBuckets(store)
        is_cuda = world.device.type == "cuda"
        self._generator = torch.cuda.default_generators[world.device.index] if is_cuda else torch.default_generator
        self._microbatches: list[MicrobatchState] = []
        self._jobs: deque[Job] = deque()  # those of this step that have not begun
        self._prepared: set[str] = set()
        self._gathers: list[Wait] = []
        self._step = 0

    def run(
        self,
        plan: Plan,
        step: int,
        microbatches: Sequence[BoundMicrobatch],
        scalars: _Scalars,
        closing: dict[Kind, Callable[[], None]],
    ) -> list[Fetched]:
        """Runs this rank's jobs, and returns what they fetched. `closing` ends a training step.

        With fewer microbatches than the plan has, the jobs of the others only take part in ZeRO's collectives.
        """
        self._step, self._microbatches = step, self._load(microbatches, scalars)
        jobs, present = plan.jobs[self._world.coordinate["pp"]], {None, *range(len(microbatches))}
        if self._graphs:
            self._graphs.begin(jobs, microbatches)
        self._jobs = deque(job for job in jobs if job.microbatch in present or job.during or job.kind in LETTERS)
        while self._jobs:
            job = self._reach(self._jobs.popleft())
            if job.kind in closing:
                self._drain()
                self.clock.time(job, closing[job.kind])
                continue
            with torch.inference_mode():
                if job.kind in LETTERS:
                    self._sharded.finish_reductions()
                if job.microbatch in present:
                    _ACTIONS[job.kind](self, job)
                elif job.during:
                    self._sharded.take_part(job)
        self._drain()
        done, self._microbatches = self._microbatches, []
        return [(state.bound, state.fetched) for state in done if state.fetched]

    def _reach(self, job: Job) -> Job:
        self._world.activity = job
        self.clock.reach(job)
        return job

    def _load(self, microbatches: Sequence[BoundMicrobatch], scalars: _Scalars) -> list[MicrobatchState]:
        device = self._world.device

        def upload(item: Any) -> Any:
            is_away = isinstance(item, torch.Tensor) and item.device != device
            return (item.pin_memory() if item.is_cpu else item).to(device, non_blocking=True) if is_away else item

        seeds = upload(torch.tensor([seed for seed, _ in scalars], dtype=torch.float32))
        shares = upload(torch.tensor([share for _, share in scalars], dtype=torch.float64))
        for bound in microbatches:
            if bound.variant not in self._loaded:
                for name, constant in bound.variant.constants.items():
                    self.store.resident.setdefault(name, constant)  # named by content, and graphs know its address
                self._loaded[bound.variant] = {
                    index: LoadedStage(index, stage, self._build, self._plan)
                    for index, stage in enumerate(bound.variant.stages)
                    if self._ranks[index] == self._world.rank
                }
        states = [MicrobatchState(at, {name: upload(item) for name, item in at.values.items()}) for at in microbatches]
        for state, seed, share in zip(states, seeds, shares):
            state.inputs |= {_SEED: seed, _SHARE: share}
        return states

    @torch.inference_mode()
    def _drain(self) -> None:
        """Waits for all that was started, and drops the prepared values, which an update makes stale."""
        self._p2p.finish_sends()
        self._sharded.finish()
        for bucket in self.store.buckets.values():
            bucket.finish_reduction()
        while self._gathers:
            self._gathers.pop(0)()
        while self._prepared:
            del self.store.resident[self._prepared.pop()]

    def _find(self, job: Job) -> tuple[MicrobatchState, LoadedStage, int]:
        assert job.microbatch is not None and job.stage is not None
        microbatch = self._microbatches[job.microbatch]
        return microbatch, self._loaded[microbatch.bound.variant][job.stage], job.stage

    def _prepare(self, job: Job) -> None:
        assert job.stage is not None
        for microbatch in self._microbatches:
            stage = self._loaded[microbatch.bound.variant][job.stage]
            if not stage.prepared <= self._prepared:
                self.clock.time(job, stage.function(Kind.PREPARE), self.store.resident, self.store.resident)
                self._prepared |= stage.prepared
                if self._graphs:
                    self._graphs.fix_prepared(stage.prepared)

    def _forward(self, job: Job) -> None:
        microbatch, stage, index = self._find(job)
        microbatch.values[index], microbatch.weights[index] = dict(microbatch.inputs), {}
        if stage.is_random:
            place = f"{self._seed} {self._step} {microbatch.bound.index} {index}".encode()
            for generator in {self._generator, torch.default_generator}:  # a model on a GPU may draw on the CPU too
                generator.manual_seed(int.from_bytes(hashlib.blake2b(place, digest_size=7).digest()))
        self._collect(job, index - 1)
        self.clock.time(job, self._compute, job)
        if (spec := microbatch.bound.variant.fetched) and (tensors := fetch.take()):
            microbatch.fetched = dict(zip(spec.examples, tensors, strict=True))
        if self.store.shared_buffers:
            self.store.shared_buffers.note(index, microbatch.bound)

    def _backward(self, job: Job) -> None:
        index = self._find(job)[2]
        self._collect(job, index + 1)
        is_divided = len(parts(job, self._plan.stages[index])) > 1
        self.clock.time(job, self._compute_around_send if is_divided else self._compute, job)

    def _backward_weight(self, job: Job) -> None:
        self.clock.time(job, self._compute, job)

    def _collect(self, job: Job, source: int) -> None:
        microbatch, stage, index = self._find(job)
        if stage.arriving_keys[source]:
            message = microbatch.messages.pop((source, index))
            tensors = message() if callable(message) else message
            microbatch.values[index].update(zip(stage.arriving_keys[source], tensors))

    def _compute(self, job: Job) -> None:
        microbatch, stage, index = self._find(job)
        values, resident = microbatch.values[index], self.store.resident
        if self._plan.stages[index].bucket_jobs:
            during = []
            while self._jobs and self._jobs[0].during is job.kind:
                during.append(self._jobs.popleft())
            results: Sequence = self._sharded.run(stage.segmented(job.kind), during, values, microbatch.weights[index])
        else:
            results = self._graphs.run(job, values) if self._graphs else stage.function(job.kind)(values, resident)
        if results:
            microbatch.messages[index, index + 1 if job.kind is Kind.FORWARD else index - 1] = results

    def _compute_around_send(self, job: Job) -> None:
        """Starts the messages that follow a backward job, in their order, before its weights' gradients."""
        self._compute(Job(Kind.BACKWARD_INPUT, job.stage, job.microbatch))
        while self._jobs[0].kind in (Kind.SEND, Kind.RECV):
            message = self._reach(self._jobs.popleft())
            _ACTIONS[message.kind](self, message)
        self._reach(job)
        self._compute(Job(Kind.BACKWARD_WEIGHT, job.stage, job.microbatch))

    def _send(self, job: Job) -> None:
        microbatch, stage, index = self._find(job)
        if job.peer in stage.departures:
            tensors: Any = microbatch.messages.pop((index, job.peer))
            buffer = stage.departures[job.peer].pack(tensors, microbatch.inputs, self._p2p.device)
            self._p2p.send(buffer, self._ranks[job.peer])

    def _receive(self, job: Job) -> None:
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

    def _free(self, job: Job) -> None:
        microbatch, _, index = self._find(job)
        del microbatch.values[index], microbatch.weights[index]

    def _reduce(self, job: Job) -> None:
        assert job.bucket is not None
        self.store.buckets[job.bucket].start_reduction()

    def _gather(self, job: Job) -> None:
        assert job.bucket is not None
        bucket = self.store.weights[job.bucket]
        if bucket.policy.shard_weights:
            self._sharded.gather_for_step(job.bucket)
        else:
            self._gathers.append(bucket.group.all_gather(bucket.weights))

    def _sync_gradients(self, _: Job) -> None:
        """Kernels that sum in no fixed order would otherwise let the copies of a replicated weight drift apart."""
        self._drain()
        for index, bucket in self.store.buckets.items():
            spec = self.store.param_specs[self._plan.buckets[index].parameters[0]]
            if "tp" not in spec.placements:
                collectives.make_equal(bucket.owned_gradients, "tp", is_partial=spec.partial_gradient)


_ACTIONS: dict[Kind, Callable[[Runner, Job], None]] = {
    Kind.PREPARE: Runner._prepare,
    Kind.FORWARD: Runner._forward,
    Kind.BACKWARD: Runner._backward,
    Kind.BACKWARD_INPUT: Runner._backward,
    Kind.BACKWARD_WEIGHT: Runner._backward_weight,
    Kind.SEND: Runner._send,
    Kind.RECV: Runner._receive,
    Kind.FREE: Runner._free,
    Kind.REDUCE: Runner._reduce,
    Kind.GATHER: Runner._gather,
    Kind.SYNC_GRADIENTS: Runner._sync_gradients,
}
