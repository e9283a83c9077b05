"""Runs the jobs of eager stages: the model's own Python forward, and autograd backward."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pipetrain.codegen.microbatch_weight import Counts
from pipetrain.distributed.p2p import P2P
from pipetrain.eager import cpu_kernels
from pipetrain.eager.crossing import Gradients
from pipetrain.eager.draws import Streams
from pipetrain.eager.loss_weight import Weighing
from pipetrain.eager.ops import storage_of
from pipetrain.eager.quantized import packed_weights
from pipetrain.eager.recompute import Recomputation
from pipetrain.eager.results import Wanted, WatchedCall
from pipetrain.eager.stage_call import Message, StageCall, StageContext
from pipetrain.eager.weights import find_weights
from pipetrain.ir.batch import FlatBatch, rebuild
from pipetrain.ir.eager import EagerSpec
from pipetrain.ir.nodes import Source
from pipetrain.ir.plan import Job, Kind
from pipetrain.ir.program import BoundMicrobatch
from pipetrain.models.module_tensors import named_tensors
from pipetrain.objectives.objective import Objective
from pipetrain.runtime import eager_messages
from pipetrain.runtime.eager_state import EagerState
from pipetrain.runtime.executor import Fetched, Scalars
from pipetrain.runtime.param_store import ParamStore
from pipetrain.runtime.sharded_buckets import ShardedBuckets


@dataclass
class _Backward:
    """What a stage keeps of a microbatch from its forward job."""

    edges: Mapping[int, GradientEdge]  # of the tensors that it sent, by their place in the message, or of the loss
    gradients: Gradients
    seeds: Sequence[Tensor] = ()  # the loss's


@dataclass
class _Microbatch:
    bound: BoundMicrobatch
    seed: float
    share: float
    kept: dict[int, _Backward] = field(default_factory=dict)  # by stage
    messages: dict[tuple[int, int], Message | Callable[[], Message]] = field(default_factory=dict)  # by (from, to)
    fetched: dict[str, Tensor] = field(default_factory=dict)


class EagerStages:
    """A `StageExecutor`. It gives the model the store's memory, so make it once the optimizer has settled that."""

    def __init__(
        self,
        store: ParamStore,
        p2p: P2P,
        objective: Objective,
        spec: EagerSpec,
        wanted: Wanted,
        seed: int,
        streams: Streams | None,
    ) -> None:
        self._store, self._p2p, self._objective, self._wanted = store, p2p, objective, wanted
        plan, world, module = store.plan, store.world, objective.module
        self._device, self._ranks = world.device, [world.peer(pp=stage.pp_rank) for stage in plan.stages]
        self.trained: set[str] | None = set()
        self.weighings: Sequence[Weighing] = ()
        self._first: Counts | None = None  # of the step, or of the evaluation
        self._former = {name: tensor.data for name, tensor in named_tensors(module).items()}  # keeps their ids in use
        former = {storage: name for name, tensor in self._former.items() if (storage := storage_of(tensor))}
        self._bind_tensors(module)
        weights = find_weights(module, store.specs, len(plan.stages))
        held = [(weights[id(at)], at) for at in (*module.parameters(), *module.buffers()) if id(at) in weights]
        parameters = {storage_of(tensor) for weight, tensor in held if weight.is_parameter and tensor.numel()}
        changing = {storage_of(tensor) for weight, tensor in held if weight.changes and not weight.is_parameter}
        self.state = EagerState(store, objective, spec, seed, streams, former)
        own = [index for index, rank in enumerate(self._ranks) if rank == world.rank]
        common = weights, parameters, changing, former, packed_weights(module, store.specs, store.tensors)
        self._stages = {at: StageContext(at, spec, self._device, *common, self.state.effects) for at in own}
        self._call: StageCall | None = None
        self._cpu_passes = spec.cpu_passes
        members = dict(module.named_modules())
        for name in {name for name, _ in spec.starts}:
            members[name].register_forward_pre_hook(lambda *_, name=name: self._enter_module(name), prepend=True)
        for name in spec.recomputed:
            members[name].register_forward_pre_hook(lambda *_: self._tell(Recomputation.enter), prepend=True)
            members[name].register_forward_hook(lambda *_: self._tell(Recomputation.leave), always_call=True)
        self._microbatches: list[_Microbatch] = []
        self._step, self._is_training = 0, True

    def _bind_tensors(self, module: nn.Module) -> None:
        store = self._store
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            spec = store.param_specs[name]
            filler = math.nan if spec.dtype.is_floating_point else 0
            absent = torch.full((), filler, dtype=spec.dtype, device=self._device).expand(spec.shape)
            tensor.data = absent if spec.nf4 else store.tensors.get(name, absent)
        for bucket in store.buckets.values():
            for name in bucket.spans:
                module.get_parameter(name).register_post_accumulate_grad_hook(partial(self._add_gradient, bucket, name))

    def _add_gradient(self, bucket: Any, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            assert self.trained is not None
            with torch.inference_mode():
                bucket.open()
                self._store.resident[Source.GRADIENT.key(name)].add_(parameter.grad)
            parameter.grad = None
            self.trained.add(name)

    def _enter_module(self, name: str) -> None:
        if self._call:
            self._call.enter_module(name)

    def _tell(self, event: Callable[[Recomputation], None]) -> None:
        if self._call:
            event(self._call.recomputation)

    def begin(self, step: int, jobs: Sequence[Job], microbatches: Sequence[BoundMicrobatch], scalars: Scalars) -> None:
        self._step, self.trained, self.weighings = step, set(), ()
        self._first = self._first if step < 0 else None  # an evaluation's later batches have negative numbers
        self._is_training = any(job.kind is Kind.OPTIMIZE for job in jobs)
        self._microbatches = [_Microbatch(bound, *own) for bound, own in zip(microbatches, scalars)]

    def end(self) -> list[Fetched]:
        done, self._microbatches = self._microbatches, []
        return [(microbatch.bound, microbatch.fetched) for microbatch in done if microbatch.fetched]

    def prepare(self, job: Job) -> list[Callable[[], None]]:
        return []

    def drop_prepared(self) -> None:
        pass

    def _find(self, job: Job) -> tuple[_Microbatch, int]:
        assert job.microbatch is not None and job.stage is not None
        return self._microbatches[job.microbatch], job.stage

    def collect(self, job: Job, source: int) -> None:
        microbatch, index = self._find(job)
        if callable(message := microbatch.messages.get((source, index))):
            microbatch.messages[source, index] = message()

    def compute(self, job: Job, during: Sequence[Job], sharded: ShardedBuckets) -> None:
        """A `backward_input` job runs all of backward, as autograd cannot leave the weights' gradients for later."""
        with torch.inference_mode(False), cpu_kernels.replaced(self._cpu_passes):
            if job.kind is Kind.FORWARD:
                self._forward(*self._find(job))
            elif job.kind is not Kind.BACKWARD_WEIGHT:
                self._backward(*self._find(job))
        for reduction in during:
            sharded.take_part(reduction)

    def _forward(self, microbatch: _Microbatch, index: int) -> None:
        bound, training = microbatch.bound, self._is_training
        assert bound.batch is not None
        batch = FlatBatch.of(rebuild(dict(bound.batch), self._own_copy), bound.samples)
        watched = WatchedCall(self._objective, batch, self._wanted, training=training)
        message: Any = microbatch.messages.pop((index - 1, index), None)
        self._call = call = StageCall(self._stages[index], batch.tensors.values(), message)
        del message
        with self.state.for_call(index, self._step, bound.index, training=training), torch.set_grad_enabled(training):
            call.run(watched)
        self._call, gradients = None, call.incoming.gradients if call.incoming else Gradients()
        if call.sent and call.outgoing:
            microbatch.messages[index, index + 1] = call.sent
            microbatch.kept[index] = _Backward(call.outgoing.edges, gradients)
            return
        results = watched.results(microbatch.share, self._first)
        self._first, self.weighings = self._first or results.weighing.counts, (*self.weighings, results.weighing)
        for name, amount in results.totals.items():
            self._store.resident[Source.TOTAL.key(name)].add_(amount)
        if results.fetched:
            microbatch.fetched = dict(results.fetched)
            microbatch.bound = replace(bound, variant=replace(bound.variant, fetched=results.fetch_spec))
        microbatch.kept[index] = kept = _Backward({}, gradients)
        if training and results.factor and results.loss.requires_grad:
            seed = microbatch.seed * (results.factor if bound.variant.late_weight else 1.0)
            kept.edges, kept.seeds = {0: get_gradient_edge(results.loss)}, [torch.full_like(results.loss, seed)]

    def _own_copy(self, _: Any, leaf: Any) -> Any:
        """The model may change its inputs, and another stage on this rank needs them as they were."""
        if isinstance(leaf, Tensor):
            return leaf.to(self._device, copy=True)
        return copy.deepcopy(leaf) if isinstance(leaf, list | dict | set | numpy.ndarray) else leaf

    def _backward(self, microbatch: _Microbatch, index: int) -> None:
        kept = microbatch.kept.pop(index)
        message: Any = microbatch.messages.pop((index + 1, index), None)
        places, seeds = message or (kept.edges, kept.seeds)
        last_values = seeds[len(places) :] if message else self.state.model.last_values(microbatch.bound.index)
        with self.state.for_backward(index, microbatch.bound.index, last_values):
            if edges := [kept.edges[place] for place in places]:
                # A message may have come through the host, and a tensor may have been there.
                seeds = [seed.to(eager_messages.device_of(edge)) for seed, edge in zip(seeds, edges)]
                kept.gradients.are_due = True
                torch.autograd.backward(edges, seeds)  # type: ignore[arg-type]
                kept.gradients.are_due = False
        if index:
            tensors = [*kept.gradients.values(), *last_values]
            microbatch.messages[index, index - 1] = Message(list(kept.gradients), tensors)
        kept.gradients.clear()  # a tensor that the model keeps refers to them

    def send(self, job: Job) -> None:
        microbatch, index = self._find(job)
        assert job.peer is not None
        message: Any = microbatch.messages.pop((index, job.peer))
        self._p2p.send_sized(eager_messages.pack(message, self._p2p.device), self._ranks[job.peer])

    def receive(self, job: Job) -> None:
        microbatch, index = self._find(job)
        assert job.peer is not None
        wait = self._p2p.receive_sized(self._ranks[job.peer])
        microbatch.messages[job.peer, index] = lambda: eager_messages.unpack(wait())

    def free(self, job: Job) -> None:
        microbatch, index = self._find(job)
        microbatch.kept.pop(index, None)
