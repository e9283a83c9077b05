"""Slow, plain models of a step, written apart from the package so that they can judge it."""

import dataclasses
import random
from functools import partial

from pipetrain.config.schema import PipelineConfig
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.plan import Bucket, BucketJob, Cost, Kind, Plan, Stage
from pipetrain.schedule import choice, lower

NAMED = ("1f1b", "gpipe", "eager_1f1b", "interleaved", "zb_h1", "zb_v")
COMPUTE = (Kind.FORWARD, Kind.BACKWARD, Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT)


def random_units(rng, count):
    """Uneven in every field, with some that cost nothing and some that defer more than they store."""
    units = [
        Cost(*(rng.expovariate(1) * (rng.random() < 0.9) for _ in range(7))) if rng.random() < 0.85 else Cost(0, 0, 0)
        for _ in range(count)
    ]
    sends_early = rng.random() < 0.5
    return [dataclasses.replace(unit, sends_early=sends_early) for unit in units]


def choose(units, *, ranks, microbatches, cuts=None, **pipeline):
    return choice.choose(units, PipelineConfig(**pipeline), ranks, microbatches, "tuned" if cuts is None else (*cuts,))


def bucket_jobs(stage, buckets):
    """As for programs that read all the stage's weights, but not while they find the weights' gradients."""
    held = [(index, at.policy) for index, at in enumerate(buckets) if stage in at.stages and at.policy.shard_gradients]
    gathers = tuple(BucketJob(Kind.GATHER, index) for index, policy in held if policy.gather_in_each_job)
    reductions = tuple(BucketJob(Kind.REDUCE, index) for index, _ in held)
    return dict(zip(COMPUTE, (gathers, gathers + reductions, gathers, reductions))) if held else {}


def make_plan(units, *, buckets=(), dp=1, tp=1, zero=0, elementwise=False, keep=False, **settings):
    """`buckets` has the stages that hold each."""
    layout = choose(units, **settings)
    costs = [
        cost if stage and layout.placement[stage - 1] != rank else dataclasses.replace(cost, sends_early=False)
        for stage, (rank, cost) in enumerate(zip(layout.placement, layout.costs))
    ]
    policy = partial(bucket_policy, Mesh({"dp": dp}), zero, elementwise=elementwise)
    buckets = [Bucket(held, ("embed.weight",), 4, policy([layout.placement[at] for at in held])) for held in buckets]
    buckets = [
        dataclasses.replace(at, policy=dataclasses.replace(at.policy, keep_gathered=keep and at.policy.shard_weights))
        for at in buckets
    ]
    stages = tuple(
        Stage(rank, cost, bucket_jobs=bucket_jobs(index, buckets))
        for index, (rank, cost) in enumerate(zip(layout.placement, costs))
    )
    jobs = lower(layout, stages, buckets, tp)
    details = {"dp": dp, "tp": tp, "zero": zero, "units": tuple(units), "cuts": layout.cuts}
    return Plan(layout.schedule, settings["microbatches"], stages, jobs, tuple(buckets), **details)


def random_plan(seed):
    """Any schedule and mesh, with a bucket per stage and two buckets that several stages share."""
    rng = random.Random(seed)
    schedule = (*NAMED, "auto")[seed % 7]
    ranks = rng.randint(1, 5)
    chunks = {"interleaved": rng.randint(1, 3), "auto": rng.randint(1, 3), "zb_v": 2}.get(schedule, 1)
    stages = ranks * chunks
    buckets = [(stage,) for stage in range(stages)]
    for _ in ("tied", "reused"):
        holders = tuple(sorted(rng.sample(range(stages), min(stages, rng.randint(2, 3)))))
        buckets.append(holders)
    rng.shuffle(buckets)
    return make_plan(
        random_units(rng, stages + rng.randint(0, 4)),
        buckets=buckets,
        dp=rng.randint(1, 2),
        zero=rng.randint(0, 3),
        tp=1 + seed % 2,
        keep=seed % 3 == 0,
        elementwise=rng.random() < 0.5,
        schedule=schedule,
        ranks=ranks,
        microbatches=rng.randint(1, 11),
        chunks=chunks,
        activation_ratio=3.0,
    )


def seconds_of(kind, cost):
    return {
        Kind.FORWARD: cost.forward,
        Kind.BACKWARD: cost.backward_input + cost.backward_weight,
        Kind.BACKWARD_INPUT: cost.backward_input,
        Kind.BACKWARD_WEIGHT: cost.backward_weight,
    }[kind]


