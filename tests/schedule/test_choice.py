import random
import re
from itertools import combinations

import pytest

from pipetrain import load_config
from pipetrain.ir.plan import Cost
from pipetrain.schedule import predict, verify
from pipetrain.schedule.layout import Chain
from pipetrain.schedule.timing import Replay
from pipetrain.utils.errors import RefusedError
from tests.schedule.reference import (
    NAMED,
    choose,
    make_plan,
    peak_activations,
    random_units,
    run_blocking,
    step_seconds,
)

BLOCK = Cost(1, 1, 1, 1, 0.5)


def test_a_heavy_head_moves_the_cut():
    assert choose([BLOCK] * 8, schedule="1f1b", ranks=2, microbatches=16).cuts == (4,)
    assert choose([*[BLOCK] * 8, Cost(6, 6, 6)], schedule="1f1b", ranks=2, microbatches=16).cuts == (7,)


def test_the_rank_with_a_heavy_head_gets_less_in_its_other_chunk():
    plan = make_plan([*[BLOCK] * 24, Cost(18, 18, 18)], schedule="zb_v", ranks=2, microbatches=32)
    loads = [sum(stage.cost.forward for stage in plan.stages if stage.pp_rank == rank) for rank in (0, 1)]
    assert loads == [21, 21]


def test_work_done_once_a_step_moves_a_cut_that_the_step_does_not_depend_on():
    def cuts(once):
        return choose([Cost(0, 0, 0, once=once), *[BLOCK] * 8], schedule="1f1b", ranks=2, microbatches=1).cuts

    assert cuts(12) < cuts(0)


def test_a_cut_moves_to_where_little_crosses():
    units = [Cost(1, 1, 1, latency=0.1 if index % 50 == 42 else 60) for index in range(400)]
    assert all(cut % 50 == 43 for cut in choose(units, schedule="1f1b", ranks=4, microbatches=8).cuts)


def test_one_microbatch_still_spreads_the_model():
    units = [Cost(1, 1, 1, latency=0.001 * index) for index in range(40)]
    assert choose(units, schedule="1f1b", ranks=2, microbatches=1).cuts[0] >= 18


@pytest.mark.parametrize("seed", range(6))
def test_cuts_are_within_two_percent_of_the_best_of_all(seed):
    rng = random.Random(seed)
    units = [Cost(*(rng.uniform(0.5, 2) for _ in range(3)), latency=rng.random(), once=rng.random()) for _ in range(17)]
    settings = {"schedule": NAMED[seed], "ranks": 2 if NAMED[seed] in ("interleaved", "zb_v") else 4, "microbatches": 6}
    best = min(predict(make_plan(units, cuts=cuts, **settings)).step_seconds for cuts in combinations(range(1, 17), 3))
    assert step_seconds(make_plan(units, **settings)) <= 1.02 * best


@pytest.mark.parametrize("schedule", NAMED)
def test_a_limit_hides_only_longer_steps_and_spares_their_simulation(schedule):
    draw = random.Random(0)
    units = random_units(draw, 40)
    layout = choose(units, schedule=schedule, ranks=3, microbatches=6)
    replay, hidden = Replay(layout.order, layout.placement), 0
    for _ in range(100):
        costs = Chain(units).costs(sorted(draw.sample(range(1, 40), len(layout.cuts))))
        exact = replay.step_seconds(costs)
        assert replay.step_seconds(costs, exact * 1.000001) == exact
        hidden += replay.step_seconds(costs, exact * 0.999999) < exact
    assert hidden == 100


def test_ten_thousand_units_are_balanced_over_sixteen_ranks():
    plan = make_plan(random_units(random.Random(0), 10_000), schedule="1f1b", ranks=16, microbatches=128)
    busy = predict(plan).stage_seconds
    assert max(busy) < 1.02 * sum(busy) / 16


