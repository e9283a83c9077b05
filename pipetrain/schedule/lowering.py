"""Adds messages, frees, reductions and the update to an order of compute jobs.

All jobs of all ranks are put in one sequence, by when their results are ready, and each message or reduction
enters the lists of all its ranks at one point of that sequence. Every list is then a part of the same total order, so
the plan finishes even if each operation blocks, and NCCL, which serialises them, meets them in the order in which
they become ready. A receive lands before the job that its rank is running when the message leaves.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pipetrain.ir.plan import Bucket, Job, Kind, Stage
from pipetrain.schedule.layout import Layout, Order
from pipetrain.schedule.timing import DIRECTION, Replay, address

CONTRIBUTING = (Kind.BACKWARD, Kind.BACKWARD_WEIGHT)  # the jobs that add to parameter gradients


def lower(layout: Layout, stages: Sequence[Stage], buckets: Sequence[Bucket] = (), tp: int = 1) -> Order:
    """Every rank's jobs for one training step."""
    placement, costs = layout.placement, [stage.cost for stage in stages]
    replay = Replay(layout.order, placement)
    ready = replay.results(costs)
    # The sort is stable and the replay lists a job after those it waits for, so ties keep dependencies in order.
    sequence = [replay.jobs[index][1] for index in sorted(range(len(ready)), key=ready.__getitem__)]

    reduced = [
        (index, at) for index, at in enumerate(buckets) if at.policy.copies > 1 and not at.policy.shard_gradients
    ]
    held = [[(index, bucket) for index, bucket in reduced if stage in bucket.stages] for stage in range(len(placement))]
    contributions = Counter(job.stage for job in sequence if job.kind in CONTRIBUTING)

    lists = _prepared(placement, buckets)
    for job in sequence:
        _append(lists, job, placement, is_last=job.kind in CONTRIBUTING)
        if job.kind not in CONTRIBUTING:
            continue
        stage, _ = address(job)
        contributions[stage] -= 1
        for index, bucket in held[stage]:
            if not any(contributions[holder] for holder in bucket.stages):
                for rank in holders(bucket, placement):
                    lists[rank].append(Job(Kind.REDUCE, bucket=index))
    for jobs in lists:
        jobs += [Job(Kind.SYNC_GRADIENTS)] * (tp > 1) + [Job(Kind.SYNC_SCALE), Job(Kind.OPTIMIZE)]
    for index, bucket in enumerate(buckets):
        if bucket.policy.gather_after_update:
            for rank in holders(bucket, placement):
                lists[rank].append(Job(Kind.GATHER, bucket=index))
    return tuple(tuple(_with_bucket_jobs(_receive_early(jobs), stages)) for jobs in lists)


def lower_evaluation(stages: Sequence[Stage], microbatches: int, buckets: Sequence[Bucket] = ()) -> Order:
    """Every rank's jobs for forwards alone.

    Microbatches advance in waves, one stage at a time. No backward holds a fast stage back here, so ordering by
    simulated time would have a slow stage post a receive for every microbatch at once.
    """
    placement = [stage.pp_rank for stage in stages]
    clocks = [0.0] * (max(placement) + 1)
    ends = {}
    for stage in reversed(range(len(placement))):
        ends[stage] = clocks[placement[stage]] = clocks[placement[stage]] + stages[stage].cost.forward
    lists, order = _prepared(placement, buckets), sorted(ends, key=ends.__getitem__)
    for wave in range(microbatches + len(placement) - 1):
        for stage in order:
            if 0 <= wave - stage < microbatches:
                _append(lists, Job(Kind.FORWARD, stage, wave - stage), placement, is_last=True)
    return tuple(tuple(_with_bucket_jobs(_receive_early(jobs), stages)) for jobs in lists)


def parts(job: Job, stage: Stage) -> list[Kind]:
    """The programs that a compute job runs. Its messages leave after the first."""
    is_divided = job.kind is Kind.BACKWARD and stage.cost.sends_early
    return [Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT] if is_divided else [job.kind]


def holders(bucket: Bucket, placement: Sequence[int]) -> list[int]:
    return sorted({placement[stage] for stage in bucket.stages})


def _prepared(placement: Sequence[int], buckets: Sequence[Bucket]) -> list[list[Job]]:
    lists: list[list[Job]] = [[] for _ in range(max(placement) + 1)]
    for index, bucket in enumerate(buckets):
        if bucket.policy.keep_gathered:
            lists[placement[bucket.stages[0]]].append(Job(Kind.GATHER, bucket=index))
    for stage, rank in enumerate(placement):
        lists[rank].append(Job(Kind.PREPARE, stage))
    return lists


def _with_bucket_jobs(jobs: Iterable[Job], stages: Sequence[Stage]) -> Iterator[Job]:
    """Only replicas meet in these, and they run the same list, so they change no order between pipeline ranks."""
    after_messages: list[Job] = []
    for job in jobs:
        if job.kind not in (Kind.SEND, Kind.RECV):
            yield from after_messages
            after_messages = []
        yield job
        if job.kind in DIRECTION and (stage := stages[address(job)[0]]).bucket_jobs:
            first, *second = (
                [Job(kind, *address(job), bucket=index, during=part) for kind, index in stage.bucket_jobs[part]]
                for part in parts(job, stage)
            )
            yield from first
            after_messages = second[0] if second else []


def _append(lists: list[list[Job]], job: Job, placement: Sequence[int], *, is_last: bool) -> None:
    stage, microbatch = address(job)
    rank, peer = placement[stage], stage + DIRECTION[job.kind]
    lists[rank].append(job)
    if 0 <= peer < len(placement) and placement[peer] != rank:
        lists[rank].append(Job(Kind.SEND, stage, microbatch, peer))
        theirs = lists[placement[peer]]
        # Ahead of a free, so that a backward job that sends early posts it with its send.
        theirs.insert(len(theirs) - (theirs[-1].kind is Kind.FREE), Job(Kind.RECV, peer, microbatch, stage))
    if is_last:
        lists[rank].append(Job(Kind.FREE, stage, microbatch))


def _receive_early(jobs: Iterable[Job]) -> tuple[Job, ...]:
    """Moves a receive that directly precedes its reader up over one compute job, if that job sends nothing.

    Other ranks see only a rank's communication, whose order this keeps. Passing a send would make that send wait,
    on NCCL, for a message that leaves later.
    """
    result: list[Job] = []
    previous = None  # where the last compute job is, unless a send or a reduction has followed it
    for job in jobs:
        if job.kind in DIRECTION:
            if previous is not None:
                tail = result[previous:]
                awaited = Job(Kind.RECV, job.stage, job.microbatch, address(job)[0] - DIRECTION[job.kind])
                if awaited in tail:
                    stop = tail.index(awaited) + 1
                    tail[:stop] = sorted(tail[:stop], key=lambda other: other.kind is not Kind.RECV)
                    result[previous:] = tail
            previous = len(result)
        elif job.kind in (Kind.SEND, Kind.REDUCE):
            previous = None
        result.append(job)
    return tuple(result)
