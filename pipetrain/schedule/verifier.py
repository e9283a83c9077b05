"""Proves a job plan complete, correctly ordered and free of deadlock before anything runs it."""

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence

from pipetrain.ir.plan import Job, Kind, Plan
from pipetrain.schedule.lowering import holders, parts
from pipetrain.schedule.timing import DIRECTION, address, message
from pipetrain.utils.errors import RunError

Needs = dict[Job, list[Job]]  # every job that a rank must run, and the jobs of that rank that must come before it


class PlanError(RunError):
    """A job plan would compute the wrong thing or hang."""


def verify(plan: Plan, *, evaluation: bool = False) -> None:
    placement = [stage.pp_rank for stage in plan.stages]
    if set(placement) != set(range(len(plan.jobs))):
        raise PlanError(f"The plan has {len(plan.jobs)} job lists, but its stages are on ranks {placement}.")
    for rank, jobs in enumerate(plan.jobs):
        _check_rank(rank, [job for job in jobs if not job.during], _needs(plan, placement, rank, evaluation))
        _check_bucket_jobs(plan, rank)
    _check_message_order(plan.jobs, placement)
    _check_progress(plan, placement)


def _check_rank(rank: int, jobs: Sequence[Job], needs: Needs) -> None:
    position = {job: index for index, job in enumerate(jobs)}
    if len(position) < len(jobs):
        raise PlanError(f"Rank {rank} runs {Counter(jobs).most_common(1)[0][0]} more than once.")
    for job in needs:
        if job not in position:
            raise PlanError(f"Rank {rank} never runs {job}.")
    for index, job in enumerate(jobs):
        if job not in needs:
            raise PlanError(f"Rank {rank} runs {job}, which is no part of its step.")
        for earlier in needs[job]:
            if position[earlier] > index:
                if job.kind is Kind.FREE:
                    raise PlanError(f"Rank {rank} runs {earlier} after its values are dropped by {job}.")
                raise PlanError(f"Rank {rank} runs {job} before {earlier}, which it depends on.")


def _needs(plan: Plan, placement: Sequence[int], rank: int, evaluation: bool) -> Needs:
    stages = [stage for stage, owner in enumerate(placement) if owner == rank]
    whole = {(job.stage, job.microbatch) for job in plan.jobs[rank] if job.kind is Kind.BACKWARD}
    needs: Needs = {}

    def backward(stage: int, microbatch: int, part: Kind) -> Job:
        return Job(Kind.BACKWARD if (stage, microbatch) in whole else part, stage, microbatch)

    def connect(job: Job, direction: int) -> list[Job]:
        """Adds what feeds a job and what sends its result on; returns the jobs that use the stage's values."""
        stage, microbatch = address(job)
        source, target = stage - direction, stage + direction
        if source in stages:
            forward = Job(Kind.FORWARD, source, microbatch)
            needs[job].append(forward if direction > 0 else backward(source, microbatch, Kind.BACKWARD_INPUT))
        elif 0 <= source < len(placement):
            receive = Job(Kind.RECV, stage, microbatch, source)
            needs[receive] = []
            needs[job].append(receive)
        if target in stages or not 0 <= target < len(placement):
            return [job]
        send = Job(Kind.SEND, stage, microbatch, target)
        needs[send] = [job]
        return [job, send]

    for stage in stages:
        # Forwards update running statistics and weight gradients are summed, so both keep to microbatch order.
        last_forward = last_weight = Job(Kind.PREPARE, stage)
        needs[last_forward] = []
        for microbatch in range(plan.microbatches):
            forward = Job(Kind.FORWARD, stage, microbatch)
            needs[forward], last_forward = [last_forward], forward
            users = connect(forward, 1)
            if not evaluation:
                inputs = backward(stage, microbatch, Kind.BACKWARD_INPUT)
                weight = backward(stage, microbatch, Kind.BACKWARD_WEIGHT)
                needs[weight] = [inputs]
                needs[inputs] = [forward]
                needs[weight].append(last_weight)
                last_weight = weight
                users += [*connect(inputs, -1), weight]
            needs[Job(Kind.FREE, stage, microbatch)] = users
    held = [(index, bucket) for index, bucket in enumerate(plan.buckets) if rank in holders(bucket, placement)]
    for index, bucket in held:
        if bucket.policy.keep_gathered:
            needs[gather := Job(Kind.GATHER, bucket=index)] = []
            for stage in bucket.stages:
                needs[Job(Kind.PREPARE, stage)].append(gather)
    if evaluation:
        return needs

    for index, bucket in held:
        if not bucket.policy.shard_gradients and plan.dp * len(holders(bucket, placement)) > 1:
            needs[Job(Kind.REDUCE, bucket=index)] = [
                backward(stage, plan.microbatches - 1, Kind.BACKWARD_WEIGHT)
                for stage in bucket.stages
                if stage in stages
            ]
    if plan.tp > 1:
        needs[Job(Kind.SYNC_GRADIENTS)] = list(needs)
    needs[Job(Kind.SYNC_SCALE)] = list(needs)
    needs[Job(Kind.OPTIMIZE)] = [Job(Kind.SYNC_SCALE)]
    for index, bucket in held:
        if bucket.policy.gather_after_update:
            needs[Job(Kind.GATHER, bucket=index)] = [Job(Kind.OPTIMIZE)]
    return needs


