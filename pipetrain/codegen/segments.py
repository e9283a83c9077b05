"""Cuts a job's program where it reaches another block, so that sharded weights and gradients are whole only briefly.

Replicas must start their collectives in one order, though each may run another variant or no microbatch at all.
So the plan fixes each job's gathers and reductions, from the first graph, and a variant decides only how far into
that list it goes before each segment.
"""

import bisect
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipetrain.ir.graph import origin
from pipetrain.ir.nodes import Source, key, storage_owner
from pipetrain.ir.plan import Bucket, BucketJob, Kind
from pipetrain.ir.program import Program


class Segment(NamedTuple):
    program: Program
    started: int  # how many of the job's gathers and reductions have started before it
    reads: frozenset[int]  # the buckets whose weights are first needed here
    adds: frozenset[int]  # those whose gradients are
    unread: frozenset[int]  # those whose weights no later segment needs


class Segments(NamedTuple):
    segments: list[Segment]
    reads: frozenset[int]
    ungathered: frozenset[int]  # what it reads but cannot gather in time, so the forward job must keep it


class _Run(NamedTuple):
    """A segment before it is matched with the plan's list."""

    start: int
    reads: list[int]
    adds: list[int]
    unread: list[int]
    finished: list[int]  # the gradients that are complete after it


def order_bucket_jobs(program: Program, kind: Kind, stage: int, buckets: Sequence[Bucket]) -> tuple[BucketJob, ...]:
    """For the plan. A block's weights are gathered while the block before it runs."""
    runs, order = _runs(program, stage, buckets), list[BucketJob]()
    for index, run in enumerate(runs):
        order += [job for job in _gathers(runs, index) if buckets[job.bucket].policy.gather_in_each_job]
        order += [BucketJob(Kind.REDUCE, bucket) for bucket in run.finished]
    for index, bucket in enumerate(buckets):  # another variant may use those that this one does not
        if stage in bucket.stages:
            order += [BucketJob(each, index) for each in bucket.jobs_during(kind)]
    return tuple(dict.fromkeys(order))


def _gathers(runs: Sequence[_Run], index: int) -> list[BucketJob]:
    """For that run and the next."""
    return [BucketJob(Kind.GATHER, bucket) for run in runs[index : index + 2] for bucket in run.reads]


def cut(program: Program, stage: int, order: Sequence[BucketJob], buckets: Sequence[Bucket]) -> Segments:
    runs, place = _runs(program, stage, buckets), {job: index for index, job in enumerate(order)}
    starts = [run.start for run in runs]
    parts = program.split([program.nodes[start:stop] for start, stop in zip(starts, [*starts[1:], None])])
    unfinished = {place[BucketJob(Kind.REDUCE, bucket)] for run in runs for bucket in run.adds}
    segments, ungathered, wanted, started = [], set(), 0, 0
    for index, (run, part) in enumerate(zip(runs, parts)):
        wanted = max([wanted, *(place[job] + 1 for job in _gathers(runs, index) if job in place)])
        started = min([wanted, *unfinished])
        for bucket in run.reads:
            if buckets[bucket].policy.gather_in_each_job and BucketJob(Kind.GATHER, bucket) not in order[:started]:
                ungathered.add(bucket)
        segments.append(Segment(part, started, *map(frozenset, (run.reads, run.adds, run.unread))))
        finished = {place[BucketJob(Kind.REDUCE, bucket)] for bucket in run.finished}
        unfinished, wanted = unfinished - finished, max([wanted, *(at + 1 for at in finished)])
    return Segments(segments, frozenset(bucket for run in runs for bucket in run.reads), frozenset(ungathered))


def whole_bytes(program: Program, stage: int, order: Sequence[BucketJob], buckets: Sequence[Bucket]) -> list[int]:
    """For each op, those of the gathered weights and whole gradients that the job holds while it runs."""
    gathered, whole, reducing, sizes, started = set[int](), set[int](), set[int](), [], 0
    for segment in cut(program, stage, order, buckets).segments:
        for kind, index in order[started : segment.started]:
            if kind is Kind.GATHER:
                gathered.add(index)
            else:
                reducing = {index, *(at for at in reducing if buckets[at].block == buckets[index].block)}
                whole.discard(index)
        started, whole = segment.started, whole | segment.adds
        size = sum(buckets[at].weight_bytes for at in gathered) + sum(buckets[at].bytes for at in whole | reducing)
        sizes += [size] * len(segment.program.nodes)
        gathered -= segment.unread
    return sizes


def _runs(program: Program, stage: int, buckets: Sequence[Bucket]) -> list[_Run]:
    # A frozen weight that several pipeline ranks hold is in a bucket of each.
    own = [(index, bucket) for index, bucket in enumerate(buckets) if stage in bucket.stages]
    members = [(name, index, bucket.policy) for index, bucket in own for name in bucket.parameters]
    weights = {Source.PARAMETER.key(name): index for name, index, policy in members if policy.shard_weights}
    gradients = {Source.GRADIENT.key(name): index for name, index, policy in members if policy.shard_gradients}
    reads, adds = _uses(program, weights), _uses(program, gradients)
    touches = sorted((at, buckets[index].block) for uses in (reads, adds) for index in uses for at in uses[index])
    starts, previous = dict[str, int](), -1
    for at, block in touches:
        if block not in starts:
            starts[block] = _block_start(program, at, previous) if starts else 0
        previous = at
    edges = sorted({0, *starts.values()})
    runs = [_Run(start, [], [], [], []) for start in edges]

    def run_at(place: int) -> _Run:
        return runs[bisect.bisect_right(edges, place) - 1]

    for index, places in reads.items():
        run_at(places[0]).reads.append(index)
        run_at(places[-1]).unread.append(index)
    for index, places in adds.items():
        run_at(places[0]).adds.append(index)
        run_at(places[-1]).finished.append(index)
    return runs


def _uses(program: Program, bucket_of: Mapping[str, int]) -> dict[int, list[int]]:
    """The ops that use each bucket, directly or through a view that this program makes."""
    inputs = set(program.inputs)
    uses: dict[int, list[int]] = {}
    for index, node in enumerate(program.nodes if bucket_of else ()):
        for item in node.all_input_nodes:
            if (bucket := bucket_of.get(key(storage_owner(item, inputs)))) is not None:
                uses.setdefault(bucket, []).append(index)
    return uses


def _block_start(program: Program, index: int, previous: int) -> int:
    """Goes back to where the op's block begins, so that Inductor still sees it whole, but not beyond `previous`."""
    nodes, start = program.nodes, index
    while start > previous + 1 and origin(nodes[start - 1]).block == origin(nodes[index]).block:
        start -= 1
    while start < index and nodes[start].target is operator.getitem:
        start += 1
    return start