@pytest.mark.parametrize("seed", range(24))
def test_auto_keeps_its_memory_and_no_named_schedule_that_fits_is_faster(seed):
    rng = random.Random(seed)
    ranks, ratio = rng.randint(1, 4), rng.choice([1.0, 1.0, 1.5, 2.0])
    units = random_units(rng, rng.randint(2 * ranks, 5 * ranks))
    settings = {"ranks": ranks, "microbatches": rng.randint(1, 9), "activation_ratio": ratio}
    named = {name: make_plan(units, schedule=name, **settings) for name in NAMED}
    limit = ratio * peak_activations(named["1f1b"])
    plan = make_plan(units, schedule="auto", **settings)
    verify(plan)
    run_blocking(plan)
    assert peak_activations(plan) <= limit * (1 + 1e-6)
    assert step_seconds(plan) <= min(step_seconds(p) for p in named.values() if peak_activations(p) <= limit) + 1e-6


def test_auto_trades_memory_for_time_and_is_repeatable():
    settings = {"schedule": "auto", "ranks": 4, "microbatches": 12, "chunks": 2}
    units = [Cost(1, 1, 1, 1, 0.5, latency=0.5)] * 8
    plans = [make_plan(units, activation_ratio=ratio, **settings) for ratio in (0.3, 0.6, 1.0, 2.0)]
    assert [peak_activations(plan) <= limit for plan, limit in zip(plans, (2.4, 4.8, 8, 16))] == [True] * 4
    steps = list(map(step_seconds, plans))
    assert steps == sorted(set(steps), reverse=True)
    assert make_plan(units, activation_ratio=0.6, **settings) == plans[1]


def test_auto_names_a_ratio_that_works_when_nothing_fits():
    units = [Cost(1, 1, 1, 1, 3)] * 3
    settings = {"schedule": "auto", "ranks": 3, "microbatches": 6}
    with pytest.raises(RefusedError, match=r"activation_ratio=0\.1 leaves no room") as refusal:
        choose(units, activation_ratio=0.1, **settings)
    ratio = float(re.search(r"Raise it to ([\d.]+)", str(refusal.value))[1])
    assert (ratio, peak_activations(make_plan(units, activation_ratio=ratio, **settings))) == (0.334, 1)


@pytest.mark.parametrize(("schedule", "cuts"), [("1f1b", (1,)), ("zb_v", (1, 2, 7)), ("auto", (1, 2, 3, 4, 7))])
def test_given_cuts_are_kept(schedule, cuts):
    assert choose([BLOCK] * 8, schedule=schedule, ranks=2, microbatches=4, cuts=list(cuts)).cuts == cuts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranks": 7}, r"at most 6 stage\(s\).*needs 7. Lower mesh.pp"),
        ({"ranks": 4, "schedule": "zb_v"}, "needs 8.*one stage per rank"),
        ({"ranks": 7, "schedule": "auto"}, "needs 7"),
        ({"cuts": [1, 2]}, r"pipeline.split: it makes 3 stage\(s\).*Name 1 module"),
        ({"cuts": [1, 2], "schedule": "auto"}, "pipeline.split: it makes 3"),
        ({"chunks": 2}, "pipeline.chunks: found 2"),
        ({"schedule": "zbv"}, "Did you mean 'zb_v'"),
        ({"microbatches": 10**6}, "more than can be planned"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(RefusedError, match=message):
        choose([BLOCK] * 6, **{"schedule": "1f1b", "ranks": 2, "microbatches": 4, **settings})


@pytest.mark.parametrize(
    "override",
    [
        "mesh.pp=0",
        "pipeline.chunks=0",
        "simulate.microbatches=0",
        "pipeline.activation_ratio=0",
        "pipeline.activation_ratio=nan",
    ],
)
def test_the_config_refuses_numbers_that_no_search_could_use(override):
    with pytest.raises(RefusedError, match=override.partition("=")[0]):
        load_config([override])