def _check_bucket_jobs(plan: Plan, rank: int) -> None:
    """Each compute job must be followed by the gathers and reductions that its stage's programs were cut for."""
    for index, stage in enumerate(plan.stages):
        held = [(number, at) for number, at in enumerate(plan.buckets) if index in at.stages and stage.pp_rank == rank]
        for kind, (number, bucket) in itertools.product(DIRECTION, held):
            for required in bucket.jobs_during(kind):
                if (required, number) not in stage.bucket_jobs.get(kind, ()):
                    raise PlanError(f"Stage {index}'s {kind} jobs do not {required} bucket {number}.")
    waiting = deque(plan.jobs[rank])
    while waiting:
        job = waiting.popleft()
        if job.during:
            raise PlanError(f"Rank {rank} runs {job} outside the job that it belongs to.")
        if job.kind not in DIRECTION:
            continue
        stage = plan.stages[address(job)[0]]
        for number, part in enumerate(parts(job, stage)):
            while number and waiting and waiting[0].kind in (Kind.SEND, Kind.RECV):
                waiting.popleft()
            for kind, index in stage.bucket_jobs.get(part, ()):
                expected = Job(kind, *address(job), bucket=index, during=part)
                if not waiting or waiting.popleft() != expected:
                    raise PlanError(f"Rank {rank} does not run {expected} in its place after {job}.")


def _check_message_order(lists: Sequence[Sequence[Job]], placement: Sequence[int]) -> None:
    """NCCL ignores tags: between two ranks, the n-th send fills the n-th receive whatever each was meant for."""
    channels: dict[tuple[int, int], dict[Kind, list[Job]]] = {}
    for jobs in lists:
        for job in jobs:
            if job.kind in (Kind.SEND, Kind.RECV):
                source, target, _ = message(job)
                channels.setdefault((placement[source], placement[target]), {}).setdefault(job.kind, []).append(job)
    for (sender, receiver), channel in channels.items():
        for send, receive in zip(channel[Kind.SEND], channel[Kind.RECV], strict=True):
            if message(send) != message(receive):
                raise PlanError(
                    f"Messages are out of order: rank {sender}'s {send} would fill rank {receiver}'s {receive}."
                )


def _meetings(plan: Plan, placement: Sequence[int], rank: int) -> Iterator[tuple[Job, Hashable, int]]:
    """A rank's communication: each job, a name that its partners give it too, and how many ranks take part.

    Replicas run the same list, so what a rank does with them alone cannot be out of order.
    """
    for job in plan.jobs[rank]:
        if job.kind in (Kind.SEND, Kind.RECV):
            yield job, message(job), 2
        elif job.kind is Kind.SYNC_SCALE:
            yield job, job, len(plan.jobs)
        elif job.bucket is not None and not job.during:
            yield job, job, len(holders(plan.buckets[job.bucket], placement))


def _check_progress(plan: Plan, placement: Sequence[int]) -> None:
    """Runs the plan with every message and collective blocking until all its ranks have reached it."""
    meetings = [_meetings(plan, placement, rank) for rank in range(len(plan.jobs))]
    arrived: dict[Hashable, list[tuple[int, Job]]] = {}
    runnable = list(range(len(plan.jobs)))
    while runnable:
        rank = runnable.pop()
        if (meeting := next(meetings[rank], None)) is not None:
            job, name, size = meeting
            arrived.setdefault(name, []).append((rank, job))
            if len(arrived[name]) == size:
                runnable += [member for member, _ in arrived.pop(name)]
    if arrived:
        stuck = sorted((rank, str(job)) for members in arrived.values() for rank, job in members)
        raise PlanError(
            "The plan can deadlock: " + "; ".join(f"rank {rank} waits in {job}" for rank, job in stuck) + "."
        )
