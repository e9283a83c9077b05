"""Cuts a job's program where it reaches another block, so that sharded weights and gradients are whole only briefly.

Replicas must start their collectives in one order, though each may run another variant or no microbatch at all.
So the plan fixes each job's gathers and reductions, from the first graph, and a variant decides only how far into
that list it goes before each segment.
"""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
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
    runs, order = _runs(program, buckets), list[BucketJob]()
    for index, run in enumerate(runs):
        order += [BucketJob(Kind.GATHER, bucket) for each in runs[index : index + 2] for bucket in each.reads]
        order += [BucketJob(Kind.REDUCE, bucket) for bucket in run.finished]
    # Another variant may use the buckets that this one does not.
    required = list(required_jobs(kind, stage, buckets))
    order = [job for job in order if job.kind is Kind.REDUCE or buckets[job.bucket].policy.gather_in_each_job]
    return tuple(dict.fromkeys([*order, *required]))


def required_jobs(kind: Kind, stage: int, buckets: Sequence[Bucket]) -> Iterator[BucketJob]:
    for index, bucket in enumerate(buckets):
        yield from (BucketJob(each, index) for each in bucket.jobs_during(kind) if stage in bucket.stages)


def cut(program: Program, order: Sequence[BucketJob], buckets: Sequence[Bucket]) -> Segments:
    runs, place = _runs(program, buckets), {job: index for index, job in enumerate(order)}
    starts = [run.start for run in runs]
    parts = program.split([program.nodes[start:stop] for start, stop in zip(starts, [*starts[1:], None])])
    unfinished = {place[BucketJob(Kind.REDUCE, bucket)] for run in runs for bucket in run.adds}
    segments, ungathered, wanted, started = [], set(), 0, 0
    for index, (run, part) in enumerate(zip(runs, parts)):
        gathers = [BucketJob(Kind.GATHER, bucket) for each in runs[index : index + 2] for bucket in each.reads]
        wanted = max([wanted, *(place[job] + 1 for job in gathers if job in place)])
        started = min([wanted, *unfinished])
        for bucket in run.reads:
            if buckets[bucket].policy.gather_in_each_job and BucketJob(Kind.GATHER, bucket) not in order[:started]:
                ungathered.add(bucket)
        segments.append(Segment(part, started, *map(frozenset, (run.reads, run.adds, run.unread))))
        finished = {place[BucketJob(Kind.REDUCE, bucket)] for bucket in run.finished}
        unfinished, wanted = unfinished - finished, max([wanted, *(at + 1 for at in finished)])
    return Segments(segments, frozenset(bucket for run in runs for bucket in run.reads), frozenset(ungathered))


def whole_bytes(program: Program, order: Sequence[BucketJob], buckets: Sequence[Bucket]) -> list[int]:
    """For each op, those of the gathered weights and whole gradients that the job holds while it runs."""
    gathered, whole, reducing, sizes, started = set[int](), set[int](), set[int](), [], 0
    for segment in cut(program, order, buckets).segments:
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


def _runs(program: Program, buckets: Sequence[Bucket]) -> list[_Run]:
    weights = {Source.PARAMETER.key(name): index for index, name in _members(buckets, "shard_weights")}
    gradients = {Source.GRADIENT.key(name): index for index, name in _members(buckets, "shard_gradients")}
    reads, adds = _uses(program, weights), _uses(program, gradients)
    touches = sorted((at, buckets[index].block) for uses in (reads, adds) for index in uses for at in uses[index])
    starts, previous = dict[str, int](), -1
    for at, block in touches:
        if block not in starts:
            starts[block] = _block_start(program, at, previous) if starts else 0
        previous = at
    runs = {start: _Run(start, [], [], [], []) for start in (0, *starts.values())}
    for uses, first, last in ((reads, "reads", "unread"), (adds, "adds", "finished")):
        for index, places in uses.items():
            for field, at in ((first, places[0]), (last, places[-1])):
                getattr(runs[max(start for start in runs if start <= at)], field).append(index)
    return [runs[start] for start in sorted(runs)]


def _members(buckets: Sequence[Bucket], flag: str) -> Iterator[tuple[int, str]]:
    return ((index, name) for index, at in enumerate(buckets) if getattr(at.policy, flag) for name in at.parameters)


def _uses(program: Program, bucket_of: Mapping[str, int]) -> dict[int, list[int]]:
    """The ops that use each bucket, directly or through a view that this program makes."""
    inputs: Collection = set(program.inputs)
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
