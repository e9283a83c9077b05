"""The one loop that executes a rank's jobs, for every schedule, for evaluation, and for both kinds of stages."""

from collections import deque
from collections.abc import Callable, Sequence

import torch

from pipetrain.distributed import collectives
from pipetrain.distributed.groups import Wait
from pipetrain.distributed.p2p import P2P
from pipetrain.ir.plan import LETTERS, Job, Kind, Plan
from pipetrain.ir.program import BoundMicrobatch
from pipetrain.runtime.clock import Clock
from pipetrain.runtime.executor import Fetched, Scalars, StageExecutor
from pipetrain.runtime.param_store import ParamStore
from pipetrain.runtime.sharded_buckets import ShardedBuckets
from pipetrain.schedule.lowering import parts
from pipetrain.schedule.timing import DIRECTION, address


class Runner:
    def __init__(self, store: ParamStore, p2p: P2P, stages: StageExecutor) -> None:
        self.store, self.stages, self.clock = store, stages, Clock(store.world.device)
        self._plan, self._world, self._p2p = store.plan, store.world, p2p
        self._sharded = ShardedBuckets(store)
        self._jobs: deque[Job] = deque()  # those of this step that have not begun
        self._gathers: list[Wait] = []

    def run(
        self,
        plan: Plan,
        step: int,
        microbatches: Sequence[BoundMicrobatch],
        scalars: Scalars,
        closing: dict[Kind, Callable[[], None]],
    ) -> list[Fetched]:
        """Runs this rank's jobs, and returns what they fetched. `closing` ends a training step.

        With fewer microbatches than the plan has, the jobs of the others only take part in ZeRO's collectives.
        """
        jobs, present = plan.jobs[self._world.coordinate["pp"]], {None, *range(len(microbatches))}
        self.stages.begin(step, jobs, microbatches, scalars)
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
        return self.stages.end()

    def _reach(self, job: Job) -> Job:
        self._world.activity = job
        self.clock.reach(job)
        return job

    @torch.inference_mode()
    def _drain(self) -> None:
        """Waits for all that was started, and drops the prepared values, which an update makes stale."""
        self._p2p.finish_sends()
        self._sharded.finish()
        for bucket in self.store.buckets.values():
            bucket.finish_reduction()
        while self._gathers:
            self._gathers.pop(0)()
        self.stages.drop_prepared()

    def _prepare(self, job: Job) -> None:
        for work in self.stages.prepare(job):
            self.clock.time(job, work)

    def _collect_and_compute(self, job: Job) -> None:
        index = address(job)[0]
        self.stages.collect(job, index - DIRECTION[job.kind])
        is_divided = len(parts(job, self._plan.stages[index])) > 1
        self.clock.time(job, self._compute_around_send if is_divided else self._compute, job)

    def _backward_weight(self, job: Job) -> None:
        self.clock.time(job, self._compute, job)

    def _compute(self, job: Job) -> None:
        during = []
        while self._jobs and self._jobs[0].during is job.kind:
            during.append(self._jobs.popleft())
        self.stages.compute(job, during, self._sharded)

    def _compute_around_send(self, job: Job) -> None:
        """Starts the messages that follow a backward job, in their order, before its weights' gradients."""
        self._compute(Job(Kind.BACKWARD_INPUT, job.stage, job.microbatch))
        while self._jobs[0].kind in (Kind.SEND, Kind.RECV):
            message = self._reach(self._jobs.popleft())
            _ACTIONS[message.kind](self, message)
        self._reach(job)
        self._compute(Job(Kind.BACKWARD_WEIGHT, job.stage, job.microbatch))

    def _reduce(self, job: Job) -> None:
        assert job.bucket is not None
        self._p2p.post_sized()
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
    Kind.FORWARD: Runner._collect_and_compute,
    Kind.BACKWARD: Runner._collect_and_compute,
    Kind.BACKWARD_INPUT: Runner._collect_and_compute,
    Kind.BACKWARD_WEIGHT: Runner._backward_weight,
    Kind.SEND: lambda runner, job: runner.stages.send(job),
    Kind.RECV: lambda runner, job: runner.stages.receive(job),
    Kind.FREE: lambda runner, job: runner.stages.free(job),
    Kind.REDUCE: Runner._reduce,
    Kind.GATHER: Runner._gather,
    Kind.SYNC_GRADIENTS: Runner._sync_gradients,
}
