"""ZeRO-2 and ZeRO-3 at run time: gathers weights and reduces gradients between the segments of a job.

A reduction ends at the same point of the plan on every replica, as on a CPU all must take part in that. A replica
may wait for a gather whenever it likes.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from pipetrain.codegen.codegen import Function
from pipetrain.codegen.segments import Segment
from pipetrain.ir.nodes import Source
from pipetrain.ir.plan import Job, Kind
from pipetrain.runtime.buckets import Gathered
from pipetrain.runtime.param_store import ParamStore


class SegmentedProgram(NamedTuple):
    segments: Sequence[tuple[Segment, Function]]
    reads: Container[int]  # the buckets whose weights it needs
    keeps: Container[int]  # those that it must keep for a later job of its microbatch


class ShardedBuckets:
    def __init__(self, store: ParamStore) -> None:
        self._store, self._plan = store, store.plan
        self._for_step: dict[int, Gathered] = {}
        self._reducing: list[int] = []

    def gather_for_step(self, index: int) -> None:
        self._for_step[index] = self._store.weights[index].gather()

    def run(
        self, program: SegmentedProgram, jobs: Sequence[Job], values: dict[str, Any], kept: dict[int, Gathered]
    ) -> tuple[Any, ...]:
        """`jobs` are the plan's for this program, and `kept` the weights that its microbatch holds between jobs."""
        gathered: dict[int, Gathered] = {}
        released: set[int] = set()

        def start(some: Iterable[Job]) -> None:
            for job in some:
                assert job.bucket is not None
                is_wanted = job.bucket in program.reads and job.bucket not in released and job.bucket not in kept
                if job.kind is Kind.GATHER and (is_wanted or job.bucket in program.keeps):
                    holder = kept if job.bucket in program.keeps else gathered
                    holder[job.bucket] = self._store.weights[job.bucket].gather()
                else:
                    self.take_part(job)

        started = 0
        for segment, function in program.segments:
            start(jobs[started : segment.started])
            started = segment.started
            for index in segment.reads:
                weights = gathered.pop(index, None) or kept.get(index) or self._for_step[index]
                self._store.weights[index].publish(Source.PARAMETER, weights())
                del weights
            for index in segment.adds:
                self._store.buckets[index].open()
            sends = function(values, self._store.resident)
            for index in segment.unread:
                self._store.weights[index].withdraw(Source.PARAMETER)
            released |= segment.unread
        start(jobs[started:])
        for wait in kept.values():
            wait()
        return sends

    def take_part(self, job: Job) -> None:
        """In a reduction, or in a gather whose weights only other replicas need."""
        assert job.bucket is not None
        if job.kind is Kind.GATHER:
            self._store.weights[job.bucket].gather()()
            return
        if self._reducing and self._plan.buckets[self._reducing[0]].block != self._plan.buckets[job.bucket].block:
            self.finish_reductions()
        self._store.buckets[job.bucket].start_reduction()
        self._reducing.append(job.bucket)

    def finish_reductions(self) -> None:
        while self._reducing:
            self._store.buckets[self._reducing.pop(0)].finish_reduction()

    def finish(self) -> None:
        """Also drops the step's gathered weights, which an update makes stale."""
        self.finish_reductions()
        while self._for_step:
            self._for_step.popitem()[1]()
