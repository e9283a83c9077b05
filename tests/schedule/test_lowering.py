import dataclasses
import random

import pytest

from pipetrain.ir.plan import Cost, Job, Kind, Memory
from pipetrain.schedule import lower_evaluation, predict, verify
from tests.schedule import reference
from tests.schedule.reference import make_plan, random_plan


def evaluation_of(plan):
    return dataclasses.replace(plan, jobs=lower_evaluation(plan.stages, plan.microbatches, plan.buckets))


@pytest.mark.parametrize("seed", range(105))
def test_random_plans_are_complete_and_cost_what_is_predicted(seed):
    plan = random_plan(seed)
    verify(plan)
    assert reference.run_blocking(plan) == [list(range(plan.microbatches))] * len(plan.stages)
    prediction = predict(plan)
    assert prediction.step_seconds == pytest.approx(reference.step_seconds(plan))
    assert max(memory.activations for memory in prediction.memory) == pytest.approx(reference.peak_activations(plan))

    evaluation = evaluation_of(plan)
    verify(evaluation, evaluation=True)
    reference.run_blocking(evaluation)


@pytest.mark.parametrize("seed", range(70))
def test_no_message_waits_for_another_or_for_its_receive_even_if_serialised_as_on_nccl(seed):
    rng = random.Random(seed)
    ranks, schedule = rng.randint(2, 5), (*reference.NAMED, "auto")[seed % 7]
    # A rank that is still updating cannot post a receive, whatever its list says.
    units = [dataclasses.replace(unit, once=0) for unit in reference.random_units(rng, 2 * ranks)]
    plan = make_plan(units, schedule=schedule, ranks=ranks, microbatches=rng.randint(1, 9))
    assert reference.step_seconds(plan, serialised=True) == pytest.approx(predict(plan).step_seconds)


def test_jobs_that_take_no_time_keep_their_dependencies():
    for schedule in (*reference.NAMED, "auto"):
        plan = make_plan([Cost(0, 0, 0)] * 9, schedule=schedule, ranks=3, microbatches=5)
        assert reference.run_blocking(plan) == [[0, 1, 2, 3, 4]] * len(plan.stages)
        assert predict(plan).bubble == 0


@pytest.mark.parametrize("slow", [0, 1])
def test_the_slowest_rank_posts_each_receive_a_job_ahead(slow):
    units = [Cost(1 + (stage == slow), 1, 1, latency=0.1) for stage in range(2)]
    jobs = make_plan(units, schedule="1f1b", ranks=2, microbatches=8).jobs[slow]
    kinds = [job.kind for job in jobs]
    reader = Kind.FORWARD if slow else Kind.BACKWARD
    for microbatch in range(2, 7):
        posted = jobs.index(Job(Kind.RECV, slow, microbatch, 1 - slow))
        assert set(kinds[posted : jobs.index(Job(reader, slow, microbatch))]) & set(reference.COMPUTE)


@pytest.mark.parametrize("schedule", ["1f1b", "eager_1f1b", "interleaved", "zb_h1", "zb_v", "auto"])
@pytest.mark.parametrize("seed", range(3))
def test_memory_is_flat_in_the_microbatch_count(schedule, seed):
    rng = random.Random(seed)
    chunks = 2 if schedule in ("interleaved", "zb_v") else 1
    units = [Cost(*(rng.uniform(0.2, 3) for _ in range(3)), 2, 1, 0.1) for _ in range(3 * chunks)]
    few, many = (make_plan(units, schedule=schedule, ranks=3, microbatches=count) for count in (24, 96))
    assert reference.peak_activations(few) == reference.peak_activations(many)
    assert reference.most_posted(many) <= 3 * 2 * chunks
    assert reference.most_posted(evaluation_of(many)) <= 2 * chunks


def test_shared_buckets_are_reduced_once_and_in_one_order_on_their_holders():
    buckets = [(1, 2), (0, 3), (0, 2)]
    plan = make_plan([Cost(1, 1, 1)] * 4, buckets=buckets, schedule="interleaved", ranks=2, microbatches=3)
    for jobs in plan.jobs:
        assert [job.bucket for job in jobs if job.kind is Kind.REDUCE] == [0, 1]


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        (0, "0F0 0B0 0free0 0F1 0B1 0free1 reduce[0] sync_scale optimize"),
        (1, "0F0 0B0 0free0 0F1 0B1 0free1 reduce[0] sync_scale optimize gather[0]"),
        (2, "0F0 0B0 0reduce0[0]inB 0free0 0F1 0B1 0reduce1[0]inB 0free1 sync_scale optimize gather[0]"),
        (
            3,
            "0F0 0gather0[0]inF 0B0 0gather0[0]inB 0reduce0[0]inB 0free0 "
            "0F1 0gather1[0]inF 0B1 0gather1[0]inB 0reduce1[0]inB 0free1 sync_scale optimize",
        ),
    ],
)
def test_replicas_reduce_and_gather_by_zero_level(zero, expected):
    buckets = [(0,)]
    plan = make_plan([Cost(1, 1, 1)], buckets=buckets, dp=2, zero=zero, schedule="1f1b", ranks=1, microbatches=2)
    assert " ".join(map(str, plan.jobs[0])) == f"0prepare {expected}"


def test_a_peak_adds_fixed_stored_working_and_posted_bytes():
    plan = make_plan([Cost(1, 1, 1, 1000, once=2)] * 2, schedule="gpipe", ranks=2, microbatches=3)
    stages = [dataclasses.replace(stage, memory=Memory(1, 2, 4, 100), backward_bytes=10) for stage in plan.stages]
    prediction = predict(dataclasses.replace(plan, stages=tuple(stages)))
    assert prediction.peak_bytes == (7 + 3000 + 100 + 10, 7 + 3000 + 100)
    assert prediction.stage_seconds == (11, 11)
    assert (prediction.step_seconds, prediction.bubble) == pytest.approx((14, 3 / 14))
