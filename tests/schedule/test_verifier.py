import dataclasses
import random

import pytest

from pipetrain.ir.plan import Cost, Job, Kind
from pipetrain.schedule import PlanError, verify
from tests.schedule.reference import make_plan, random_plan, run_blocking


def edited(plan, rank, jobs):
    return dataclasses.replace(plan, jobs=(*plan.jobs[:rank], tuple(jobs), *plan.jobs[rank + 1 :]))


def moved(plan, rank, name, before):
    jobs = list(plan.jobs[rank])
    job = jobs.pop(list(map(str, jobs)).index(name))
    jobs.insert(list(map(str, jobs)).index(before), job)
    return edited(plan, rank, jobs)


def two_ranks(schedule, **settings):
    return make_plan([Cost(1, 1, 1)] * 4, schedule=schedule, ranks=2, microbatches=3, **settings)


@pytest.mark.parametrize("seed", range(42))
def test_a_lost_repeated_or_altered_job_is_rejected(seed):
    plan, rng = random_plan(seed), random.Random(seed)
    for _ in range(4):
        rank = rng.randrange(len(plan.jobs))
        jobs = plan.jobs[rank]
        index = rng.randrange(len(jobs))
        job, field = jobs[index], rng.choice(["stage", "microbatch", "peer", "bucket"])
        altered = dataclasses.replace(job, **{field: (getattr(job, field) or 0) + 1})
        for replacement in ([], [job, job], [altered]):
            with pytest.raises(PlanError):
                verify(edited(plan, rank, [*jobs[:index], *replacement, *jobs[index + 1 :]]))


def test_a_reordered_plan_is_accepted_only_if_it_still_runs():
    verdicts = []
    for seed in range(42):
        plan, rng = random_plan(seed), random.Random(seed)
        for _ in range(10):
            rank = rng.randrange(len(plan.jobs))
            jobs = list(plan.jobs[rank])
            index = rng.randrange(len(jobs))
            jobs.insert(max(0, index + rng.choice([-5, -2, -1, 1, 2, 5])), jobs.pop(index))
            changed = edited(plan, rank, jobs)
            try:
                verify(changed)
            except PlanError:
                verdicts.append(False)
            else:
                verdicts.append(True)
                assert run_blocking(changed) == [list(range(plan.microbatches))] * len(plan.stages)
    assert 60 < sum(verdicts) < 360


@pytest.mark.parametrize(
    ("schedule", "rank", "name", "before", "message"),
    [
        ("gpipe", 0, "0free0", "0B0", "runs 0B0 after its values are dropped"),
        ("gpipe", 1, "1free0", "1send0>0", "runs 1send0>0 after its values are dropped"),
        ("gpipe", 0, "0send0>1", "0F0", "runs 0send0>1 before 0F0"),
        ("gpipe", 1, "1F0", "1recv0<0", "runs 1F0 before 1recv0<0"),
        ("gpipe", 0, "0F1", "0F0", "runs 0F1 before 0F0"),
        ("gpipe", 1, "1B1", "1B0", "runs 1B1 before 1B0"),
        ("zb_h1", 0, "0W0", "0I0", "runs 0W0 before 0I0"),
        ("zb_v", 1, "2F0", "1F0", "runs 2F0 before 1F0"),
        ("gpipe", 0, "optimize", "sync_scale", "runs optimize before sync_scale"),
        ("gpipe", 0, "sync_scale", "0B2", "runs sync_scale before 0B2"),
        ("gpipe", 1, "1recv1<0", "1recv0<0", "0send0>1 would fill rank 1's 1recv1<0"),
        # An activation and a gradient, of one shape, on their way between the same two ranks.
        ("interleaved", 1, "1recv0<2", "3recv0<2", "out of order"),
        ("gpipe", 0, "0recv0<1", "0F2", "deadlock: rank 0 waits in 0recv0<1; rank 1 waits in 1recv2<0"),
    ],
)
def test_each_fault_is_named(schedule, rank, name, before, message):
    with pytest.raises(PlanError, match=message):
        verify(moved(two_ranks(schedule), rank, name, before))


def test_crossed_sends_are_rejected_though_they_finish_on_gloo():
    plan = two_ranks("1f1b")
    plan = moved(moved(plan, 0, "0recv1<1", "0recv2<1"), 1, "1recv2<0", "1F2")
    with pytest.raises(PlanError, match="rank 0 waits in 0send2>1; rank 1 waits in 1send1>0"):
        verify(plan)


def test_reductions_must_follow_their_contributions_and_agree_in_order():
    plan = two_ranks("gpipe", buckets=[(0, 1), (0, 1)])
    with pytest.raises(PlanError, match=r"runs reduce\[0\] before 0B2"):
        verify(moved(plan, 0, "reduce[0]", "0B2"))
    with pytest.raises(PlanError, match=r"rank 0 waits in reduce\[1\]; rank 1 waits in reduce\[0\]"):
        verify(moved(plan, 0, "reduce[1]", "reduce[0]"))


def test_a_stage_must_gather_and_reduce_each_of_its_sharded_buckets():
    plan = two_ranks("zb_h1", buckets=[(0,), (0,)], dp=2, zero=3)
    with pytest.raises(PlanError, match=r"does not run 0gather0\[0\]inF in its place"):
        verify(moved(plan, 0, "0gather0[1]inF", "0gather0[0]inF"))
    for kind, verb in ((Kind.FORWARD, "gather"), (Kind.BACKWARD_WEIGHT, "reduce")):
        fewer = {**plan.stages[0].bucket_jobs, kind: plan.stages[0].bucket_jobs[kind][:1]}
        stages = dataclasses.replace(plan.stages[0], bucket_jobs=fewer), plan.stages[1]
        with pytest.raises(PlanError, match=f"{kind} jobs do not {verb} bucket 1"):
            verify(dataclasses.replace(plan, stages=stages))


def test_a_whole_backward_cannot_be_mixed_with_its_halves():
    plan = two_ranks("1f1b")
    with pytest.raises(PlanError, match="0W2, which is no part"):
        verify(edited(plan, 0, [*plan.jobs[0][:-2], Job(Kind.BACKWARD_WEIGHT, 0, 2), *plan.jobs[0][-2:]]))


def test_a_training_plan_is_no_evaluation_plan_and_needs_every_rank():
    plan = two_ranks("1f1b")
    with pytest.raises(PlanError, match="no part"):
        verify(plan, evaluation=True)
    with pytest.raises(PlanError, match="1 job lists"):
        verify(dataclasses.replace(plan, jobs=plan.jobs[:1]))