def step_seconds(plan, *, serialised=False):
    """Runs the lowered lists. If `serialised`, a rank's messages start strictly in the order it issues them."""
    ranks = range(len(plan.jobs))
    clock = [sum(stage.cost.once for stage in plan.stages if stage.pp_rank == rank) for rank in ranks]
    todo = [list(jobs) for jobs in plan.jobs]
    issued = [[] for _ in ranks]  # (message, time), not yet started
    stream = [0.0 for _ in ranks]
    unfinished = [0.0 for _ in ranks]  # seconds of a backward job that follow its messages
    started = {}
    while any(todo):
        progress = (sum(map(len, todo)), len(started))
        for rank in ranks:
            while todo[rank]:
                job = todo[rank][0]
                if job.kind not in (Kind.SEND, Kind.RECV) and job.during is not Kind.BACKWARD_INPUT:
                    clock[rank], unfinished[rank] = clock[rank] + unfinished[rank], 0.0
                if job.kind is Kind.SEND and not serialised:
                    started[job.stage, job.peer, job.microbatch] = clock[rank]
                elif job.kind in (Kind.SEND, Kind.RECV) and serialised:
                    ends = (job.stage, job.peer) if job.kind is Kind.SEND else (job.peer, job.stage)
                    issued[rank].append(((*ends, job.microbatch), clock[rank]))
                elif job.kind in COMPUTE:
                    source = job.stage + {Kind.FORWARD: -1, Kind.BACKWARD_WEIGHT: 0}.get(job.kind, 1)
                    if 0 <= source < len(plan.stages) and plan.stages[source].pp_rank != rank:
                        if (source, job.stage, job.microbatch) not in started:
                            break
                        latency = plan.stages[min(source, job.stage)].cost.latency
                        clock[rank] = max(clock[rank], started[source, job.stage, job.microbatch] + latency)
                    cost = plan.stages[job.stage].cost
                    unfinished[rank] = cost.backward_weight * (job.kind is Kind.BACKWARD and cost.sends_early)
                    clock[rank] += seconds_of(job.kind, cost) - unfinished[rank]
                todo[rank].pop(0)
        for one in ranks:
            for other in range(one):
                if issued[one] and issued[other] and issued[one][0][0] == issued[other][0][0]:
                    (message, first), (_, second) = issued[one].pop(0), issued[other].pop(0)
                    started[message] = stream[one] = stream[other] = max(first, second, stream[one], stream[other])
        assert progress != (sum(map(len, todo)), len(started)), "deadlock"
    return max(clock)


def peak_activations(plan):
    peak = 0.0
    for jobs in plan.jobs:
        held = {}
        for job in jobs:
            if job.kind is Kind.FORWARD:
                held[job.stage, job.microbatch] = plan.stages[job.stage].cost.activation_bytes
            elif job.kind is Kind.BACKWARD_INPUT:
                held[job.stage, job.microbatch] = plan.stages[job.stage].cost.deferred_bytes
            elif job.kind is Kind.FREE:
                del held[job.stage, job.microbatch]
            peak = max(peak, sum(held.values()))
        assert not held
    return peak


def most_posted(plan):
    """The most receives that a rank has posted and not yet read."""
    most = 0
    for jobs in plan.jobs:
        posted = set()
        for job in jobs:
            if job.kind is Kind.RECV:
                posted.add((job.stage, job.microbatch, job.peer < job.stage))
            elif job.kind in COMPUTE:
                posted.discard((job.stage, job.microbatch, job.kind is Kind.FORWARD))
            most = max(most, len(posted))
    return most


def run_blocking(plan):
    """Runs the lists with no tags and every operation blocking. Returns each stage's microbatches in sum order."""
    rank_of = [stage.pp_rank for stage in plan.stages]
    todo = [list(jobs) for jobs in plan.jobs]
    values = [set() for _ in todo]  # (what, stage, microbatch) on each rank
    summed = [[] for _ in plan.stages]
    last = len(plan.stages) - 1
    while any(todo):
        left = sum(map(len, todo))
        for rank, jobs in enumerate(todo):
            if not jobs:
                continue
            job, members, own = jobs[0], [rank], values[rank]
            here = (job.stage, job.microbatch)
            if job.kind is Kind.RECV:
                continue
            if job.kind is Kind.SEND:
                other = rank_of[job.peer]
                receive = todo[other][0] if todo[other] else None
                if receive is None or receive.kind is not Kind.RECV or rank_of[receive.peer] != rank:
                    continue
                assert (receive.peer, receive.stage, receive.microbatch) == (job.stage, job.peer, job.microbatch)
                value = ("output" if job.peer > job.stage else "gradient", *here)
                assert value in own and ("saved", *here) in own
                values[other].add(value)
                members.append(other)
            elif job.during:
                assert ("saved", *here) in own and (job.kind is Kind.GATHER or summed[job.stage][-1] == job.microbatch)
            elif job.kind is Kind.GATHER and plan.buckets[job.bucket].policy.shard_weights:
                assert not any(stage in plan.buckets[job.bucket].stages for _, stage, _ in own)
            elif job.kind in (Kind.REDUCE, Kind.GATHER, Kind.SYNC_SCALE):
                stages = range(last + 1) if job.bucket is None else plan.buckets[job.bucket].stages
                members = {rank_of[stage] for stage in stages}
                if any(todo[member][:1] != [job] for member in members):
                    continue
                assert all(len(summed[stage]) == plan.microbatches for stage in stages)
            elif job.kind is Kind.FORWARD:
                assert job.stage == 0 or ("output", job.stage - 1, job.microbatch) in own
                own |= {("output", *here), ("saved", *here)}
            elif job.kind is Kind.FREE:
                own.remove(("saved", *here))
            if job.kind in (Kind.BACKWARD, Kind.BACKWARD_INPUT):
                assert job.stage == last or ("gradient", job.stage + 1, job.microbatch) in own
                assert ("saved", *here) in own
                own.add(("gradient", *here))
            if job.kind in (Kind.BACKWARD, Kind.BACKWARD_WEIGHT):
                assert {("saved", *here), ("gradient", *here)} <= own
                summed[job.stage].append(job.microbatch)
            for member in members:
                todo[member].pop(0)
        assert sum(map(len, todo)) < left, "deadlock"
    return summed
